"""The speeds and sizes that shufcache aims for, judged against one run."""

from collections.abc import Iterator, Sequence

from benchmarks.peers import PEERS
from benchmarks.report import Verdict
from benchmarks.speed.rates import Result, Results
from benchmarks.speed.scaling import Size
from benchmarks.workloads import WORKLOADS

RIVALS = [name for name, peer in PEERS.items() if peer.rival]

# Our store, the measure, the stores whose best it is compared with, and the least ratio by workload.
RATE_TARGETS: list[tuple[str, str, list[str], dict[str, float]]] = [
    ("shufcache", "batches", RIVALS, {"tabular": 40, "image": 10, "tokens": 6, "blob": 1}),
    ("shufcache", "batches", ["raw"], {"tabular": 0.4, "image": 0.8}),
    ("shufcache", "records", RIVALS, {"tabular": 5, "image": 3, "tokens": 3}),
    ("shufcache", "at", RIVALS, dict.fromkeys(WORKLOADS, 1)),
    ("shufcache", "build", RIVALS, dict.fromkeys(WORKLOADS, 1)),
    ("shufcache-lmdb", "batches", ["lmdb"], {"tabular": 10, "image": 10}),
]
DISK_PER_RECORD = 24
DISK_FIXED = 64 * 1024
START_GROWTH = 2.0
MEMORY_GROWTH = 1.1  # what counts as flat, over ten times the records


def judge(results: Results, sizes: Sequence[Size]) -> list[Verdict]:
    """A verdict on each target for which the run measured both sides."""
    return [*_rates(results), *_disk(results), *(_scaling(*sizes) if sizes else ())]


def _rates(results: Results) -> Iterator[Verdict]:
    for ours, measure, others, bounds in RATE_TARGETS:
        for workload, bound in bounds.items():
            rates = _by_peer(results.get(workload, {}), measure)
            best = max((peer for peer in others if peer in rates), key=rates.__getitem__, default=None)
            if ours in rates and best:
                what = f"{PEERS[ours].label}: {measure}, {workload}"
                yield Verdict(what, PEERS[best].label, rates[ours] / rates[best], bound)


def _by_peer(results: dict[str, Result], measure: str) -> dict[str, float]:
    return {peer: rate for peer, result in results.items() if (rate := result.rate(measure))}


def _disk(results: Results) -> Iterator[Verdict]:
    against = f"payload + {DISK_PER_RECORD} a record + {DISK_FIXED // 1024} KiB"
    for workload, by_peer in results.items():
        if (result := by_peer.get("shufcache")) and result.payload:
            allowed = result.payload + DISK_PER_RECORD * result.count + DISK_FIXED
            yield Verdict(f"bytes on disk, {workload}", against, result.disk / allowed, 1, at_most=True)


def _scaling(small: Size, medium: Size, large: Size) -> Iterator[Verdict]:
    for what, base, ratio, bound in [
        ("open and first batch", small, large.start / small.start, START_GROWTH),
        ("private memory, building", medium, large.build_memory / medium.build_memory, MEMORY_GROWTH),
        ("private memory, reading", medium, large.read_memory / medium.read_memory, MEMORY_GROWTH),
    ]:
        yield Verdict(f"{what}, {large.count:,} records", f"{base.count:,} records", ratio, bound, True)
