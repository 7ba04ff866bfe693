"""Batches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from shufcache.collate import collate
from shufcache.padding import Padding
from shufcache.pipeline.ops import Block, Blocks, Indexed, Length, Op, When

Collate = Callable[[list[Any]], Any]


def groups(length: Length | None, size: int, drop_remainder: bool) -> Length | None:
    if length is None or length == math.inf:
        return length
    return length // size if drop_remainder else -(-length // size)


def each(blocks: Blocks) -> Iterator[tuple[int, int]]:
    """Each position, with its round."""
    for positions, rounds in blocks:
        yield from zip(positions.tolist(), np.broadcast_to(rounds, positions.shape).tolist(), strict=True)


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
