"""Lance with its default file format, which is laid out for random access."""

import lance
import pyarrow as pa

from benchmarks.peers.arrow import ArrowStore


class Lance(ArrowStore):
    def write(self) -> None:
        # An iterator of record batches is its way to write more than fits in memory.
        lance.write_dataset(self.record_batches(), self.folder, self.schema)

    def open(self) -> None:
        self.dataset = lance.dataset(self.folder)

    def table(self, indices: list[int]) -> pa.Table:
        # One take for each batch, as in its own map-style torch data set.
        return self.dataset.take(indices)
