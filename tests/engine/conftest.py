import threading

import pytest

import shufcache as sc
from tests.engine.model import LENGTHS


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    """The paths of caches of consecutive numbers, by length and first number."""
    root = tmp_path_factory.mktemp("numbers")
    paths = {length: {first: root / f"{length}-{first}" for first in (0, 5000)} for length in LENGTHS}
    for length, by_first in paths.items():
        for first, path in by_first.items():
            sc.cache(range(first, first + length), path, backend="lmdb" if first else "flat").adapt().close()
    return paths


@pytest.fixture(params=["cache", "sequence"])
def data(request, caches):
    """The numbers below 61, shuffled with seed 0."""
    return sc.load(caches[61][0]) if request.param == "cache" else sc.from_sequence(range(61)).shuffle()


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    yield
    ours = ("shufcache-map", "shufcache-prefetch", "shufcache-interleave")
    assert [thread.name for thread in threading.enumerate() if thread.name.startswith(ours)] == []
