"""Measure what checkpoints save and cost, what workers gain, and how fast verify() is. Prints Markdown."""

import math
import os
import random
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import shufcache as sc
from benchmarks import report
from benchmarks.harness import evict, log, options, seconds
from benchmarks.report import Findings, Verdict, rounded
from benchmarks.workloads import WORKLOADS, Source
from shufcache._writing import writer


class Bench:
    def __init__(self, folder: Path, scale: float, rounds: int) -> None:
        self.folder, self.scale, self.rounds = folder, scale, rounds

    def numbers(self, count: int) -> sc.Dataset:
        return sc.from_sequence(range(max(64, round(count * self.scale))))

    def rates(self, *sources: Callable[[], float]) -> list[float]:
        """The median of each, taken in turns."""
        return [median(each) for each in zip(*([f() for f in sources] for _ in range(self.rounds)), strict=True)]

    def adapt(self, source: sc.Dataset) -> float:
        """Records a second, with the start of the workers and every sync included."""
        with TemporaryDirectory(dir=self.folder) as path:
            os.sync()
            return len(source) / seconds(partial(sc.cache(source, path).adapt, progress=False))


def _stamped(times: Any, number: int) -> int:
    time.sleep(0.001)
    times[number] = times[number] or time.monotonic()
    return number


def _adapt_stamped(times: Any, path: str) -> None:
    source = sc.from_sequence(range(len(times))).map(lambda number: _stamped(times, number))
    sc.cache(source, path).adapt(progress=False)


def _killed_after(delay: float, path: str) -> list[float]:
    """When each record was made, in a build that is killed this long after its first."""
    context = get_context("spawn")
    times = context.RawArray("d", 100_000)
    builder = context.Process(target=_adapt_stamped, args=(times, path))
    builder.start()
    while builder.is_alive() and not any(times):
        time.sleep(0.01)
    time.sleep(delay)
    builder.kill()
    builder.join()
    return list(times)


def repeated_work(bench: Bench) -> Findings:
    rng, repeated = random.Random(0), []
    for _ in range(2 * bench.rounds):
        with TemporaryDirectory(dir=bench.folder) as path:
            first = _killed_after(rng.uniform(4, 16) * bench.scale, path)
            second = _killed_after(0, path)
        again = next(number for number, made in enumerate(second) if made)
        repeated.append(max(first) - first[again] if first[again] else 0)
    yield f"seconds of work repeated after each of {len(repeated)} kills", ", ".join(f"{s:.1f}" for s in repeated)
    yield Verdict("work repeated after a kill, at worst", "10 s", max(repeated) / 10, 1, at_most=True)


def checkpoint_cost(bench: Bench) -> Findings:
    tabular = Source(WORKLOADS["tabular"].scaled(0.01))
    source = bench.numbers(6_000_000).map(lambda number: tabular[number % len(tabular)])

    def without() -> float:
        with mock.patch.object(writer, "CHECKPOINT_SECONDS", math.inf):
            return bench.adapt(source)

    usual, unchecked = bench.rates(partial(bench.adapt, source), without)
    yield "tabular records a second, with and without checkpoints", f"{rounded(usual)}, {rounded(unchecked)}"
    yield Verdict("time of a build with checkpoints", "one without", unchecked / usual, 1.05, at_most=True)


def _compute(number: int) -> int:
    return sum(step * step % 7 for step in range(number, number + 30_000))


def _wait(number: int) -> int:
    time.sleep(0.01)
    return number


def workers(bench: Bench) -> Findings:
    busy = bench.numbers(5000)
    cases = {
        "CPU-bound map on 2 processes": (busy.map(_compute), busy.map(_compute, workers=2, processes=True), 1.7),
        "10 ms wait on 32 threads": (bench.numbers(200).map(_wait), bench.numbers(10_000).map(_wait, workers=32), 25),
    }
    for what, (alone, together, bound) in cases.items():
        slow, fast = bench.rates(partial(bench.adapt, alone), partial(bench.adapt, together))
        yield f"{what}: records a second, and with no workers", f"{rounded(fast)}, {rounded(slow)}"
        yield Verdict(what, "no workers", fast / slow, bound)


def _read_files(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb", buffering=0) as file:
            deque(iter(partial(file.readinto, bytearray(1 << 20)), 0), maxlen=0)


def _verify(folder: Path) -> None:
    with sc.load(folder) as data:
        if data.verify():
            raise RuntimeError("a new cache is damaged")


def verifying(bench: Bench) -> Findings:
    def speed(read: Callable[[Path], None], folder: Path, cold: bool) -> float:
        (evict if cold else _read_files)(folder)
        return sum(path.stat().st_size for path in folder.iterdir()) / seconds(partial(read, folder)) / 1e6

    for name in ("tabular", "image"):
        with TemporaryDirectory(dir=bench.folder) as path:
            sc.cache(iter(Source(WORKLOADS[name].scaled(bench.scale))), path).adapt(progress=False).close()
            for state, cold in {"cold": True, "warm": False}.items():
                ours, plain = bench.rates(*(partial(speed, f, Path(path), cold) for f in (_verify, _read_files)))
                yield f"{name}, {state}: MB/s of verify(), and of plain reads", f"{rounded(ours)}, {rounded(plain)}"


def main() -> None:
    args = options("adapting", __doc__).parse_args()
    bench, findings = Bench(args.dir, args.scale, args.rounds), []
    for measure in (repeated_work, checkpoint_cost, workers, verifying):
        log(measure.__name__)
        findings += measure(bench)
    report.findings("Adapting", report.machine(args.dir, ["shufcache", "numpy"]), findings)


if __name__ == "__main__":
    main()
