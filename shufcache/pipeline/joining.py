"""The operations with several inputs: concatenate and zip."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, groupby, islice
from typing import Any

import numpy as np

from shufcache._native.types import Ints
from shufcache.collate import ROOT
from shufcache.padding import Padding
from shufcache.pipeline.ops import Beneath, Block, Blocks, Branch, Indexed, Leaf, Length, Numbers, Op, When
from shufcache.pipeline.positions import LIMIT, countable

# What one input's reader has looked ahead at is kept for the others. So it ends after this many blocks without a
# record for it, and all readers begin anew after blocks of this many bytes.
_IDLE_BLOCKS = 64
_LAP_BYTES, _BLOCK_BYTES = 32 << 20, 400


def _starts(sizes: Sequence[Length]) -> list[int]:
    return [min(start, LIMIT) for start in accumulate(sizes[:-1], initial=0)]


@dataclass(frozen=True, eq=False)
class Concatenate(Indexed):
    parents: tuple[Indexed, ...]

    @cached_property
    def length(self) -> Length:
        return countable(sum(parent.length for parent in self.parents), "concatenate")

    @property
    def numbered(self) -> Length:
        return sum(parent.numbered for parent in self.parents)

    @cached_property
    def _firsts(self) -> Ints:
        return np.array(_starts([parent.length for parent in self.parents]), np.int64)

    @cached_property
    def _first_numbers(self) -> list[int]:
        return _starts([parent.numbered for parent in self.parents])

    @cached_property
    def _first_leaves(self) -> list[int]:
        return _starts([len(parent.leaves) for parent in self.parents])

    def _owners(self, positions: Ints) -> Ints:
        return self._firsts.searchsorted(positions, "right") - 1

    def _share(self, block: Block, rows: Any, owner: int) -> Block:
        rounds = block.rounds if isinstance(block.rounds, int) else block.rounds[rows]
        return Block(block.positions[rows] - self._firsts[owner], rounds)

    def _shares(self, block: Block) -> Iterator[tuple[int, Any, Block]]:
        """Each input that has a part in a block: its number, its rows, and its own positions."""
        owners = self._owners(block.positions)
        for owner in np.flatnonzero(np.bincount(owners)).tolist():
            rows = np.flatnonzero(owners == owner)
            yield owner, rows, self._share(block, rows, owner)

    def at(self, position: int, round_: int, when: When) -> Any:
        owner = bisect_right(self._firsts, position) - 1
        return self.parents[owner].at(position - int(self._firsts[owner]), round_, when)

    def numbers(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        block = Block(np.atleast_1d(positions), rounds)
        numbers, inner = np.empty((2, len(block.positions)), np.int64)
        for owner, rows, share in self._shares(block):
            own, inner[rows] = self.parents[owner].numbers(*share, when)
            numbers[rows] = own + self._first_numbers[owner]
        return (int(numbers[0]), int(inner[0])) if isinstance(positions, int) else (numbers, inner)

    def records(self, blocks: Blocks, when: When) -> Iterator[Any]:
        blocks = Branch(blocks)
        readers: dict[int, Iterator[Any]] = {}
        last_used: dict[int, int] = {}
        lap = 0
        for step, block in enumerate(blocks):
            if lap >= _LAP_BYTES:
                lap, readers = 0, {}
            for owner, run in groupby(self._owners(block.positions).tolist()):
                if owner not in readers:
                    own = self._blocks_of(owner, chain([block], blocks.fork()), lap)
                    readers[owner] = self.parents[owner].records(own, when)
                last_used[owner] = step
                yield from islice(readers[owner], len(list(run)))
            for owner in [owner for owner in readers if step - last_used[owner] == _IDLE_BLOCKS]:
                del readers[owner]
            lap += block.positions.nbytes + _BLOCK_BYTES

    def _blocks_of(self, owner: int, blocks: Blocks, lap: int) -> Blocks:
        idle = 0
        for block in blocks:
            rows = self._owners(block.positions) == owner
            idle = 0 if rows.any() else idle + 1
            if idle == _IDLE_BLOCKS:
                return
            if not idle:
                yield self._share(block, rows, owner)
            if (lap := lap + block.positions.nbytes + _BLOCK_BYTES) >= _LAP_BYTES:
                return

    @cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        each = [parent.leaves for parent in self.parents]
        return tuple(chain.from_iterable(each)) if all(each) else ()

    def route(self, positions: Ints, rounds: Numbers, when: When) -> tuple[Ints, Ints]:
        leaves, numbers = np.empty((2, len(positions)), np.int64)
        for owner, rows, share in self._shares(Block(positions, rounds)):
            leaf, numbers[rows] = self.parents[owner].route(*share, when)
            leaves[rows] = leaf + self._first_leaves[owner]
        return leaves, numbers

    def batches(self, blocks: Blocks, when: When, padding: Padding | None) -> Iterator[Any]:
        if not self.leaves:
            return super().batches(blocks, when, padding)
        return self.leaves[0].mixed_batches(self.leaves, (self.route(*block, when) for block in blocks), when, padding)

    def beneath(self) -> Beneath:
        bases, shuffles = zip(*(parent.beneath() for parent in self.parents), strict=True)
        return self.rewired(*bases), next(filter(None, shuffles), ())


@dataclass(frozen=True, eq=False)
class ConcatenateStream(Op):
    parents: tuple[Op, ...]

    @property
    def cardinality(self) -> Length | None:
        sizes = [parent.cardinality for parent in self.parents]
        return math.inf if math.inf in sizes else None if None in sizes else sum(filter(None, sizes))

    def elements(self, when: When) -> Iterator[Any]:
        return chain.from_iterable(parent.elements(when) for parent in self.parents)


def concatenated(*ops: Op) -> Op:
    """One operation for any number of inputs, so that a long chain of calls does not nest."""
    parents: Any = tuple(
        parent for op in ops for parent in (op.parents if isinstance(op, Concatenate | ConcatenateStream) else [op])
    )
    return Concatenate(parents) if all(isinstance(op, Indexed) for op in parents) else ConcatenateStream(parents)


@dataclass(frozen=True, eq=False)
class Zip(Indexed):
    parents: tuple[Indexed, ...]

    @cached_property
    def length(self) -> Length:
        return min(parent.length for parent in self.parents)

    @property
    def numbered(self) -> Length:
        return self.parents[0].numbered

    def numbers(self, positions: Numbers, rounds: Numbers, when: When) -> tuple[Numbers, Numbers]:
        return self.parents[0].numbers(positions, rounds, when)

    def at(self, position: int, round_: int, when: When) -> Any:
        return tuple(parent.at(position, round_, when) for parent in self.parents)

    def records(self, blocks: Blocks, when: When) -> Iterator[Any]:
        branch = Branch(blocks)
        return zip(*[parent.records(branch.fork(), when) for parent in self.parents], strict=True)

    def batches(self, blocks: Blocks, when: When, padding: Padding | None) -> Iterator[Any]:
        branch, count = Branch(blocks), len(self.parents)
        paddings = padding.split(range(count), ROOT) if padding else [None] * count
        pairs = zip(self.parents, paddings, strict=True)
        return zip(*[parent.batches(branch.fork(), when, own) for parent, own in pairs], strict=True)

    def beneath(self) -> Beneath:
        """Inputs that are shuffled alike stay paired beneath their shuffles. Others pair by position."""
        if len({parent.length for parent in self.parents}) == 1:
            with suppress(ValueError):
                bases, shuffles = zip(*(parent.beneath() for parent in self.parents), strict=True)
                if len(set(shuffles)) == 1:
                    return self.rewired(*bases), shuffles[0]
        return super().beneath()


@dataclass(frozen=True, eq=False)
class ZipStream(Op):
    parents: tuple[Op, ...]

    @property
    def cardinality(self) -> Length | None:
        sizes = [parent.cardinality for parent in self.parents]
        return 0 if 0 in sizes else None if None in sizes else min(filter(None, sizes))

    @property
    def endless(self) -> bool:
        return all(parent.endless for parent in self.parents)

    def elements(self, when: When) -> Iterator[Any]:
        return zip(*[parent.elements(when) for parent in self.parents], strict=False)


def zipped(*ops: Any) -> Op:
    return Zip(ops) if all(isinstance(op, Indexed) for op in ops) else ZipStream(ops)
