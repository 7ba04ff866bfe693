"""The operations that call a user's function on each record: map, filter and flat_map."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from shufcache import order
from shufcache.pipeline import parallel
from shufcache.pipeline.base import Pipeline
from shufcache.pipeline.ops import (
    Beneath,
    Block,
    Blocks,
    Branch,
    Follower,
    Indexed,
    Length,
    Numbers,
    When,
    blame,
    each,
    in_round,
    through,
)
from shufcache.pipeline.roots import can_iterate, is_sequence, refuse_misleading
from shufcache.pipeline.sending import UnsendableError
from shufcache.pipeline.worker import Outcome
from shufcache.tracking import NOTHING, Mark, Tracked

log = logging.getLogger("shufcache")

_SKIPS_SHOWN = 5


@dataclass(frozen=True)
class Mapper:
    """A user's function, and how to run it."""

    fn: Callable[..., Any]
    seed: int | None
    workers: int
    processes: bool

    def __call__(self, record: Any, epoch: int, number: int, round_: int) -> Any:
        if self.seed is None:
            return self.fn(record)
        entropy = order.random_words(2, "map", self.seed, epoch, round_, number).view("<u4")
        return self.fn(record, np.random.Generator(np.random.PCG64(entropy.tolist())))

    def outcomes(self, jobs: Iterator[tuple[Any, ...] | None], when: When) -> Iterator[Outcome]:
        return when.own(parallel.outcomes(self, jobs, self.workers, self.processes))


@dataclass(frozen=True, eq=False)
class Map(Indexed):
    parent: Indexed
    mapper: Mapper

    @property
    def length(self) -> Length:
        return self.parent.length

    @property
    def random(self) -> bool:
        return self.mapper.seed is not None or self.parent.random

    def numbers(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        return self.parent.numbers(positions, rounds, when)

    @property
    def numbered(self) -> Length:
        return self.parent.numbered

    def beneath(self) -> Beneath:
        return through(self, self.parent)

    def at(self, position: int, round_: int, when: When) -> Any:
        record = self.parent.at(position, round_, when)
        number, round_ = self.numbers(position, round_, when)
        try:
            return self.mapper(record, when.epoch, number, round_)
        except Exception as error:
            blame(error, "map()", number)
            raise

    def records(self, blocks: Blocks, when: When) -> Iterator[Any]:
        blocks = Branch(blocks)
        ahead = blocks.fork()
        places = each(Block(*self.numbers(*block, when)) for block in blocks)
        inputs = zip(places, self.parent.records(ahead, when), strict=True)
        return self._in_parallel(inputs, when) if self.mapper.workers else self._in_turn(inputs, when)

    def _in_turn(self, inputs: Iterator[tuple[tuple[int, int], Any]], when: When) -> Iterator[Any]:
        fn, seeded = self.mapper.fn, self.mapper.seed is not None
        for place, record in inputs:
            try:
                result = self.mapper(record, when.epoch, *place) if seeded else fn(record)
            except Exception as error:
                blame(error, "map()", place[0])
                raise
            yield result

    def _in_parallel(self, inputs: Iterator[tuple[tuple[int, int], Any]], when: When) -> Iterator[Any]:
        numbers: deque[int] = deque()

        def jobs() -> Iterator[tuple[Any, ...]]:
            for place, record in inputs:
                numbers.append(place[0])
                yield record, when.epoch, *place

        for result, error in self.mapper.outcomes(jobs(), when):
            number = numbers.popleft()
            if error is not None:
                blame(error, "map()", number)
                raise error
            yield result


@dataclass(frozen=True, eq=False)
class MapStream(Follower):
    mapper: Mapper
    skip_errors: bool

    @property
    def cardinality(self) -> Length | None:
        return None if self.skip_errors else self.parent.cardinality

    @property
    def random(self) -> bool:
        return self.mapper.seed is not None or self.parent.random

    def tracked(self, when: When, mark: Mark = None) -> Tracked:
        before, skipped = mark or (None, 0)
        places: deque[tuple[Mark, int, bool]] = deque()
        seeded = when.seeded or self.mapper.seed is not None

        def jobs() -> Iterator[tuple[Any, ...] | None]:
            for mark, number, record in self.parent.tracked(when._replace(seeded=seeded), before):
                places.append((mark, number, record is not NOTHING))
                if record is NOTHING:
                    yield None
                elif seeded:
                    yield record, when.epoch, int(number), in_round(number, when.round).round
                else:
                    yield record, when.epoch, number, when.round

        for result, error in self.mapper.outcomes(jobs(), when):
            before, number, exists = places.popleft()
            if error is not None:
                if not self.skip_errors or not isinstance(error, Exception) or isinstance(error, UnsendableError):
                    blame(error, "map()", number)
                    raise error
                exists, skipped = False, skipped + 1
                if skipped <= _SKIPS_SHOWN:
                    log.warning("map() skipped record %d: %r", number, error)
            yield (before, skipped), number, result if exists else NOTHING
        if skipped:
            log.warning("map() skipped %d record%s in all.", skipped, "s" * (skipped > 1))


@dataclass(frozen=True, eq=False)
class Filter(Follower):
    predicate: Callable[[Any], object]

    def tracked(self, when: When, mark: Mark = None) -> Tracked:
        for after, number, record in self.parent.tracked(when, mark):
            try:
                keep = record is not NOTHING and bool(self.predicate(record))
            except Exception as error:
                blame(error, "filter()", number)
                raise
            yield after, number, record if keep else NOTHING


def flatten(value: Any, when: When, who: str, start: int = 0) -> Iterator[Any]:
    """The items of what a user's function returned, from position `start` on."""
    if isinstance(value, Pipeline):
        return value._op.after(start, when)
    if isinstance(value, Mapping | str | bytes | bytearray) or not can_iterate(value):
        raise TypeError(
            f"The function given to {who} returned {type(value).__name__}, not a group of records. "
            "Return a list, a generator or a Stream; or use map() for one record each."
        )
    if type(value) is not np.ndarray and hasattr(value, "shape"):
        refuse_misleading(value)  # a table would give its columns
    if is_sequence(value) and (start or not hasattr(value, "__iter__")):
        return (value[position] for position in range(start, len(value)))
    return islice(value, start, None)


@dataclass(frozen=True, eq=False)
class FlatMap(Follower):
    fn: Callable[[Any], Any]
    name: str = "flat_map()"

    def tracked(self, when: When, mark: Mark = None) -> Tracked:
        """A mark is the parent's before the group at hand, how much of that group is done, and the count so far."""
        before, done, made = mark or (None, 0, 0)
        for after, number, record in self.parent.tracked(when, before):
            if record is not NOTHING:
                try:
                    for item in flatten(self.fn(record), when, self.name, done):
                        done, made = done + 1, made + 1
                        yield (before, done, made), made - 1, item
                except Exception as error:
                    blame(error, self.name, number)
                    raise
                done = 0
            before = after
            yield (before, done, made), made, NOTHING
