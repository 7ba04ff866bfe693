"""A function over jobs, in order and in bounded memory: in this thread, on threads, or on processes."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from itertools import count
from threading import Event
from time import monotonic
from typing import Any

from shufcache.pipeline.worker import Chunk, Job, Outcome, ProcessPool, attempt
from shufcache.threads import Pool

# Quick jobs travel in chunks of about this long, which also bounds the memory that a chunk can fill.
_THREAD_SECONDS, _PROCESS_SECONDS = 0.002, 0.03
_LARGEST_CHUNK = 256
_CHUNKS_PER_WORKER = 3


def outcomes(
    fn: Callable[..., Any], jobs: Iterator[Job], workers: int, processes: bool
) -> Generator[Outcome, None, None]:
    """Gives (result, error) for each job. An error in `jobs` itself is raised when its turn comes."""
    if not workers:
        for job in jobs:
            yield attempt(fn, job)
        return
    stopped = Event()

    def on_thread(turn: int, chunk: Chunk) -> tuple[list[Outcome], float]:
        began = monotonic()
        return [attempt(fn, job) for job in chunk if not stopped.is_set()], monotonic() - began

    with ExitStack() as cleanup:
        # Two threads serve each process, so that one prepares a chunk while the other waits for one.
        threads = cleanup.enter_context(Pool(workers * (1 + processes), "map"))
        cleanup.callback(stopped.set)
        run = cleanup.enter_context(closing(ProcessPool(fn, workers))).run if processes else on_thread
        seconds = _PROCESS_SECONDS if processes else _THREAD_SECONDS
        window, turns = workers * _CHUNKS_PER_WORKER, count()
        yield from _in_order(lambda chunk: threads.submit(run, next(turns), chunk), jobs, window, seconds)


def _in_order(
    submit: Callable[[Chunk], Future[tuple[list[Outcome], float]]],
    jobs: Iterator[Job],
    window: int,
    seconds: float,
) -> Iterator[Outcome]:
    pending: deque[Future[tuple[list[Outcome], float]]] = deque()
    size, more = 1, True
    failure: Exception | None = None
    while more or pending:
        if more and len(pending) < window and not (pending and pending[0].done() and 2 * len(pending) > window):
            chunk: Chunk = []
            try:
                more = _gather(chunk, jobs, size, monotonic() + seconds)
            except Exception as error:
                more, failure = False, error
            if chunk:
                pending.append(submit(chunk))
        else:
            done, took = pending.popleft().result()
            size = max(1, min(2 * size, _LARGEST_CHUNK, int(seconds * len(done) / max(took, 1e-9))))
            yield from done
    if failure:
        raise failure


def _gather(chunk: Chunk, jobs: Iterator[Job], size: int, deadline: float) -> bool:
    """Fill a chunk. Returns whether there may be more jobs."""
    for job in jobs:
        chunk.append(job)
        if len(chunk) >= size or monotonic() >= deadline:
            return True
    return False
