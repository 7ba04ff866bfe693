"""The raw limits: plain file writes, and np.take on a memory map. No index, encoding or checksum."""

from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.peers.base import Store
from benchmarks.workloads import Batch, Source


class Raw(Store):
    def __init__(self, folder: Path, source: Source) -> None:
        super().__init__(folder, source)
        # np.take needs rows of one size.
        fixed = isinstance(source.sample, np.ndarray) and not source.workload.padded
        self.reads = ("batches",) if fixed else ()

    def write(self) -> None:
        numbers = array("q")
        # A large buffer keeps system calls out of the cost of small records.
        with (self.folder / "x").open("wb", buffering=1 << 20) as file:
            for record in self.source:
                file.write(record["x"])
                numbers.append(record["y"])
        (self.folder / "y").write_bytes(numbers)

    def open(self) -> None:
        if self.reads:
            sample = self.source.sample
            # Plain views, since the memmap subclass adds Python code to every call.
            self.x = np.asarray(np.memmap(self.folder / "x", sample.dtype, "r")).reshape(-1, *sample.shape)
            self.y = np.asarray(np.memmap(self.folder / "y", np.int64, "r"))

    def batches(self) -> Iterator[Batch]:
        for indices in self.order():
            yield {"x": self.x.take(indices, axis=0), "y": self.y.take(indices)}
