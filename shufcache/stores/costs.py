"""What reading costs: a time for each jump and a time for each byte. docs/reading.md derives the model."""

import math
from time import monotonic
from typing import NamedTuple

_MEASUREMENT_SECONDS = 60  # how long one stands


class Device(NamedTuple):
    """How a kind of store likes to be read, and a first guess at its speed."""

    threads: int
    requests_per_call: int
    largest_request: int
    flight_share: float  # of the budget, for bytes that are on their way
    copies: int  # of those bytes that exist at once
    jump_seconds: float
    byte_seconds: float

    def together(self, requests: int) -> int:
        """How many of these small requests share a call. Some work is left for each of several threads."""
        return max(1, min(self.requests_per_call, requests // 16))


class Load(NamedTuple):
    """What some reads ask of a device."""

    jumps: float = 0
    size: float = 0

    def plus(self, other: "Load") -> "Load":
        return Load(self.jumps + other.jumps, self.size + other.size)


def expected_load(records: float, record_size: float, file_size: float, gap: float) -> Load:
    """For records at random places, when gaps of up to `gap` bytes are read through. Gaps are then exponential."""
    mean = file_size / records - record_size
    if mean <= 0:
        return Load(1, file_size)
    skipped = math.exp(-gap / mean)
    return Load(records * skipped, records * (record_size + mean - skipped * (gap + mean)))


class Costs:
    """The two times, with the device kept as busy as the planner keeps it."""

    def __init__(self, device: Device) -> None:
        self.jump_seconds, self.byte_seconds = device.jump_seconds, device.byte_seconds
        self._measured = -math.inf

    @property
    def are_current(self) -> bool:
        return monotonic() < self._measured + _MEASUREMENT_SECONDS

    @property
    def gap(self) -> float:
        """The number of bytes that take as long as a jump."""
        return self.jump_seconds / self.byte_seconds

    def seconds(self, load: Load) -> float:
        return load.jumps * self.jump_seconds + load.size * self.byte_seconds

    def learn(self, jump_seconds: float, byte_seconds: float) -> None:
        self.jump_seconds, self.byte_seconds, self._measured = jump_seconds, byte_seconds, monotonic()
