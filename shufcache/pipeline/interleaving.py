"""Taking turns among the groups that a user's function makes."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any

from shufcache.pipeline.mapping import flatten
from shufcache.pipeline.ops import Op, When, blame
from shufcache.threads import Pool
from shufcache.tracking import NOTHING

_CHUNK_SECONDS, _LARGEST_CHUNK = 0.002, 256


@dataclass(frozen=True, eq=False)
class Interleave(Op):
    parent: Op
    fn: Callable[[Any], Any]
    cycle_length: int
    block_length: int
    workers: int

    def elements(self, when: When) -> Iterator[Any]:
        tracked = self.parent.tracked(when)
        groups = (self._group(number, record, when) for _, number, record in tracked if record is not NOTHING)
        return when.own(self._on_threads(groups)) if self.workers else self._in_turns(groups)

    def _group(self, number: int, record: Any, when: When) -> Iterator[Any]:
        try:
            yield from flatten(self.fn(record), when, "interleave()")
        except Exception as error:
            blame(error, "interleave()", number)
            raise

    def _in_turns(self, groups: Iterator[Iterator[Any]]) -> Iterator[Any]:
        """As tf.data: a group that ends gives up its turn, and its place is filled when the turn comes round."""
        cycle: deque[Iterator[Any] | None] = deque()
        unused = self.cycle_length
        while cycle or unused:
            group = None if unused else cycle.popleft()
            unused = max(unused - 1, 0)
            if group is None and (group := next(groups, None)) is None:
                unused = 0
                continue
            given = 0
            for element in islice(group, self.block_length):
                given += 1
                yield element
            cycle.append(group if given == self.block_length else None)

    def _on_threads(self, groups: Iterator[Iterator[Any]]) -> Generator[Any, None, None]:
        with Pool(self.workers, "interleave") as pool:
            started = (_ReadAhead(group, pool, self.block_length) for group in groups)
            yield from self._in_turns(_early(started, max(self.cycle_length, self.workers)))


def _early(items: Iterator[Any], count: int) -> Iterator[Any]:
    """Makes items before they are needed. An error in making one waits for its turn."""
    made: deque[Any] = deque()
    try:
        for item in items:
            made.append(item)
            if len(made) > count:
                yield made.popleft()
    except Exception:
        yield from made
        raise
    yield from made


class _ReadAhead:
    """One group, with its next chunk always under way on a thread."""

    def __init__(self, group: Iterator[Any], pool: Pool, least: int) -> None:
        self._submit = partial(pool.submit, _chunk, group, least)
        self._coming = self._submit()
        self._ready: deque[Any] = deque()
        self._end: BaseException | None = None

    def __iter__(self) -> "_ReadAhead":
        return self

    def __next__(self) -> Any:
        if not self._ready and self._end is None:
            self._ready, self._end = self._coming.result()
            if self._end is None:
                self._coming = self._submit()
        if self._end is not None and not self._ready:
            raise StopIteration if isinstance(self._end, StopIteration) else self._end
        return self._ready.popleft()


def _chunk(group: Iterator[Any], least: int) -> tuple[deque[Any], BaseException | None]:
    items: deque[Any] = deque()
    deadline = monotonic() + _CHUNK_SECONDS
    try:
        while len(items) < _LARGEST_CHUNK and (len(items) < least or monotonic() < deadline):
            items.append(next(group))
    except StopIteration:
        return items, StopIteration()
    except Exception as error:
        return items, error
    return items, None
