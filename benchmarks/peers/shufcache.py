"""shufcache with its defaults, checksums included."""

from collections.abc import Iterator
from typing import Literal

import shufcache as sc
from benchmarks.peers.base import Store
from benchmarks.workloads import BATCH_SIZE, Batch, Record


class Flat(Store):
    backend: Literal["flat", "lmdb"] = "flat"

    def write(self) -> None:
        sc.cache(iter(self.source), self.folder, seed=0, backend=self.backend).adapt(progress=False).close()

    def open(self) -> None:
        self.data = sc.load(self.folder, seed=0)

    def close(self) -> None:
        self.data.close()

    def at(self, index: int) -> Record:
        return self.data.at(index)

    def records(self) -> Iterator[Record]:
        return iter(self.data)

    def batches(self) -> Iterator[Batch]:
        if self.source.workload.padded:
            return iter(self.data.padded_batch(BATCH_SIZE))
        return iter(self.data.batch(BATCH_SIZE))


class Lmdb(Flat):
    backend = "lmdb"
