"""The shuffle: (length, seed, epoch, repetition, position) -> index, a pure function.

docs/internals/order.md specifies it. Users' runs depend on these exact numbers, so they never change.
"""

import hashlib
import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from shufcache._native import kernel
from shufcache._native.types import Ints

Positions = TypeVar("Positions", int, Ints)

# Up to here a Feistel network has too few states to be unbiased, and sorting is cheap.
_SORTED_UP_TO = 1024
_ROUNDS = 8


def permute(
    positions: Positions, length: int, seed: int, epoch: int, repetition: int = 0, purpose: str = "order"
) -> Positions:
    """The indices at these positions of one shuffle of `range(length)`.

    >>> permute(np.arange(10), 10, seed=0, epoch=0).tolist()
    [8, 1, 7, 4, 0, 6, 3, 5, 2, 9]
    """
    if length > _SORTED_UP_TO:
        return kernel.permute(_network(purpose, length, seed, epoch, repetition), positions)
    table = _table(purpose, length, seed, epoch, repetition)
    return table.item(positions) if isinstance(positions, int) else table[positions]


def lookup(length: int, seed: int, epoch: int) -> Callable[[int], int]:
    """`permute` for one position after another, in repetition 0."""
    key = "order", length, seed, epoch, 0
    return partial(kernel.permute, _network(*key)) if length > _SORTED_UP_TO else _table(*key).item


def random_words(count: int, purpose: str, *numbers: int) -> NDArray[np.uint64]:
    """Random 64-bit words, unrelated for any two purposes or lists of numbers."""
    message = " ".join(["shufcache", purpose, *(f"{number:x}" for number in numbers)])
    return np.frombuffer(hashlib.shake_128(message.encode()).digest(8 * count), "<u8")


@lru_cache(maxsize=128)
def _table(purpose: str, length: int, *key: int) -> Ints:
    return np.argsort(random_words(length, purpose, length, *key), kind="stable").astype(np.int64)


@lru_cache(maxsize=128)
def _network(purpose: str, length: int, *key: int) -> NDArray[np.uint64]:
    columns = math.isqrt(length - 1) + 1
    rows = -(-length // columns)
    return np.array([length, rows, columns, *random_words(_ROUNDS, purpose, length, *key).tolist()], np.uint64)
