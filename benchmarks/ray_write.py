"""Measure what a second Ray worker gains for shufcache.ray.write on a CPU-bound map. Prints Markdown."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import ray

import shufcache as sc
import shufcache.ray
from benchmarks import report
from benchmarks.harness import Child, log, options, seconds
from benchmarks.report import Findings, Verdict, rounded
from examples.local_ray import local_ray

# Ray runs one task alone for the first second of any job, and polls between tasks. A shorter job would measure that.
RECORDS, TASKS = 7000, 8
LIGHT_RECORDS = 50_000


def heavy(row: dict[str, Any]) -> dict[str, Any]:
    """A few milliseconds of pure Python, for a record of 3 KB."""
    state = row["id"]
    for _ in range(20_000):
        state = (state * 48271 + 1) % 2147483647
    return {"x": np.full((32, 32, 3), state % 256, np.uint8), "y": row["id"]}


def _alone(count: int) -> None:
    for number in range(count):
        heavy({"id": number})


def on_workers(dataset: ray.data.Dataset, workers: int) -> ray.data.Dataset:
    dataset.context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(cpu=workers)
    return dataset


def written(dataset: ray.data.Dataset, count: int, folder: Path) -> float:
    """Records a second, with every sync and the commit included."""
    with TemporaryDirectory(dir=folder) as path:
        os.sync()
        elapsed = seconds(partial(shufcache.ray.write, dataset, path))
        if [record["y"] for record in sc.load(path, return_shuffled=False)] != list(range(count)):
            raise RuntimeError("The cache does not hold the Dataset's rows in their order.")
        return count / elapsed


def scaling(folder: Path, count: int, rounds: int) -> Findings:
    def with_ray(workers: int, count: int = count) -> float:
        dataset = ray.data.range(count, override_num_blocks=TASKS).map(heavy)
        return written(on_workers(dataset, workers), count, folder)

    with Child() as first, Child() as second, ThreadPoolExecutor(2) as pool:

        def bare(workers: int) -> float:
            each = count // 10 + 1
            work = pool.map(lambda child: child.run(_alone, each), [first, second][:workers])
            return workers * each / seconds(partial(list, work))

        with_ray(2, count // 3 + TASKS), bare(2)  # the workers start and import
        runs = [(with_ray(1), with_ray(2), bare(1), bare(2)) for _ in range(rounds)]
    one, two, bare_one, bare_two = map(median, zip(*runs, strict=True))
    yield "CPU-bound map, `write` on 1 worker", f"{rounded(one)} records/s"
    yield "CPU-bound map, `write` on 2 workers", f"{rounded(two)} records/s"
    yield "the map alone in 1 plain process", f"{rounded(bare_one)} records/s"
    yield "the map alone in 2 plain processes", f"{rounded(bare_two)} records/s ({bare_two / bare_one:.2f}x)"
    yield Verdict("`ray.write` on 2 workers, CPU-bound map", "1 worker", two / one, 1.6)


def _light(batch: dict[str, Any]) -> dict[str, Any]:
    return {"x": np.random.default_rng(0).integers(0, 256, (len(batch["id"]), 32, 32, 3), np.uint8), "y": batch["id"]}


def _drain(dataset: ray.data.Dataset, count: int) -> None:
    if sum(len(batch["y"]) for batch in dataset.iter_batches(batch_size=256)) != count:
        raise RuntimeError("An epoch did not have every record.")


def against_parquet(folder: Path, count: int, rounds: int) -> Findings:
    """With next to no work in the map, which leaves the cost of storing and of shuffling."""
    dataset = ray.data.range(count, override_num_blocks=TASKS).map_batches(_light, batch_size=None)

    def one_round(epoch: int) -> list[float]:
        with TemporaryDirectory(dir=folder) as ours, TemporaryDirectory(dir=folder) as theirs:
            steps = [
                lambda: shufcache.ray.write(dataset, ours),
                lambda: (dataset.write_parquet(theirs), os.sync()),
                lambda: _drain(shufcache.ray.read(ours, epoch=epoch), count),
                lambda: _drain(ray.data.read_parquet(theirs).random_shuffle(seed=epoch), count),
            ]
            return [count / seconds(step) for step in steps]

    names = ["`write`", "`write_parquet`, then a sync", "`read`", "`read_parquet().random_shuffle()`"]
    for name, rates in zip(names, zip(*map(one_round, range(rounds)), strict=True), strict=True):
        yield f"3 KB records on 2 workers, {name}", f"{rounded(median(rates))} records/s"


def main() -> None:
    given = options("ray_write", __doc__).parse_args()
    heavy_count, light_count = (max(TASKS, round(count * given.scale)) for count in (RECORDS, LIGHT_RECORDS))
    with local_ray(num_cpus=2, log_to_driver=False):
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        ray.data.DataContext.get_current().enable_progress_bars = False
        log("A CPU-bound map")
        found = list(scaling(given.dir, heavy_count, given.rounds))
        log("Against Parquet")
        found += against_parquet(given.dir, light_count, given.rounds)
    report.findings("Ray Data", report.machine(given.dir, ["shufcache", "ray", "pyarrow", "numpy"]), found)


if __name__ == "__main__":
    main()
