"""Counting epochs."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

_lock = threading.Lock()


@dataclass(eq=False)
class Clock:
    """One source's count, which all its views share."""

    upcoming: int = 0  # the epoch of the next pass
    indexed: int = 0  # the epoch that at() reads
    fixed: bool = False

    def set(self, epoch: int) -> None:
        if not self.fixed:
            self.upcoming = self.indexed = epoch


def _deciding(clocks: Sequence[Clock]) -> Sequence[Clock]:
    """Fixed views keep their own epochs, so they decide for the rest only where nothing counts."""
    return [clock for clock in clocks if not clock.fixed] or clocks


def indexed_epoch(clocks: Sequence[Clock]) -> int:
    return clocks[0].indexed if len(clocks) == 1 else max(clock.indexed for clock in _deciding(clocks))


def upcoming_epoch(clocks: Sequence[Clock]) -> int:
    return max(clock.upcoming for clock in _deciding(clocks))


def begin(clocks: Sequence[Clock], epoch: int | None = None) -> int:
    """Take the next epoch, or the given one, and move every count past it."""
    with _lock:
        epoch = upcoming_epoch(clocks) if epoch is None else epoch
        for clock in clocks:
            if not clock.fixed:
                clock.upcoming = epoch + 1
    return epoch
