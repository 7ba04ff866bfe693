"""The peak private memory of planned reads, at the usual sizes and at ten times them."""

from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from benchmarks.cold import epochs
from benchmarks.harness import Child, evict
from benchmarks.report import Findings, Verdict
from shufcache._storage.local import LocalStore
from shufcache._storage.planner.sizing import WindowSizer

BUDGETS, SLACK, SECONDS = (32 * 10**6, 256 * 10**6), 100e6, 8


def _read(path: str, budget: int) -> None:
    """At its hungriest: never handing over to the page cache, and always growing its windows."""
    with (
        mock.patch.object(LocalStore, "is_warm", lambda *_: False),
        mock.patch.object(WindowSizer, "is_worth_growing", True),
    ):
        epochs.run(path, budget, limit=SECONDS)


def measure(folder: Path, args: Namespace) -> Findings:
    worst = 0.0
    for workload in ("tabular", "image", "tokens"):
        for times in (1, 10):
            peaks = []
            with TemporaryDirectory(dir=folder) as path:
                epochs.build(workload, args.scale * times, Path(path)).close()
                for budget in BUDGETS:
                    evict(Path(path))
                    with Child() as child, child.private_memory() as samples:
                        child.run(_read, path, budget)
                    peaks.append(f"{max(samples) / 1e6:.0f}")
                    worst = max(worst, max(samples) / (budget + SLACK))
            budgets = " and ".join(f"{budget // 10**6}" for budget in BUDGETS)
            yield f"{workload} at {times}x: peak MB with budgets of {budgets} MB", ", ".join(peaks)
    yield Verdict("private memory, at worst", "budget + 100 MB", worst, 1, at_most=True)
