"""What the benchmarks ask of a store, and the parts that several stores share."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from benchmarks.workloads import BATCH_SIZE, Batch, Record, Source

T = TypeVar("T")

# Stores of bytes leave encoding to the user. Pickle takes any record, and protocol 5 copies arrays least.
dumps = partial(pickle.dumps, protocol=5)
loads = pickle.loads


def chunks(items: Iterable[T], size: int = BATCH_SIZE) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


class Store(ABC):
    """One source's records in one folder. The defaults suit a store that reads by index."""

    reads: tuple[str, ...] = ("batches", "records", "at")  # those that it can be timed on
    whole_epochs = False  # set where part of an epoch says nothing about the cost of the whole

    def __init__(self, folder: Path, source: Source, cold: bool = False) -> None:
        self.folder = folder
        self.source = source
        self.cold = cold  # whether to set it up for data that is not in memory, and for reads from several threads
        self._rng = np.random.default_rng(0)

    @abstractmethod
    def write(self) -> None:
        """Store the source in the empty folder, in one pass. The caller syncs the files."""

    @abstractmethod
    def open(self) -> None:
        """Get ready to read."""

    def close(self) -> None:  # noqa: B027
        """Release whatever the end of the process would not."""

    def at(self, index: int) -> Record:
        raise NotImplementedError

    def take(self, indices: list[int]) -> Iterable[Record]:
        """Several records, by the store's batched read if it has one."""
        return map(self.at, indices)

    def order(self) -> Iterator[np.ndarray]:
        """A new permutation, a batch at a time."""
        order = self._rng.permutation(len(self.source))
        return (order[start : start + BATCH_SIZE] for start in range(0, len(order), BATCH_SIZE))

    def records(self) -> Iterator[Record]:
        """The next shuffled epoch, record by record."""
        for indices in self.order():
            yield from self.take(indices.tolist())

    def batches(self) -> Iterator[Batch]:
        """The next shuffled epoch, collated."""
        return map(self.batch, self.order())

    def batch(self, indices: np.ndarray) -> Batch:
        return self.source.workload.collate(list(self.take(indices.tolist())))
