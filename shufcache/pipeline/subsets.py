"""Choosing among a Dataset's records, beneath its shuffles: split, select, where and sample."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shufcache import order
from shufcache._native.types import Ints
from shufcache.pipeline.ops import Indexed, Length, Moved, Numbers, Op, Running, When, blame
from shufcache.pipeline.shuffling import by_round


@dataclass(frozen=True, eq=False)
class _Chosen(Moved):
    """A Dataset in its own right: its positions are its record numbers, and its members never change."""

    def numbers(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        return positions, rounds

    @property
    def numbered(self) -> Length:
        return self.length

    def unshuffled(self) -> Op:
        return self


@dataclass(frozen=True, eq=False)
class SplitPart(_Chosen):
    """A stretch of one fixed random order, so that no member is kept in memory."""

    seed: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def move(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        return order.permute(positions + self.start, self.parent.length, self.seed, 0, 0, "split"), rounds


def split(base: Indexed, fractions: list[float], seed: int) -> list[SplitPart]:
    total = math.fsum(fractions)
    cuts = [min(round(share / total * base.length), base.length) for share in accumulate(fractions[:-1])]
    return [SplitPart(base, seed, start, stop) for start, stop in pairwise([0, *cuts, base.length])]


def checked_fractions(fractions: Iterable[float]) -> list[float]:
    shares = _numbers("fractions", fractions, "iuf").astype(float)
    if not (shares >= 0).all() or not math.isclose(shares.sum(), 1, abs_tol=1e-6):
        raise ValueError(f"fractions must be 0 or more and sum to 1, as in [0.9, 0.1], not {shares.tolist()}.")
    return list(shares.tolist())


@dataclass(frozen=True, eq=False)
class Select(_Chosen):
    members: Ints

    @property
    def length(self) -> int:
        return len(self.members)

    def move(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        return self.members.item(positions) if isinstance(positions, int) else self.members[positions], rounds


def checked_members(numbers: Iterable[int], length: int) -> Ints:
    members = _numbers("numbers", numbers, "iu")
    for extreme in (members.min(), members.max()) if len(members) else ():
        if not 0 <= extreme < length:
            raise IndexError(f"Record number {extreme} is out of range for {length} records.")
    return members.astype(np.int64)


def measured(base: Indexed, fn: Callable[[Any], Any], who: str) -> Iterator[Any]:
    """A user's function of each record, in one pass that moves no count."""
    running = Running()
    try:
        for number, record in enumerate(base.elements(When(0, 0, running))):
            try:
                value = fn(record)
            except Exception as error:
                blame(error, who, number)
                raise
            yield value
    finally:
        running.close()


def matching(base: Indexed, predicate: Callable[[Any], object]) -> Ints:
    return np.flatnonzero(np.fromiter(measured(base, lambda record: bool(predicate(record)), "where()"), bool))


@dataclass(frozen=True, eq=False)
class Sample(_Chosen):
    bounds: NDArray[np.float64]  # the running sum of the weights, which ends at exactly 1
    count: int
    seed: int

    @property
    def length(self) -> int:
        return self.count

    def move(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        drawn = by_round(np.atleast_1d(positions), rounds, lambda some, round_: self._draw(some, when.epoch, round_))
        return int(drawn[0]) if isinstance(positions, int) else drawn, rounds

    def _draw(self, positions: Ints, epoch: int, round_: int) -> Ints:
        # An index in a huge permutation serves as a random number for each position, with no state between them.
        points = order.permute(positions, 1 << 62, self.seed, epoch, round_, "sample") >> 9
        return self.bounds.searchsorted(points / (1 << 53), "right")

    @property
    def random(self) -> bool:
        return True

    @property
    def varies(self) -> bool:
        return True


def checked_bounds(weights: Iterable[float], length: int) -> NDArray[np.float64]:
    values = _numbers("weights", weights, "biuf")
    if len(values) != length:
        raise ValueError(f"weights needs one value for each of the {length} records, not {len(values)}.")
    for number in np.flatnonzero(~(np.isfinite(values) & (values >= 0)))[:1]:
        raise ValueError(f"weights must be finite and 0 or more, but that of record {number} is {values[number]}.")
    if not values.any():
        raise ValueError("weights needs at least one value above 0.")
    bounds = values.astype(np.float64)
    bounds /= bounds.max()
    bounds.cumsum(out=bounds)
    bounds /= bounds[-1]
    return bounds


def _numbers(name: str, given: Any, kinds: str) -> NDArray[Any]:
    if isinstance(given, range):
        return np.arange(given.start, given.stop, given.step)
    if isinstance(given, set | frozenset):
        given = sorted(given)
    plain = isinstance(given, str | bytes | dict) or hasattr(given, "__array__") or not isinstance(given, Iterable)
    values = np.asarray(given if plain else list(given))
    if values.ndim != 1 or (values.size and values.dtype.kind not in kinds):
        what = "numbers" if "f" in kinds else "integers (for a mask, pass numpy.flatnonzero(mask))"
        raise TypeError(f"{name} must be a flat list or array of {what}.")
    return values
