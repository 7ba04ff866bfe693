"""Sliding windows. Each window is a Dataset of whole records."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from shufcache.pipeline.ops import Blocks, Indexed, Length, Moved, Numbers, Op, When, ceil_div, each
from shufcache.pipeline.positions import spaced
from shufcache.pipeline.roots import FromSequence


class Shape(NamedTuple):
    size: int
    shift: int
    stride: int
    drop_remainder: bool

    @property
    def reach(self) -> int:
        """From a full window's first position to past its last."""
        return (self.size - 1) * self.stride + 1

    def windows(self, length: Length | None) -> Length | None:
        return None if length is None else ceil_div(length - (self.reach - 1) * self.drop_remainder, self.shift)


@dataclass(frozen=True, eq=False)
class _Members(Moved):
    """One window's records. They are read when asked for, but always as in the pass that made the window."""

    positions: range
    epoch: int
    round: int

    @property
    def length(self) -> int:
        return len(self.positions)

    def move(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        return spaced(positions, self.positions.step, self.positions.start), self.round

    def inside(self, when: When) -> When:
        return when._replace(epoch=self.epoch)

    def unshuffled(self) -> Op:
        return self

    @property
    def varies(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Window(Indexed):
    parent: Indexed
    shape: Shape
    as_dataset: Callable[[Indexed], Any]

    @property
    def length(self) -> Length:
        return self.shape.windows(self.parent.length)

    def records(self, blocks: Blocks, when: When) -> Iterator[Any]:
        for position, round_ in each(blocks):
            start = position * self.shape.shift
            positions = range(start, min(start + self.shape.reach, self.parent.length), self.shape.stride)
            yield self.as_dataset(_Members(self.parent, positions, when.epoch, round_))


@dataclass(frozen=True, eq=False)
class WindowStream(Op):
    parent: Op
    shape: Shape
    as_dataset: Callable[[Indexed], Any]

    @property
    def cardinality(self) -> Length | None:
        return self.shape.windows(self.parent.cardinality)

    def elements(self, when: When) -> Iterator[Any]:
        shape, elements = self.shape, self.parent.elements(when)
        held = deque(islice(elements, shape.reach))
        while held and not (shape.drop_remainder and len(held) < shape.reach):
            yield self.as_dataset(FromSequence(list(islice(held, 0, None, shape.stride))))
            passed = min(shape.shift, len(held))
            for _ in range(passed):
                held.popleft()
            gap = shape.shift - passed
            held.extend(islice(elements, gap, gap + shape.reach - len(held)))
