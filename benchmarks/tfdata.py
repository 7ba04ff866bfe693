"""shufcache inside tf.data, against tf.data's own file cache with a shuffle buffer that holds every record.

Both sides are `tf.data.Dataset`s that end in `prefetch(AUTOTUNE)`, and a Python loop takes their tensors. They take
turns at whole epochs, each in a process of its own, with the files in the page cache.
"""

import ctypes
import gc
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks import report
from benchmarks.harness import Child, log, options
from benchmarks.report import Verdict, rounded
from benchmarks.workloads import BATCH_SIZE, WORKLOADS, Source

TARGET = 2
SHARES = {"tabular": 0.4, "image": 0.5, "tokens": 0.25, "blob": 0.25}  # of the usual counts: the peer builds slowly
OURS, DROP_IN, PEER = (
    "as_dataset(data.batch(256))",
    "apply(cache(path)).batch(256)",
    "cache(file).shuffle(N).batch(256)",
)


class Epoch(NamedTuple):
    first: float  # seconds to the first batch, from opening the cache
    rate: float


class Side:
    """One library's caches, in a child."""

    def __init__(self) -> None:
        import tensorflow as tf

        list(tf.data.Dataset.range(2).map(abs).batch(2))  # the first dataset of a process pays for starting TensorFlow

    def choose(self, name: str, scale: float, folder: Path) -> None:
        from benchmarks.peers.tfdata import TfData

        self.source, self.folder = Source(WORKLOADS[name].scaled(scale)), folder
        self.peer = TfData(folder, self.source)

    def build(self, way: str) -> None:
        if way == PEER:
            self.peer.write()
        elif way == OURS:
            import shufcache as sc

            sc.cache(self.source, self.folder / "records").adapt(progress=False).close()
        else:
            self._open(way, 0)

    def warm(self) -> None:
        """For files that are not in the page cache, shufcache reads ahead into memory of its own."""
        for path in filter(Path.is_file, self.folder.rglob("*")):
            path.read_bytes()

    def _open(self, way: str, seed: int) -> Any:
        import tensorflow as tf

        if way == PEER:
            self.peer.open()
            return self.peer.data
        import shufcache as sc
        import shufcache.tensorflow

        def batched(data: Any) -> Any:
            return data.padded_batch(BATCH_SIZE) if self.source.workload.padded else data.batch(BATCH_SIZE)

        if way == OURS:
            dataset = shufcache.tensorflow.as_dataset(batched(sc.load(self.folder / "records", seed=seed)))
        else:
            dataset = batched(
                self.peer.uncached().apply(shufcache.tensorflow.cache(self.folder / "applied", seed=seed))
            )
        return dataset.prefetch(tf.data.AUTOTUNE)

    def epoch(self, way: str, seed: int) -> Epoch:
        start = time.perf_counter()
        dataset = self._open(way, seed)
        opened = time.perf_counter()
        batches = iter(dataset)
        numbers = [next(batches)["y"]]
        first = time.perf_counter() - start
        numbers += [batch["y"] for batch in batches]
        elapsed = time.perf_counter() - opened
        if not np.array_equal(np.sort(np.concatenate(numbers)), np.arange(len(self.source))):
            raise RuntimeError(f"{way} did not give every record once")
        return Epoch(first, len(self.source) / elapsed)


def measure(sides: dict[str, Child], rounds: int) -> Iterator[tuple[Any, ...]]:
    """For each way: its rate, its time to the first batch, and the private memory that its first epoch added."""
    memory: dict[str, int] = {}
    epochs: dict[str, list[Epoch]] = {way: [] for way in sides}
    for way, child in sides.items():
        child.call(Side.warm)
        child.run(release_freed_memory)
        with child.private_memory() as samples:
            child.call(Side.epoch, way, 0)
        memory[way] = max(samples) - samples[0]
    for seed in range(rounds):
        for way, child in sides.items():
            epochs[way].append(child.call(Side.epoch, way, seed))
    for way, own in epochs.items():
        yield way, median(epoch.rate for epoch in own), median(epoch.first for epoch in own), memory[way]


def release_freed_memory() -> None:
    """Or an epoch could grow unseen into what an earlier one left on the heap."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def main() -> None:
    parser = options("tfdata", __doc__)
    parser.add_argument("--workloads", nargs="+", choices=SHARES, default=list(SHARES))
    arguments = parser.parse_args()
    rows, verdicts = [], []
    with Child() as ours, Child() as peer:
        sides = {OURS: ours, DROP_IN: ours, PEER: peer}
        for child in ours, peer:
            child.host(Side)
        for name in arguments.workloads:
            log(name)
            with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
                for child in ours, peer:
                    child.call(Side.choose, name, arguments.scale * SHARES[name], Path(folder))
                # All are built in our process: a Python generator makes TensorFlow slow malloc down for good.
                for way in sides:
                    ours.call(Side.build, way)
                found = list(measure(sides, arguments.rounds))
            count, peer_rate = WORKLOADS[name].scaled(arguments.scale * SHARES[name]).count, found[-1][1]
            for way, rate, first, memory in found:
                figures = rounded(rate), f"{rate / peer_rate:.1f}x", rounded(first * 1000), rounded(memory / 1e6)
                rows.append([f"{name}, {count:,} records", way, *figures])
            verdicts.append(Verdict(f"{OURS}, {name}", PEER, found[0][1] / peer_rate, TARGET))
    setup = report.machine(arguments.dir, ["numpy", "tensorflow", "tensorflow-cpu"])
    header = ["workload", "pipeline", "records/s", "against tf.data", "first batch, ms", "private memory, MB"]
    print(report.table("Machine and versions", ["item", "value"], setup.items()))
    print(report.table("In tf.data", header, rows))
    print(report.targets(verdicts))


if __name__ == "__main__":
    main()
