"""The operation that reads one build's records from a store, and decodes them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from shufcache._engine.calls import Call
from shufcache._engine.context import Context
from shufcache._engine.indices import Blocks, Numbers
from shufcache._engine.op import Getter, StoredSource
from shufcache._native import kernel
from shufcache._native.types import PART, Buffers, Ints
from shufcache._records.codec.decoder import Decoder
from shufcache._records.codec.rebuilding import Rebuilder
from shufcache._records.collate import collate
from shufcache._records.padding import Padding
from shufcache._storage.base import ReadRequest
from shufcache._storage.build import Build, Location, open_build
from shufcache._storage.folder import MANIFEST
from shufcache._storage.joined import JoinedStore
from shufcache.errors import CacheChangedError, CorruptCacheError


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
        return records[0] if records else self._decode_slowly(number, buffers, span)

    def _decode_slowly(self, number: int, buffers: Buffers, span: Ints) -> Any:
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
            run = run or [self._decode_slowly(int(numbers[row]), buffers, spans[row : row + 1])]
            row += len(run)
            yield run


class CacheSource(StoredSource):
    """The records of one build, in stored order. It opens the build on first use, and never another."""

    def __init__(self, location: Location, find: Callable[[], Build], budget: int | None, call: Call) -> None:
        super().__init__(call=call)
        self.location, self._find, self.budget = location, find, budget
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
            raise ValueError(f"The cache {self.location} is closed. Open it again with cache() or load().")

    def bind(self, build: Build | None, rebuilder: type[Rebuilder] = Rebuilder) -> Reader:
        self.require_open()
        reader = self._reader = Reader(build or self._find(), rebuilder)
        return reader

    def close(self) -> None:
        """Files are unmapped when the last read that is under way lets go of them."""
        self._closed, self._reader = True, None

    def __reduce__(self) -> tuple[Any, ...]:
        find = partial(_reopen, self.location, self.reader.build.manifest.build)
        return CacheSource, (self.location, find, self.budget, self.call)

    @property
    def length(self) -> int:
        return self.reader.store.count

    def getter(self, context: Context) -> Getter:
        return lambda number, _: (self._reader or self.reader).one(number)

    def read(self, blocks: Blocks, context: Context) -> Iterator[Any]:
        return chain.from_iterable(self.runs(blocks, context))

    def runs(self, blocks: Blocks, context: Context) -> Iterator[list[Any]]:
        """The same records in lists, which are short where records are large."""
        wanted = ((block.indices, True) for block in blocks)
        for fetched in context.own(self.reader.store.stream(wanted, self.budget)):
            yield from self.reader.runs(*fetched)

    def batches(self, blocks: Blocks, context: Context, padding: Padding | None) -> Iterator[Any]:
        return self._batches(((block.indices, False) for block in blocks), context, padding)

    def _batches(self, wanted: Iterator[ReadRequest], context: Context, padding: Padding | None) -> Iterator[Any]:
        batcher = self.reader.decoder.batcher(padding)
        for numbers, buffers, spans in context.own(self.reader.store.stream(wanted, self.budget)):
            self.require_open()
            if batcher is None or (batch := batcher(buffers, spans)) is None:
                batch = collate(list(chain.from_iterable(self.reader.runs(numbers, buffers, spans))), padding)
            yield batch

    @classmethod
    def routed_batches(
        cls,
        stores: Sequence["CacheSource"],
        routes: Iterator[tuple[Numbers, Ints]],
        context: Context,
        padding: Padding | None,
    ) -> Iterator[Any]:
        """Reads and decodes as if the parts of all these builds were one build's."""
        distinct = list(dict.fromkeys(stores))
        if len(distinct) == 1:
            return stores[0]._batches(((numbers, False) for _, numbers in routes), context, padding)
        firsts = dict(zip(distinct, accumulate((each.length for each in distinct), initial=0), strict=False))
        shifts = np.array([firsts[each] for each in stores])
        return _joined_batches(
            firsts, ((numbers + shifts[owners], False) for owners, numbers in routes), context, padding
        )


def _joined_batches(
    firsts: dict[CacheSource, int], wanted: Iterator[ReadRequest], context: Context, padding: Padding | None
) -> Iterator[Any]:
    stores, starts = list(firsts), np.array(list(firsts.values()))
    first_parts = np.cumsum([0, *(len(each.reader.part_tables) for each in stores)])
    batcher = Decoder([table for each in stores for table in each.reader.part_tables]).batcher(padding)
    store = JoinedStore([each.reader.store for each in stores])
    budget = min((each.budget for each in stores if each.budget), default=None)
    for numbers, buffers, spans in context.own(store.stream(wanted, budget)):
        for each in stores:
            each.require_open()
        if batcher is None or (batch := batcher(buffers, spans)) is None:
            owners = starts.searchsorted(numbers, "right") - 1
            numbers = numbers - starts[owners]
            spans[:, PART] -= first_parts[owners]
            records = [
                stores[owner].reader.decoded(int(numbers[row]), buffers, spans[row : row + 1])
                for row, owner in enumerate(owners.tolist())
            ]
            batch = collate(records, padding)
        yield batch


def _reopen(location: Location, build_id: str) -> Build:
    build = open_build(location)
    if build is None or build.manifest.build != build_id:
        raise CacheChangedError(
            f"The cache {location} was {'rebuilt' if build else 'removed'} after this pipeline opened it. "
            "Open it again with cache() or load()."
        )
    return build
