"""Making batches, and taking them apart."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from shufcache import kinds
from shufcache.collate import ROOT, collate
from shufcache.padding import Padding
from shufcache.pipeline.ops import Block, Blocks, Indexed, Length, Op, When, ceil_div, each

Collate = Callable[[list[Any]], Any]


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

    def _members(self, blocks: Blocks) -> Blocks:
        size, length = self.size, self.parent.length
        for position, round_ in each(blocks):
            start = position * size
            yield Block(np.arange(start, min(start + size, length), dtype=np.int64), round_)

    def records(self, blocks: Blocks, when: When) -> Iterator[Any]:
        if self.collate is None:
            return self.parent.batches(self._members(blocks), when, self.padding)
        return (self.collate(records) for records in self.parent.lists(self._members(blocks), when))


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
        while records := list(islice(elements, self.size)):
            if self.drop_remainder and len(records) < self.size:
                return
            yield collate(records, self.padding) if self.collate is None else self.collate(records)


def uncollate(batch: Any, field: str = ROOT) -> list[Any]:
    """A batch's records: each array or list is split along its first axis."""
    cls = type(batch)
    if isinstance(batch, Mapping):
        keys = list(batch)
        return [dict(zip(keys, row, strict=True)) for row in _rows(batch.items(), "{}[{!r}]", field)]
    if cls is tuple:
        return _rows(enumerate(batch), "{}[{!r}]", field)
    if kinds.is_named_tuple(cls) or kinds.is_dataclass(cls):
        fields = kinds.field_names(cls)
        extras = kinds.extra_names(batch, fields)
        rows = _rows(((name, getattr(batch, name)) for name in fields + extras), "{}.{}", field)
        return [kinds.assemble(cls, fields, extras, row) for row in rows]
    if isinstance(batch, list) or len(getattr(batch, "shape", ())) > 0:
        return list(batch)
    raise TypeError(f"Cannot unbatch {field}: it is a single {cls.__name__}, not an array or a list.")


def _rows(members: Any, spelling: str, field: str) -> list[tuple[Any, ...]]:
    columns = {name: uncollate(value, name) for key, value in members if (name := spelling.format(field, key))}
    if len(set(map(len, columns.values()))) != 1:
        sizes = ", ".join(f"{name} has {len(column)}" for name, column in columns.items()) or "it is empty"
        raise ValueError(f"Cannot unbatch {field}: its members need the same number of rows, but {sizes}.")
    return list(zip(*columns.values(), strict=True))
