"""A digest of the code that makes a source's records. Closures, globals and callees are not part of it."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterable
from pathlib import PurePath
from types import CodeType
from typing import Any

_PROTOCOL = ("__iter__", "__next__", "__getitem__", "__call__", "forward")
_MAX_DEPTH = 20
_OWN = "a function of shufcache"


def digest(functions: Iterable[object]) -> str:
    """The Python version and a digest. Bytecode differs between versions, so only like can be compared."""
    text = ascii([found for function in functions if (found := _description(function, 0))])
    # Some caches hold a digest of the bytecode of our own functions. The suffix keeps it from being compared.
    version = f"{sys.implementation.cache_tag}{'+names' * (_OWN in text)}"
    return f"{version} {hashlib.sha256(text.encode()).hexdigest()[:32]}"


def differs(first: str | None, second: str | None) -> bool:
    """Whether two digests are known to come from different code."""
    if first is None or second is None:
        return False
    return first != second and first.partition(" ")[0] == second.partition(" ")[0]


def _description(function: Any, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        return None
    if inspect.isgenerator(function):
        return _constant(function.gi_code, 0)
    if inspect.ismethod(function):
        return _description(function.__func__, depth + 1)
    if isinstance(function, functools.partial):
        return _description(function.func, depth + 1), _constant((function.args, function.keywords), 0)
    if inspect.isfunction(function):
        if str(function.__module__).startswith("shufcache.") and "." not in function.__qualname__:
            return _OWN, function.__name__  # as in flat_map(sc.load). An upgrade changes its code, but not its records
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        fixed = tuple(value for value in defaults if not isinstance(value, list | dict))
        wrapped = _description(vars(function).get("__wrapped__"), depth + 1)
        return (
            (_constant((function.__code__, fixed), 0), wrapped) if fixed or wrapped else _constant(function.__code__, 0)
        )
    cls = function if isinstance(function, type) else type(function)
    methods = [method for name in _PROTOCOL if inspect.isfunction(method := inspect.getattr_static(cls, name, None))]
    if methods or not callable(function):
        return [_description(method, depth + 1) for method in methods]
    return getattr(function, "__name__", cls.__name__), _description(getattr(function, "__wrapped__", None), depth + 1)


def _constant(value: Any, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        return None
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_exceptiontable, _constant(value.co_consts, depth + 1)
    if type(value) in (tuple, list):
        return [_constant(item, depth + 1) for item in value]
    if type(value) is dict:
        return _constant(list(value.items()), depth)
    if type(value) is frozenset:
        return sorted(ascii(_constant(item, depth + 1)) for item in value)
    if type(value) is int:
        return hex(value)
    plain = value is None or isinstance(value, bool | float | complex | str | bytes | PurePath)
    return repr(value) if plain else type(value).__name__
