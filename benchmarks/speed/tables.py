"""The results as Markdown."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from benchmarks.peers import PEERS
from benchmarks.report import rounded, table
from benchmarks.speed.rates import Result, Results
from benchmarks.speed.scaling import Size
from benchmarks.workloads import BATCH_SIZE

MEASURES = {
    "batches": f"Shuffled batches of {BATCH_SIZE}",
    "records": "Shuffled records one by one",
    "at": "Reads by position",
    "build": "Build",
}


def workloads(results: Results) -> Iterator[str]:
    for measure, title in MEASURES.items():
        yield _by_peer(f"{title}, records a second", results, partial(_rate, measure))
    yield _by_peer("Bytes on disk: times the payload, and extra bytes a record", results, _disk)


def shapes(results: Results) -> str:
    rows = []
    for shape, by_peer in results.items():
        for measure in MEASURES:
            ours, theirs = (by_peer[peer].rate(measure) for peer in ("shufcache", "lmdb"))
            if ours and theirs:
                rows.append([shape, measure, rounded(ours), rounded(theirs), f"{rounded(ours / theirs)}x"])
    header = ["shape", "measure", PEERS["shufcache"].label, PEERS["lmdb"].label, "ratio"]
    return table("Other record shapes, records a second", header, rows)


def scaling(sizes: Sequence[Size]) -> str:
    rows = []
    for size in sizes:
        memory = (size.idle_memory, size.build_memory, size.read_memory)
        rows.append([f"{size.count:,}", f"{size.start * 1e3:.2f}", *(f"{n / 2**20:.1f}" for n in memory)])
    header = ["records", "open and first batch, ms", "after imports, MiB", "building, MiB", "reading, MiB"]
    return table("Start-up time and peak private memory", header, rows)


def _by_peer(title: str, results: Results, cell: Callable[[Result], str]) -> str:
    peers = next(iter(results.values()))
    rows = [[PEERS[peer].label, *(cell(by_peer[peer]) for by_peer in results.values())] for peer in peers]
    return table(title, ["store", *results], rows)


def _rate(measure: str, result: Result) -> str:
    rate = result.rate(measure)
    return rounded(rate) if rate else "n/a"


def _disk(result: Result) -> str:
    if not result.payload:
        return "n/a"
    return f"{result.disk / result.payload:.2f}x, {(result.disk - result.payload) / result.count:+,.0f}"
