"""Bagz with pickled records."""

from collections.abc import Iterable

import bagz

from benchmarks.peers.base import Store, dumps, loads
from benchmarks.workloads import Record

FILE = "data.bag"  # this extension selects no compression


class Bagz(Store):
    def write(self) -> None:
        with bagz.Writer(str(self.folder / FILE)) as writer:
            for record in self.source:
                writer.write(dumps(record))

    def open(self) -> None:
        options = bagz.Reader.Options(
            limits_storage=bagz.LimitsStorage.IN_MEMORY,  # saves a read for each record
            max_parallelism=1,  # the default's many threads cost far more than reads from the page cache
        )
        if self.cold:  # threads now keep the disk busy
            options.max_parallelism = bagz.Reader.Options().max_parallelism
        self.reader = bagz.Reader(str(self.folder / FILE), options)

    def at(self, index: int) -> Record:
        return loads(self.reader[index])

    def take(self, indices: list[int]) -> Iterable[Record]:
        if isinstance(self.source.sample, bytes) and not self.cold:
            # Large records are faster singly: each is unpickled while it is still in the CPU's cache.
            return super().take(indices)
        return map(loads, self.reader.read_indices(indices))
