"""What many tests share: optional frameworks, and a comparison that lets no difference pass."""

import dataclasses
import datetime
import decimal
import os
import struct
import sys
from importlib import import_module

import numpy as np
import pytest

REQUIRE_ALL = os.environ.get("SHUFCACHE_REQUIRE_ALL") == "1"
_COMPARED_AS_THEY_ARE = {bool, bytes, int, str, type(None)}


def require(name):
    """Import an optional module. Where it is missing the test is skipped, or fails if SHUFCACHE_REQUIRE_ALL=1."""
    return import_module(name) if REQUIRE_ALL else pytest.importorskip(name)


def assert_same(a, b):
    """Equal in type, dtype, shape, key order and every bit of every value."""
    __tracebackhide__ = True
    assert _exact(a) == _exact(b), f"\n{a!r:.600}\nis not the same as\n{b!r:.600}"


def _exact(value):
    cls = type(value)
    return cls, value if cls in _COMPARED_AS_THEY_ARE else _content(value)


def _content(value):
    if isinstance(value, dict):
        return [(_exact(key), _exact(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_exact(item) for item in value]
    if isinstance(value, np.ma.MaskedArray):
        return _exact((value.data, value.mask, value.fill_value))
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
        return value.dtype, repr(value.dtype), value.shape, _items(np.asarray(value))
    if isinstance(value, set | frozenset):
        return sorted(repr(_exact(item)) for item in value)
    if isinstance(value, float | complex):
        return struct.pack("dd", value.real, value.imag)
    if isinstance(value, datetime.time | datetime.datetime | datetime.timezone | decimal.Decimal):
        return repr(value)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _exact(fields | getattr(value, "__dict__", {}))
    torch, image = sys.modules.get("torch"), sys.modules.get("PIL.Image")
    if torch and isinstance(value, torch.Tensor):
        flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).reshape(-1)
        return value.dtype, value.shape, flat.view(torch.uint8).tolist() if flat.numel() else []
    if image and isinstance(value, image.Image):
        return value.mode, value.size, value.tobytes(), value.getpalette(None), _exact(value.info)
    return value


def _items(array):
    if array.dtype.names:  # field by field, since the gaps between fields hold nothing
        return [_items(array[name]) for name in array.dtype.names]
    if array.dtype.type in (np.longdouble, np.clongdouble):  # these have unused bytes too
        return [repr(item) for item in array.flat]
    return _exact(array.ravel().tolist()) if array.dtype.hasobject else array.tobytes()
