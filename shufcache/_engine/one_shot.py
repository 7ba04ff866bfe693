"""The one-shot iterators that a pass has begun to read. A second pass would silently get only the rest.

Each has a flag of two integers. The torch loader moves it to shared memory, since a forked worker's copy of an
iterator may share an open file with the original.
"""

import os
import sys
import weakref
from typing import Any

_flags: dict[int, Any] = {}  # by the iterator's id
_strong: dict[int, object] = {}  # built-in iterators take no weak reference


def _flag(iterator: object) -> Any:
    """The process that asked last, and whether one has begun."""
    if (key := id(iterator)) not in _flags:
        forget_unused()
        try:
            weakref.finalize(iterator, _flags.pop, key, None)
        except TypeError:
            _strong[key] = iterator
    return _flags.setdefault(key, [0, 0])


def share(iterator: object, shared: Any) -> Any:
    """Move the iterator's flag to `shared`, unless it is in shared memory already, and return it."""
    if isinstance(flag := _flag(iterator), list):
        if flag[1]:
            shared[1] = 1
        _flags[id(iterator)] = flag = shared
    return flag


def claim(iterator: object) -> None:
    """Lamport's splitter. Ranks leave a barrier together, and a lock could be neither copied nor pickled."""
    flag = _flag(iterator)
    flag[0] = os.getpid()
    if not flag[1]:
        flag[1] = 1
        if flag[0] == os.getpid():
            return
    raise ValueError(
        f"This {type(iterator).__name__} can be read only once, and an earlier pass, adapt() or another rank "
        "began to read it. Pass a new one, or better a function that makes one."
    )


def forget_unused() -> None:
    for key in list(_strong):
        if sys.getrefcount(_strong.get(key)) <= 2:  # this dict's reference, and the call's
            _flags.pop(key, None)
            _strong.pop(key, None)
