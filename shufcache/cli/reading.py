"""A cache's records without their classes, which a command cannot import."""

from collections.abc import Iterator

import numpy as np

from shufcache.adapt.progress import progress_bar
from shufcache.build import Build
from shufcache.cache import load
from shufcache.codec.plain import PlainRebuilder
from shufcache.folder import Folder
from shufcache.pipeline.ops import Block, When
from shufcache.pipeline.steps import step
from shufcache.pipeline.stream import Dataset
from shufcache.reader import Stored
from shufcache.stores.local import Store
from shufcache.stores.remote import RemoteStore

_FIRST_BLOCK, _LARGEST_BLOCK = 16, 8192


def find(cache: str) -> Build:
    return load(cache)._stored.reader.build


def damaged(build: Build) -> Iterator[int]:
    """What `Cache.verify` lists, part by part so that there is progress to show."""
    home, parts = build.home, build.manifest.parts
    stores = [Store(home.path, [part]) if isinstance(home, Folder) else RemoteStore(home, [part]) for part in parts]
    first = done = 0
    with progress_bar(None, "verify", "B", build.store.size) as show:
        for store in stores:
            yield from (first + number for number in store.damaged())
            first += store.count
            show(done := done + store.size)


class Epoch:
    """One epoch of a build, in the order that `load` gives it. With no seed, in stored order."""

    def __init__(self, build: Build, seed: int | None, epoch: int = 0, budget: int | None = None) -> None:
        self._stored = Stored(build.home, lambda: build, budget)
        self.reader = self._stored.bind(build, PlainRebuilder)
        stored = Dataset(self._stored, step("cache"))
        self.records = stored if seed is None else stored.shuffle(seed=seed).epoch(epoch)

    def runs(self, count: int) -> Iterator[list[object]]:
        """The first `count` records in short lists, which spares a call for each record."""
        return self._stored.runs(self._blocks(count), When(0))

    def _blocks(self, count: int) -> Iterator[Block]:
        start, size = 0, _FIRST_BLOCK
        while start < count:
            positions = np.arange(start, min(start + size, count), dtype=np.int64)
            yield Block(self.records._op.route(positions, 0, When(0))[1], 0)
            start, size = start + size, min(2 * size, _LARGEST_BLOCK)
