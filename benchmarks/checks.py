"""Untimed proof that a store delivers the source's records, shuffled and collated as every other does."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.workloads import BATCH_SIZE, Batch, Record, Source


class WrongDataError(Exception):
    """A store delivered something other than what it was given."""


def same(got: Any, expected: Any) -> bool:
    """Equal in structure, dtype, shape and value. A NumPy integer may stand for a Python one."""
    if isinstance(expected, np.ndarray):
        return isinstance(got, np.ndarray) and got.dtype == expected.dtype and np.array_equal(got, expected)
    if isinstance(got, np.integer):
        got = int(got)
    if type(got) is not type(expected):
        return False
    if isinstance(expected, dict):
        return got.keys() == expected.keys() and all(same(got[key], expected[key]) for key in expected)
    if isinstance(expected, list | tuple):
        return len(got) == len(expected) and all(map(same, got, expected))
    return bool(got == expected)


def check_batches(batches: Iterable[Batch], source: Source, limit: int) -> None:
    """Check the batches that hold an epoch's first `limit` records."""
    seen: list[int] = []
    for batch in islice(batches, limit // BATCH_SIZE):
        numbers = batch[source.workload.number_key].tolist()
        if len(numbers) != min(BATCH_SIZE, len(source) - len(seen)):
            raise WrongDataError(f"a batch holds {len(numbers)} records")
        if not same(batch, source.workload.collate([source[number] for number in numbers])):
            raise WrongDataError(f"the batch that starts with record {numbers[0]} differs from the source")
        seen += numbers
    _check_order(seen, len(source), limit)


def check_records(records: Iterable[Record], source: Source, limit: int) -> None:
    """Check an epoch's first `limit` records."""
    seen: list[int] = []
    for record in islice(records, limit):
        seen.append(int(record[source.workload.number_key]))
        if not same(record, source[seen[-1]]):
            raise WrongDataError(f"record {seen[-1]} differs from the source")
    _check_order(seen, len(source), limit)


def _check_order(numbers: list[int], count: int, limit: int) -> None:
    if not len(set(numbers)) == len(numbers) == min(count, limit):
        raise WrongDataError("records are missing or repeated")
    # In a full shuffle, even the first batch draws on the whole of the data.
    if np.ptp(numbers[:BATCH_SIZE]) < 0.9 * count:
        raise WrongDataError("the order is not a full shuffle")
