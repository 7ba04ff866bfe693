"""Threads that keep working after the main thread has ended, and that any thread can end.

The garbage collector can end a dropped pass on one of that pass's own threads. Waiting there for the thread itself,
or for one that waits for it, would never end.
"""

import atexit
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_thread = threading.local()
_pools: "WeakSet[Pool]" = WeakSet()


def _groups() -> tuple["ThreadGroup", ...]:
    return getattr(_thread, "groups", ())


class ThreadGroup:
    """The threads of one operation, and those that they start."""

    def __init__(self, name: str) -> None:
        self._name, self._outer = f"shufcache-{name}", _groups()

    def thread(self, work: Callable[[], None]) -> threading.Thread:
        """One more, not yet started."""

        def run() -> None:
            _thread.groups = (*self._outer, self)
            work()

        return threading.Thread(target=run, name=self._name, daemon=True)

    def wait_for(self, *threads: threading.Thread) -> None:
        """Only a thread that this group works for may wait. Another of ours may hold what the group waits for."""
        own = _groups()
        if own == self._outer[: len(own)] and not sys.is_finalizing():
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()


class Pool:
    """Runs calls on up to so many threads. The standard executor takes no work once the main thread has ended."""

    def __init__(self, workers: int, name: str, close_at_exit: bool = True) -> None:
        self._workers, self._group = workers, ThreadGroup(name)
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle, self._closed = threading.Semaphore(0), False
        if close_at_exit:
            _pools.add(self)

    def submit(self, fn: Callable[..., T], *arguments: Any) -> Future[T]:
        if self._closed:
            raise RuntimeError("This pass cannot go on: the program is ending, and its threads have been stopped.")
        future: Future[T] = Future()
        self._calls.put((future, partial(fn, *arguments)))
        if not self._idle.acquire(blocking=False) and len(self._threads) < self._workers:
            self._threads.append(self._group.thread(self._serve))
            self._threads[-1].start()
        return future

    def starmap(self, fn: Callable[..., T], arguments: Iterable[tuple[Any, ...]], window: int) -> Iterator[T]:
        """The results in order, with at most `window` calls under way or waiting to be taken."""
        futures = (self.submit(fn, *each) for each in arguments)
        return map(Future.result, lookahead(futures, window - 1, Future.done))

    def _serve(self) -> None:
        while call := self._calls.get():
            self._run(*call)
            del call  # or an idle thread would keep its last result
            self._idle.release()
        self._calls.put(None)  # for the next thread

    def _run(self, future: Future[T], call: Callable[[], T]) -> None:
        if self._closed:
            future.cancel()
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    def join(self) -> None:
        """Do the calls that were submitted, and end the threads."""
        self._calls.put(None)
        self._group.wait_for(*self._threads)

    def close(self) -> None:
        """The calls that have begun finish, and the others are dropped."""
        self._closed = True
        self.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def lookahead(items: Iterator[T], count: int, is_ready: Callable[[T], bool] = lambda _: False) -> Iterator[T]:
    """Makes `count` items before they are needed, or half that if the first is ready. An error waits for its turn."""
    made: deque[T] = deque()
    try:
        for item in items:
            made.append(item)
            while len(made) > count or (2 * len(made) > count + 1 and is_ready(made[0])):
                yield made.popleft()
    except Exception:
        yield from made
        raise
    yield from made


def in_background(make: Callable[[], Iterator[T]], count: int) -> Generator[T, None, None]:
    """Goes through an iterator on a thread, up to `count` items ahead. A Pool would need a Future for each of them."""
    ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    room, stopped, group = threading.Semaphore(count), threading.Event(), ThreadGroup("prefetch")

    def work() -> None:
        try:
            items = make()
            while room.acquire() and not stopped.is_set():
                ready.put((next(items), None))
        except BaseException as error:  # StopIteration too
            ready.put((None, error))

    thread = group.thread(work)
    try:
        thread.start()  # this waits for the thread, so Ctrl-C often lands here
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            room.release()
            yield item
    finally:
        stopped.set()
        room.release()
        group.wait_for(thread)


class ShutdownSafeExecutor(ThreadPoolExecutor):
    """For an event loop, which takes no other class. Once the main thread has ended, a Pool does its work."""

    def __init__(self, workers: int, name: str) -> None:
        super().__init__(workers, name)
        self._late = Pool(workers, name)

    def submit(self, fn: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        try:
            return super().submit(fn, *arguments, **keywords)
        except RuntimeError:
            return self._late.submit(partial(fn, *arguments, **keywords))


@atexit.register
def _close_pools() -> None:
    """A thread that is still in a user's native code when the interpreter is taken down can abort the process."""
    for pool in list(_pools):
        pool.close()
