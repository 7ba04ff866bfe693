"""Keeping many reads in flight, in a bounded amount of memory."""

import threading
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from shufcache import disk
from shufcache.stores.base import BaseStore, Reads
from shufcache.stores.planner.sizing import Sizing

THREAD_NAME = "shufcache-read"
_ALIGNMENT_SLACK = 2 * max(disk.ALIGNMENTS)
_SMALL_SCRATCH = 1 << 18


class StoppedError(Exception):
    """The consumer has gone."""


class Flight:
    """Reads that are waited for together."""

    def __init__(self) -> None:
        self.pending = 0
        self.error: BaseException | None = None
        self.began = self.ended = perf_counter()


class Flights:
    """`changed` guards all that the threads of one pass share, and `stopped` ends them."""

    def __init__(self, store: BaseStore, sizing: Sizing) -> None:
        self._store, self._sizing = store, sizing
        large = 3 * sizing.request_bytes + _SMALL_SCRATCH  # a request, and the gap before it
        self._pool = ThreadPoolExecutor(store.device.threads, THREAD_NAME)
        self._spare: dict[int, list[NDArray[np.uint8]]] = {_SMALL_SCRATCH: [], large: []}
        self._bytes = self._calls = 0
        self.changed, self.stopped = threading.Condition(), threading.Event()

    def start(self, flight: Flight, reads: Reads) -> None:
        """Waits until there is room for these reads."""
        sizes = reads.requests[:, 1].tolist()
        size = max(max(sizes), min(sum(sizes), _SMALL_SCRATCH - _ALIGNMENT_SLACK)) + _ALIGNMENT_SLACK
        with self.changed:
            room, calls = self._sizing.flight_bytes - size, 2 * self._store.device.threads
            while self._calls and (self._bytes > room or self._calls >= calls):
                self.changed.wait()
            if flight.error:
                raise flight.error
            if self.stopped.is_set():
                raise StoppedError
            self._bytes, self._calls = self._bytes + size, self._calls + 1
            flight.pending += 1
        self._pool.submit(self._read, flight, reads, size)

    def _read(self, flight: Flight, reads: Reads, size: int) -> None:
        try:
            if not (self.stopped.is_set() or flight.error):
                scratch = self._scratch(size)
                self._store.read(reads, scratch, self.stopped)
                self._spare.get(len(scratch), []).append(scratch)
        except BaseException as error:
            flight.error = flight.error or error
        with self.changed:
            self._bytes, self._calls = self._bytes - size, self._calls - 1
            flight.pending, flight.ended = flight.pending - 1, perf_counter()
            self.changed.notify_all()

    def _scratch(self, size: int) -> NDArray[np.uint8]:
        size = next((kind for kind in self._spare if size <= kind), size)
        try:
            return self._spare[size].pop()
        except LookupError:
            return disk.lazy_bytes(size)

    def land(self, flight: Flight) -> None:
        """Wait for a flight whose reads have all been started."""
        with self.changed:
            self.changed.wait_for(lambda: not flight.pending or flight.error or self.stopped.is_set())
        if flight.error:
            raise flight.error
        if self.stopped.is_set():
            raise StoppedError

    def stop(self) -> None:
        self.stopped.set()
        with self.changed:
            self.changed.notify_all()

    def close(self) -> None:
        self._pool.shutdown()
        for spare in self._spare.values():
            spare.clear()
