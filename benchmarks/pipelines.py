"""Measure pipelines over a warm cache, beside Grain on the same records. Prints Markdown."""

import gc
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import shufcache as sc
from benchmarks import report
from benchmarks.checks import check_batches
from benchmarks.harness import Child, keep_freed_memory, log, options, rate, seconds
from benchmarks.peers import PEERS
from benchmarks.peers.base import loads
from benchmarks.report import Findings, Verdict, rounded
from benchmarks.workloads import BATCH_SIZE, WORKLOADS, Batch, Record, Source

GRAIN_SETTINGS = [(0, 0), (2, 0), (16, 0), (0, 2)]  # threads and processes


def identity(record: Record) -> Record:
    return record


def _steps(batches: Iterable[Batch]) -> Iterator[int]:
    return (len(batch["y"]) for batch in chain.from_iterable(repeat(batches)))


def _source(name: str, scale: float) -> Source:
    return Source(WORKLOADS[name].scaled(scale))


def _grain_rate(store: str, threads: int, processes: int, folder: Path, scale: float, rounds: int) -> float:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Grain's processes expect to be started by absl
    source = _source("tabular", scale)
    if store == "memory":
        records = grain.MapDataset.source(list(source)).shuffle(seed=0)
    else:
        PEERS[store].load()(folder, source).write()
        [file] = map(str, folder.iterdir())
        records = grain.MapDataset.source(_grain_source(store, file)).shuffle(seed=0).map(loads)
    reading = grain.ReadOptions(threads, prefetch_buffer_size=2 * threads)
    batches = records.map(identity).batch(BATCH_SIZE).repeat().to_iter_dataset(reading)
    if processes:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=processes))
    iterator = iter(batches)
    check_batches(iterator, source, 2 * BATCH_SIZE)
    return median(rate(_steps(iterator), min(1, 10 * scale)) for _ in range(rounds))


def _grain_source(store: str, file: str) -> Any:
    if store == "bagz":
        import bagz

        return bagz.Reader(file)
    import grain

    return grain.sources.ArrayRecordDataSource(file)


def rates(folder: Path, scale: float, rounds: int) -> Findings:
    source = _source("tabular", scale)
    data = sc.cache(iter(source), folder / "tabular").adapt(progress=False)
    pipelines = {
        "batch": data,
        "shard(8, 3).batch": data.shard(8, 3),
        "split([0.9, 0.1])[0].batch": data.split([0.9, 0.1])[0],
        "where(f).batch": data.where(lambda record: record["y"] % 2),
        "sample(weights).batch": data.sample(np.arange(len(data)) % 10),
        "concatenate(data).shuffle().batch": data.concatenate(data).shuffle(),
        "map(f).batch": data.map(identity),
    }
    check_batches(pipelines["map(f).batch"].batch(BATCH_SIZE), source, 16 * BATCH_SIZE)
    steps = [_steps(pipeline.batch(BATCH_SIZE)) for pipeline in pipelines.values()]
    turns = [[rate(each, min(0.2, scale)) for each in steps] for _ in range(3 * rounds)]
    ours = dict(zip(pipelines, map(median, zip(*turns, strict=True)), strict=True))
    yield from ((f"{name}: records a second", rounded(value)) for name, value in ours.items())
    for name in ("shard(8, 3).batch", "split([0.9, 0.1])[0].batch"):
        yield Verdict(name, "batch", ours[name] / ours["batch"], 0.8)

    grain = {}
    for store, label in {"arrayrecord": "ArrayRecord", "bagz": "Bagz", "memory": "a list in memory"}.items():
        for threads, processes in GRAIN_SETTINGS:
            with TemporaryDirectory(dir=folder) as path, Child() as child:
                child.run(keep_freed_memory)
                found = child.run(_grain_rate, store, threads, processes, Path(path), scale, rounds)
            log(name := f"Grain over {label}, {threads} threads, {processes} processes")
            grain[store] = max(grain.get(store, (0, "")), (found, name))
        yield f"{grain[store][1]}, its best: records a second", rounded(grain[store][0])
    best, name = max(grain["arrayrecord"], grain["bagz"])
    yield Verdict("map(f).batch", name, ours["map(f).batch"] / best, 5)


