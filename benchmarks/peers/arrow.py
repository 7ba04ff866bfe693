"""What the Arrow stores share: typed columns, converted to and from NumPy a whole batch at a time."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.peers.base import Store, chunks
from benchmarks.workloads import Batch, Record, pad

WRITE_ROWS = 1000  # as Hugging Face datasets writes by default


class ArrowStore(Store):
    @abstractmethod
    def table(self, indices: list[int]) -> pa.Table:
        """The rows at `indices`, in that order."""

    @cached_property
    def schema(self) -> pa.Schema:
        sample = self.source.sample
        if isinstance(sample, bytes):
            x = pa.binary()
        else:
            # Arrays of one shape are flat lists of a fixed size, which need no offsets.
            x = pa.list_(pa.from_numpy_dtype(sample.dtype), -1 if self.source.workload.padded else sample.size)
        return pa.schema({"x": x, "y": pa.int64()})

    def record_batches(self) -> Iterator[pa.RecordBatch]:
        for chunk in chunks(self.source, WRITE_ROWS):
            x = self._to_arrow([record["x"] for record in chunk])
            yield pa.record_batch([x, [record["y"] for record in chunk]], schema=self.schema)

    def at(self, index: int) -> Record:
        return next(iter(self.take([index])))

    def take(self, indices: list[int]) -> Iterable[Record]:
        xs, ys = self._columns(indices)
        return ({"x": x, "y": y} for x, y in zip(xs, ys.tolist(), strict=True))

    def batch(self, indices: np.ndarray) -> Batch:
        x, y = self._columns(indices.tolist())
        return {"x": pad(x) if self.source.workload.padded else x, "y": y}

    def _to_arrow(self, rows: list[Any]) -> pa.Array:
        kind = self.schema.field("x").type
        if pa.types.is_fixed_size_list(kind):
            return pa.FixedSizeListArray.from_arrays(np.array(rows).ravel(), type=kind)
        return pa.array(rows, kind)

    def _columns(self, indices: list[int]) -> tuple[Any, np.ndarray]:
        table = self.table(indices)
        return self._from_arrow(table["x"]), table["y"].to_numpy()

    def _from_arrow(self, column: pa.ChunkedArray) -> Any:
        if pa.types.is_binary(column.type):
            return column.to_pylist()
        # Joining copies, even where there is only one chunk.
        rows = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if pa.types.is_fixed_size_list(column.type):
            return rows.flatten().to_numpy().reshape(-1, *self.source.sample.shape)
        values = rows.values.to_numpy()
        return [values[start:stop] for start, stop in pairwise(rows.offsets.to_numpy().tolist())]
