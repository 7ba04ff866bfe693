"""Pickles that go to a worker process, and back.

A class that cannot be imported, such as a script's or a notebook's, goes out by value. It must not come back that way:
cloudpickle would overwrite the original's attributes with the copy's, whose methods see frozen copies of the globals.
So the parent lends each such class under a number, and the worker sends only that number back.
"""

import io
import pickle
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle

_lent: WeakValueDictionary[int, type] = WeakValueDictionary()
_borrowed: WeakKeyDictionary[type, int] = WeakKeyDictionary()


class UnsendableError(TypeError):
    """A fault of the pipeline and not of a record, so `on_error="skip"` does not skip it."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, borrowed: Mapping[type, int]) -> None:
        super().__init__(file)
        self._borrowed = borrowed
        self.by_value: list[tuple[int, type]] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type):
            return super().reducer_override(value)
        if value in self._borrowed:
            return _lent_class, (self._borrowed[value],)
        if (reduced := super().reducer_override(value)) is not NotImplemented:
            self.by_value.append((id(value), value))
        return reduced


def _lent_class(number: int) -> type:
    return _lent[number]


def _pickled(value: object, what: str, borrowed: Mapping[type, int]) -> tuple[bytes, list[tuple[int, type]]]:
    file = io.BytesIO()
    pickler = _Pickler(file, borrowed)
    try:
        pickler.dump((value, pickler.by_value))  # the list is complete by the time that its turn comes
    except Exception as error:
        raise UnsendableError(
            f"map(processes=True) cannot send {what} between processes: {error}. Use threads (processes=False), "
            "or open files, locks and connections inside the function."
        ) from error
    return file.getvalue(), pickler.by_value


def to_worker(value: object, what: str) -> bytes:
    data, classes = _pickled(value, what, {})
    _lent.update(classes)
    return data


def from_parent(data: bytes) -> Any:
    value, classes = pickle.loads(data)
    _borrowed.update((cls, number) for number, cls in classes)
    return value


def to_parent(value: object, what: str) -> bytes:
    return _pickled(value, what, _borrowed)[0]


def from_worker(data: bytes) -> Any:
    return pickle.loads(data)[0]


def round_trip(value: object) -> Any:
    return from_worker(_pickled(value, "a value", {})[0])
