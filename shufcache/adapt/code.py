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


def digest(makers: Iterable[object]) -> str:
    """The Python version and a digest. Bytecode differs between versions, so only like can be compared."""
    outline = ascii([found for maker in makers if (found := _outline(maker, 0))])
    return f"{sys.implementation.cache_tag} {hashlib.sha256(outline.encode()).hexdigest()[:32]}"


def differs(first: str | None, second: str | None) -> bool:
    """Whether two digests are known to come from different code."""
    if first is None or second is None:
        return False
    return first != second and first.partition(" ")[0] == second.partition(" ")[0]


def _outline(maker: Any, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        return None
    if inspect.isgenerator(maker):
        return _constant(maker.gi_code, 0)
    if inspect.ismethod(maker):
        return _outline(maker.__func__, depth + 1)
    if isinstance(maker, functools.partial):
        return _outline(maker.func, depth + 1), _constant((maker.args, maker.keywords), 0)
    if inspect.isfunction(maker):
        defaults = (*(maker.__defaults__ or ()), *(maker.__kwdefaults__ or {}).values())
        fixed = tuple(value for value in defaults if not isinstance(value, list | dict))
        wrapped = _outline(vars(maker).get("__wrapped__"), depth + 1)
        return (_constant((maker.__code__, fixed), 0), wrapped) if fixed or wrapped else _constant(maker.__code__, 0)
    cls = maker if isinstance(maker, type) else type(maker)
    methods = [method for name in _PROTOCOL if inspect.isfunction(method := inspect.getattr_static(cls, name, None))]
    if methods or not callable(maker):
        return [_outline(method, depth + 1) for method in methods]
    return getattr(maker, "__name__", cls.__name__), _outline(getattr(maker, "__wrapped__", None), depth + 1)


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
