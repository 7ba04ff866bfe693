"""A pipeline as a `tf.data.Dataset`.

Each value that a Python generator hands to TensorFlow costs about 0.4 ms, whatever its size. So elements cross in
blocks, which the graph takes apart again. A column of one shape crosses stacked. Any other crosses as all its items end
to end, with each element's start, size and shape.
"""

import atexit
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from inspect import GEN_RUNNING, getgeneratorstate
from threading import Event
from time import monotonic, sleep
from typing import Any
from weakref import WeakSet

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from shufcache._tensors.specs import CURE, Column, Layout
from shufcache._tensors.survey import stores_of
from shufcache._tensors.values import weight
from shufcache.pipeline.batching import Batch
from shufcache.pipeline.stream import Stream

_BLOCK_ELEMENTS, _BLOCK_BYTES = 4096, 4 << 20
_BLOCK_SECONDS = 0.02  # a slow pipeline's elements do not wait for a full block
_ALIGNMENT = 64  # TensorFlow takes an array over without a copy if it starts at a multiple of this
_QUIET_SECONDS, _EXIT_SECONDS = 0.1, 10

_Block = tuple[Any, ...]
_Blocks = Generator[_Block, None, None]
_untraced = tf.autograph.experimental.do_not_convert  # AutoGraph has nothing to rewrite here, and takes long to see it

_passes: WeakSet[_Blocks] = WeakSet()
_exiting = Event()


def dataset(data: Stream, layout: Layout) -> Any:
    """Each iteration of the result is one pass over `data`."""
    is_direct = layout.is_plain and all(column.is_fixed for column in layout.columns)
    feed = _batched if is_direct and stores_of(data._op) else _gathered
    signature = tuple(map(_block_spec, layout.columns))
    blocks = tf.data.Dataset.from_generator(
        lambda: _stoppable(feed(data, layout)), output_signature=signature
    ).prefetch(1)
    flat = blocks.unbatch() if is_direct else blocks.flat_map(_untraced(lambda *block: _elements(layout, block)))
    if (count := data.cardinality) is not None:
        known = tf.data.INFINITE_CARDINALITY if count == math.inf else count
        flat = flat.apply(tf.data.experimental.assert_cardinality(known))
    # A map() would derive a spec of its own, which loses static sizes and the raggedness of single rows.
    nested = tf.data.experimental.from_variant(tf.data.experimental.to_variant(flat), layout.spec)
    nested._shufcache_input = flat  # the Python callbacks live only as long as this does
    return nested


def _stoppable(blocks: _Blocks) -> _Blocks:
    _passes.add(blocks)
    with closing(blocks):
        while not _exiting.is_set():
            if (block := next(blocks, None)) is None:
                return
            yield block
    raise RuntimeError("This pass cannot go on: the program is ending.")


@atexit.register
def _stop_passes() -> None:
    """A thread of TensorFlow's that is reading ahead when the interpreter is taken down aborts the process."""
    _exiting.set()
    deadline, busy = monotonic() + _EXIT_SECONDS, bool(_passes)
    while busy and monotonic() < deadline:
        busy = any(getgeneratorstate(blocks) == GEN_RUNNING for blocks in list(_passes))
        sleep(_QUIET_SECONDS)  # also after the last one, whose thread has yet to leave Python


def _batched(data: Stream, layout: Layout) -> _Blocks:
    """Stored records of one shape, which the kernel decodes straight into blocks."""
    parts = [part for stored in stores_of(data._op) for part in stored.reader.store.parts]
    largest = max((part.raw_size // part.count for part in parts), default=1)
    with closing(iter(data.batch(max(1, min(_BLOCK_ELEMENTS, _BLOCK_BYTES // max(largest, 1)))))) as batches:
        try:
            for batch in batches:
                pairs = zip(layout.columns, layout.values(batch), strict=True)
                yield tuple(column.conformed(value, rows=1) for column, value in pairs)
        except ValueError as error:
            if str(error).startswith("Cannot batch"):  # the user asked for no batch, so its advice would mislead
                raise ValueError(f"{str(error).partition(' padded_batch()')[0]} {CURE}") from None
            raise


def _gathered(data: Stream, layout: Layout) -> _Blocks:
    op, columns = data._op, layout.columns
    # A user's function may fill one buffer again and again. A cache or a batch makes new arrays.
    is_new = bool(stores_of(op)) or (isinstance(op, Batch) and op.collate is None and bool(stores_of(op.parent)))
    rows: list[list[NDArray[Any]]] = []
    size, due = 0, 0.0
    with closing(iter(data)) as elements:
        try:
            for element in elements:
                row = list(map(Column.conformed, columns, layout.values(element)))
                rows.append(row if is_new else [array.copy() for array in row])
                size += sum(map(weight, row))
                if size >= _BLOCK_BYTES or len(rows) >= _BLOCK_ELEMENTS or monotonic() >= due:
                    block, rows = _block(columns, rows), []
                    yield block
                    size, due = 0, monotonic() + _BLOCK_SECONDS
        except Exception:
            if rows:
                yield _block(columns, rows)
            raise
    if rows:
        yield _block(columns, rows)


def _block(columns: Sequence[Column], rows: list[list[NDArray[Any]]]) -> _Block:
    return tuple(map(_joined, columns, zip(*rows, strict=True)))


def _joined(column: Column, arrays: Sequence[NDArray[Any]]) -> Any:
    sizes = np.array([array.size for array in arrays], np.int64)
    items = np.concatenate(arrays, axis=None, out=_aligned(int(sizes.sum()), column.dtype))
    if column.is_fixed:
        return items.reshape(len(arrays), *arrays[0].shape)
    starts, shapes = np.cumsum(sizes) - sizes, [array.shape for array in arrays]
    if column.rank is None:  # filled up with -1 to the highest rank
        rank = max(map(len, shapes))
        shapes = [shape + (-1,) * (rank - len(shape)) for shape in shapes]
    return items, starts[:, None], sizes[:, None], np.array(shapes, np.int64)


def _aligned(count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.hasobject:
        return np.empty(count, dtype)
    memory = np.empty(count * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + count * dtype.itemsize].view(dtype)


def _block_spec(column: Column) -> Any:
    if column.is_fixed:
        return tf.TensorSpec([None, *column.spec.shape], column.spec.dtype)
    numbers = tf.TensorSpec([None, 1], tf.int64)
    return tf.TensorSpec([None], column.spec.dtype), numbers, numbers, tf.TensorSpec([None, column.rank], tf.int64)


def _elements(layout: Layout, block: _Block) -> Any:
    def element(*rows: Any) -> Any:
        tensors = [
            row if column.is_fixed else _cut(column, whole[0], *row)
            for column, whole, row in zip(layout.columns, block, rows, strict=True)
        ]
        return layout.assembled(tensors)

    rows = tuple(whole if column.is_fixed else whole[1:] for column, whole in zip(layout.columns, block, strict=True))
    return tf.data.Dataset.from_tensor_slices(rows).map(_untraced(element))


def _cut(column: Column, items: Any, start: Any, size: Any, shape: Any) -> Any:
    piece = tf.slice(items, start, size)
    if column.rank == 1:
        return piece
    return tf.reshape(piece, tf.boolean_mask(shape, shape >= 0) if column.rank is None else shape)
