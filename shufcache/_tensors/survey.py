"""Finding the dtypes and shapes of a pipeline's elements, which have no schema, without reading them all.

The sample depends on no clock, shard or epoch count, so every worker of a cluster comes to the same answer.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from shufcache._native.types import INDEX_ENTRY
from shufcache._tensors.values import Field, Shape, as_tensor, covering, leaves, mapped, weight
from shufcache.collate import collate
from shufcache.errors import UnsupportedTypeError
from shufcache.padding import Padding
from shufcache.pipeline import joining, mapping, prefetching, roots, shuffling, slicing, subsets
from shufcache.pipeline.batching import Batch, BatchStream
from shufcache.pipeline.buckets import Buckets
from shufcache.pipeline.ops import Indexed, Op, Running, When
from shufcache.reader import Stored

_STORED_RECORDS, _MADE_RECORDS = 1024, 256  # fewer where each costs a call of the user's function
_LEAST_ELEMENTS, _MOST_BYTES = 8, 32 << 20
_INDEXED_RECORDS, _PARTS = 1 << 23, 64  # how much of a cache is searched for its smallest and largest records
_ENDLESS_SPAN = 1 << 40

_ONE_BY_ONE = mapping.Map, mapping.MapStream, mapping.Filter, mapping.FlatMap
_SAME_ELEMENTS = (
    *(shuffling.Shuffle, shuffling.BufferShuffle, shuffling.FixedEpoch, shuffling.FixedEpochStream),
    *(slicing.Shard, slicing.ShardStream, slicing.Repeat, slicing.RepeatStream),
    *(prefetching.Prefetch, prefetching.PrefetchStream),
)


@dataclass
class Survey:
    fields: Any = None  # nested as the elements are
    count: int = 0
    is_partial: bool = False  # only the start of an iterable was seen, which says nothing of the sizes to come
    rows: int | None = None  # in every batch
    _bytes: int = field(default=0, repr=False)

    def add(self, element: Any) -> None:
        fields = mapped(self._measure, element)
        self.fields = mapped(covering, self.fields, fields) if self.count else fields
        self.count += 1

    def _measure(self, path: str, value: Any) -> Field | None:
        tensor = as_tensor(path, value)
        self._bytes += weight(tensor) if type(tensor) is np.ndarray else 0
        return Field.of(tensor)

    def is_enough(self, count: int) -> bool:
        return self.count >= count or (self.count >= _LEAST_ELEMENTS and self._bytes > _MOST_BYTES)

    def forget_sizes(self) -> None:
        """All but the number of rows in a batch, where that is known."""
        self.reshape(lambda shape: (self.rows, *[None] * (len(shape) - 1)))

    def reshape(self, change: Callable[[Shape], Shape]) -> None:
        """Change every shape that has an axis."""
        self.fields = mapped(lambda _, f: replace(f, shape=change(f.shape)) if f and f.shape else f, self.fields)


def survey(op: Op) -> Survey:
    """The fields of the elements of `op`, in any epoch."""
    _refuse_one_shot(op)
    op = _whole(op)
    if isinstance(op, Buckets):
        return _batches(op.parent, Padding(), None)
    if isinstance(op, Batch | BatchStream) and op.collate is None:
        return _batches(op.parent, op.padding, op.size if op.drop_remainder else None)
    found = _sampled(op, lambda element: element)
    for inner in _beneath(op):
        if isinstance(inner, Batch | BatchStream | Buckets):
            _doubt(found, inner)
    return found


def _beneath(op: Op) -> Iterator[Op]:
    yield op
    for parent in op.inputs:
        yield from _beneath(parent)


def _refuse_one_shot(op: Op) -> None:
    for inner in _beneath(op):
        if isinstance(inner, roots.FromIterable) and isinstance(inner.source, Iterator):
            raise ValueError(
                f"This pipeline starts from a {type(inner.source).__name__}, which can be read only once. "
                "Give from_iterable() a function that makes one, or store it with cache(path).adapt()."
            )


def _whole(op: Op) -> Op:
    """An operation that has, in one pass, whatever `op` may have in any pass and on any shard."""
    if isinstance(op, _SAME_ELEMENTS) or (isinstance(op, slicing.Slice | slicing.SliceStream) and op.varies):
        return _whole(op.inputs[0])
    return op.rewired(_whole(op.parent)) if isinstance(op, _ONE_BY_ONE) else op


def _spread(op: Op) -> Op:
    """The same elements, in an order whose start speaks for the rest, as far as there is random access."""
    if isinstance(op, Indexed):
        return shuffling.Shuffle(slicing.Slice(op, 0, _ENDLESS_SPAN), 0, False)
    return op.rewired(_spread(op.inputs[0])) if len(op.inputs) == 1 else op


def _batches(records: Op, padding: Padding | None, size: int | None) -> Survey:
    """Batches of one record show every size that varies. In full ones, padding would hide most."""
    found = _sampled(_whole(records), lambda record: collate([record], padding))
    found.reshape(lambda shape: (size, *shape[1:]))
    found.rows = size
    return found


def _sampled(op: Op, make: Callable[[Any], Any]) -> Survey:
    found, running = Survey(), Running()
    sizes = [inner.size for inner in _beneath(op) if isinstance(inner, Batch | BatchStream)]
    wanted = _STORED_RECORDS if stores_of(op) else max(_LEAST_ELEMENTS, _MADE_RECORDS // max(sizes, default=1))
    with closing(running):
        for element in _spread(op).elements(When(0, 0, running)):
            if found.is_enough(wanted):
                break
            found.add(make(element))
        else:
            return found
    found.is_partial = any(not (inner.inputs or isinstance(inner, Indexed)) for inner in _beneath(op))
    with closing(running):
        for element in islice(_at_extremes(op).elements(When(0, 0, running)), wanted):
            found.add(make(element))
    return found


def stores_of(op: Op) -> list[Stored]:
    """The caches whose records `op` gives unchanged, or none if anything is done to them."""
    return [leaf for leaf in dict.fromkeys(op.leaves if isinstance(op, Indexed) else ()) if isinstance(leaf, Stored)]


def _at_extremes(op: Op) -> Op:
    """What `op` makes of the unusual records of its caches, unless a subset may have left out those very records."""
    if isinstance(op, _ONE_BY_ONE):
        return op.rewired(_at_extremes(op.parent))
    is_subset = any(isinstance(inner, subsets.Select | subsets.Sample | slicing.Slice) for inner in _beneath(op))
    stores = [] if is_subset else stores_of(op)
    chosen = [subsets.Select(store, np.fromiter(_extremes(store), np.int64)) for store in stores]
    return joining.concatenated(*chosen) if chosen else roots.FromSequence(())


def _extremes(stored: Stored) -> Iterator[int]:
    """The smallest and the largest record of each part. A shape too rare for the sample mostly shows in the size."""
    store, first = stored.reader.store, 0
    for part in store.parts[:_PARTS]:
        if part.stride:
            yield first
        elif first + part.count <= _INDEXED_RECORDS and part.index_file not in store.faults:
            sizes = np.frombuffer(b"".join(store.content(part, part.index_file)), INDEX_ENTRY)["size"]
            yield from (first + int(sizes.argmin()), first + int(sizes.argmax()))
        first += part.count


def _doubt(found: Survey, batching: Batch | BatchStream | Buckets) -> None:
    """After a function of batches: forget the sizes that the sample has in common only by the way it was batched."""
    if isinstance(batching, Buckets):
        found.reshape(lambda shape: (None, *shape[1:]))
    elif not batching.drop_remainder:
        found.reshape(lambda shape: (None if shape[0] == batching.size else shape[0], *shape[1:]))
    if isinstance(batching, Buckets) or batching.padding:
        with suppress(ValueError, UnsupportedTypeError):  # the function may be what makes tensors of them
            shapes = [each.shape[1:] for each in leaves(survey(batching).fields) if each and each.shape]
            if any(None in shape for shape in shapes):
                fixed = {size for shape in shapes for size in shape}
                found.reshape(lambda shape: _without_length(shape, fixed))


def _without_length(shape: Shape, fixed: set[int | None]) -> Shape:
    """The second axis is taken for a padded length, wherever it recurs, unless the records have that size."""
    if len(shape) < 2 or shape[1] in fixed:
        return shape
    return (shape[0], *(None if size == shape[1] else size for size in shape[1:]))
