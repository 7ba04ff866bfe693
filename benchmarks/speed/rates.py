"""Build and read rates of several stores on one workload."""

import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.checks import check_batches, check_records
from benchmarks.harness import Child, keep_freed_memory, log, rate, sync_tree, tree_size
from benchmarks.peers import PEERS
from benchmarks.report import rounded
from benchmarks.workloads import BATCH_SIZE, SHAPES, WORKLOADS, Source

WINDOW_SECONDS = 0.5
BUILD_SECONDS = 1.0  # for each round: a store that has used up the total is not built again
CHECKED_RECORDS = {"batches": 16 * BATCH_SIZE, "records": 16 * BATCH_SIZE, "at": BATCH_SIZE}

# Stores take turns, so that a slow spell of the machine falls on both sides of a ratio. Where the page
# cache might not hold every store's copy of the data, only these do, and the others run alone.
INTERLEAVED = ("shufcache", "raw", "shufcache-lmdb", "lmdb", "datasets")
SMALL_PAYLOAD = 200 << 20


@dataclass(frozen=True)
class Settings:
    folder: Path
    scale: float
    rounds: int
    default_malloc: bool = False


@dataclass
class Result:
    """One store on one workload."""

    count: int
    payload: int | None  # bytes in the records themselves, for the standard workloads
    disk: int
    samples: dict[str, list[float]]  # records a second in each round, for "build" and for each read

    def rate(self, measure: str) -> float | None:
        return median(self.samples[measure]) if measure in self.samples else None


Results = dict[str, dict[str, Result]]  # by workload, then by peer


class Trial:
    """A store, its source and its half-read epochs. It lives in a child process."""

    def __init__(self, peer: str, workload: str, scale: float, folder: Path) -> None:
        self.source = Source((WORKLOADS | SHAPES)[workload].scaled(scale))
        self.store = PEERS[peer].load()(folder, self.source)
        self.steps: dict[str, Iterator[int]] = {}

    def build(self) -> float:
        """Seconds until the records are safe on the disk."""
        shutil.rmtree(self.store.folder)
        self.store.folder.mkdir()
        os.sync()  # or this build's sync would pay for earlier writes and deletions
        start = time.perf_counter()
        self.store.write()
        sync_tree(self.store.folder)
        return time.perf_counter() - start

    def open(self) -> tuple[str, ...]:
        """Check, and so warm up, each way of reading that the store has, and return their names."""
        self.store.open()
        indices = np.random.default_rng(1).permutation(len(self.source)).tolist()
        for read in self.store.reads:
            epoch = partial(map, self.store.at, indices) if read == "at" else getattr(self.store, read)
            check = check_batches if read == "batches" else check_records
            check(epoch(), self.source, CHECKED_RECORDS[read])
            self.steps[read] = self._steps(read, epoch)
        return self.store.reads

    def read(self, read: str, seconds: float) -> float:
        return rate(self.steps[read], seconds)

    def close(self) -> None:
        self.steps.clear()
        self.store.close()

    def _steps(self, read: str, epoch: Callable[[], Iterator[Any]]) -> Iterator[int]:
        # A window goes on where the last one stopped. Starting afresh would charge a slow store for
        # the order of a whole epoch, of which it then reads a sliver.
        items = chain.from_iterable(make() for make in repeat(epoch))
        while True:
            if self.store.whole_epochs:
                deque(epoch(), maxlen=0)
                yield len(self.source)
            elif read == "batches":
                yield len(next(items)[self.source.workload.number_key])
            else:
                deque(islice(items, BATCH_SIZE), maxlen=0)
                yield BATCH_SIZE


def measure(workload: str, peers: Sequence[str], settings: Settings) -> dict[str, Result]:
    source = Source((WORKLOADS | SHAPES)[workload].scaled(settings.scale))
    payload = sum(memoryview(record["x"]).nbytes + 8 for record in source) if workload in WORKLOADS else None
    together = [peer for peer in peers if peer in INTERLEAVED or (payload or 0) < SMALL_PAYLOAD]
    groups = [together, *([peer] for peer in peers if peer not in together)]
    results = {}
    for group in groups:
        for peer, (disk, samples) in _take_turns(workload, len(source), group, settings).items():
            results[peer] = Result(len(source), payload, disk, samples)
            rates = ", ".join(f"{name} {rounded(median(values))}" for name, values in samples.items())
            log(f"{workload}, {peer}: {rates}")
    return results


def _take_turns(
    workload: str, count: int, peers: Sequence[str], settings: Settings
) -> dict[str, tuple[int, dict[str, list[float]]]]:
    """Each peer's bytes on disk and its rates. The data is gone when this returns."""
    window = WINDOW_SECONDS * min(1.0, max(0.02, settings.scale))
    with ExitStack() as stack:
        folders = {p: Path(stack.enter_context(TemporaryDirectory(dir=settings.folder))) for p in peers}
        children = {peer: stack.enter_context(Child()) for peer in peers}
        for peer, child in children.items():
            child.host(Trial, peer, workload, settings.scale, folders[peer])
            if not settings.default_malloc:
                child.run(keep_freed_memory)

        builds: dict[str, list[float]] = {peer: [] for peer in peers}
        for peer in [*peers] * settings.rounds:
            if sum(builds[peer]) < BUILD_SECONDS * settings.rounds:
                builds[peer].append(children[peer].call(Trial.build))
        samples = {peer: {"build": [count / seconds for seconds in builds[peer]]} for peer in peers}

        for peer, child in children.items():
            samples[peer] |= {read: [] for read in child.call(Trial.open)}
            stack.callback(child.call, Trial.close)
            if not settings.default_malloc:
                child.run(keep_freed_memory)  # again, since TensorFlow changes it while building
        for read in CHECKED_RECORDS:
            for peer in [peer for peer in peers if read in samples[peer]] * settings.rounds:
                samples[peer][read].append(children[peer].call(Trial.read, read, window))
        return {peer: (tree_size(folders[peer]), samples[peer]) for peer in peers}
