"""Builds the C kernel. It is optional: without a compiler the package installs and uses the NumPy fallback."""

import os
import sysconfig
from glob import glob

import numpy
from setuptools import Extension, setup

kernel = Extension(
    "shufcache._native._kernel",
    sources=sorted(glob("shufcache/_native/c/*.c")),
    depends=["shufcache/_native/c/kernel.h"],
    include_dirs=[numpy.get_include()],
    extra_compile_args=[] if os.name == "nt" else ["-O3", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,
)

if sysconfig.get_config_var("Py_GIL_DISABLED"):  # the kernel relies on the GIL, and on a stable ABI that needs it
    setup()
else:
    setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
