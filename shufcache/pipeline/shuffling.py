"""Shuffles, and the views that fix their epoch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from shufcache import order
from shufcache.pipeline.ops import (
    Beneath,
    Follower,
    Indexed,
    Length,
    Moved,
    Numbers,
    Op,
    Shuffling,
    When,
    present,
    recounted,
    through,
)
from shufcache.tracking import Mark, Tracked

_DRAWS = 256


def by_round(positions: Numbers, rounds: Numbers, move: Callable[[Numbers, int], Numbers]) -> Numbers:
    """Move positions by a function of their round. A block may straddle rounds."""
    if isinstance(rounds, int):
        return move(positions, rounds)
    moved = np.empty_like(positions)
    for round_ in np.unique(rounds).tolist():
        moved[rounds == round_] = move(positions[rounds == round_], round_)
    return moved


class _Shuffles(Op):
    """What a full shuffle and one through a buffer have in common."""

    parent: Op
    reshuffle: bool

    def unshuffled(self) -> Op:
        return self.parent.unshuffled()

    @property
    def random(self) -> bool:
        return True

    @property
    def varies(self) -> bool:
        return self.reshuffle or self.parent.varies


@dataclass(frozen=True, eq=False)
class Shuffle(_Shuffles, Moved):
    parent: Indexed
    seed: int
    reshuffle: bool

    def move(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        if not self.reshuffle:
            return order.permute(positions, self.length, self.seed, 0), rounds
        if isinstance(rounds, int):
            return order.permute(positions, self.length, self.seed, when.epoch, rounds), rounds
        return by_round(positions, rounds, lambda some, round_: self.move(some, round_, when)[0]), rounds

    def getter(self, when: When) -> Callable[[int], Any]:
        get, index = self.parent.getter(when), order.lookup(self.length, self.seed, when.epoch * self.reshuffle)
        return lambda position: get(index(position))

    def beneath(self) -> Beneath:
        base, shuffles = self.parent.beneath()
        return base, (*shuffles, Shuffling(self.seed, self.reshuffle))


@dataclass(frozen=True, eq=False)
class BufferShuffle(_Shuffles):
    parent: Op
    size: int
    seed: int
    reshuffle: bool

    def elements(self, when: When) -> Iterator[Any]:
        return self._shuffled(self.parent.elements(when), when)

    def tracked(self, when: When, mark: Mark = None) -> Tracked:
        return recounted(self._shuffled(present(self.parent.tracked(when)), when))

    def _shuffled(self, elements: Iterator[Any], when: When) -> Iterator[Any]:
        draws = self._draws(*((when.epoch, when.round) if self.reshuffle else (0, 0)))
        size = self.size
        buffer = list(islice(elements, size - 1))
        for element, draw in zip(elements, draws, strict=False):  # `element` stands in the last slot
            slot = draw * size >> 64
            if slot < size - 1:
                element, buffer[slot] = buffer[slot], element
            yield element
        while buffer:
            slot = next(draws) * len(buffer) >> 64
            buffer[slot], buffer[-1] = buffer[-1], buffer[slot]
            yield buffer.pop()

    def _draws(self, epoch: int, round_: int) -> Iterator[int]:
        block = 0
        while True:
            yield from order.random_words(_DRAWS, "buffer", self.seed, epoch, round_, block).tolist()
            block += 1

    @property
    def cardinality(self) -> Length | None:
        return self.parent.cardinality


@dataclass(frozen=True, eq=False)
class FixedEpoch(Moved):
    epoch: int

    def inside(self, when: When) -> When:
        return When(self.epoch, when.round, when.running)

    def beneath(self) -> Beneath:
        try:
            base, shuffles = through(self, self.parent)
        except ValueError:  # members that change by epoch are fixed here, as they stand
            return self, ()
        return base, tuple(each._replace(epoch=self.epoch) if each.epoch is None else each for each in shuffles)

    @property
    def varies(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class FixedEpochStream(Follower):
    epoch: int

    def tracked(self, when: When, mark: Mark = None) -> Tracked:
        return self.parent.tracked(when._replace(epoch=self.epoch), mark)

    @property
    def cardinality(self) -> Length | None:
        return self.parent.cardinality

    @property
    def varies(self) -> bool:
        return False


def reshuffled(op: Indexed, shuffles: tuple[Shuffling, ...]) -> Indexed:
    """Put back the shuffles that `beneath` took off, now over the length of `op`."""
    for seed, reshuffle, epoch in shuffles:
        op = Shuffle(op, seed, reshuffle)
        op = op if epoch is None else FixedEpoch(op, epoch)
    return op
