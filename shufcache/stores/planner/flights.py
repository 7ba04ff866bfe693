"""Keeping many reads in flight, in a bounded amount of memory."""

import threading
from queue import Empty, Queue
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from shufcache import disk
from shufcache.stores.base import BaseStore, Reads
from shufcache.stores.planner.sizing import Sizing
from shufcache.threads import Crew

_ALIGNMENT_SLACK = 2 * disk.BLOCK_BYTES
_SMALL_SCRATCH = 1 << 18
_IDLE_SECONDS = 0.5  # after which a thread ends, since a process may have hundreds of passes that mostly wait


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
        self._store, self._sizing, self.crew = store, sizing, Crew("read")
        large = 3 * sizing.request_bytes + _SMALL_SCRATCH  # a request, and the gap before it
        # Not a SimpleQueue, whose get() can miss its time-out when several threads wait.
        self._jobs: Queue[tuple[Flight, Reads, int] | None] = Queue()
        self._threads: list[threading.Thread] = []
        self._serving = 0
        self._spare: dict[int, list[NDArray[np.uint8]]] = {_SMALL_SCRATCH: [], large: []}
        self._bytes = self._calls = 0
        # The consumer takes the lock itself: Ctrl-C in a Condition's __enter__ or __exit__ would leave it held.
        self.lock = threading.RLock()
        self.changed, self.stopped = threading.Condition(self.lock), threading.Event()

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
            self._jobs.put((flight, reads, size))
            if self._serving >= min(self._calls, self._store.device.threads):
                return
            self._serving += 1
        self._add_thread()

    def _add_thread(self) -> None:
        thread = self.crew.thread(self._serve)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _serve(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_SECONDS)
            except Empty:
                with self.changed:
                    if self._jobs.empty():
                        self._serving -= 1
                        if not self._serving:
                            self._drop_scratch()
                        return
                continue
            if job is None:
                return
            self._read(*job)
            del job  # or it would keep its window's memory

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
        with self.lock:
            self.changed.wait_for(lambda: not flight.pending or flight.error or self.stopped.is_set())
        if flight.error:
            raise flight.error
        if self.stopped.is_set():
            raise StoppedError

    def stop(self) -> None:
        self.stopped.set()
        with self.lock:
            self.changed.notify_all()

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        self._drop_scratch()

    def _drop_scratch(self) -> None:
        for spare in self._spare.values():
            spare.clear()
