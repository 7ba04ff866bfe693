"""Counting epochs."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

_lock = threading.Lock()


@dataclass(eq=False, slots=True)
class Place:
    """How far one pass has come."""

    epoch: int | None = None  # None until the first element is asked for
    taken: int = 0
    offset: int = 0  # the positions that were consumed before the pass was resumed in another shape
    total: int | float | None = None
    ended: bool = False

    @property
    def left_early(self) -> bool:
        return not self.ended and (self.total is None or self.taken < self.total)


@dataclass(eq=False)
class Clock:
    """One source's count, which all its views share."""

    upcoming: int = 0  # the epoch of the next pass
    indexed: int = 0  # the epoch that at() reads
    fixed: bool = False
    last: Place | None = None  # the latest pass, unless the epoch has been set since
    warned: bool = False

    def set(self, epoch: int) -> None:
        if not self.fixed:
            self.upcoming = self.indexed = epoch
            self.last = None


def _deciding(clocks: Sequence[Clock]) -> Sequence[Clock]:
    """Fixed views keep their own epochs, so they decide for the rest only where nothing counts."""
    return [clock for clock in clocks if not clock.fixed] or clocks


def indexed_epoch(clocks: Sequence[Clock]) -> int:
    return clocks[0].indexed if len(clocks) == 1 else max(clock.indexed for clock in _deciding(clocks))


def upcoming_epoch(clocks: Sequence[Clock]) -> int:
    return max(clock.upcoming for clock in _deciding(clocks))


def begin(clocks: Sequence[Clock], place: Place) -> int:
    """Give a pass the next epoch, unless it has one, and move every count past it."""
    with _lock:
        epoch = place.epoch = upcoming_epoch(clocks) if place.epoch is None else place.epoch
        for clock in clocks:
            if not clock.fixed:
                clock.upcoming, clock.last = epoch + 1, place
    return epoch


def apart(clocks: Sequence[Clock]) -> list[Clock]:
    """A count of its own. It starts at the epoch that was set, never at one that passes have led to."""
    epoch = indexed_epoch(clocks)
    return [Clock(epoch, epoch, fixed=all(clock.fixed for clock in clocks))]
