"""What every operation is: one that runs in sequence, or one that can also be read by position.

An indexed operation takes an *iterator* of blocks of positions. So the source at the bottom sees what will
be asked of it, through every operation that only moves positions, and can decode whole batches in place.
"""

import dataclasses
import math
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cached_property
from itertools import chain, count, islice, repeat, starmap, tee
from typing import Any, NamedTuple, Self, TypeVar
from weakref import ref

import numpy as np

from shufcache._native.types import Ints
from shufcache.collate import collate
from shufcache.padding import Padding
from shufcache.tracking import NOTHING, Mark, Tracked

T = TypeVar("T")

# A length is an int, or math.inf for an endless repeat. Positions and rounds are one int, or an array of them.
Length = Any
Numbers = Any

_FIRST_BLOCK, _LARGEST_BLOCK = 16, 1024


class Running:
    """The generators of one pass that own threads or processes. A traceback can keep them alive; this ends them."""

    def __init__(self) -> None:
        self._generators: dict[ref[Generator[Any, None, None]], None] = {}  # an ordered set

    def own(self, generator: Generator[T, None, None]) -> Iterator[T]:
        generators = self._generators
        generators[ref(generator, lambda dead: generators.pop(dead, None))] = None
        return generator

    def close(self) -> None:
        """Ends them in the order that they began, since a later one may be running in an earlier one's thread."""
        while begun := self._generators.copy():  # a thread may begin more of them until it has ended
            for reference in begun:
                self._generators.pop(reference, None)
                # One that is still running is on a thread that could not be waited for, and ends with that thread.
                if (generator := reference()) and not generator.gi_running:  # type: ignore[attr-defined]
                    generator.close()


class When(NamedTuple):
    """The pass that an operation runs in."""

    epoch: int
    round: int = 0  # of an enclosing repeat; indexed operations get theirs from each block instead
    running: Running | None = None
    seeded: bool = False  # a seeded map lies ahead, so `tracked` must tell it each record's round

    def own(self, generator: Generator[T, None, None]) -> Iterator[T]:
        return self.running.own(generator) if self.running else generator


class InRound(int):
    """A record number that knows which round of a repeat it was read in."""

    round: int


def in_round(number: int, round_: int) -> InRound:
    """A number that has its round already got it nearer the source, where nested repeats are all known."""
    if not isinstance(number, InRound):
        number = InRound(number)
        number.round = round_
    return number


class Block(NamedTuple):
    positions: Ints
    rounds: Numbers


Blocks = Iterator[Block]


class Branch:
    """Blocks that several readers go through at their own pace, some of them on other threads."""

    def __init__(self, blocks: Blocks, lock: "threading.Lock | None" = None) -> None:
        self._blocks, self._lock = blocks, lock or threading.Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Block:
        with self._lock:
            return next(self._blocks)

    def fork(self) -> "Branch":
        """Another reader, from where this one stands."""
        with self._lock:
            self._blocks, blocks = tee(self._blocks)
        return Branch(blocks, self._lock)


class Shuffling(NamedTuple):
    """A shuffle apart from its records, so that it can be applied to a subset of them."""

    seed: int
    reshuffle: bool
    epoch: int | None = None  # if a view has fixed it


Beneath = tuple["Indexed", tuple[Shuffling, ...]]


