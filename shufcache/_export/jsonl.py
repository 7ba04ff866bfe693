"""JSON Lines."""

import base64
import datetime
import decimal
import json
import math
import pathlib
import sys
import uuid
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
)
from shufcache._records.codec.plain import plain

_ATOMS = frozenset({type(None), bool, int, float, str})
_TEXT = frozenset({str})


class Json:
    """Writes a value as JSON, or refuses it. The json module alone would turn the key 1 into "1" silently."""

    def __init__(self, allow_nan: bool = False) -> None:
        encoder = json.JSONEncoder(ensure_ascii=False, check_circular=False, allow_nan=allow_nan, separators=(",", ":"))
        self._encode = encoder.encode

    def text(self, value: Any) -> str:
        value = self.convert(value)
        try:
            return self._encode(value)
        except ValueError as error:
            raise _bad_number(value) or error from None

    def convert(self, value: Any) -> Any:
        """The value in the types that the json module knows."""
        cls = type(value)
        if cls in _ATOMS:
            return value
        if cls is list or cls is tuple:
            return value if _ATOMS.issuperset(map(type, value)) else self._members(enumerate(value))
        if cls is dict and _TEXT.issuperset(map(type, value)):
            if _ATOMS.issuperset(map(type, value.values())):
                return value
            return dict(zip(value, self._members(value.items()), strict=True))
        if cls is bytes:
            return self.of_bytes(value)
        if (plainer := plain(value)) is not value and type(plainer) is not dict:
            return self.convert(plainer)
        if type(plainer) is dict:
            return self.convert(self.with_text_keys(plainer))
        if isinstance(value, np.ndarray | np.generic):
            return self._of_array(in_numpy_dtype(value))
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if isinstance(value, decimal.Decimal | uuid.UUID | pathlib.PurePath):
            return str(value)
        return self._of_array(pixels(value)) if is_image(value) else self.of_other(value)

    def _members(self, items: Any) -> list[Any]:
        members = []
        for key, member in items:
            try:
                members.append(member if type(member) in _ATOMS else self.convert(member))
            except RefusalError as refusal:
                raise refusal.within(key) from None
        return members

    def _of_array(self, array: Any) -> Any:
        kind = listable(array).dtype.kind
        if kind in "biu" or (kind == "f" and array.dtype.itemsize <= 8):
            return array.tolist()
        if kind in "SUTO":
            return self.convert(array.tolist())
        if kind == "M" and not np.ma.isMaskedArray(array):
            return np.datetime_as_string(array).tolist()
        if array.dtype.names:
            return self.convert({name: array[name] for name in array.dtype.names})
        return self.of_other(array)

    def with_text_keys(self, mapping: dict[Any, Any]) -> Any:
        return {str(require_text_key(key)): member for key, member in mapping.items()}

    def of_bytes(self, data: bytes) -> Any:
        return {"$base64": base64.b64encode(data).decode()}

    def of_other(self, value: Any) -> Any:
        raise no_form(value, "JSON")


def _bad_number(value: Any) -> RefusalError | None:
    if type(value) is float and not math.isfinite(value):
        return RefusalError(f"JSON cannot hold {value}; replace it in a map(), or choose another format")
    if type(value) is int and (digits := sys.get_int_max_str_digits()) and abs(value) >= 10**digits:
        return RefusalError(f"Python neither writes nor reads a number of over {digits} digits; store it as bytes")
    if type(value) in (dict, list, tuple):
        for key, member in value.items() if type(value) is dict else enumerate(value):
            if refusal := _bad_number(member):
                return refusal.within(key)
    return None


def json_bytes(text: str) -> bytes:
    """A lone surrogate can only stand in a string, where Python's escape for it is also JSON's."""
    return text.encode("utf-8", "backslashreplace")


class Jsonl(Format):
    def __init__(self) -> None:
        self._text = Json().text

    def encode(self, record: Any, position: int) -> bytes:
        return json_bytes(self._text(record) + "\n")
