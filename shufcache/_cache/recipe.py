"""How a cache is made: a user's source and settings, turned into what `adapt()` asks for."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from shufcache._cache.source import CacheSource
from shufcache._engine import tfdata
from shufcache._engine.calls import call_of
from shufcache._engine.context import Context, new_pass
from shufcache._engine.op import Op
from shufcache._engine.ops.roots import as_pipeline
from shufcache._storage.build import Build, open_build
from shufcache._storage.folder import Folder
from shufcache._storage.manifest import Fingerprint
from shufcache._writing import adapt, staleness
from shufcache._writing.writer import Source
from shufcache.errors import NotAdaptedError


def _signatures(last: Op) -> Iterator[str]:
    """Each call after its inputs. Where inputs are joined, sources and counts show which call belongs to which."""
    calls = list(last.calls())
    is_joined = any(call.arity > 1 for _, call in calls)
    for op, call in calls:
        if tfdata.is_dataset(source := call.arguments.get("source")):
            for count, index in tfdata.shards(source):
                yield call_of("shard", num_shards=count, index=index).signature()
        if call.arity > 2:
            yield f"{call.name}(inputs={call.arity})"
        elif call.arity:
            yield from [call.signature()] * op.traits.in_signature
        elif isinstance(op, CacheSource):
            yield call.signature("path") if last.random else "cache()"  # after unshuffled(), its seed is irrelevant
        elif op.source_info.in_signature:
            yield call.signature("patterns")
        elif is_joined:
            yield "source()"


@dataclass(frozen=True)
class Recipe:
    source: Any
    folder: Folder
    settings: staleness.Settings

    def _fingerprint(self) -> Fingerprint:
        op = as_pipeline(self.source)._op
        builds = [f"build {self._other_build(each)}" for each in op.walk() if isinstance(each, CacheSource)]
        functions = (function for _, call in op.calls() for function in call.functions())
        file_lists = [files for each, _ in op.calls() if (files := each.source_info.files)]
        return self.settings.fingerprint(self.folder, [*builds, *_signatures(op)], functions, file_lists)

    def _other_build(self, other: CacheSource) -> str:
        """A cache built from itself would never be current: each run would apply the pipeline once more."""
        if os.path.realpath(other.location.path) == os.path.realpath(self.folder.path):
            raise ValueError(
                f"This source reads the cache {self.folder}, so it cannot be stored there. Choose another path."
            )
        return other.reader.build.manifest.build

    def find(self) -> Build:
        """The complete and current build that the folder holds already."""
        build = open_build(self.folder)
        if build is None:
            reason = (
                "an adapt() began there but has not finished" if self.folder.is_begun() else "nothing is stored yet"
            )
        elif stale := staleness.why_stale(build.manifest.origin, self._fingerprint()):
            reason = f"it is stale, since {stale}"
        else:
            return build
        raise NotAdaptedError(f"The cache {self.folder} cannot be read: {reason}. Call adapt() first.")

    def adapt(self, force: bool, progress: bool | None) -> Build:
        with new_pass(0) as context:
            source = partial(self._open, context)
            return adapt.ensure(self.folder, self.settings, self._fingerprint, source, force, progress)

    def _open(self, context: Context) -> Source:
        pipeline = as_pipeline(self.source)
        op = pipeline._op
        if op.endless:
            raise ValueError("This source is endless, so adapt() would never return. Move repeat() after cache().")
        if op.random:
            warnings.warn(
                "This source shuffles or has a seeded map(). The cache stores one epoch of it, so that randomness "
                "is frozen. Move it after cache() to have it change each epoch.",
                stacklevel=7,
            )
        if all(counter.fixed for counter in pipeline._counters):
            context = context._replace(epoch=max(counter.indexed for counter in pipeline._counters))
        return Source(partial(op.items, context), op.resumable, *op.progress_total)
