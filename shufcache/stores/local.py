"""Reading the parts of a build from a folder. Both back ends share this one bounds-checked path."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shufcache import disk
from shufcache._native import kernel
from shufcache._native.types import BUFFER, CRC_BYTES, LENGTH, OFFSET, PART, SEED, Buffers, Ints
from shufcache.errors import CorruptCacheError
from shufcache.manifest import Part
from shufcache.stores import compression

_SCAN_RECORDS = 1 << 14


class Store:
    """Maps every file at once, so that a rebuild cannot take one away. A missing file counts as damage."""

    def __init__(self, folder: Path, parts: Sequence[Part]) -> None:
        self.folder, self.parts = folder, tuple(parts)
        self._firsts = list(accumulate((part.count for part in parts), initial=0))
        self.count = self._firsts[-1]
        self.faults: dict[str, str] = {}  # by file: what was wrong with it when it was opened
        self._data = tuple(self._map(part, part.data_file) for part in parts)
        self._indexes = tuple(disk.NO_BYTES if part.stride else self._map(part, part.index_file) for part in parts)
        rows = [(first, part.stride, part.salt) for first, part in zip(self._firsts, parts, strict=False)]
        self._table = np.array(rows, np.int64).reshape(-1, 3)
        compressed = [part.compression is not None for part in parts]
        self._compressed = np.array(compressed) if any(compressed) else None

    def _map(self, part: Part, name: str) -> NDArray[np.uint8]:
        try:
            content = disk.map_file(self.folder / name)
        except (FileNotFoundError, IsADirectoryError):
            self.faults[name] = "is missing"
            return disk.NO_BYTES
        if len(content) < part.files[name]:
            self.faults[name] = f"has {len(content):,} of its {part.files[name]:,} bytes"
        return content

    def fetch(self, numbers: int | Ints) -> tuple[Buffers, Ints]:
        """Where these records' bodies are. Whoever reads a body checks it, which the kernel does."""
        spans = kernel.locate(self._table, self._indexes, numbers)
        if self._compressed is None:
            return self._data, spans
        rows = np.flatnonzero(self._compressed[spans[:, PART]])
        intact = rows[~kernel.damaged(self._data, spans[rows])]
        views = {part: self._data[part].data for part in set(spans[intact, PART].tolist())}
        bodies = compression.expand(views[part][at : at + size] for part, at, size, *_ in spans[intact].tolist())
        lengths = np.array([-1 if body is None else len(body) for body in bodies], np.int64)
        sizes = np.maximum(lengths, 0)
        spans[rows, LENGTH] = -1
        spans[intact, BUFFER], spans[intact, SEED] = len(self._data), -1
        spans[intact, OFFSET], spans[intact, LENGTH] = np.cumsum(sizes) - sizes, lengths
        return (*self._data, np.frombuffer(b"".join(filter(None, bodies)), np.uint8)), spans

    def body(self, number: int) -> tuple[bytes, int]:
        """One record's checked body, and the number of its part."""
        buffers, spans = self.fetch(number)
        if kernel.damaged(buffers, spans)[0]:
            raise CorruptCacheError("its checksum does not match")
        buffer, offset, length, _, part = spans[0].tolist()
        return buffers[buffer][offset : offset + length].tobytes(), part

    def damage(self, number: int, reason: object) -> CorruptCacheError:
        part = self.parts[bisect_right(self._firsts, number) - 1]
        faults = [f"{name} {self.faults[name]}" for name in part.files if name in self.faults]
        return CorruptCacheError(
            f"Record {number} in {str(self.folder / part.data_file)!r} is damaged: {', '.join(faults) or reason}. "
            "verify() lists the damaged records. Restore the cache from a copy, or rebuild with adapt(force=True)."
        )

    def _scan(self) -> Iterator[tuple[Ints, Ints]]:
        for start in range(0, self.count, _SCAN_RECORDS):
            numbers = np.arange(start, min(start + _SCAN_RECORDS, self.count), dtype=np.int64)
            yield numbers, kernel.locate(self._table, self._indexes, numbers)

    def damaged(self) -> Iterator[int]:
        """The records whose frames fail their checks, found in the order of the files."""
        for numbers, spans in self._scan():
            yield from numbers[kernel.damaged(self._data, spans)].tolist()

    def is_intact(self) -> bool:
        return not self.faults and next(self.damaged(), None) is None

    def frames(self) -> Iterator[memoryview]:
        """Every frame as it is stored, unchecked."""
        views = [data.data for data in self._data]
        for _, spans in self._scan():
            for part, offset, length, *_ in spans.tolist():
                yield views[part][offset : offset + length + CRC_BYTES]

    def file(self, part: int, name: str) -> NDArray[np.uint8]:
        """The content of one of a part's files, as it was mapped."""
        return (self._data if name == self.parts[part].data_file else self._indexes)[part]
