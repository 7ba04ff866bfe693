"""Measure adapt() of TFRecord files against tf.data's cache and the tfrecord package. Prints Markdown."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

import shufcache as sc
from benchmarks import report
from benchmarks.harness import Child, log, options, seconds, sync_tree
from benchmarks.report import Findings, Verdict, rounded
from benchmarks.workloads import WORKLOADS, Source

COUNTS = {"tabular": 300_000, "image": 60_000, "tokens": 60_000, "blob": 3_000}
SHARDS = 4

Way = Callable[[list[str], str], int]  # from the files and a folder to write in, the number of records


def write_files(workload: str, count: int, folder: Path) -> list[str]:
    """As tf.train.Example, with pixels as bytes and other numbers as lists."""
    records = Source(WORKLOADS[workload].scaled(count / WORKLOADS[workload].count))

    def features(number: int) -> dict[str, object]:
        fields = records[number].items()
        return {key: value.tobytes() if getattr(value, "dtype", None) == np.uint8 else value for key, value in fields}

    sc.export(sc.from_sequence(range(len(records))).map(features), folder, format="tfrecord", shards=SHARDS)
    return sorted(map(str, folder.glob("*.tfrecord")))


def adapt(parse: bool, paths: list[str], folder: str) -> int:
    with sc.sources.tfrecord(paths, parse=parse).cache(folder).adapt(progress=False) as cache:
        return len(cache)


def tf_cache(paths: list[str], folder: str) -> int:
    """Drained inside TensorFlow, so that no record passes through Python. It does not sync, and shufcache does."""
    import tensorflow as tf

    cached = tf.data.TFRecordDataset(paths).cache(os.path.join(folder, "cache"))
    count = sum(len(batch) for batch in cached.batch(256))
    if not Path(folder, "cache.index").exists():
        raise RuntimeError("tf.data did not finish its cache.")
    return count


def read(paths: list[str], folder: str) -> int:
    return sum(1 for _ in sc.sources.tfrecord(paths))


def package_read(paths: list[str], folder: str) -> int:
    """Only reads and parses: it stores nothing, and checks no checksum."""
    from tfrecord.reader import tfrecord_loader

    return sum(1 for path in paths for _ in tfrecord_loader(path, None))


def timed(way: Way, paths: list[str], parent: Path) -> tuple[int, float]:
    counts: list[int] = []
    with TemporaryDirectory(dir=parent) as folder:
        os.sync()
        elapsed = seconds(lambda: counts.append(way(paths, folder)))
    return counts[0], elapsed


def compare(workload: str, paths: list[str], parent: Path, rounds: int, children: list[Child]) -> Findings:
    ways: list[Way] = [partial(adapt, False), tf_cache, partial(adapt, True), read, package_read]
    # The first round pays for the imports, and is dropped.
    runs = [
        [child.run(timed, way, paths, parent) for child, way in zip(children, ways, strict=True)]
        for _ in range(rounds + 1)
    ]
    if len({count for run in runs for count, _ in run}) != 1:
        raise RuntimeError(f"The readers disagree on the number of records: {runs[0]}")
    raw, tf, parsed, only_read, package = (
        median(count / time for count, time in each) for each in zip(*runs[1:], strict=True)
    )
    yield f"{workload}, unparsed: records a second in adapt(), and in tf.data", f"{rounded(raw)}, {rounded(tf)}"
    yield (
        f"{workload}, parsed: records a second in adapt(), only reading, and reading with tfrecord",
        f"{rounded(parsed)}, {rounded(only_read)}, {rounded(package)}",
    )
    yield Verdict(f"{workload}: adapt(), unparsed", "TFRecordDataset.cache(file)", raw / tf, 1)
    yield Verdict(f"{workload}: adapt(), parsed", "reading with the tfrecord package", parsed / package, 1)
    yield Verdict(f"{workload}: only reading, parsed", "reading with the tfrecord package", only_read / package, 1)


def main() -> None:
    args = options("sources", __doc__).parse_args()
    found: list[tuple[str, str] | Verdict] = []
    with Child() as ours, Child() as tf, Child() as package:
        for workload, count in COUNTS.items():
            log(workload)
            with TemporaryDirectory(dir=args.dir) as folder:
                paths = write_files(workload, round(count * args.scale), Path(folder))
                sync_tree(Path(folder))
                found += compare(workload, paths, args.dir, args.rounds, [ours, tf, ours, ours, package])
    report.findings("TFRecord files", report.machine(args.dir, ["shufcache", "tensorflow-cpu", "tfrecord"]), found)


if __name__ == "__main__":
    main()
