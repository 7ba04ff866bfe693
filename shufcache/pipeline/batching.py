"""Making batches, and taking them apart."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice, pairwise, repeat, starmap
from typing import Any

import numpy as np

from shufcache import kinds
from shufcache._native.types import Ints
from shufcache.collate import ROOT, collate
from shufcache.padding import Padding
from shufcache.pipeline.ops import Block, Blocks, Branch, Indexed, Length, Numbers, Op, When, ceil_div, each
from shufcache.pipeline.positions import LIMIT, spaced
from shufcache.pipeline.roots import refuse_misleading

Collate = Callable[[list[Any]], Any]

_ROUTED_TOGETHER = 4096


def groups(length: Length | None, size: int, drop_remainder: bool) -> Length | None:
    return None if length is None else ceil_div(length - (size - 1) * drop_remainder, size)


@dataclass(frozen=True, eq=False)
class Batch(Indexed):
    parent: Indexed
    size: int
    drop_remainder: bool
    padding: Padding | None
    collate: Collate | None

    @property
    def length(self) -> Length:
        return groups(self.parent.length, self.size, self.drop_remainder)

    def _runs(self, blocks: Blocks) -> Iterator[tuple[Block, list[slice]]]:
        """The members of several batches at once, since each call has its cost, and the rows of each batch."""
        size, length = self.size, self.parent.length
        together = max(1, _ROUTED_TOGETHER // size)
        for positions, rounds in blocks:
            for first in range(0, len(positions), together):
                lasts = spaced(positions[first : first + together], size, size - 1)
                starts = lasts - (size - 1)
                counts = np.minimum(lasts + 1, min(length, LIMIT)) - starts
                stops = np.cumsum(counts)
                members = np.arange(stops[-1]) + np.repeat(starts + counts - stops, counts)
                inner = rounds if isinstance(rounds, int) else np.repeat(rounds[first : first + together], counts)
                yield Block(members, inner), list(starmap(slice, pairwise([0, *stops.tolist()])))

    def _members(self, blocks: Blocks) -> Blocks:
        for (members, rounds), batches in self._runs(blocks):
            for rows in batches:
                yield Block(members[rows], rounds if isinstance(rounds, int) else rounds.item(rows.start))

    def _routes(self, blocks: Blocks, when: When) -> Iterator[tuple[Numbers, Ints]]:
        """Where each batch's members are stored."""
        for run, batches in self._runs(blocks):
            owners, numbers = self.parent.route(*run, when)
            for rows in batches:
                yield owners if isinstance(owners, int) else owners[rows], numbers[rows]

    def records(self, blocks: Blocks, when: When) -> Iterator[Any]:
        if self.collate is None and (leaves := self.parent.leaves):
            return leaves[0].mixed_batches(leaves, self._routes(blocks, when), when, self.padding)
        if self.collate is None:
            return self.parent.batches(self._members(blocks), when, self.padding)
        blocks = Branch(blocks)
        lists = self.parent.lists(self._members(blocks.fork()), when)
        return (_collated(self.collate, records, at) for (at, _), records in zip(each(blocks), lists, strict=True))


@dataclass(frozen=True, eq=False)
class BatchStream(Op):
    parent: Op
    size: int
    drop_remainder: bool
    padding: Padding | None
    collate: Collate | None

    @property
    def cardinality(self) -> Length | None:
        return groups(self.parent.cardinality, self.size, self.drop_remainder)

    def elements(self, when: When) -> Iterator[Any]:
        elements = self.parent.elements(when)
        for at in count():
            records = list(islice(elements, self.size))
            if len(records) < (self.size if self.drop_remainder else 1):
                return
            yield collate(records, self.padding) if self.collate is None else _collated(self.collate, records, at)


def _collated(fn: Collate, records: list[Any], position: int) -> Any:
    try:
        return fn(records)
    except Exception as error:
        error.add_note(f"shufcache: raised by collate at batch {position}.")
        raise


def uncollate(batch: Any) -> list[Any]:
    """A batch's records: each array or list is split along its first axis."""
    sizes: dict[str, int] = {}
    rows = _rows(batch, ROOT, sizes)
    if len(set(sizes.values())) != 1:
        found = ", ".join(f"{field} has {size}" for field, size in sizes.items()) or "it has none"
        raise ValueError(f"Cannot unbatch {ROOT}: its fields need the same number of rows, but {found}.")
    return list(rows)


def _rows(batch: Any, field: str, sizes: dict[str, int]) -> Iterable[Any]:
    """Notes each leaf's number of rows in `sizes`. Nesting with no leaf in it gives as many rows as are asked for."""

    def members(keys: Iterable[Any], values: Iterable[Any], spelling: str) -> Iterable[tuple[Any, ...]]:
        pairs = zip(keys, values, strict=True)
        columns = [_rows(value, spelling.format(field, key), sizes) for key, value in pairs]
        return zip(*columns, strict=False) if columns else repeat(())

    cls = type(batch)
    if isinstance(batch, Mapping):
        keys = list(batch)
        return (dict(zip(keys, row, strict=True)) for row in members(keys, batch.values(), "{}[{!r}]"))
    if cls is tuple:
        return members(range(len(batch)), batch, "{}[{!r}]")
    if kinds.is_named_tuple(cls) or kinds.is_dataclass(cls):
        fields = kinds.field_names(cls)
        extras = kinds.extra_names(batch, fields)
        rows = members(fields + extras, kinds.take_apart(batch, fields, extras), "{}.{}")
        return (kinds.assemble(cls, fields, extras, row) for row in rows)
    if not isinstance(batch, list) and len(getattr(batch, "shape", ())) == 0:
        raise TypeError(f"Cannot unbatch {field}: it is a single {cls.__name__}, not an array or a list.")
    if cls is not list and cls is not np.ndarray:
        refuse_misleading(batch)  # a table has a shape too
    leaves = list(batch)
    sizes[field] = len(leaves)
    return leaves
