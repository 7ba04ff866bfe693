"""Checks of users' arguments, made when a call is made and not in the middle of an epoch."""

import operator
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

MAX_SIZE = 1 << 62  # positions are int64


def integer(name: str, value: Any, least: int = 0, most: int | None = MAX_SIZE) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, not {number}.")
    return number


def seed(value: Any) -> int:
    return integer("seed", value, most=None)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def choice(name: str, value: Any, allowed: tuple[T, ...]) -> T:
    if not (value is None or isinstance(value, str)) or value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, not {value!r}.")
    return allowed[allowed.index(value)]


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}.")
