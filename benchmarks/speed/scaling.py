"""How shufcache's start-up time and private memory depend on the number of records."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import shufcache as sc
from benchmarks.harness import Child, log
from benchmarks.speed.rates import Settings
from benchmarks.workloads import BATCH_SIZE, Record

COUNTS = (10_000, 1_000_000, 10_000_000)
STARTS_PER_ROUND = 3


@dataclass
class Size:
    """What was measured on one cache. Memory is the peak of the whole process, in bytes."""

    count: int
    idle_memory: int
    build_memory: int
    read_memory: int
    starts: list[float] = field(default_factory=list)  # seconds from `load` to the first batch

    @property
    def start(self) -> float:
        return median(self.starts)


def measure(settings: Settings) -> list[Size]:
    sizes = []
    with TemporaryDirectory(dir=settings.folder) as root:
        folders = [Path(root, str(count)) for count in COUNTS]
        for full_count, folder in zip(COUNTS, folders, strict=True):
            count = max(BATCH_SIZE, round(full_count * settings.scale))
            building, reading = _memory(_build, folder, count), _memory(_read, folder)
            sizes.append(Size(count, building[0], max(building), max(reading)))
            log(f"scaling: built and read {count:,} records")
        for _ in range(STARTS_PER_ROUND * settings.rounds):
            for size, folder in zip(sizes, folders, strict=True):
                with Child() as child:
                    size.starts.append(child.run(_start, folder))
    return sizes


def _memory(function: Callable[..., None], *args: Any) -> list[int]:
    with Child() as child:
        child.run(_finish_imports)
        with child.private_memory() as samples:
            child.run(function, *args)
    return samples


def _finish_imports() -> None:
    """To call this, a child has to import this module, and so shufcache."""


def _records(count: int) -> Iterator[Record]:
    """Tabular records, from a source whose own memory does not depend on `count`."""
    rows = np.random.default_rng(0).random((1024, 16), dtype=np.float32)
    return ({"x": rows[y % len(rows)], "y": y} for y in range(count))


def _build(folder: Path, count: int) -> None:
    sc.cache(_records(count), folder, seed=0).adapt(progress=False).close()


def _read(folder: Path) -> None:
    with sc.load(folder, seed=0) as data:
        deque(data.batch(BATCH_SIZE), maxlen=0)


def _start(folder: Path) -> float:
    start = time.perf_counter()
    with sc.load(folder, seed=0) as data:
        batches = iter(data.batch(BATCH_SIZE))
        next(batches)
        return time.perf_counter() - start
