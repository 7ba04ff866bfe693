"""Ray Data's blocks as records, and records as blocks. Neither way changes a value or widens a dtype."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor
from ray.data.extensions import ArrowPythonObjectArray, get_arrow_extension_tensor_types

from shufcache._api.pipelines import Dataset
from shufcache._records import kinds
from shufcache.sources._parquet import exact_reading

_PIECE_BYTES, _PIECE_ROWS = 16 << 20, 1 << 16
_PYTHONS_OWN = (pa.int64(), pa.float64())
_ARROWS_OWN = (bool, int, float, str, bytes, date, timedelta)
_TENSORS = get_arrow_extension_tensor_types()  # type: ignore[no-untyped-call]


def piece_rows(rows: int, size: int) -> int:
    """How many of these rows to turn into Python objects, or into a block, at one time."""
    return max(1, min(_PIECE_ROWS, _PIECE_BYTES * rows // max(size, 1)))


def records(block: Any) -> Iterator[dict[str, Any]]:
    table = block if isinstance(block, pa.Table) else _from_pandas(block)
    pieces = table.to_batches(piece_rows(table.num_rows, table.nbytes))
    return chain.from_iterable(_dicts(table.column_names, piece.columns, len(piece)) for piece in pieces)


def _from_pandas(frame: Any) -> pa.Table:
    table = BlockAccessor.for_block(frame).to_arrow()
    for number, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, np.dtype) and dtype.kind == "f":  # Arrow took its NaNs for nulls
            table = table.set_column(number, table.column_names[number], pa.array(frame.iloc[:, number].to_numpy()))
    return table


def _dicts(names: list[str], columns: list[pa.Array], count: int) -> list[dict[str, Any]]:
    if len(set(names)) < len(names):
        raise ValueError(f"A record cannot hold two columns of one name, as in {names}. Rename or drop one.")
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, column in zip(names, columns, strict=True):
        for row, value in zip(rows, _values(column), strict=True):
            row[name] = value
    return rows


def _values(column: pa.Array) -> list[Any]:
    """As in Ray's own rows, except that those turn every number into an int64 or a float64."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _values(column.dictionary_decode())
    if column.null_count == len(column):
        return [None] * len(column)
    values: list[Any]
    if isinstance(kind, _TENSORS):
        values = list(BlockAccessor.for_block(pa.table({"tensor": _present(column)})).to_numpy("tensor"))
    elif _is_number(kind):
        numbers = _present(column).to_numpy()
        values = numbers.tolist() if kind in _PYTHONS_OWN else list(numbers)
    elif pa.types.is_struct(kind):
        present = _present(column)
        values = _dicts([field.name for field in kind], present.flatten(), len(present))
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        flat = column.flatten()
        is_array = _is_number(flat.type) and flat.type not in _PYTHONS_OWN and not flat.null_count
        items = flat.to_numpy() if is_array else _values(flat)
        ends = np.cumsum(column.value_lengths().drop_null().to_numpy()).tolist()
        values = [items[start:end] for start, end in pairwise([0, *ends])]
    else:
        as_read, mend = exact_reading(kind)
        values = list(map(mend, column.cast(as_read).to_pylist())) if mend else column.to_pylist()
        return values
    if not column.null_count:
        return values
    rest = iter(values)
    return [next(rest) if is_valid else None for is_valid in column.is_valid().to_pylist()]


def _present(column: pa.Array) -> pa.Array:
    return column.drop_null() if column.null_count else column


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def blocks(data: Dataset, rows: int, is_uniform: bool) -> Iterator[pa.Table]:
    """`is_uniform` says that all records have one layout."""
    done = 0
    if is_uniform and _is_flat(data[0]):
        with suppress(ValueError):  # shapes that differ. Any other fault is met again below
            for batch in data.batch(rows):
                yield pa.table({name: _column(values) for name, values in batch.items()})
                done += rows
    yield from data.skip(done).batch(rows, collate=_table)


def _is_row(record: Any) -> bool:
    return isinstance(record, dict) and bool(record) and all(isinstance(name, str) for name in record)


def _is_flat(record: Any) -> bool:
    """Whether the kernel's batch of such records is already a table's columns."""
    return _is_row(record) and all(
        _are_tensors([value]) or _is_real(value) or type(value) in _ARROWS_OWN for value in record.values()
    )


def _table(batch: list[Any]) -> pa.Table:
    rows = [record if _is_row(record) else {"item": record} for record in batch]
    names = dict.fromkeys(chain.from_iterable(rows))
    return pa.table({name: _column([row.get(name) for row in rows]) for name in names})


def _column(values: Any) -> Any:
    """Left to itself, Ray would drop a time zone, misread big-endian numbers, and make 1 beside 0.5 a float."""
    if isinstance(values, np.ndarray):
        return _as_ray_has_it(values)
    present = [value for value in values if value is not None]
    if present and all(map(kinds.is_torch_tensor, set(map(type, present)))):
        with suppress(TypeError):  # a dtype that NumPy lacks
            return _column([None if value is None else value.numpy(force=True) for value in values])
    if _are_tensors(present):
        return _as_ray_has_it(values)
    if _fit_one_type(present):
        with suppress(OverflowError, UnicodeError, pa.ArrowException):
            return pa.array(values)
    return ArrowPythonObjectArray.from_objects(values)


def _as_ray_has_it(values: Any) -> Any:
    return BlockAccessor.batch_to_arrow_block({"column": values}).column(0)


def _is_real(value: Any) -> bool:
    if not isinstance(value, np.ndarray | np.generic):
        return False
    return value.dtype.kind in "biuf" and value.dtype.isnative and value.dtype.itemsize <= 8


def _are_tensors(values: list[Any]) -> bool:
    if set(map(type, values)) != {np.ndarray} or len({(value.dtype, value.ndim) for value in values}) > 1:
        return False
    return _is_real(values[0]) and values[0].ndim > 0


def _fit_one_type(values: list[Any]) -> bool:
    """Whether one type of Arrow's holds all these values as they are."""
    values = [value for value in values if value is not None]
    if len(types := set(map(type, values))) != 1:
        return not types
    first = values[0]
    if types == {list}:
        return _fit_one_type(list(chain.from_iterable(values)))
    if types == {dict}:
        alike = _is_row(first) and all(value.keys() == first.keys() for value in values)
        return alike and all(_fit_one_type([value[name] for value in values]) for name in first)
    if types == {datetime}:
        return len({value.tzinfo for value in values}) == 1
    if types == {np.datetime64} or types == {np.timedelta64}:
        return {np.datetime_data(value.dtype) for value in values} == {("ns", 1)}
    return type(first) in _ARROWS_OWN or (isinstance(first, np.generic) and _is_real(first))
