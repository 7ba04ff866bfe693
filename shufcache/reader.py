"""Where a store and a codec meet: the operation that reads one build's records."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from shufcache._native import kernel
from shufcache._native.types import BUFFER, PART, Buffers, Ints
from shufcache.build import Build, open_build
from shufcache.codec.batcher import Batcher
from shufcache.codec.decoder import Decoder
from shufcache.collate import collate
from shufcache.errors import CacheChangedError, CorruptCacheError
from shufcache.folder import MANIFEST, Folder
from shufcache.padding import Padding
from shufcache.pipeline.ops import Blocks, Leaf, Numbers, When

_FETCH_BYTES = 4 << 20  # what fetching decompresses at one time, when records go one by one


class Reader:
    def __init__(self, build: Build) -> None:
        self.build, self.store = build, build.store
        self.part_tables = [part.layouts for part in build.manifest.parts]
        raw_size = sum(part.raw_size for part in build.manifest.parts)
        self._fetch_records = max(1, _FETCH_BYTES * self.store.count // max(raw_size, 1))

    @cached_property
    def decoder(self) -> Decoder:
        try:
            return Decoder(self.part_tables)
        except CorruptCacheError:
            raise CorruptCacheError(
                f"{str(self.store.folder / MANIFEST)!r} is damaged: it has a layout that is not valid. "
                "Restore it from a copy, or rebuild with adapt(force=True)."
            ) from None

    def one(self, number: int) -> Any:
        records = kernel.decode(self.decoder.plan, *self.store.fetch(number), 0)
        return records[0] if records else self._carefully(number)

    def _carefully(self, number: int) -> Any:
        """A record that the kernel stopped at: one that carries its own layout, or one that cannot be read."""
        decoder = self.decoder
        try:
            return decoder.record(*self.store.body(number))
        except CorruptCacheError as error:
            raise self.store.damage(number, error) from None
        except Exception as error:
            error.add_note(f"shufcache: raised while reading record {number} of {str(self.store.folder)!r}.")
            raise

    def runs(self, numbers: Ints) -> Iterator[list[Any]]:
        """These records, in lists that are short where records are large."""
        for first in range(0, len(numbers), self._fetch_records):
            buffers, spans = self.store.fetch(numbers[first : first + self._fetch_records])
            row = 0
            while row < len(spans):
                run = kernel.decode(self.decoder.plan, buffers, spans, row) or [
                    self._carefully(int(numbers[first + row]))
                ]
                row += len(run)
                yield run

    def batch(self, numbers: Ints, batcher: Batcher | None, padding: Padding | None) -> Any:
        batch = batcher(*self.store.fetch(numbers)) if batcher else None
        return collate(list(chain.from_iterable(self.runs(numbers))), padding) if batch is None else batch


class Stored(Leaf):
    """The records of one build, in stored order. It opens the build on first use, and never another."""

    def __init__(self, folder: Folder, find: Callable[[], Build]) -> None:
        self.folder, self._find = folder, find
        self._reader: Reader | None = None
        self._closed = False

    @property
    def reader(self) -> Reader:
        return self._reader or self.bind(None)

    @property
    def is_bound(self) -> bool:
        return self._reader is not None

    def require_open(self) -> None:
        if self._closed:
            raise ValueError(f"The cache {self.folder} is closed. Open it again with cache() or load().")

    def bind(self, build: Build | None) -> Reader:
        self.require_open()
        reader = self._reader = Reader(build or self._find())
        return reader

    def close(self) -> None:
        """Files are unmapped when the last read that is under way lets go of them."""
        self._closed, self._reader = True, None

    def __reduce__(self) -> tuple[Any, ...]:
        return Stored, (self.folder, partial(_reopen, self.folder, self.reader.build.manifest.build))

    @property
    def length(self) -> int:
        return self.reader.store.count

    def at(self, position: int, round_: int, when: When) -> Any:
        return self.reader.one(position)

    def records(self, blocks: Blocks, when: When) -> Iterator[Any]:
        return chain.from_iterable(run for block in blocks for run in self.reader.runs(block.positions))

    def batches(self, blocks: Blocks, when: When, padding: Padding | None) -> Iterator[Any]:
        return self._batches((block.positions for block in blocks), padding)

    def _batches(self, members: Iterator[Ints], padding: Padding | None) -> Iterator[Any]:
        batcher = self.reader.decoder.batcher(padding)
        for numbers in members:
            yield self.reader.batch(numbers, batcher, padding)

    @classmethod
    def mixed_batches(
        cls, leaves: Sequence["Stored"], routes: Iterator[tuple[Numbers, Ints]], when: When, padding: Padding | None
    ) -> Iterator[Any]:
        """Decodes as if the parts of all these builds were one build's."""
        if len(leaves) == 1:
            yield from leaves[0]._batches((numbers for _, numbers in routes), padding)
            return
        tables = [leaf.reader.part_tables for leaf in leaves]
        first_parts = list(accumulate(map(len, tables), initial=0))
        batcher = Decoder(list(chain.from_iterable(tables))).batcher(padding)
        for owners, numbers in routes:
            buffers: Buffers = ()
            spans = np.empty((len(numbers), 5), np.int64)
            for owner in np.flatnonzero(np.bincount(owners)).tolist():
                rows = np.flatnonzero(owners == owner)
                own_buffers, own = leaves[owner].reader.store.fetch(numbers[rows])
                own[:, BUFFER] += len(buffers)
                own[:, PART] += first_parts[owner]
                buffers, spans[rows] = buffers + own_buffers, own
            if batcher is None or (batch := batcher(buffers, spans)) is None:
                places = zip(owners.tolist(), numbers.tolist(), strict=True)
                batch = collate([leaves[owner].reader.one(number) for owner, number in places], padding)
            yield batch


def _reopen(folder: Folder, build_id: str) -> Build:
    build = open_build(folder)
    if build is None or build.manifest.build != build_id:
        raise CacheChangedError(
            f"The cache {folder} was {'rebuilt' if build else 'removed'} after this pipeline opened it. "
            "Open it again with cache() or load()."
        )
    return build
