"""TFRecord files of tf.train.Example, written without TensorFlow."""

import math
import struct
from array import array as typed_array
from collections.abc import Iterator
from typing import Any

import numpy as np

from shufcache._export.base import (
    Format,
    RefusalError,
    in_numpy_dtype,
    is_image,
    listable,
    no_form,
    pixels,
    require_text_key,
    utf8,
)
from shufcache._native.types import MAX_RECORD_BYTES, masked_crc, varint
from shufcache._records.codec.plain import plain
from shufcache.sources._example import example_class

_LENGTH = struct.Struct("<Q")
_NAME = "a tf.train.Example"
_INTEGERS, _NUMBERS, _STRINGS = frozenset({bool, int}), frozenset({bool, int, float}), frozenset({str, bytes})


class TFRecord(Format):
    indexed = True

    def __init__(self, round_floats: bool = False) -> None:
        self._example, self._round_floats = example_class(), round_floats

    def encode(self, record: Any, position: int) -> bytes:
        record = plain(record)
        payload = _string(record) if type(record) in _STRINGS else self._serialized(record)
        length = _LENGTH.pack(len(payload))
        return b"".join((length, masked_crc(length), payload, masked_crc(payload)))

    def _serialized(self, record: Any) -> bytes:
        example = self._example()
        features = example.features.feature
        if type(record) in (dict, tuple):
            self._add_members(features, "", record)
        elif record is not None:
            self._fill(features["value"], record)
        payload: bytes = example.SerializeToString(deterministic=True)
        if len(payload) >= MAX_RECORD_BYTES:
            raise RefusalError(f"{_NAME} cannot reach 2 GiB; split the record")
        return payload

    def _add_members(self, features: Any, prefix: str, nest: Any) -> None:
        is_dict = type(nest) is dict
        for key, value in nest.items() if is_dict else enumerate(nest):
            name = prefix + (require_text_key(key) if is_dict else str(key))
            try:
                value = plain(value)
                if type(value) in (dict, tuple) and value:
                    self._add_members(features, f"{name}/", value)
                elif value is not None:
                    if not name.isascii():
                        utf8(name)
                    if name in features:
                        raise RefusalError(f"another field is also the feature {name!r}; rename one")
                    self._fill(features[name], value or [] if type(value) in (dict, tuple) else value)
            except RefusalError as refusal:
                raise refusal.within(key) from None

    def _fill(self, feature: Any, value: Any) -> None:
        cls = type(value)
        if cls in _NUMBERS or cls in _STRINGS:
            self._fill_from_list(feature, [value])
        elif cls is list:
            self._fill_from_list(feature, value)
        elif cls is np.ndarray or isinstance(value, np.generic):
            self._fill_from_array(feature, in_numpy_dtype(value).ravel())
        elif is_image(value):
            self._fill_from_array(feature, pixels(value).ravel())
        else:
            raise no_form(value, _NAME)

    def _fill_from_array(self, feature: Any, array: Any) -> None:
        if array.dtype.kind in "biu":
            _fill_integers(feature, (array.view(np.uint8) if array.dtype.kind == "b" else array).tolist())
        elif array.dtype.kind == "f":
            data = self._narrowed(array).tobytes()
            feature.float_list.MergeFromString(b"\n" + varint(len(data)) + data)  # its one field, packed
        elif array.dtype.kind in "SUTO":
            self._fill_from_list(feature, listable(array).tolist())
        else:
            raise no_form(array, _NAME)

    def _fill_from_list(self, feature: Any, items: list[Any]) -> None:
        """An empty list leaves the feature without a kind, which TensorFlow parses as any."""
        classes = set(map(type, items))
        if not classes:
            return
        if classes <= _INTEGERS:
            _fill_integers(feature, list(map(int, items)) if bool in classes else items)
        elif classes <= _STRINGS:
            feature.bytes_list.value.extend(map(_string, items) if str in classes else items)
        elif classes == {float} and typed_array("f", items).tolist() == items:
            feature.float_list.value.extend(items)
        elif classes <= _NUMBERS:
            if int in classes and (large := [item for item in items if type(item) is int and abs(item) > 1 << 53]):
                raise RefusalError(f"float32 cannot hold {large[0]:#x}, which stands among floats; store it apart")
            self._fill_from_array(feature, np.array(items, np.float64))
        elif classes == {np.float32}:
            self._fill_from_array(feature, np.array(items))
        else:
            flat = list(_flattened(items))
            if len({type(item) in _STRINGS for item in flat}) > 1:
                raise RefusalError("a feature cannot mix numbers and strings; store them apart")
            self._fill_from_list(feature, flat)

    def _narrowed(self, array: Any) -> Any:
        if array.dtype.itemsize <= 4:
            return array.astype("<f4", copy=False)
        with np.errstate(all="ignore"):
            narrow = array.astype("<f4")
        if self._round_floats and np.isfinite(narrow).all():
            return narrow
        inexact = narrow != array
        for wide, near in zip(array[inexact].tolist(), narrow[inexact], strict=True):
            if math.isinf(near):
                raise RefusalError(f"{wide} is beyond the range of float32, the one float of {_NAME}; scale it")
            # 0.1 is no float32, but the nearest one is written 0.1 too: no digit is lost.
            if not (self._round_floats or wide != wide or float(str(near)) == wide):
                raise RefusalError(
                    f"{_NAME} has only float32, which would round {wide} to {near!s}; convert it to float32 in a map()"
                )
        return narrow


def _string(value: str | bytes) -> bytes:
    return utf8(value) if isinstance(value, str) else value


def _fill_integers(feature: Any, numbers: list[int]) -> None:
    try:
        feature.int64_list.value.extend(numbers)
    except ValueError:
        raise RefusalError(f"{_NAME} has only int64, and this number is beyond its range; store it as text") from None
    feature.int64_list.SetInParent()


def _flattened(items: list[Any]) -> Iterator[Any]:
    """The numbers and strings of nested lists, level by level. Rows of unequal length could not be told apart again."""
    while True:
        items = [_unpacked(plain(item)) for item in items]
        rows = [item for item in items if type(item) in (list, tuple)]
        if not rows:
            break
        if len(rows) < len(items) or len(set(map(len, rows))) > 1:
            raise RefusalError("a feature is flat, and cannot hold rows of unequal length; pad them")
        items = [item for row in rows for item in row]
    for item in items:
        if type(item) not in _NUMBERS and type(item) not in _STRINGS:
            raise RefusalError(
                f"a feature holds numbers or strings, not {type(item).__qualname__}; convert it in a map()"
            )
        yield item


def _unpacked(item: Any) -> Any:
    if type(item) is np.ndarray or isinstance(item, np.generic):
        item = in_numpy_dtype(item)
        if item.dtype.kind not in "biufSUTO":
            raise no_form(item, _NAME)
        return listable(item).tolist()
    return item