class Op:
    """An operation that runs in sequence. A subclass is a dataclass, and defines `elements` or `tracked`."""

    @property
    def inputs(self) -> tuple["Op", ...]:
        """An operation keeps its input in a field named `parent`, or several in `parents`."""
        fields = vars(self)
        return (fields["parent"],) if "parent" in fields else fields.get("parents", ())

    def rewired(self, *inputs: "Op") -> Self:
        """A copy with other inputs."""
        changes = {"parent": inputs[0]} if "parent" in vars(self) else {"parents": inputs}
        return dataclasses.replace(self, **changes) if inputs else self  # type: ignore[type-var]

    def unshuffled(self) -> "Op":
        return self.rewired(*(op.unshuffled() for op in self.inputs))

    @property
    def cardinality(self) -> Length | None:
        return None

    @property
    def random(self) -> bool:
        """Whether a seed has a say in the elements."""
        return any(op.random for op in self.inputs)

    @property
    def varies(self) -> bool:
        """Whether a position can hold another record in another epoch."""
        return any(op.varies for op in self.inputs)

    @property
    def endless(self) -> bool:
        """Whether a pass is known never to end. After a filter that can be so, though the cardinality is unknown."""
        cardinality = self.cardinality
        return any(op.endless for op in self.inputs) if cardinality is None else bool(cardinality == math.inf)

    @property
    def seekable(self) -> bool:
        """Whether `tracked` can start from a mark."""
        return False

    @property
    def source_length(self) -> int | None:
        """The count that marks end at."""
        cardinality = self.cardinality
        return cardinality if isinstance(cardinality, int) else None

    @property
    def source_unit(self) -> str:
        """What marks count, as a progress bar shows it."""
        return " records"

    @property
    def files(self) -> Sequence[str]:
        """The files that a source itself lists or reads. A cache that is built from it depends on them."""
        return ()

    def elements(self, when: When) -> Iterator[Any]:
        return (element for _, _, element in self.tracked(when) if element is not NOTHING)

    def tracked(self, when: When, mark: Mark = None) -> Tracked:
        return zip(count(1), count(), self.elements(when))

    def after(self, taken: int, when: When) -> Iterator[Any]:
        """The elements from position `taken` on."""
        return islice(self.elements(when), taken, None) if taken else self.elements(when)


