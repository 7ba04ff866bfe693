"""The Feistel network of docs/internals/order.md."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shufcache._native.types import Ints

_MASK = (1 << 64) - 1


def permute(network: NDArray[np.uint64], positions: int | Ints) -> Any:
    length, *shape = network.tolist()
    if np.any((positions < 0) | (positions >= length)):
        raise IndexError("position out of range")
    if isinstance(positions, int):
        value = _mix(positions, *shape)
        while value >= length:
            value = _mix(value, *shape)
        return value
    values = _mix(positions.astype(np.uint64), *shape)
    while (outside := values >= length).any():
        values[outside] = _mix(values[outside], *shape)
    return values.astype(np.int64)


def _mix(values: Any, rows: int, columns: int, *keys: int) -> Any:
    row, column = divmod(values, columns)
    for row_key, column_key in zip(keys[::2], keys[1::2], strict=True):
        row = (row + _hash(column, row_key, rows)) % rows
        column = (column + _hash(row, column_key, columns)) % columns
    return row * columns + column


def _hash(values: Any, key: int, radix: int) -> Any:
    values = (values ^ key) * 0xBF58476D1CE4E5B9 & _MASK
    values = (values ^ values >> 32) * 0x94D049BB133111EB & _MASK
    return (values >> 32) * radix >> 32
