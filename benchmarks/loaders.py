"""Shuffled batches of image tensors: shufcache's torch loader against torch's own over LMDB and Hugging Face datasets.

Each loader is timed over whole warm epochs with each number of persistent workers, and is judged at its best.
"""

import os
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.harness import Child, keep_freed_memory, log, options, seconds, sync_tree
from benchmarks.peers import PEERS
from benchmarks.peers.base import Store
from benchmarks.report import Findings, Verdict, rounded
from benchmarks.workloads import BATCH_SIZE, WORKLOADS, Batch, Source

OURS, BATCH, PLAIN = "shufcache.torch.DataLoader", "data.batch(256), NumPy", "DataLoader over a shufcache Dataset"
LMDB, DATASETS = "DataLoader over LMDB with pickle", "DataLoader over Hugging Face datasets"
STORES = {OURS: "shufcache", BATCH: "shufcache", PLAIN: "shufcache", LMDB: "lmdb", DATASETS: "datasets"}
LEAST_SECONDS = 0.5  # quick epochs are repeated for this long


class WholeBatches:
    """A peer as a map-style data set at its fastest: one read for each batch, joined by NumPy or Arrow.

    Torch's default collate, which makes a tensor of each record, is slower.
    """

    def __init__(self, store: Store) -> None:
        self.store = store

    def __len__(self) -> int:
        return len(self.store.source)

    def __getitems__(self, indices: list[int]) -> Batch:
        return self.store.batch(np.array(indices))


def _store(key: str, folder: Path, scale: float) -> Store:
    return PEERS[key].load()(folder / key, Source(WORKLOADS["image"].scaled(scale)))


def _write(key: str, folder: Path, scale: float) -> None:
    (folder / key).mkdir()
    _store(key, folder, scale).write()
    sync_tree(folder / key)


class Contender:
    """One way of loading, in a process of its own."""

    def __init__(self, name: str, folder: Path, scale: float, worker_counts: list[int]) -> None:
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # Arrow's, which saves a copy
        keep_freed_memory()
        self._store: Any = _store(STORES[name], folder, scale)
        self._store.open()
        self._loaders = {workers: self._loader(name, workers) for workers in worker_counts}
        for loader in self._loaders.values():
            self._check(loader)  # which also starts the workers, and maps the pages

    def _loader(self, name: str, workers: int) -> Iterable[Batch]:
        import torch.utils.data as base

        from shufcache.torch import DataLoader

        common = {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": get_context("fork")}
        common = common if workers else {}
        if name == BATCH:
            return self._store.data.batch(BATCH_SIZE)
        if name == OURS:
            return DataLoader(self._store.data, BATCH_SIZE, **common)
        if name == PLAIN:
            return base.DataLoader(self._store.data.unshuffled(), BATCH_SIZE, shuffle=True, **common)
        return base.DataLoader(WholeBatches(self._store), BATCH_SIZE, True, collate_fn=base.default_convert, **common)

    def _check(self, loader: Iterable[Batch]) -> None:
        source, numbers = self._store.source, []
        for batch in loader:
            numbers += batch["y"].tolist()
            if not np.array_equal(batch["x"][-1], source[numbers[-1]]["x"]):
                raise AssertionError(f"Record {numbers[-1]} came back changed.")
        if sorted(numbers) != list(range(len(source))) or numbers == sorted(numbers):
            raise AssertionError("An epoch must hold each record once, shuffled.")

    def rate(self, workers: int) -> float:
        epochs, took = 0, 0.0
        while took < LEAST_SECONDS:
            epochs, took = epochs + 1, took + seconds(partial(sum, (1 for _ in self._loaders[workers])))
        return epochs * len(self._store.source) / took

    def close(self) -> None:
        self._loaders.clear()


def measure(folder: Path, scale: float, rounds: int) -> Findings:
    cores = len(os.sched_getaffinity(0))
    counts = [0, *(count for count in (1, 2, 4, 8) if count <= cores)]
    rates: dict[str, dict[int, list[float]]] = {
        name: {n: [] for n in ([0] if name == BATCH else counts)} for name in STORES
    }
    with ExitStack() as stack:
        children = {name: stack.enter_context(Child()) for name in STORES}
        for name, child in children.items():
            log(f"Setting up: {name}")
            if not (folder / STORES[name]).exists():
                child.run(_write, STORES[name], folder, scale)
            child.host(Contender, name, folder, scale, list(rates[name]))
            stack.callback(child.call, Contender.close)
        for round_ in range(rounds):
            log(f"Round {round_ + 1} of {rounds}")
            for workers in counts:
                for name in filter(lambda name, workers=workers: workers in rates[name], STORES):
                    rates[name][workers].append(children[name].call(Contender.rate, workers))
    best = {name: max(map(median, found.values())) for name, found in rates.items()}
    for name, found in rates.items():
        yield (
            f"{name}, with {', '.join(map(str, found))} workers",
            "; ".join(rounded(median(r)) for r in found.values()),
        )
    for name, bound in ((LMDB, 10), (DATASETS, 10), (BATCH, 0.7)):
        yield Verdict(OURS, name, best[OURS] / best[name], bound)


def main() -> None:
    args = options("loaders", __doc__).parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    with TemporaryDirectory(dir=args.dir) as folder:
        found = list(measure(Path(folder), args.scale, args.rounds))
    setup = report.machine(args.dir, ["shufcache", "numpy", "torch", "lmdb", "datasets", "pyarrow"])
    report.findings("PyTorch loaders on image, in records a second", setup, found)


if __name__ == "__main__":
    main()
