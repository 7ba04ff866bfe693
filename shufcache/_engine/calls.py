"""The calls that made a pipeline, as text: for repr, and for telling one pipeline from another."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shufcache._records import padding

# These change how fast the elements come, never what they are.
_TUNING = ("workers", "processes")


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    arity: int = 0  # how many pipelines it was called on or with

    def __str__(self) -> str:
        shown = (f"{name}={_shown(name, value)}" for name, value in self.arguments.items())
        return f"{self.name}({', '.join(shown)})"

    def signature(self, *ignored: str) -> str:
        """The call without its functions and its tuning. Manifests hold this text, so it must not change."""
        kept = {name: value for name, value in self.arguments.items() if name not in _TUNING + ignored}
        return f"{self.name}({', '.join(f'{name}={_plain(value)}' for name, value in kept.items())})"

    def functions(self) -> Iterator[object]:
        """The user's functions and source in this call."""
        return (value for name, value in self.arguments.items() if callable(value) or name == "source")


def call_of(name: str, defaults: Mapping[str, Any] | None = None, /, **arguments: Any) -> Call:
    """A call, without the arguments that have their default: adding an option then changes no signature."""
    defaults = defaults or {}
    given = {key: value for key, value in arguments.items() if key not in defaults or not _same(value, defaults[key])}
    return Call(name, {key: _Summary(value) if _is_table(key, value) else value for key, value in given.items()})


def _is_table(name: str, value: object) -> bool:
    return name != "source" and isinstance(value, np.ndarray) and not value.dtype.hasobject


class _Summary:
    """Stands for an array that may have a value for every record."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.text = f"<{array.size} values {hashlib.sha256(array.tobytes()).hexdigest()[:16]}>"


def _same(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | complex | str | bytes | PurePath | np.generic)


def _shown(name: str, value: Any) -> str:
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    return f"<{type(value).__name__}>" if name == "source" else _plain(value)


def _plain(value: Any) -> str:
    value = padding.plain(value)
    if isinstance(value, np.generic):
        return _plain(value.item()) if type(value.item()) is not type(value) else str(value)
    if isinstance(value, PurePath):
        return repr(str(value))
    if type(value) is int and value.bit_length() > 1024:
        return hex(value)
    if _is_plain(value):
        return repr(value)
    if isinstance(value, _Summary) or _is_table("", value):
        return (value if isinstance(value, _Summary) else _Summary(value)).text
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_plain(key)}: {_plain(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_plain, value))}]"
    if hasattr(value, "__dataclass_fields__") and not callable(value):
        return _plain({name: getattr(value, name) for name in value.__dataclass_fields__})
    return "<function>" if callable(value) else f"<{type(value).__name__}>"
