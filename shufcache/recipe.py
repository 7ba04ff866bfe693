"""How a cache is made: a user's source and settings, turned into the job that `adapt/` runs."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shufcache.adapt import staleness
from shufcache.adapt.ensure import Job, ensure
from shufcache.adapt.writing import Source
from shufcache.build import Build, open_build
from shufcache.errors import NotAdaptedError
from shufcache.folder import Folder
from shufcache.manifest import Origin
from shufcache.pipeline import roots, tfdata
from shufcache.pipeline.base import Pipeline
from shufcache.pipeline.factories import from_iterable, from_sequence
from shufcache.pipeline.ops import Op, Running, When
from shufcache.pipeline.steps import step
from shufcache.pipeline.stream import Stream
from shufcache.reader import Stored


def as_stream(source: Any) -> Stream:
    if isinstance(source, Stream):
        return source
    return from_sequence(source) if roots.is_sequence(source) else from_iterable(source)


def _caches_read(op: Op) -> Iterator[Stored]:
    """Asks the operations, not the Caches: a view keeps its build when the Cache that it came from is rebuilt."""
    if isinstance(op, Stored):
        yield op
    for parent in op.inputs:
        yield from _caches_read(parent)


def _outlines(lineage: list[Pipeline], random: bool) -> Iterator[str]:
    """Each step after its inputs. Where inputs are joined, sources and counts show which step belongs to which."""
    joined = any(len(stream._inputs) > 1 for stream in lineage)
    for stream in lineage:
        if tfdata.is_dataset(source := stream._step.arguments.get("source")):
            yield from (
                step("shard", num_shards=count, index=index).outline() for count, index in tfdata.shards(source)
            )
        if len(stream._inputs) > 2:
            yield f"{stream._step.name}(inputs={len(stream._inputs)})"
        elif outline := stream._outline():
            # Beneath unshuffled(), a cache's order has no say in the records.
            yield "cache()" if stream._step.name == "cache" and not random else outline
        elif joined and not stream._inputs:
            yield "source()"


@dataclass(frozen=True)
class Recipe:
    source: Any
    folder: Folder
    backend: str
    compression: str | None
    demand: staleness.Demand

    def _origin(self) -> Origin:
        source = as_stream(self.source)
        lineage = list(source._lineage())
        steps = [f"build {self._other_build(stored)}" for stored in _caches_read(source._op)]
        steps += _outlines(lineage, source._op.random)
        makers = (maker for stream in lineage for maker in stream._step.makers())
        file_lists = [stream._op.files for stream in lineage if not stream._inputs and stream._op.files]
        return self.demand.origin(self.folder, steps, makers, file_lists)

    def _other_build(self, stored: Stored) -> str:
        """A cache built from itself would never be current: each run would apply the pipeline once more."""
        if os.path.realpath(stored.home.path) == os.path.realpath(self.folder.path):
            raise ValueError(
                f"This source reads the cache {self.folder}, so it cannot be stored there. Choose another path."
            )
        return stored.reader.build.manifest.build

    def find(self) -> Build:
        """The complete and current build that the folder holds already."""
        build = open_build(self.folder)
        if build is None:
            reason = (
                "an adapt() began there but has not finished" if self.folder.is_begun() else "nothing is stored yet"
            )
        elif stale := staleness.why_stale(build.manifest.origin, self._origin()):
            reason = f"it is stale, since {stale}"
        else:
            return build
        raise NotAdaptedError(f"The cache {self.folder} cannot be read: {reason}. Call adapt() first.")

    def adapt(self, force: bool, progress: bool | None) -> Build:
        running = Running()
        try:
            job = Job(self.folder, self.backend, self.compression, self._origin, lambda: self._open(running))
            return ensure(job, force, progress)
        finally:
            running.close()

    def _open(self, running: Running) -> Source:
        stream = as_stream(self.source)
        op = stream._op
        if op.endless:
            raise ValueError("This source is endless, so adapt() would never return. Move repeat() after cache().")
        if op.random:
            warnings.warn(
                "This source shuffles or has a seeded map(). The cache stores one epoch of it, so that randomness "
                "is frozen. Move it after cache() to have it change each epoch.",
                stacklevel=6,
            )
        fixed = [clock.indexed for clock in stream._clocks if clock.fixed]
        when = When(max(fixed) if len(fixed) == len(stream._clocks) else 0, 0, running)
        return Source(lambda mark: op.tracked(when, mark), op.seekable, op.source_length, op.source_unit)
