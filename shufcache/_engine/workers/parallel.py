"""A function over tasks, in order and in bounded memory: in this thread, on threads, or on processes."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from threading import Event
from time import monotonic
from typing import Any

from shufcache._base.threads import Pool
from shufcache._engine.workers.processes import Outcome, ProcessPool, Task, attempt

# Quick tasks travel in chunks of about this long, which also bounds the memory that a chunk can fill.
_THREAD_SECONDS, _PROCESS_SECONDS = 0.002, 0.03
_LARGEST_CHUNK = 256
_CHUNKS_PER_WORKER = 3


def outcomes(
    fn: Callable[..., Any], tasks: Iterator[Task], workers: int, processes: bool
) -> Generator[Outcome, None, None]:
    """Gives (result, error) for each task. An error in `tasks` itself is raised when its turn comes."""
    if not workers:
        for task in tasks:
            yield attempt(fn, task)
        return
    stopped, size, seconds = Event(), 1, _PROCESS_SECONDS if processes else _THREAD_SECONDS

    def on_thread(turn: int, chunk: list[Task]) -> tuple[list[Outcome], float]:
        began = monotonic()
        return [attempt(fn, task) for task in chunk if not stopped.is_set()], monotonic() - began

    with ExitStack() as cleanup:
        # Two threads serve each process, so that one prepares a chunk while the other waits for one.
        threads = cleanup.enter_context(Pool(workers * (1 + processes), "map"))
        cleanup.callback(stopped.set)
        run = cleanup.enter_context(closing(ProcessPool(fn, workers))).run if processes else on_thread
        chunks = enumerate(_chunks(tasks, lambda: size, seconds))
        for done, took in threads.starmap(run, chunks, workers * _CHUNKS_PER_WORKER):
            size = max(1, min(2 * size, _LARGEST_CHUNK, int(seconds * len(done) / max(took, 1e-9))))
            yield from done


def _chunks(tasks: Iterator[Task], size: Callable[[], int], seconds: float) -> Iterator[list[Task]]:
    while True:
        chunk, most, deadline = [], size(), monotonic() + seconds
        try:
            for task in tasks:
                chunk.append(task)
                if len(chunk) >= most or monotonic() >= deadline:
                    break
        except Exception:
            yield chunk
            raise
        if not chunk:
            return
        yield chunk
