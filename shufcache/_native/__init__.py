"""Chooses the C kernel, or its NumPy fallback where the kernel was not built or SHUFCACHE_NO_NATIVE is set."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

NATIVE = os.environ.get("SHUFCACHE_NO_NATIVE", "") in ("", "0") and find_spec(f"{__name__}._kernel") is not None

if TYPE_CHECKING:
    from shufcache._native import _kernel as kernel
else:
    kernel = import_module(f"{__name__}.{'_kernel' if NATIVE else 'fallback'}")

__all__ = ["NATIVE", "kernel"]
