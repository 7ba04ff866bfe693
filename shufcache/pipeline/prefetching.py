"""Working ahead of the consumer, on a thread."""

import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from shufcache.padding import Padding
from shufcache.pipeline.ops import Beneath, Blocks, Follower, Leaf, Length, Moved, When, through
from shufcache.threads import Crew
from shufcache.tracking import Mark, Tracked


def _ahead(make: Callable[[], Iterator[Any]], count: int) -> Generator[Any, None, None]:
    ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    room, stopped, crew = threading.Semaphore(count), threading.Event(), Crew("prefetch")

    def work() -> None:
        try:
            elements = make()
            while room.acquire() and not stopped.is_set():
                ready.put((next(elements), None))
        except BaseException as error:  # StopIteration too
            ready.put((None, error))

    thread = crew.thread(work)
    try:
        thread.start()  # this waits for the thread, so Ctrl-C often lands here
        while True:
            element, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            room.release()
            yield element
    finally:
        stopped.set()
        room.release()
        crew.wait_for(thread)


@dataclass(frozen=True, eq=False)
class Prefetch(Moved):
    count: int

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return ()

    def records(self, blocks: Blocks, when: When) -> Iterator[Any]:
        return when.own(_ahead(lambda: self.parent.records(blocks, when), self.count))

    def batches(self, blocks: Blocks, when: When, padding: Padding | None) -> Iterator[Any]:
        return when.own(_ahead(lambda: self.parent.batches(blocks, when, padding), self.count))

    def beneath(self) -> Beneath:
        return through(self, self.parent)


@dataclass(frozen=True, eq=False)
class PrefetchStream(Follower):
    count: int

    @property
    def cardinality(self) -> Length | None:
        return self.parent.cardinality

    def elements(self, when: When) -> Iterator[Any]:
        return when.own(_ahead(lambda: self.parent.elements(when), self.count))

    def tracked(self, when: When, mark: Mark = None) -> Tracked:
        return when.own(_ahead(lambda: self.parent.tracked(when, mark), self.count))
