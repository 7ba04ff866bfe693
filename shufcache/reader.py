"""Where a store and a codec meet: the operation that reads one build's records."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from shufcache._native import kernel
from shufcache._native.types import PART, Buffers, Ints
from shufcache.build import Build, Home, open_build
from shufcache.codec.decoder import Decoder
from shufcache.codec.rebuilding import Rebuilder
from shufcache.collate import collate
from shufcache.errors import CacheChangedError, CorruptCacheError
from shufcache.folder import MANIFEST
from shufcache.padding import Padding
from shufcache.pipeline.ops import Blocks, Leaf, Numbers, When
from shufcache.stores.base import Wanted
from shufcache.stores.joined import JoinedStore


class Reader:
    def __init__(self, build: Build, rebuilder: type[Rebuilder] = Rebuilder) -> None:
        self.build, self.store, self._rebuilder = build, build.store, rebuilder
        self.part_tables = [part.layouts for part in build.manifest.parts]

    @cached_property
    def decoder(self) -> Decoder:
        try:
            return Decoder(self.part_tables, self._rebuilder)
        except CorruptCacheError:
            raise CorruptCacheError(
                f"{self.store.where(MANIFEST)} is damaged: it has a layout that is not valid. "
                "Restore it from a copy, or rebuild with adapt(force=True)."
            ) from None

    def one(self, number: int) -> Any:
        return self.decoded(number, *self.store.fetch(number))

    def decoded(self, number: int, buffers: Buffers, span: Ints) -> Any:
        records = kernel.decode(self.decoder.plan, buffers, span, 0)
        return records[0] if records else self._carefully(number, buffers, span)

    def _carefully(self, number: int, buffers: Buffers, span: Ints) -> Any:
        """A record that the kernel stopped at: one that carries its own layout, or one that cannot be read."""
        decoder = self.decoder
        if kernel.damaged(buffers, span)[0]:
            raise self.store.damage(number, "its checksum does not match")
        buffer, offset, length, _, part = span[0].tolist()
        try:
            return decoder.record(buffers[buffer][offset : offset + length].tobytes(), part)
        except CorruptCacheError as error:
            raise self.store.damage(number, error) from None
        except Exception as error:
            error.add_note(f"shufcache: raised while reading record {number} of {self.store.where()}.")
            raise

    def runs(self, numbers: Ints, buffers: Buffers, spans: Ints) -> Iterator[list[Any]]:
        row = 0
        while row < len(spans):
            run = kernel.decode(self.decoder.plan, buffers, spans, row)
            run = run or [self._carefully(int(numbers[row]), buffers, spans[row : row + 1])]
            row += len(run)
            yield run


class Stored(Leaf):
    """The records of one build, in stored order. It opens the build on first use, and never another."""

    def __init__(self, home: Home, find: Callable[[], Build], budget: int | None) -> None:
        self.home, self._find, self.budget = home, find, budget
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
            raise ValueError(f"The cache {self.home} is closed. Open it again with cache() or load().")

    def bind(self, build: Build | None, rebuilder: type[Rebuilder] = Rebuilder) -> Reader:
        self.require_open()
        reader = self._reader = Reader(build or self._find(), rebuilder)
        return reader

    def close(self) -> None:
        """Files are unmapped when the last read that is under way lets go of them."""
        self._closed, self._reader = True, None

    def __reduce__(self) -> tuple[Any, ...]:
        return Stored, (self.home, partial(_reopen, self.home, self.reader.build.manifest.build), self.budget)

    @property
    def length(self) -> int:
        return self.reader.store.count

    def at(self, position: int, round_: int, when: When) -> Any:
        return self.reader.one(position)

    def getter(self, when: When) -> Callable[[int], Any]:
        return lambda number: (self._reader or self.reader).one(number)

    def records(self, blocks: Blocks, when: When) -> Iterator[Any]:
        return chain.from_iterable(self.runs(blocks, when))

    def runs(self, blocks: Blocks, when: When) -> Iterator[list[Any]]:
        """The same records in lists, which are short where records are large."""
        wanted = ((block.positions, True) for block in blocks)
        for fetched in when.own(self.reader.store.stream(wanted, self.budget)):
            yield from self.reader.runs(*fetched)

    def batches(self, blocks: Blocks, when: When, padding: Padding | None) -> Iterator[Any]:
        return self._batches(((block.positions, False) for block in blocks), when, padding)

    def _batches(self, wanted: Iterator[Wanted], when: When, padding: Padding | None) -> Iterator[Any]:
        batcher = self.reader.decoder.batcher(padding)
        for numbers, buffers, spans in when.own(self.reader.store.stream(wanted, self.budget)):
            self.require_open()
            if batcher is None or (batch := batcher(buffers, spans)) is None:
                batch = collate(list(chain.from_iterable(self.reader.runs(numbers, buffers, spans))), padding)
            yield batch

    @classmethod
    def mixed_batches(
        cls, leaves: Sequence["Stored"], routes: Iterator[tuple[Numbers, Ints]], when: When, padding: Padding | None
    ) -> Iterator[Any]:
        """Reads and decodes as if the parts of all these builds were one build's."""
        distinct = list(dict.fromkeys(leaves))
        if len(distinct) == 1:
            return leaves[0]._batches(((numbers, False) for _, numbers in routes), when, padding)
        firsts = dict(zip(distinct, accumulate((leaf.length for leaf in distinct), initial=0), strict=False))
        shifts = np.array([firsts[leaf] for leaf in leaves])
        return _joined_batches(firsts, ((numbers + shifts[owners], False) for owners, numbers in routes), when, padding)


def _joined_batches(
    firsts: dict[Stored, int], wanted: Iterator[Wanted], when: When, padding: Padding | None
) -> Iterator[Any]:
    leaves, starts = list(firsts), np.array(list(firsts.values()))
    first_parts = np.cumsum([0, *(len(leaf.reader.part_tables) for leaf in leaves)])
    batcher = Decoder([table for leaf in leaves for table in leaf.reader.part_tables]).batcher(padding)
    store = JoinedStore([leaf.reader.store for leaf in leaves])
    budget = min((leaf.budget for leaf in leaves if leaf.budget), default=None)
    for numbers, buffers, spans in when.own(store.stream(wanted, budget)):
        for leaf in leaves:
            leaf.require_open()
        if batcher is None or (batch := batcher(buffers, spans)) is None:
            owners = starts.searchsorted(numbers, "right") - 1
            numbers = numbers - starts[owners]
            spans[:, PART] -= first_parts[owners]
            records = [
                leaves[owner].reader.decoded(int(numbers[row]), buffers, spans[row : row + 1])
                for row, owner in enumerate(owners.tolist())
            ]
            batch = collate(records, padding)
        yield batch


def _reopen(home: Home, build_id: str) -> Build:
    build = open_build(home)
    if build is None or build.manifest.build != build_id:
        raise CacheChangedError(
            f"The cache {home} was {'rebuilt' if build else 'removed'} after this pipeline opened it. "
            "Open it again with cache() or load()."
        )
    return build
