"""Reading the parts of a build from object storage or a web server. Every read is planned."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from threading import Event

import numpy as np
from numpy.typing import NDArray

from shufcache._base.threads import Pool
from shufcache._native import kernel
from shufcache._native.types import Buffers, Ints
from shufcache._storage.base import BaseStore, ReadBatch, ReadRequest, ReadResult
from shufcache._storage.bucket import CONNECTIONS, Bucket
from shufcache._storage.costs import Device
from shufcache._storage.manifest import Part, file_sizes
from shufcache._storage.planner import planned
from shufcache.errors import CacheChangedError

_SCAN_RECORDS = 1 << 12
_PIECE_BYTES, _PIECES_AHEAD = 4 << 20, 8


class RemoteStore(BaseStore):
    """Nothing is known of the files until they are read, so `faults` fills up on the way."""

    device = Device(
        threads=CONNECTIONS,
        requests_per_call=1,
        largest_request=4 << 20,
        in_flight_share=1 / 8,
        copies=2,
        seek_seconds=2e-3,
        byte_seconds=1e-8,
    )

    def __init__(self, bucket: Bucket, parts: Sequence[Part]) -> None:
        super().__init__(parts)
        self._bucket = bucket
        self._sizes = file_sizes(parts)

    def where(self, name: str = "") -> str:
        return self._bucket.where(name)

    def fetch(self, numbers: int | Ints) -> tuple[Buffers, Ints]:
        with closing(self.stream(iter([(np.atleast_1d(numbers), False)]), None)) as fetched:
            return next(fetched)[1:]

    def stream(self, wanted: Iterator[ReadRequest], budget: int | None) -> Generator[ReadResult, None, None]:
        yield from planned(self, self.divided(wanted), budget)

    def read(self, reads: ReadBatch, scratch: NDArray[np.uint8], stopped: Event) -> None:
        [[offset, size, _]] = reads.requests.tolist()
        data = self._get(reads.file, offset, size, stopped)
        kernel.scatter(np.frombuffer(data, np.uint8), offset, reads.moves, reads.targets)

    def _get(self, name: str, offset: int, size: int, stopped: Event) -> bytes:
        if self.faults.get(name) == "is missing":
            return b""
        try:
            data = self._bucket.get(name, offset, size, stopped)
        except FileNotFoundError:
            data = None
        if data is None and not ((latest := self._bucket.read(stopped)) and name in latest.files):
            raise CacheChangedError(
                f"The cache {self._bucket} was {'replaced' if latest else 'removed'} while it was being read. "
                "Open it again with load()."
            )
        if data is None or len(data) < size:
            self.faults[name] = "is missing" if data is None else f"has fewer than its {self._sizes[name]:,} bytes"
        return data or b""

    def damaged(self, budget: int | None = None) -> Iterator[int]:
        starts = range(0, self.count, _SCAN_RECORDS)
        wanted = ((np.arange(start, min(start + _SCAN_RECORDS, self.count)), True) for start in starts)
        for numbers, buffers, spans in planned(self, wanted, budget, expand=False):
            yield from numbers[kernel.damaged(buffers, spans)].tolist()

    def content(self, part: Part, name: str, start: int = 0) -> Iterator[memoryview]:
        size, stopped = part.files[name], Event()
        with Pool(_PIECES_AHEAD, "download") as pool:
            pieces = ((name, at, min(_PIECE_BYTES, size - at), stopped) for at in range(start, size, _PIECE_BYTES))
            try:
                for data in pool.starmap(self._get, pieces, _PIECES_AHEAD + 1):
                    self.require_whole()
                    yield memoryview(data)
            finally:
                stopped.set()
