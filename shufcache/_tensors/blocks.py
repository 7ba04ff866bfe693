"""Many elements in few arrays.

A column of one shape is stacked. Any other is all its items end to end, with each element's start, size and shape.
"""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shufcache._tensors.values import weight

_ALIGNMENT = 64  # TensorFlow takes an array over without a copy if it starts at a multiple of this
_SPARES = 3


class Gatherer:
    """One column of the block at hand. It copies each array at once, since a source may fill one again and again."""

    def __init__(self, dtype: np.dtype[Any], rank: int | None, is_fixed: bool) -> None:
        self._dtype, self._rank, self._is_fixed = dtype, rank, is_fixed
        self._spares: list[NDArray[np.uint8]] = []
        self._items, self._size = np.empty(0, dtype), 0
        self._shapes: list[tuple[int, ...]] = []
        self._ends: list[int] = []
        self._room = 0

    def add(self, array: NDArray[Any]) -> int:
        """Returns the bytes that it took."""
        start, end = self._size, self._size + array.size
        if end > len(self._items):
            self._room = self._room if end <= self._room else max(end, 2 * start)
            self._items, earlier = self._allocated(self._room), self._items
            self._items[:start] = earlier[:start]
        self._items[start:end] = array.ravel()
        self._size = end
        self._shapes.append(array.shape)
        self._ends.append(end)
        return weight(array)

    def take(self) -> Any:
        items, shapes, ends = self._items[: self._size], self._shapes, np.array(self._ends, np.int64)[:, None]
        self._items, self._size, self._shapes, self._ends = np.empty(0, self._dtype), 0, [], []
        if self._is_fixed:
            return items.reshape(len(shapes), *shapes[0])
        if self._rank is None:  # filled up with -1 to the highest rank
            rank = max(map(len, shapes))
            shapes = [shape + (-1,) * (rank - len(shape)) for shape in shapes]
        sizes = np.diff(ends, axis=0, prepend=0)
        return items, ends - sizes, sizes, np.array(shapes, np.int64)

    def _allocated(self, count: int) -> NDArray[Any]:
        """Memory is used again once no tensor lies in it: faulting in new pages costs more than filling them."""
        if self._dtype.hasobject:
            return np.empty(count, self._dtype)
        size = count * self._dtype.itemsize + _ALIGNMENT
        del self._spares[_SPARES:]
        memory = self._spares.pop() if self._spares else None
        memory = np.empty(size, np.uint8) if memory is None or len(memory) < size else memory
        # Made from a buffer, and not as a view, this array is the base of every view of it, so it outlives them all.
        items = np.frombuffer(memory.data, self._dtype, count, -memory.ctypes.data % _ALIGNMENT)
        weakref.finalize(items, _spare, weakref.ref(self), memory).atexit = False
        return items


def _spare(owner: "weakref.ref[Gatherer]", memory: NDArray[np.uint8]) -> None:
    if gatherer := owner():
        gatherer._spares.append(memory)
