"""Counting epochs."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

_lock = threading.Lock()


@dataclass(eq=False, slots=True)
class IteratorState:
    """How far one pass has come."""

    epoch: int | None = None  # None until the first element is asked for
    taken: int = 0
    offset: int = 0  # the indices that were consumed before the pass was resumed with other sizes
    total: int | float | None = None
    ended: bool = False

    @property
    def left_early(self) -> bool:
        return not self.ended and (self.total is None or self.taken < self.total)


@dataclass(eq=False)
class EpochCounter:
    """One source's counter, which all pipelines made from it share."""

    upcoming: int = 0  # the epoch of the next pass
    indexed: int = 0  # the epoch that at() reads
    fixed: bool = False
    last: IteratorState | None = None  # the latest pass, unless the epoch has been set since
    warned: bool = False

    def set(self, epoch: int) -> None:
        if not self.fixed:
            self.upcoming = self.indexed = epoch
            self.last = None


Counters = Sequence[EpochCounter]


def _deciding(counters: Counters) -> Counters:
    """The counters that choose the epoch. Those fixed by `epoch()` are used only if all are fixed."""
    return [counter for counter in counters if not counter.fixed] or counters


def indexed_epoch(counters: Counters) -> int:
    return counters[0].indexed if len(counters) == 1 else max(counter.indexed for counter in _deciding(counters))


def upcoming_epoch(counters: Counters) -> int:
    return max(counter.upcoming for counter in _deciding(counters))


def begin(counters: Counters, state: IteratorState) -> int:
    """Give a pass the next epoch, unless it has one, and move every counter past it."""
    with _lock:
        epoch = state.epoch = upcoming_epoch(counters) if state.epoch is None else state.epoch
        for counter in counters:
            if not counter.fixed:
                counter.upcoming, counter.last = epoch + 1, state
    return epoch


def detached(counters: Counters) -> EpochCounter:
    """A counter of its own. It starts at the epoch that was set, however many passes have run since."""
    epoch = indexed_epoch(counters)
    return EpochCounter(epoch, epoch, fixed=all(counter.fixed for counter in counters))
