"""Records to bodies, and a clear account of any record that cannot be stored."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from shufcache import kinds
from shufcache._native import kernel
from shufcache._native.types import MAX_NESTING, Lower, Lowered
from shufcache.codec import dtypes, layouts, lowering
from shufcache.errors import UnsupportedTypeError

_Trail = list[tuple[Any, int]]
_LONGEST_PATH = 200


class Encoder:
    """Encodes the records of one build, and gathers their table of layouts."""

    def __init__(self, known: Iterable[bytes] = ()) -> None:
        self._table = layouts.Table(known)
        self._dtypes = dtypes.Tags()
        self._lowerers: dict[type, Lower] = {}

    @property
    def layouts(self) -> tuple[bytes, ...]:
        return tuple(self._table)

    def encode(self, record: object, number: int) -> bytes:
        trail: _Trail = []
        try:
            return kernel.encode(record, self._table, self._dtypes, self._lower, trail)
        except Exception as error:
            trail.reverse()
            where = f"Cannot store record {number}" + (f", at {_path(trail)}" if trail else "")
            if isinstance(error, UnsupportedTypeError):
                raise UnsupportedTypeError(f"{where}: {error}.") from None
            if error.args or not isinstance(error, OverflowError | RecursionError):
                error.add_note(f"{where}.")  # from the user's own code: the limits are raised bare
                raise
            if isinstance(error, OverflowError):
                raise ValueError(f"{where}: a record may take 2 GiB at most. Split it into several.") from None
            raise ValueError(f"Cannot store record {number}: {_too_deep(trail)}") from None

    def _lower(self, value: object) -> Lowered:
        cls = type(value)
        if cls not in self._lowerers:
            self._lowerers[cls] = lowering.lowerer(cls)
        return self._lowerers[cls](value)


def _too_deep(trail: _Trail) -> str:
    seen = set()
    for depth, (container, _) in enumerate(trail):
        if id(container) in seen:
            return f"it is cyclic, since {_path(trail[:depth])} contains itself. Break the cycle."
        seen.add(id(container))
    return f"it is nested more than {MAX_NESTING} levels deep, at {_path(trail)}. Flatten it."


def _path(trail: _Trail) -> str:
    """The trail as Python would spell it. Some containers were lowered to lists, which add no step."""
    path, steps = "record", iter(trail)
    for container, position in steps:
        cls = type(container)
        if cls in kinds.REGISTERED:
            path += ".<encoded>"
        elif cls is dict:
            if all(type(key) is str for key in container):
                path += f"[{next(islice(container, position, None))!r}]"
            elif inner := next(steps, None):
                key = next(islice(container, inner[1], None))
                path += f"[{key!r}]" if position else f".keys()[{inner[1]}]"
        elif cls in (list, tuple):
            path += f"[{position}]"
        elif kinds.is_named_tuple(cls) or kinds.is_dataclass(cls):
            fields = kinds.field_names(cls)
            path += "." + (fields + kinds.extra_names(container, fields))[position]
        elif hasattr(container, "tzinfo"):
            path += ".tzinfo"
        elif isinstance(container, np.ndarray) and container.dtype.names:
            path += f"[{container.dtype.names[position - 1]!r}]"
        elif isinstance(container, np.ndarray):
            path += ".flat"
    return path if len(path) <= _LONGEST_PATH else f"{path[:_LONGEST_PATH]}..."
