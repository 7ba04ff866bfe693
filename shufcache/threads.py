"""Threads that work on after the main thread has ended, and that any thread can end.

The garbage collector can end a dropped pass on one of that pass's own threads. Waiting there for the thread itself,
or for one that waits for it, would never end.
"""

import atexit
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_thread = threading.local()
_pools: "WeakSet[Pool]" = WeakSet()


def _served() -> tuple["Crew", ...]:
    return getattr(_thread, "crews", ())


class Crew:
    """The threads of one operation, and those that they start."""

    def __init__(self, name: str) -> None:
        self._name, self._outer = f"shufcache-{name}", _served()

    def thread(self, work: Callable[[], None]) -> threading.Thread:
        """One more, not yet started."""

        def run() -> None:
            _thread.crews = (*self._outer, self)
            work()

        return threading.Thread(target=run, name=self._name, daemon=True)

    def wait_for(self, *threads: threading.Thread) -> None:
        """Only a thread that this crew works for may wait. Any other of ours may hold what the crew is waiting for."""
        served = _served()
        if served == self._outer[: len(served)] and not sys.is_finalizing():
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()


class Pool:
    """Runs calls on up to so many threads. The standard executor takes no work once the main thread has ended."""

    def __init__(self, workers: int, name: str) -> None:
        self._workers, self._crew = workers, Crew(name)
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle, self._closed = threading.Semaphore(0), False
        _pools.add(self)

    def submit(self, fn: Callable[..., T], *arguments: Any) -> Future[T]:
        if self._closed:
            raise RuntimeError("This pass cannot go on: the program is ending, and its threads have been stopped.")
        future: Future[T] = Future()
        self._calls.put((future, partial(fn, *arguments)))
        if not self._idle.acquire(blocking=False) and len(self._threads) < self._workers:
            self._threads.append(self._crew.thread(self._serve))
            self._threads[-1].start()
        return future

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

    def close(self) -> None:
        """The calls that have begun finish, and the others are dropped."""
        self._closed = True
        self._calls.put(None)
        self._crew.wait_for(*self._threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LastingExecutor(ThreadPoolExecutor):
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
