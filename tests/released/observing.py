"""What can be seen of a pipeline from outside. Public names only, so that this runs on any release.

Each function takes an expression, runs in the folder that `inputs.write_files` filled, and gives a JSON value.
"""

import hashlib
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from itertools import count, islice
from pathlib import Path
from unittest import mock

import shufcache as sc
from tests.released.inputs import CACHES, draw, evaluate, plain

MOST_ELEMENTS = 64


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def first(elements, most=MOST_ELEMENTS):
    with closing(iter(elements)) as iterator:
        return plain(list(islice(iterator, most)))


def order(expression):
    """Two passes, and for a Dataset its length and both ends of a later epoch."""
    data = evaluate(expression)
    seen = {"passes": [first(data), first(data)]}
    if isinstance(data, sc.Dataset):
        data.set_epoch(5)
        seen |= {"length": len(data), "ends": plain([data[0], data[-1]]) if data else []}
    return seen


def map_seeds(expression):
    """The first draw of the generator that a seeded map gets for each element."""
    return first(evaluate(expression).map(draw, seed=9).epoch(2), 32)


def text(expression):
    """Grain keeps a source's `repr` in its checkpoints."""
    return repr(evaluate(expression)).replace(repr(os.getcwd() + os.sep)[1:-1], "")


def state(expression):
    """The state after two elements of epoch 1, and what follows it."""
    data = evaluate(expression)
    data.set_epoch(1)
    with closing(iter(data)) as iterator:
        list(islice(iterator, 2))
        saved = iterator.state_dict()
    return {"saved": saved, "rest": resumed(expression, saved)}


def resumed(expression, saved):
    iterator = iter(evaluate(expression))
    iterator.load_state_dict(saved)
    return first(iterator, 8)


@contextmanager
def _output():
    """The folder "out", for a cache that need not survive a power cut."""
    try:
        with mock.patch.object(os, "fsync", lambda descriptor: None):
            yield Path("out")
    finally:
        shutil.rmtree("out", ignore_errors=True)


def _document(path):
    """A manifest or checkpoint, with the names of the input caches in place of their random build ids."""
    content = path.read_text()
    for name in CACHES:
        content = content.replace(json.loads(Path(name, "manifest.json").read_text())["build"], f"<{name}>")
    return json.loads(content)


def signature(expression):
    """What a cache of the pipeline notes of its source. If this differed, the cache would be stale."""
    with _output() as out:
        sc.cache(evaluate(expression), out).adapt(progress=False).close()
        origin = _document(out / "manifest.json")["origin"]
    return {name: origin[name] for name in ("steps", "files", "listed") if origin[name]}


def checkpoint(expression):
    """Where a build that fails at its sixth record says that the source stood, if the source can go on from there."""
    calls = count()
    with _output() as out:
        with suppress(ZeroDivisionError):
            sc.cache(evaluate(expression).map(lambda _: 1 // (next(calls) - 5)), out).adapt(progress=False).close()
        if not (file := out / "shufcache.checkpoint").exists():
            return "none"
        return {name: _document(file)[name] for name in ("count", "progress")}


def origin(call):
    """All that a call which builds the cache "out" notes of its source, its key, its files and its code."""
    with _output() as out:
        evaluate(call)
        return _document(out / "manifest.json")["origin"]


@contextmanager
def _as_rank(rank, ranks):
    answers = {"is_initialized": lambda: True, "get_rank": lambda: rank, "get_world_size": lambda: ranks}
    with mock.patch.multiple("torch.distributed", **answers):
        yield


def loader(expression):
    """A torch loader's passes and state on one of three ranks, and what follows that state on one of two."""
    batches, again = evaluate(expression), evaluate(expression)
    with _as_rank(1, 3):
        seen = {"passes": [first(batches), first(batches, 1)], "saved": batches.state_dict()}
    with _as_rank(1, 2), suppress(ValueError):  # a Stream resumes only on as many ranks
        again.load_state_dict(seen["saved"])
        seen["rest"] = first(again)
    return seen


def parameters(name):
    """The name, kind and default of each parameter of a public function, or the public bases of a class."""
    module, _, attribute = name.partition(":")
    value = import_module(module)
    for each in attribute.split("."):
        value = getattr(value, each)
    if inspect.isclass(value):
        return [base.__name__ for base in value.__mro__ if base.__module__ == "builtins" or base.__name__ in sc.__all__]
    found = inspect.signature(value).parameters.values() if callable(value) else ()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in found]


def flags(command):
    """The options of a command, and the choices that they have."""
    shown = subprocess.run([sys.executable, "-m", "shufcache", *command.split(), "--help"], capture_output=True).stdout
    lines = re.findall(r"^  (-.*?)(?:  |\r?$)", shown.decode(), re.MULTILINE)
    return sorted({word for line in lines for word in re.findall(r"-[\w-]+|(?<=[\[|])[a-z_]+", line)})


OF_A_PIPELINE = [order, map_seeds, text, state, signature, checkpoint]
