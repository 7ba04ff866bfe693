"""The operations that pipelines start from: users' iterables and sequences."""

import math
import os
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from inspect import isgenerator
from operator import length_hint
from typing import Any, Protocol

import numpy as np

from shufcache import kinds
from shufcache.pipeline import tfdata
from shufcache.pipeline.base import Pipeline
from shufcache.pipeline.ops import Blocks, Indexed, Length, Op, When, blame

_TABLES = {
    ("pandas", "DataFrame"): 'to_dict("records")',
    ("polars", "DataFrame"): "iter_rows(named=True)",
    ("pyarrow", "Table"): "to_pylist()",
}


def refuse_misleading(source: object) -> None:
    """Refuse what can be iterated, but never gives the records that were meant."""
    cls = type(source)
    hint = next(
        (f"its columns. Pass its {rows}" for name, rows in _TABLES.items() if kinds.is_loaded_subclass(cls, *name)),
        None,
    )
    if isinstance(source, str | bytes | bytearray | os.PathLike):
        hint = "no records. Pass a function that reads the file, or open an existing cache with shufcache.load()"
    elif isinstance(source, Mapping):
        hint = "only its keys. Pass its values() or items(), or zip its columns into records"
    if hint:
        raise TypeError(f"A {cls.__name__} is not a source: iterating it gives {hint}.")


def can_index(source: object) -> bool:
    return hasattr(type(source), "__len__") and hasattr(type(source), "__getitem__")


def can_iterate(source: object) -> bool:
    return isinstance(source, Iterable) or (hasattr(type(source), "__getitem__") and not isinstance(source, np.generic))


def is_sequence(source: object) -> bool:
    """Whether indexing is known to give what iterating gives. For a pandas Series, say, it does not."""
    if isinstance(source, Sequence | np.ndarray) or kinds.is_torch_tensor(type(source)):
        return not isinstance(source, deque)
    return can_index(source) and not isinstance(source, Iterable)


class Mark(Protocol):
    def claim(self) -> bool:
        """Whether the caller may read. At most one ever may."""


class _PrivateMark:
    begun = False

    def claim(self) -> bool:
        first, self.begun = not self.begun, True
        return first


class _Begun:
    """The one-shot iterators that a pass has read from. A second pass would silently get only the rest."""

    def __init__(self) -> None:
        self._marks: dict[int, Mark] = {}
        self._strong: dict[int, object] = {}  # built-in iterators take no weak reference

    def _mark(self, iterator: object) -> Mark:
        if (key := id(iterator)) not in self._marks:
            self.forget_unused()
            try:
                weakref.finalize(iterator, self._marks.pop, key, None)
            except TypeError:
                self._strong[key] = iterator
        return self._marks.setdefault(key, _PrivateMark())

    def claim(self, iterator: object) -> None:
        if not self._mark(iterator).claim():
            raise ValueError(
                f"This {type(iterator).__name__} can be read only once, and an earlier pass, adapt() or another rank "
                "began to read it. Pass a new one, or better a function that makes one."
            )

    def share(self, iterator: object, shared: Mark) -> Mark:
        """Move the iterator's mark to `shared`, unless it is in shared memory already, and return it."""
        mark = self._mark(iterator)
        if not isinstance(mark, _PrivateMark):
            return mark
        if mark.begun:
            shared.claim()
        self._marks[id(iterator)] = shared
        return shared

    def forget_unused(self) -> None:
        for key in list(self._strong):
            if sys.getrefcount(self._strong.get(key)) <= 2:  # this dict's reference, and the call's
                self._marks.pop(key, None)
                self._strong.pop(key, None)


_begun = _Begun()


@dataclass(frozen=True, eq=False)
class FromIterable(Op):
    source: Any

    @property
    def cardinality(self) -> Length | None:
        return tfdata.cardinality(self.source) if tfdata.is_dataset(self.source) else None

    @property
    def source_length(self) -> int | None:
        if tfdata.is_dataset(self.source):
            return super().source_length
        with suppress(TypeError):  # a DataLoader over a stream has the method, but no length
            return len(self.source) if isinstance(self.source, Sized) else length_hint(self.source) or None
        return None

    def share(self, mark: Mark) -> Mark:
        """For passes in other processes. Their copies of a one-shot iterator may share an open file with this one."""
        return _begun.share(self.source, mark)

    def elements(self, when: When) -> Iterator[Any]:
        iterable = self.source if can_iterate(self.source) else self.source()
        if not can_iterate(iterable):
            raise TypeError(f"The source function returned {type(iterable).__name__}, which is not an iterable.")
        refuse_misleading(iterable)
        if isinstance(iterable, Pipeline):
            iterator = iterable._op.elements(when)
        elif tfdata.is_dataset(iterable):
            if iterable is not self.source and tfdata.cardinality(iterable) == math.inf:
                # It is too late to say so through `cardinality`, and adapt() would fill the disk.
                raise ValueError(
                    "The source function returned an endless tf.data.Dataset. Call repeat() later, on the pipeline."
                )
            iterator = tfdata.records(iterable)
        elif not isinstance(iterable, Iterable) and can_index(iterable):  # its __getitem__ may never say stop
            iterator = FromSequence(iterable).elements(when)
        else:
            iterator = iter(iterable)
        if isinstance(iterable, Iterator) or isgenerator(iterator):
            _begun.claim(iterable if isinstance(iterable, Iterator) else iterator)
        number = 0
        try:
            for record in iterator:
                yield record
                number += 1
        except Exception as error:
            blame(error, "the source", number)
            raise
        del iterable, iterator
        _begun.forget_unused()


@dataclass(frozen=True, eq=False)
class FromSequence(Indexed):
    source: Any

    @cached_property
    def length(self) -> int:
        return len(self.source)

    def _unchanged(self) -> Any:
        if len(self.source) != self.length:
            raise ValueError(
                f"This sequence had {self.length} records and now has {len(self.source)}. A Dataset's length never "
                "changes: call from_sequence() again."
            )
        return self.source

    def at(self, position: int, round_: int, when: When) -> Any:
        source = self._unchanged()
        try:
            return source[position]
        except Exception as error:
            blame(error, "the source", position)
            raise

    def records(self, blocks: Blocks, when: When) -> Iterator[Any]:
        source = self._unchanged()
        for block in blocks:
            for number in block.positions.tolist():
                try:
                    record = source[number]
                except Exception as error:
                    blame(error, "the source", number)
                    raise
                yield record
