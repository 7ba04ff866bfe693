"""Ray for tests, and rows that run a test's code from inside a write task."""

import json
import logging
import os
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests import servers
from tests.processes import ROOT, wait_until
from tests.support import require

ray = require("ray")
pa = require("pyarrow")
require("ray.data")


@contextmanager
def session(num_cpus, temporary):
    """`temporary` is where the workers keep their temporary files."""
    from examples.local_ray import local_ray

    tempfile.gettempdir()  # this process keeps its own, since the paths of Ray's sockets must be short
    environment = servers.ENVIRONMENT | {"PYTHONPATH": str(ROOT), "TMPDIR": str(temporary), "OMP_NUM_THREADS": "1"}
    with (
        mock.patch.dict(os.environ, environment),
        local_ray(num_cpus, log_to_driver=False, object_store_memory=500 << 20) as context,
    ):
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        yield context


def ids(cache):
    return [record["id"] for record in cache.unshuffled()]


def unneeded(names, manifest):
    """The files, other than the manifest and the lock, that the manifest does not name."""
    parts = {f"part-{part['id']}" for part in json.loads(manifest)["parts"]}
    return sorted(n for n in names if n.partition(".")[0] not in parts and n not in ("manifest.json", "shufcache.lock"))


def litter(folder):
    return unneeded(os.listdir(folder), (folder / "manifest.json").read_bytes())


def litter_at(site):
    return unneeded(site.names(), site.client.cat(f"{site.url}/manifest.json"))


class _Call:
    def __init__(self, function, arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


ROWS_A_TASK = 20


def interrupted(tasks, function, *arguments, **task_options):
    """Rows numbered from 0. Each task calls `function(task, *arguments)` when most of its part is on the disk.

    Its rows are too large to be converted in one piece, and the call is made by unpickling the last of them.
    """

    def expand(batch):
        [task] = batch["id"].tolist()
        calls = [None] * (ROWS_A_TASK - 1) + [_Call(function, (task, *arguments))]
        numbers = range(task * ROWS_A_TASK, (task + 1) * ROWS_A_TASK)
        objects = ray.data.extensions.ArrowPythonObjectArray.from_objects(calls)
        return pa.table({"id": numbers, "bulk": [bytes([n % 256]) * 900_000 for n in numbers], "call": objects})

    return ray.data.range(tasks, override_num_blocks=tasks).map_batches(expand, batch_size=1, **task_options)


def open_parts():
    """The part files that this process is writing."""
    files = require("psutil").Process().open_files()
    return [file.path for file in files if Path(file.path).name.startswith("part-")]


def _leave_evidence(path):
    draft = path.with_name(f"draft-{os.getpid()}")
    draft.write_text(json.dumps({"pid": os.getpid(), "parts": open_parts()}))
    draft.replace(path)


def evidence(path):
    wait_until(path.exists)
    return json.loads(path.read_text())


def note_once(task, chosen, path):
    if task == chosen and not path.exists():
        _leave_evidence(path)


def die_once(task, chosen, path):
    if task == chosen and not path.exists():
        _leave_evidence(path)
        os.kill(os.getpid(), signal.SIGKILL)


def fail_once(task, chosen, path):
    if task == chosen and not path.exists():
        _leave_evidence(path)
        raise LookupError("a passing fault")


def stall(task, path, node=None):
    if node in (None, ray.get_runtime_context().get_node_id()):
        _leave_evidence(path)
        wait_until(lambda: False)
