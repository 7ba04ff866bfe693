"""The records that are measured, each kind with the collate function that a user would write for it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

BATCH_SIZE = 256

Record = Any
Batch = Any


class Pools:
    """Random data to cut records from, so that the source costs little beside the store."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.octets = rng.integers(0, 256, 1 << 24, dtype=np.uint8)
        self.floats = rng.random(1 << 22, dtype=np.float32)
        self.ids = rng.integers(0, 50_000, 1 << 22, dtype=np.int32)
        self.text = (self.octets[: 1 << 22] % 26 + ord("a")).tobytes().decode()


@dataclass(frozen=True)
class Workload:
    count: int
    make: Callable[[Pools, int, int, int], Record]  # from the pools, an offset, a length and the number
    collate: Callable[[Sequence[Record]], Batch]
    padded: bool = False
    number_key: str | int = "y"  # where a record holds its own number, by which it is checked

    def scaled(self, scale: float) -> "Workload":
        return replace(self, count=max(2 * BATCH_SIZE, round(self.count * scale)))


class Source:
    """A workload's records: the same in every process, and open to reads by number."""

    def __init__(self, workload: Workload) -> None:
        rng = np.random.default_rng(0)
        self.workload = workload
        self._pools = Pools(rng)
        self._offsets = rng.integers(0, 1 << 21, workload.count).tolist()
        self._lengths = rng.integers(16, 1025, workload.count).tolist()

    def __len__(self) -> int:
        return self.workload.count

    def __getitem__(self, number: int) -> Record:
        return self.workload.make(self._pools, self._offsets[number], self._lengths[number], number)

    def __iter__(self) -> Iterator[Record]:
        make, pools = self.workload.make, self._pools
        for number, offset, length in zip(range(len(self)), self._offsets, self._lengths, strict=True):
            yield make(pools, offset, length, number)

    @cached_property
    def sample(self) -> Any:
        """One "x", from which the stores that need a schema take it."""
        return self[0]["x"]


def pad(rows: Sequence[Any]) -> np.ndarray:
    """Rows of integers as one array, filled up with zeros."""
    out = np.zeros((len(rows), max(map(len, rows))), np.asarray(rows[0]).dtype)
    for number, row in enumerate(rows):
        out[number, : len(row)] = row
    return out


def _fields(**joins: Callable[[list[Any]], Any]) -> Callable[[Sequence[Record]], Batch]:
    """A collate function for dicts, from one for each key."""
    return lambda records: {key: join([record[key] for record in records]) for key, join in joins.items()}


def _array_unless_none(values: list[Any]) -> Any:
    return values if None in values else np.array(values)


# np.array joins arrays of one shape faster than np.stack does.
WORKLOADS = {
    "tabular": Workload(
        1_000_000,
        lambda p, at, n, y: {"x": p.floats[at : at + 16], "y": y},
        _fields(x=np.array, y=np.array),
    ),
    "image": Workload(
        200_000,
        lambda p, at, n, y: {"x": p.octets[at : at + 3072].reshape(32, 32, 3), "y": y},
        _fields(x=np.array, y=np.array),
    ),
    "tokens": Workload(
        200_000,
        lambda p, at, n, y: {"x": p.ids[at : at + n], "y": y},
        _fields(x=pad, y=np.array),
        padded=True,
    ),
    "blob": Workload(
        10_000,
        lambda p, at, n, y: {"x": p.octets[at : at + 60_000 + 96 * n].tobytes(), "y": y},
        _fields(x=list, y=np.array),
    ),
}

# Small records of other structures, to show whether the speed depends on the layout of those above.
SHAPES = {
    "tuples": Workload(
        200_000,
        lambda p, at, n, y: (p.floats[at : at + 16], y),
        lambda records: tuple(map(np.array, zip(*records, strict=True))),
        number_key=1,
    ),
    "nested": Workload(
        200_000,
        lambda p, at, n, y: {
            "x": {"dense": p.floats[at : at + 16], "meta": {"weight": n / 1024, "valid": n > 100}},
            "y": y,
        },
        _fields(x=_fields(dense=np.array, meta=_fields(weight=np.array, valid=np.array)), y=np.array),
    ),
    "strings": Workload(
        200_000,
        lambda p, at, n, y: {"x": p.text[at : at + n // 4], "y": y},
        _fields(x=list, y=np.array),
    ),
    "int-lists": Workload(
        200_000,
        lambda p, at, n, y: {"x": p.ids[at : at + n // 8].tolist(), "y": y},
        _fields(x=pad, y=np.array),
        padded=True,
    ),
    "optional": Workload(
        200_000,
        lambda p, at, n, y: {"x": p.floats[at : at + 16], "weight": n / 1024 if n % 10 else None, "y": y},
        _fields(x=np.array, weight=_array_unless_none, y=np.array),
    ),
}
