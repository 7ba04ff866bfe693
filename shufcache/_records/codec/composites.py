"""TensorFlow's ragged and sparse tensors. They are stored as registered types, under names that are built in."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shufcache._native.types import malformed
from shufcache._records import kinds
from shufcache._records.codec import dtypes

RAGGED, SPARSE = "tf.RaggedTensor", "tf.SparseTensor"


def ragged_parts(tensor: Any) -> tuple[Any, ...]:
    """The outermost level. Its values may be ragged again."""
    uniform = tensor.uniform_row_length
    return tensor.values, tensor.row_splits, None if uniform is None else int(uniform)


def sparse_parts(tensor: Any) -> tuple[Any, ...]:
    return tensor.indices, tensor.values, tensor.dense_shape


def _tensorflow() -> Any:
    return dtypes.library("tensorflow", "ragged or sparse tensors")


def _dense(array: Any) -> Any:
    if type(array) is not np.ndarray:
        raise malformed()
    tf = _tensorflow()
    return tf.constant(array, tf.string if array.dtype.hasobject else None)


def _ragged(values: Any, splits: Any, uniform: int | None) -> Any:
    tf, partition = _tensorflow(), _dense(splits)
    values = values if kinds.is_ragged(type(values)) else _dense(values)
    # TensorFlow's operations trust the splits, and its own check of them takes ten times as long.
    lengths = np.diff(splits)
    if splits[0] != 0 or splits[-1] != values.shape[0] or (lengths < 0).any():
        raise malformed()
    if uniform is None:
        return tf.RaggedTensor.from_row_splits(values, partition, validate=False)
    if uniform < 0 or (lengths != uniform).any():
        raise malformed()
    length, rows = (tf.constant(size, partition.dtype) for size in (uniform, len(lengths)))
    return tf.RaggedTensor.from_uniform_row_length(values, length, rows, validate=False)


def _sparse(indices: Any, values: Any, shape: Any) -> Any:
    return _tensorflow().SparseTensor(_dense(indices), _dense(values), _dense(shape))


BUILDERS: dict[str, Callable[..., Any]] = {RAGGED: _ragged, SPARSE: _sparse}
