"""The leaves of elements as arrays, and the dtypes and shapes that cover many of them."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from shufcache._records import kinds
from shufcache._records.tree import Leaf
from shufcache.errors import UnsupportedTypeError

Shape = tuple[int | None, ...]

TEXT = np.dtype(object)
_NUMBERS = {bool, int, float, *(np.dtype(code).type for code in "?bhiqlBHIQLefd")}
CURE = "Convert it or leave it out with map()."


def weight(array: np.ndarray[Any, Any]) -> int:
    return array.nbytes + sum(map(len, array.ravel().tolist())) if array.dtype.hasobject else array.nbytes


def is_composite(value: Any) -> bool:
    return kinds.is_ragged(type(value)) or kinds.is_sparse(type(value))


def as_tensor(path: str, value: Any) -> Any:
    """A leaf as an array of numbers or of bytes, as a ragged or sparse tensor, or as None."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value
    if type(value) in _NUMBERS and (number := np.asarray(value)).dtype.kind != "O":
        return number
    if value is None or is_composite(value):
        return value
    if isinstance(value, str | bytes | bytearray):
        return np.array(_encoded(path, value), TEXT)
    if isinstance(value, list) and value:
        return _from_list(path, value)
    if kinds.is_torch_tensor(type(value)):
        value = value.numpy(force=True)
    array = np.asarray(value, np.int64 if isinstance(value, list) else None)
    if np.ma.is_masked(value):
        raise UnsupportedTypeError(f"A tensor cannot hold the mask of {path}. {CURE}")
    if array.dtype.kind in "OSUT":
        return np.array([_encoded(path, item) for item in array.ravel().tolist()], TEXT).reshape(array.shape)
    if array.dtype.kind in "mM" or issubclass(array.dtype.type, np.void):
        raise UnsupportedTypeError(f"A tensor cannot hold {path}, which is {array.dtype}. {CURE}")
    return array


def _encoded(path: str, item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode("utf-8", "surrogateescape")  # as the name of a file that is not UTF-8 needs
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    raise UnsupportedTypeError(f"A tensor cannot hold the {type(item).__name__} in {path}. {CURE}")


def _from_list(path: str, items: list[Any]) -> Any:
    types = set(map(type, items))
    if types == {type(None)}:
        return None
    if types <= {str, bytes}:
        return np.array(items if types == {bytes} else [_encoded(path, item) for item in items], TEXT)
    if len(types) == 1 and types <= _NUMBERS and int not in types:
        return np.array(items)
    if types <= {bool, int, float}:
        try:
            return np.array(items, np.float64 if float in types else np.int64)
        except OverflowError:
            raise UnsupportedTypeError(f"A tensor cannot hold an int past 64 bits in {path}. {CURE}") from None
    if all(map(kinds.is_ragged, types)):
        return sys.modules["tensorflow"].ragged.stack(items)
    if all(map(kinds.is_sparse, types)):
        sparse = sys.modules["tensorflow"].sparse
        return sparse.concat(0, [sparse.expand_dims(item, 0) for item in items], expand_nonconcat_dims=True)
    rows = [as_tensor(path, item) for item in items]
    if any(type(row) is not np.ndarray for row in rows):
        raise UnsupportedTypeError(f"A tensor cannot hold {path}, of which only a part is None or ragged. {CURE}")
    if len({(row.shape, row.dtype == TEXT) for row in rows}) > 1:
        raise ValueError(f"A tensor cannot hold {path}, whose items differ in length or kind. Pad them with map().")
    return np.stack(rows)


@dataclass(frozen=True)
class Field(Leaf):
    """What some values of one leaf have in common. A size that differs is None, and so is a shape if the ranks do."""

    dtype: np.dtype[Any]
    shape: Shape | None
    kind: str = "dense"  # or "ragged" or "sparse"
    splits: tuple[np.dtype[Any], ...] = ()  # for each ragged axis, the dtype of its partition
    is_blank: bool = False  # only empty lists so far, which have no dtype or depth of their own

    @classmethod
    def of(cls, tensor: Any) -> "Field | None":
        if tensor is None:
            return None
        if not is_composite(tensor):
            dtype = tensor.dtype.newbyteorder("=") if not tensor.dtype.isnative else tensor.dtype
            return cls(dtype, tensor.shape, is_blank=tensor.size == 0 and dtype == np.int64)
        dtype, shape = np.dtype(tensor.dtype.as_numpy_dtype), tuple(tensor.shape)
        if kinds.is_sparse(type(tensor)):
            return cls(dtype, shape, "sparse")
        return cls(dtype, shape, "ragged", (np.dtype(tensor.row_splits.dtype.as_numpy_dtype),) * tensor.ragged_rank)


def covering(path: str, first: Field | None, second: Field | None) -> Field | None:
    if first == second:
        return first
    if first is None or second is None:
        raise UnsupportedTypeError(f"A tensor cannot hold {path}, which is None in some records. {CURE}")
    if first.is_blank and second.kind == "dense":
        first, second = second, first
    shapes = first.shape, second.shape
    if second.is_blank and first.shape and second.shape:
        shapes = first.shape, second.shape + (0,) * (len(first.shape) - len(second.shape))
    dtype = first.dtype if second.is_blank else _promoted(first.dtype, second.dtype)
    if dtype is None or (first.kind, first.splits) != (second.kind, second.splits):
        one, other = (f"{each.kind} {'text' if each.dtype == TEXT else each.dtype}" for each in (first, second))
        raise UnsupportedTypeError(f"No tensor can hold {path} of every record: {one} against {other}. {CURE}")
    shape = None
    if shapes[0] is not None and shapes[1] is not None and len(shapes[0]) == len(shapes[1]):
        shape = tuple(size if size == other else None for size, other in zip(shapes[0], shapes[1], strict=True))
    return Field(dtype, shape, first.kind, first.splits, first.is_blank and second.is_blank)


def _promoted(first: np.dtype[Any], second: np.dtype[Any]) -> np.dtype[Any] | None:
    try:
        return None if (first == TEXT) != (second == TEXT) else np.result_type(first, second)
    except TypeError:
        return None
