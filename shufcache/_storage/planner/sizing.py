"""How a budget is shared out, and how large each window is."""

from shufcache._native.types import INDEX_ENTRY
from shufcache._storage.base import BaseStore
from shufcache._storage.costs import ReadCost, expected_cost
from shufcache._storage.planner.scans import Limits
from shufcache._storage.planner.segments import Geometry

SEGMENTS = 16  # in a window of the largest size
_FIRST_RECORDS = 256
_GROWTH = 8
_STEADY_RECORDS, _STEADY_BYTES = 1 << 14, 32 << 20  # enough to keep any device busy
_PLANNING_BYTES = 200  # for each record of the range that is being planned
_WORTHWHILE = 0.8


class WindowSizer:
    """Windows start small, so that the first batch comes at once, and grow only where that makes reading cheaper."""

    def __init__(self, store: BaseStore, geometry: Geometry, budget: int) -> None:
        self._store, self._geometry = store, geometry
        self.records = _FIRST_RECORDS
        self.share_out(budget)
        self.records = min(self.records, self.steady)

    def share_out(self, budget: int) -> None:
        store, geometry, device = self._store, self._geometry, self._store.device
        self.in_flight_bytes = min(int(budget * device.in_flight_share), device.threads * device.largest_request)
        self.request_bytes = max(1 << 14, min(self.in_flight_bytes // 8, device.largest_request))
        # The rest is for planning, and for the segment that is being handed over.
        self.room = (budget - self.in_flight_bytes * device.copies) * SEGMENTS // (SEGMENTS + 1)
        # A little less, so that a scan can end before the last window does.
        self.window_bytes = self.room * (SEGMENTS - 1) // SEGMENTS
        self._planned_records = max(256, min(1 << 15, budget // 32 // _PLANNING_BYTES))
        each = geometry.record_size + geometry.record_overhead
        self.most = max(1, min(store.count, int(self.window_bytes / each)))
        self.steady = max(1, min(self.most // 3, _STEADY_RECORDS, int(_STEADY_BYTES / each)))
        self.records = min(self.records, self.most)

    @property
    def limits(self) -> Limits:
        return Limits(
            int(min(self._store.costs.gap, 2 * self.request_bytes)), self.request_bytes, self._planned_records
        )

    def _seconds(self, records: int) -> float:
        geometry, gap = self._geometry, self.limits.gap
        cost = expected_cost(records, geometry.record_size, self._store.size, gap)
        if geometry.index_size:
            cost = cost.plus(expected_cost(records, INDEX_ENTRY.itemsize, geometry.index_size, gap))
        return self._store.costs.seconds(cost)

    @property
    def is_worth_growing(self) -> bool:
        return self._seconds(self.most) / self.most < _WORTHWHILE * self._seconds(self.steady) / self.steady

    def resize(self, cost: ReadCost, wanted_bytes: int) -> None:
        """Choose the next window's size from the last one's reads."""
        before, costs = self.records, self._store.costs
        # Records that are asked for in the order of the files cost no less in a larger window.
        in_order = before < self.most and _WORTHWHILE * costs.seconds(cost) <= costs.seconds(ReadCost(1, wanted_bytes))
        if self.is_worth_growing and not in_order:
            self.records = min(before * _GROWTH, self.most)
            if self._seconds(self.records) > self._seconds(self.most) / 4:
                self.records = self.most
        else:
            self.records = min(before * _GROWTH, self.steady)
