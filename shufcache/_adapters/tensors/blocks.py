"""Many elements in few arrays.

A column of one shape is stacked. Any other is all its items end to end, with each element's start, size and shape.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shufcache._adapters.tensors.values import weight

_ALIGNMENT = 64  # TensorFlow takes an array over without a copy if it starts at a multiple of this
_SPARES = 3


class ColumnBuffer:
    """One column of the block at hand. It copies each array at once, since a source may fill one again and again."""

    def __init__(self, dtype: np.dtype[Any], rank: int | None, is_fixed: bool) -> None:
        self._dtype, self._rank, self._is_fixed = dtype, rank, is_fixed
        self._spares: list[NDArray[np.uint8]] = []
        self._items, self._size = np.empty(0, dtype), 0
        self._shapes: list[tuple[int, ...]] = []
        self._sizes: list[int] = []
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
        self._sizes.append(array.size)
        return weight(array)

    def take(self) -> Any:
        """The column of all that was added."""
        column = self._column(self._items[: self._size], self._shapes, self._sizes)
        self._items, self._size, self._shapes, self._sizes = np.empty(0, self._dtype), 0, [], []
        return column

    def joined(self, arrays: Sequence[NDArray[Any]]) -> Any:
        """The column of these arrays."""
        sizes = [array.size for array in arrays]
        self._room = max(self._room, size := sum(sizes))
        items = np.concatenate(arrays, axis=None, out=self._allocated(self._room)[:size])
        return self._column(items, [array.shape for array in arrays], sizes)

    def _column(self, items: NDArray[Any], shapes: list[tuple[int, ...]], counts: list[int]) -> Any:
        if self._is_fixed:
            return items.reshape(len(shapes), *shapes[0])
        if self._rank is None:  # filled up with -1 to the highest rank
            rank = max(map(len, shapes))
            shapes = [shape + (-1,) * (rank - len(shape)) for shape in shapes]
        sizes = np.array(counts, np.int64)[:, None]
        return items, sizes.cumsum(axis=0) - sizes, sizes, np.array(shapes, np.int64)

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


def _spare(owner: "weakref.ref[ColumnBuffer]", memory: NDArray[np.uint8]) -> None:
    if buffer := owner():
        buffer._spares.append(memory)
