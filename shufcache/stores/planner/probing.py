"""Measuring a device with a few reads whose bytes go nowhere. Each figure is the best of some tries."""

import math
import random

import numpy as np

from shufcache._native.types import Ints
from shufcache.stores.base import BaseStore, Reads
from shufcache.stores.planner.flights import Flight, Flights
from shufcache.stores.planner.sizing import Sizing

_JUMPS = (32, 256, 1024, 1024)
_JUMP_BYTES = 512
_STRETCHES, _STRETCH_REQUESTS = 2, 16
_PATIENCE_SECONDS = 0.2  # for one try
_NO_MOVES = np.empty((0, 4), np.int64)


def measure(store: BaseStore, sizing: Sizing, flights: Flights) -> None:
    """Nothing else of this pass may be in flight."""
    # Not np.random or np.unique, which import on first use. A child forked during that would wait for it for ever.
    draw, step = random.Random().randrange, sizing.request_bytes
    byte_seconds = jump_seconds = math.inf
    for _ in range(_STRETCHES):
        size = min(store.size, _STRETCH_REQUESTS * step)
        seconds, size = _timed(store, flights, draw(store.size - size + 1) + np.arange(0, size, step), step)
        byte_seconds = min(byte_seconds, seconds / size)
        if seconds > _PATIENCE_SECONDS:
            break
    for count in _JUMPS:
        count = min(count, max(_JUMPS[0], int(_PATIENCE_SECONDS / jump_seconds)))
        seconds, _ = _timed(store, flights, np.sort([draw(store.size) for _ in range(count)]), _JUMP_BYTES)
        jump_seconds = min(jump_seconds, seconds / count)
        if seconds > _PATIENCE_SECONDS / 2 and count > _JUMPS[0]:
            break
    store.costs.learn(jump_seconds, byte_seconds)


def _timed(store: BaseStore, flights: Flights, places: Ints, size: int) -> tuple[float, int]:
    """Read at these sorted places of the data files, laid end to end. Returns the time and the bytes."""
    sizes = np.array([part.size for part in store.parts])
    ends = np.cumsum(sizes)
    owners = ends.searchsorted(places, "right")
    columns = [places - (ends - sizes)[owners], np.minimum(size, ends[owners] - places), np.zeros_like(places)]
    requests, together = np.stack(columns, axis=1), store.device.together(len(places))
    flight = Flight()
    for owner in sorted(set(owners.tolist())):
        own = requests[owners == owner]
        for first in range(0, len(own), together):
            flights.start(flight, Reads(store.parts[owner].data_file, own[first : first + together], _NO_MOVES, ()))
    flights.land(flight)
    return max(flight.ended - flight.began, 1e-6), int(requests[:, 1].sum())