def _first_batch(path: Path, state: dict[str, Any] | None) -> float:
    def start() -> None:
        batches = iter(sc.load(path).batch(BATCH_SIZE))
        if state:
            batches.load_state_dict(state)
        next(batches)

    return seconds(start)


def resuming(folder: Path, scale: float, rounds: int) -> Findings:
    source, path = _source("tabular", scale), folder / "large"
    data = sc.cache(chain.from_iterable(repeat(source, 10)), path).adapt(progress=False)
    batches = iter(data.batch(BATCH_SIZE))
    for _ in range(len(data) // BATCH_SIZE // 2):
        next(batches)
    times: list[list[float]] = [[], []]
    for _ in range(3 * rounds):
        for found, state in zip(times, (None, batches.state_dict()), strict=True):
            with Child() as child:
                found.append(child.run(_first_batch, path, state))
    fresh, resumed = map(median, times)
    yield (
        f"ms to the first batch of {len(data):,} records, and from half way",
        f"{fresh * 1e3:.1f}, {resumed * 1e3:.1f}",
    )
    yield Verdict("resuming half way", "opening", resumed / fresh, 2, at_most=True)


def padding(folder: Path, scale: float, rounds: int) -> Findings:
    data = sc.cache(iter(_source("tokens", scale)), folder / "tokens").adapt(progress=False)
    tokens = sum(len(record["x"]) for record in data)
    ways = {
        "padded_batch(256)": data.padded_batch(BATCH_SIZE),
        "bucket_batch(f, 256)": data.bucket_batch(lambda record: len(record["x"]), BATCH_SIZE),
        "bucket_batch(f, max_tokens=65536)": data.bucket_batch(lambda record: len(record["x"]), max_tokens=65536),
    }
    for name, batches in ways.items():
        waste = 1 - tokens / sum(batch["x"].size for batch in batches)
        speed = median(len(data) / seconds(partial(sum, (1 for _ in batches))) for _ in range(rounds))
        yield f"{name} on tokens: padding, and records a second", f"{waste:.1%}, {rounded(speed)}"
        if name.startswith("bucket"):
            yield Verdict(f"padding of {name}", "all cells", waste, 0.05, at_most=True)


def costs(folder: Path, scale: float, rounds: int) -> Findings:
    data = sc.load(folder / "tabular")
    weights = np.ones(len(data))
    makers: dict[str, Callable[[], object]] = {
        "split": lambda: data.split([0.9, 0.1]),
        "where, all matching": lambda: data.where(identity),
        "sample": lambda: data.sample(weights),
        "bucket_batch": lambda: data.bucket_batch(lambda record: record["y"] % 1000, BATCH_SIZE),
    }
    for name, make in makers.items():
        took = median(seconds(make) for _ in range(rounds))
        gc.collect()
        tracemalloc.start()
        made = make()
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        del made
        figures = f"{took / len(data) * 1e9:.0f}, {kept / len(data):.1f}, {peak / len(data):.1f}"
        yield f"making {name}, for each record: ns, bytes kept, bytes at the peak", figures


def main() -> None:
    args = options("pipelines", __doc__).parse_args()
    keep_freed_memory()
    findings = []
    with TemporaryDirectory(dir=args.dir) as folder:
        for measure in (rates, resuming, padding, costs):
            findings += measure(Path(folder), args.scale, args.rounds)
    setup = report.machine(args.dir, ["shufcache", "numpy", "grain", "array_record", "bagz"])
    report.findings("Pipelines", setup, findings)


if __name__ == "__main__":
    main()
