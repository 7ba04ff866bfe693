"""Hugging Face datasets, on a memory-mapped Arrow file."""

import datasets
import pyarrow as pa
from datasets.arrow_writer import ArrowWriter

from benchmarks.peers.arrow import ArrowStore

FILE = "data.arrow"


class HuggingFace(ArrowStore):
    def write(self) -> None:
        # The writer behind Dataset.from_generator, spared the encoding of one example at a time.
        with ArrowWriter(schema=self.schema, path=str(self.folder / FILE)) as writer:
            for batch in self.record_batches():
                writer.write_table(pa.Table.from_batches([batch]))
            writer.finalize()

    def open(self) -> None:
        # The "numpy" format converts row by row, and widens small integers to int64.
        self.dataset = datasets.Dataset.from_file(str(self.folder / FILE)).with_format("arrow")

    def table(self, indices: list[int]) -> pa.Table:
        # Indexing by a list is what its torch integration does. shuffle() would add a second look-up.
        return self.dataset[indices if len(indices) > 1 else indices[0]]
