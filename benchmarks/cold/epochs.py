"""One epoch of a cache through the planner: timed, checked, counted, and set beside the cost model."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import shufcache as sc
from benchmarks.checks import WrongDataError
from benchmarks.workloads import BATCH_SIZE, WORKLOADS, Source
from shufcache._storage import budget
from shufcache._storage.costs import expected_cost
from shufcache._storage.planner.segments import Geometry
from shufcache._storage.planner.sizing import WindowSizer


@dataclass
class Epoch:
    first_batch: float  # seconds from `load`
    rate: float
    requests: int
    passes: float  # bytes read, over the bytes of the records that were delivered
    predicted_requests: float
    predicted_passes: float

    def beside_model(self) -> str:
        return f"{self.requests:,} ({self.predicted_requests:,.0f}), {self.passes:.2f} ({self.predicted_passes:.2f})"


MODEL = "requests, and bytes read for each byte delivered (the model's in brackets)"


def build(workload: str, scale: float, folder: Path) -> sc.Cache:
    return sc.cache(iter(Source(WORKLOADS[workload].scaled(scale))), folder).adapt(progress=False)


def run(place: Any, memory_budget: int | None, options: Any = None, limit: float = np.inf, shards: int = 1) -> Epoch:
    """Stops after `limit` seconds. A whole epoch must bring each record once, which two sums show in no memory."""
    start = time.perf_counter()
    data = sc.load(place, memory_budget=memory_budget, storage_options=options)
    store, sizes = data._source.reader.store, []
    read = store.read

    def counted(reads: Any, *rest: Any) -> None:
        sizes.append((len(reads.requests), int(reads.requests[:, 1].sum())))
        read(reads, *rest)

    count, sums, first = 0, np.zeros(2, np.uint64), 0.0
    with mock.patch.object(store, "read", counted):
        for batch in data.shard(shards, 0).padded_batch(BATCH_SIZE):
            first = first or time.perf_counter() - start
            count += len(numbers := batch["y"].astype(np.uint64))
            sums += np.array([numbers.sum(), numbers @ numbers])
            if time.perf_counter() - start > limit:
                break
    took = time.perf_counter() - start
    exact = [count * (count - 1) // 2 % 2**64, (count - 1) * count * (2 * count - 1) // 6 % 2**64]
    if count == len(data) and sums.tolist() != exact:
        raise WrongDataError("records are missing or repeated")
    requests, size = np.sum(sizes or [(0, 0)], axis=0).tolist()
    delivered = count * store.size / store.count
    predicted = _predicted(store, memory_budget or budget.default(), count)
    return Epoch(first, count / took, requests, size / delivered, predicted[0], predicted[1] / delivered)


def _predicted(store: Any, memory_budget: int, count: int) -> tuple[float, float]:
    """Requests and bytes for the data files, with the gap that the planner measured."""
    sizing = WindowSizer(store, geometry := Geometry(store), memory_budget)
    window = sizing.most if sizing.is_worth_growing else sizing.steady
    whole, rest = divmod(count, window)
    requests = size = 0.0
    for times, records in [(whole, window), (rest > 0, max(rest, 1))]:
        cost = expected_cost(records, geometry.record_size, store.size, sizing.limits.gap)
        requests, size = requests + times * (cost.seeks + cost.size / sizing.request_bytes), size + times * cost.size
    return requests, size
