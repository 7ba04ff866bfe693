"""tf.data's file cache, followed by a shuffle buffer that holds every record."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.peers.base import Store, chunks
from benchmarks.workloads import BATCH_SIZE, Batch, Record


class TfData(Store):
    reads = ("batches", "records")
    whole_epochs = True  # each epoch begins by filling the buffer

    def write(self) -> None:
        # Skipping past the end completes the cache without handing any element to Python.
        list(self._cached().skip(len(self.source) + 1))
        # TensorFlow warns of a partly read cache even after a whole pass. The index file is what tells.
        if not (self.folder / "cache.index").exists():
            raise RuntimeError("tf.data did not finish its cache")

    def open(self) -> None:
        data = self._cached().shuffle(len(self.source), seed=0)
        data = data.padded_batch(BATCH_SIZE) if self.source.workload.padded else data.batch(BATCH_SIZE)
        # Its performance guide ends every pipeline with this prefetch.
        self.data = data.prefetch(tf.data.AUTOTUNE)

    def batches(self) -> Iterator[Batch]:
        for batch in self.data.as_numpy_iterator():
            x = batch["x"]
            yield {"x": x.tolist() if x.dtype == object else x, "y": batch["y"]}

    def records(self) -> Iterator[Record]:
        # Each element that crosses into Python is costly, so batches cross and are taken apart here.
        for batch in self.data.as_numpy_iterator():
            xs = batch["x"]
            if "length" in batch:
                xs = [x[:length] for x, length in zip(xs, batch["length"].tolist(), strict=True)]
            yield from ({"x": x, "y": y} for x, y in zip(xs, batch["y"].tolist(), strict=True))

    def _cached(self) -> tf.data.Dataset:
        return self.uncached().cache(str(self.folder / "cache"))

    def uncached(self) -> tf.data.Dataset:
        sample, padded = self.source.sample, self.source.workload.padded
        integers = tf.TensorSpec([None], tf.int64)
        if isinstance(sample, bytes):
            signature = {"x": tf.TensorSpec([None], tf.string), "y": integers}
        elif padded:
            signature = {"x": tf.TensorSpec([None, None], sample.dtype), "y": integers, "length": integers}
        else:
            signature = {"x": tf.TensorSpec([None, *sample.shape], sample.dtype), "y": integers}
        data = tf.data.Dataset.from_generator(self._source_batches, output_signature=signature).unbatch()
        if padded:
            data = data.map(lambda record: {**record, "x": record["x"][: record["length"]]})
        return data

    def _source_batches(self) -> Iterator[dict[str, Any]]:
        # from_generator too pays for each element, so it is fed batches.
        for chunk in chunks(self.source):
            batch = self.source.workload.collate(chunk)
            if self.source.workload.padded:
                batch["length"] = np.array([len(record["x"]) for record in chunk])
            yield batch
