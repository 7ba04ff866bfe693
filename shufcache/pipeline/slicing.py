"""The operations that keep some positions, or all of them several times: take, skip, shard and repeat."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any

from shufcache.pipeline.ops import (
    Beneath,
    Length,
    Moved,
    Numbers,
    Op,
    When,
    ceil_div,
    in_round,
    present,
    recounted,
    through,
)
from shufcache.pipeline.positions import countable, spaced
from shufcache.tracking import NOTHING, Mark, Tracked

# The rounds set aside for an endless repeat, should it be cut short and repeated. Odd, so that wrapping loses no bit.
_ENDLESS_ROUNDS = (1 << 32) + 1
_ROUND_MASK = (1 << 62) - 1


def _round(outer: Numbers, times: int | None, own: Numbers) -> Numbers:
    """One number for a round within a round. It wraps, so that ints and int64 arrays agree at any depth."""
    return ((outer * (times or _ENDLESS_ROUNDS) & _ROUND_MASK) + own) & _ROUND_MASK


def _sliced(length: Length | None, start: int, limit: int | None) -> Length | None:
    return None if length is None else min(max(length - start, 0), math.inf if limit is None else limit)


def _sharded(length: Length | None, shards: int, index: int, remainder: str) -> Length | None:
    return (
        None if length is None else ceil_div(length - {"keep": index, "drop": shards - 1, "pad": 0}[remainder], shards)
    )


def _repeated(length: Length | None, times: int | None) -> Length | None:
    if times == 0 or length == 0:
        return 0
    return math.inf if times is None else length and length * times


@dataclass(frozen=True, eq=False)
class Slice(Moved):
    start: int
    limit: int | None

    @cached_property
    def length(self) -> Length:
        return _sliced(self.parent.length, self.start, self.limit)

    def move(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        return spaced(positions, 1, self.start), rounds


@dataclass(frozen=True, eq=False)
class SliceStream(Op):
    parent: Op
    start: int
    limit: int | None

    @property
    def cardinality(self) -> Length | None:
        return 0 if self.limit == 0 else _sliced(self.parent.cardinality, self.start, self.limit)

    @property
    def endless(self) -> bool:
        return self.limit is None and self.parent.endless

    def tracked(self, when: When, mark: Mark = None) -> Tracked:
        return recounted(islice(islice(present(self.parent.tracked(when)), self.start, None), self.limit))


@dataclass(frozen=True, eq=False)
class Shard(Moved):
    shards: int
    index: int
    remainder: str
    offset: int = 0  # set when a pass resumes in another shape: only what lies beyond it is dealt out

    @cached_property
    def length(self) -> Length:
        return _sharded(self.parent.length - self.offset, self.shards, self.index, self.remainder)

    def move(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        positions = spaced(positions, self.shards, self.offset + self.index)
        wraps = self.remainder == "pad" and self.parent.length != math.inf
        return positions % self.parent.length if wraps else positions, rounds


@dataclass(frozen=True, eq=False)
class ShardStream(Op):
    parent: Op
    shards: int
    index: int
    remainder: str

    @property
    def cardinality(self) -> Length | None:
        return _sharded(self.parent.cardinality, self.shards, self.index, self.remainder)

    def tracked(self, when: When, mark: Mark = None) -> Tracked:
        return recounted(self._dealt(when))

    def _dealt(self, when: When) -> Tracked:
        items = present(self.parent.tracked(when))
        if self.remainder == "keep":
            yield from islice(items, self.index, None, self.shards)
            return
        first = hand = list(islice(items, self.shards))
        while len(hand) == self.shards:
            yield hand[self.index]
            hand = list(islice(items, self.shards))
        if hand and self.remainder == "pad":
            yield hand[self.index] if self.index < len(hand) else first[(self.index - len(hand)) % len(first)]


@dataclass(frozen=True, eq=False)
class Repeat(Moved):
    times: int | None

    @cached_property
    def length(self) -> Length:
        return countable(_repeated(self.parent.length, self.times), "repeat")

    def move(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        own, positions = (0, positions) if self.parent.length == math.inf else divmod(positions, self.parent.length)
        if not isinstance(own, int) and (own == own[0]).all():
            own = int(own[0])
        return positions, _round(rounds, self.times, own)

    def beneath(self) -> Beneath:
        return through(self, self.parent)


@dataclass(frozen=True, eq=False)
class RepeatStream(Op):
    parent: Op
    times: int | None

    @property
    def cardinality(self) -> Length | None:
        return _repeated(self.parent.cardinality, self.times)

    def _rounds(self, when: When) -> Iterator[When]:
        return (when._replace(round=_round(when.round, self.times, own)) for own in islice(count(), self.times))

    def tracked(self, when: When, mark: Mark = None) -> Tracked:
        done = 0
        for inner in self._rounds(when):
            before = done
            for _, number, element in self.parent.tracked(inner):
                if element is not NOTHING:
                    done += 1
                    yield done, in_round(number, inner.round) if when.seeded else number, element
            if done == before and self.times is None:  # repeating nothing for ever would hang
                return

    def elements(self, when: When) -> Iterator[Any]:
        for inner in self._rounds(when):
            element = NOTHING
            for element in self.parent.elements(inner):
                yield element
            if element is NOTHING and self.times is None:
                return
