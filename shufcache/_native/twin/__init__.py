"""The kernel's functions in Python and NumPy. `_kernel.pyi` documents them."""

from shufcache._native.twin.decoding import compile, decode, fill, parse
from shufcache._native.twin.encoding import gather
from shufcache._native.twin.frames import damaged, frame, locate
from shufcache._native.twin.order import permute
from shufcache._native.twin.ranges import read, scatter

__all__ = [
    "compile",
    "damaged",
    "decode",
    "fill",
    "frame",
    "gather",
    "locate",
    "parse",
    "permute",
    "read",
    "scatter",
]
