"""What a format is, and how it refuses a value."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from shufcache._native.types import MAX_HOLLOW_ITEMS
from shufcache._records import kinds

_LONGEST_PATH = 200


class Format:
    """Turns the records of one pass into bytes. A file is its records' bytes, then `trailer`."""

    trailer = b""
    indexed = False  # whether each file has an index beside it

    def encode(self, record: Any, position: int) -> bytes:
        raise NotImplementedError

    def warnings(self) -> Iterator[str]:
        """What the user should be warned of, once the pass has ended."""
        yield from ()


class RefusalError(ValueError):
    """A value that the format cannot hold. On its way out of a record, each container adds its step."""

    def __init__(self, reason: str) -> None:
        self.reason, self._steps = reason, ""

    def within(self, *keys: object) -> "RefusalError":
        self._steps = "".join(f"[{key!r}]" for key in keys) + self._steps
        return self

    def __str__(self) -> str:
        steps = self._steps if len(self._steps) <= _LONGEST_PATH else f"{self._steps[:_LONGEST_PATH]}..."
        return f"at record{steps}: {self.reason}"


def no_form(value: Any, format_name: str) -> RefusalError:
    is_array = type(value) is np.ndarray or isinstance(value, np.generic)
    what = f"the dtype {value.dtype}" if is_array else f"the type {type(value).__qualname__}"
    return RefusalError(f"{format_name} cannot hold {what}; convert it in a map()")


def require_text_key(key: Any) -> str:
    if not isinstance(key, str):
        raise RefusalError(f"its key {key!r:.60} is not a str; convert the keys in a map()")
    return key


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise RefusalError(f"UTF-8 cannot hold the lone surrogate {text[error.start]!a}; replace it") from None


def is_image(value: Any) -> bool:
    return kinds.is_loaded_subclass(type(value), "PIL.Image", "Image")


def pixels(image: Any) -> Any:
    """An image as an array. Numbers in a palette would mean nothing without it."""
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)


def listable(array: Any) -> Any:
    """The array, unless `tolist` would fail on it, or make any number of lists out of no bytes."""
    if not array.size and math.prod(filter(None, array.shape)) > MAX_HOLLOW_ITEMS:
        raise RefusalError(f"its shape {array.shape} is too large for an array with no items; store the shape instead")
    if array.dtype.kind == "U":
        characters = np.frombuffer(np.asarray(array).tobytes(), f"{array.dtype.byteorder}u4")
        if characters.max(initial=0) > sys.maxunicode:
            raise RefusalError("it has a character that is beyond Unicode; replace it")
    return array


def in_numpy_dtype(array: Any) -> Any:
    """The same numbers in a dtype of NumPy's own, where they have one of ml_dtypes."""
    if array.dtype.isbuiltin == 2 and "complex" not in array.dtype.name:
        return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    return array
