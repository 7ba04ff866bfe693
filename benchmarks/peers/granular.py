"""granular with its own encoders, a column to each field. It has no batched read of scattered records."""

import granular

from benchmarks.peers.base import Store, chunks
from benchmarks.workloads import Record


class Granular(Store):
    def write(self) -> None:
        spec = {"x": "bytes" if isinstance(self.source.sample, bytes) else "array", "y": "i64"}
        with granular.DatasetWriter(self.folder, spec, granular.encoders) as writer:
            # The default flushes every file after every record.
            for chunk in chunks(self.source, 64):
                for record in chunk:
                    writer.append(record, flush=False)
                writer.flush()

    def open(self) -> None:
        # Its README advises keeping the index and small columns in memory.
        self.reader = granular.DatasetReader(self.folder, granular.decoders, cache_index=True, cache_keys=("y",))

    def close(self) -> None:
        self.reader.close()

    def at(self, index: int) -> Record:
        return self.reader[index]
