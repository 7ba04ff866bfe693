"""Real processes for tests, and a look at a folder that shows any change in it."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PATIENCE = 120  # seconds; only a failing test waits this long
_PRELUDE = "import json, os, signal, sys, time\nimport shufcache as sc\n"

late_threads = pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="it starts no thread by then")


@contextmanager
def started(code, *arguments, **options):
    """Runs `code` in a new interpreter, with pipes on its three streams. It is ended on the way out."""
    command = [sys.executable, "-u", "-c", _PRELUDE + textwrap.dedent(code), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def answer(process):
    """The JSON value that a process prints last, once it has ended well."""
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0 and output, errors
    return json.loads(output.splitlines()[-1])


def run(code, *arguments, **options):
    with started(code, *arguments, **options) as process:
        return answer(process)


def after_the_main_thread(expression, *arguments):
    """The value of an expression on a thread that has outlived the main one. Needs `late_threads`."""
    code = f"""
        import threading
        threading.Thread(target=lambda: threading.main_thread().join() or print(json.dumps({expression}))).start()
    """
    return run(code, *arguments)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def snapshot(folder):
    """The name, time and content of everything under a folder."""
    return {
        os.path.relpath(path, folder): (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in sorted(folder.rglob("*"))
    }