class Indexed(Op):
    """An operation with a length and reads by position. A subclass defines `length` and `records`."""

    @property
    def length(self) -> Length:
        raise NotImplementedError

    def records(self, blocks: Blocks, when: When) -> Iterator[Any]:
        """The elements at these positions, one by one."""
        raise NotImplementedError

    def batches(self, blocks: Blocks, when: When, padding: Padding | None) -> Iterator[Any]:
        """One collated batch for each block."""
        return (collate(records, padding) for records in self.lists(blocks, when))

    def lists(self, blocks: Blocks, when: When) -> Iterator[list[Any]]:
        blocks = Branch(blocks)
        records = self.records(blocks.fork(), when)
        return (list(islice(records, len(block.positions))) for block in blocks)

    def at(self, position: int, round_: int, when: When) -> Any:
        running, block = Running(), Block(np.array([position], np.int64), round_)
        try:
            return next(self.records(iter([block]), When(when.epoch, when.round, running)))
        finally:
            running.close()

    def getter(self, when: When) -> Callable[[int], Any]:
        """`at` in round 0, with whatever does not depend on the position worked out once."""
        return lambda position: self.at(position, 0, when)

    def numbers(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        """The record numbers at these positions, and the rounds that they are read in."""
        return positions, rounds

    @property
    def numbered(self) -> Length:
        """A bound on those numbers."""
        return self.length

    def beneath(self) -> Beneath:
        """The same records with the outer shuffles taken off, and those shuffles."""
        if self.varies:
            raise ValueError(
                "The members of this Dataset change from epoch to epoch, since it takes, skips, shards, batches, "
                "zips or samples reshuffled data. Move this call earlier in the pipeline, before that operation."
            )
        return self, ()

    @property
    def leaves(self) -> tuple["Leaf", ...]:
        """The stores that give this operation's records unchanged, or none if anything is done to them."""
        return ()

    def route(self, positions: Ints, rounds: Numbers, when: When) -> tuple[Numbers, Ints]:
        """For each position: which of `leaves` holds it, and where."""
        return 0, positions

    @property
    def cardinality(self) -> Length:
        return self.length

    @property
    def seekable(self) -> bool:
        return True

    def _blocks(self, start: int, when: When) -> Blocks:
        size, length = _FIRST_BLOCK, self.length
        while start < length:
            yield Block(np.arange(start, min(start + size, length), dtype=np.int64), when.round)
            start, size = start + size, min(2 * size, _LARGEST_BLOCK)

    def after(self, taken: int, when: When) -> Iterator[Any]:
        return self.records(self._blocks(taken, when), when)

    def elements(self, when: When) -> Iterator[Any]:
        return self.after(0, when)

    def tracked(self, when: When, mark: Mark = None) -> Tracked:
        start = mark or 0
        places = (Block(*self.numbers(*block, when)) for block in self._blocks(start, when))
        numbers: Iterator[int] = (
            starmap(in_round, each(places))
            if when.seeded
            else chain.from_iterable(place.positions.tolist() for place in places)
        )
        return zip(count(start + 1), numbers, self.after(start, when), strict=False)


class Leaf(Indexed):
    """A source that can decode one batch from several sources of its kind."""

    @property
    def leaves(self) -> tuple["Leaf", ...]:
        return (self,)

    @classmethod
    def mixed_batches(
        cls, leaves: Sequence[Any], routes: Iterator[tuple[Numbers, Ints]], when: When, padding: Padding | None
    ) -> Iterator[Any]:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class Moved(Indexed):
    """An operation that only moves positions. `move` is arithmetic that suits both an int and an array."""

    parent: Indexed

    def move(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        return positions, rounds

    def inside(self, when: When) -> When:
        """The pass as the parent sees it."""
        return when

    @cached_property
    def length(self) -> Length:
        return self.parent.length

    @property
    def numbered(self) -> Length:
        return self.parent.numbered

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return self.parent.leaves

    def route(self, positions: Ints, rounds: Numbers, when: When) -> tuple[Numbers, Ints]:
        return self.parent.route(*self.move(positions, rounds, when), self.inside(when))

    def _moved(self, blocks: Blocks, when: When) -> Blocks:
        return (Block(*self.move(positions, rounds, when)) for positions, rounds in blocks)

    def records(self, blocks: Blocks, when: When) -> Iterator[Any]:
        return self.parent.records(self._moved(blocks, when), self.inside(when))

    def batches(self, blocks: Blocks, when: When, padding: Padding | None) -> Iterator[Any]:
        return self.parent.batches(self._moved(blocks, when), self.inside(when), padding)

    def at(self, position: int, round_: int, when: When) -> Any:
        position, round_ = self.move(position, round_, when)
        return self.parent.at(position, round_, self.inside(when))

    def numbers(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        return self.parent.numbers(*self.move(positions, rounds, when), self.inside(when))


@dataclasses.dataclass(frozen=True, eq=False)
class Follower(Op):
    """An operation in sequence that keeps its parent's marks, and so can seek if its parent can."""

    parent: Op

    @property
    def seekable(self) -> bool:
        return self.parent.seekable

    @property
    def source_length(self) -> int | None:
        return self.parent.source_length

    @property
    def source_unit(self) -> str:
        return self.parent.source_unit


def through(op: Indexed, parent: Indexed) -> Beneath:
    """`beneath` for an operation that treats every record alike, wherever it stands."""
    base, shuffles = parent.beneath()
    return op.rewired(base), shuffles


def present(items: Tracked) -> Tracked:
    return (item for item in items if item[2] is not NOTHING)


def recounted(items: Tracked) -> Tracked:
    """The marks of an operation that cannot seek, but keeps its records' numbers."""
    return ((done, number, element) for done, (_, number, element) in enumerate(items, 1))


def each(blocks: Blocks) -> Iterator[tuple[int, int]]:
    """Each position, with its round."""
    return chain.from_iterable(
        zip(positions.tolist(), repeat(rounds) if isinstance(rounds, int) else rounds.tolist(), strict=False)
        for positions, rounds in blocks
    )


def ceil_div(length: Length, size: int) -> Length:
    return length if length == math.inf else max(0, -(-length // size))


def blame(error: BaseException, who: str, number: int) -> None:
    error.add_note(f"shufcache: raised by {who} at record {number}.")
