"""Ending an operation's threads from any thread.

The garbage collector can end a dropped pass on one of that pass's own threads. Waiting there for the thread itself,
or for one that waits for it, would never end.
"""

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_thread = threading.local()


def _served() -> tuple["Crew", ...]:
    return getattr(_thread, "crews", ())


class Crew:
    """The threads of one operation, and those that they start."""

    def __init__(self) -> None:
        self._outer = _served()

    def enlist(self) -> None:
        """Each of the operation's threads calls this first."""
        _thread.crews = (*self._outer, self)

    def can_be_waited_for(self) -> bool:
        return self not in _served() and not sys.is_finalizing()


@contextmanager
def thread_pool(workers: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """On leaving, the calls that have begun finish, and the others are dropped."""
    crew = Crew()
    pool = ThreadPoolExecutor(workers, name, crew.enlist)
    try:
        yield pool
    finally:
        pool.shutdown(wait=crew.can_be_waited_for(), cancel_futures=True)
