"""What a format is, and how it refuses a value."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shufcache import kinds

_LONGEST_PATH = 200


class Format:
    """Turns the records of one pass into bytes. A file is its records' bytes, then `trailer`."""

    trailer = b""
    indexed = False  # whether each file has an index beside it

    def encode(self, record: Any, position: int) -> bytes:
        raise NotImplementedError

    def remarks(self) -> Iterator[str]:
        """What the user should be warned of, once the pass has ended."""
        yield from ()


class RefusalError(Exception):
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


def in_numpy_dtype(array: Any) -> Any:
    """The same numbers in a dtype of NumPy's own, where they have one of ml_dtypes."""
    if array.dtype.isbuiltin == 2 and "complex" not in array.dtype.name:
        return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    return array
