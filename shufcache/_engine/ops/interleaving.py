"""Taking turns among the groups that a user's function makes."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any

from shufcache._base.cursors import drop_skipped
from shufcache._base.threads import Pool, lookahead
from shufcache._engine.context import Context, annotate_error
from shufcache._engine.op import Op
from shufcache._engine.ops.mapping import flatten

_CHUNK_SECONDS, _LARGEST_CHUNK = 0.002, 256

_Prefetched = tuple[list[Any], Exception | None]  # some items of a group, and what ended it, if anything did


@dataclass(eq=False)
class Interleave(Op):
    fn: Callable[[Any], Any]
    cycle_length: int
    block_length: int
    workers: int

    def iterate(self, context: Context) -> Iterator[Any]:
        groups = (
            self._group(number, record, context) for _, number, record in drop_skipped(self.parent.items(context))
        )
        return context.own(self._on_threads(groups)) if self.workers else self._in_turns(groups)

    def _group(self, number: int, record: Any, context: Context) -> Iterator[Any]:
        try:
            yield from flatten(self.fn(record), context, "interleave()")
        except Exception as error:
            annotate_error(error, "interleave()", number)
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
            submits = (partial(pool.submit, _prefetch, group, self.block_length) for group in groups)
            started = (_prefetched(submit, submit()) for submit in submits)
            yield from self._in_turns(lookahead(started, max(self.cycle_length, self.workers)))


def _prefetched(submit: Callable[[], Future[_Prefetched]], coming: Future[_Prefetched]) -> Iterator[Any]:
    """One group, with its next chunk always under way on a thread."""
    end = None
    while end is None:
        items, end = coming.result()
        if end is None:
            coming = submit()
        yield from items
    if not isinstance(end, StopIteration):
        raise end


def _prefetch(group: Iterator[Any], least: int) -> _Prefetched:
    items: list[Any] = []
    deadline = monotonic() + _CHUNK_SECONDS
    try:
        while len(items) < _LARGEST_CHUNK and (len(items) < least or monotonic() < deadline):
            items.append(next(group))
    except StopIteration:
        return items, StopIteration()
    except Exception as error:
        return items, error
    return items, None
