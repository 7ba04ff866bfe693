"""For the examples in docstrings: they may use `sc`, as users' code does, and need no framework that is missing."""

import ast
import os
from importlib.util import find_spec, resolve_name
from pathlib import Path

import pytest

import shufcache

ROOT = Path(__file__).parent
REQUIRE_ALL = os.environ.get("SHUFCACHE_REQUIRE_ALL") == "1"
FRAMEWORKS = {"accelerate", "grain", "jax", "keras", "lightning", "ray", "tensorflow", "torch", "torchdata"}


def imported_by(path):
    """The names that may be imported by loading this file, apart from those in functions and under conditions."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def frameworks_of(path, seen):
    """The frameworks that a file is named after or imports, itself or through other files."""
    if path in seen or not path.is_file():
        return set()
    seen.add(path)
    found = FRAMEWORKS.intersection(path.relative_to(ROOT).with_suffix("").parts)
    found |= frameworks_of(path.with_name("__init__.py"), seen)
    for name in imported_by(path):
        own = ROOT.joinpath(*name.split("."))
        found |= FRAMEWORKS & {name.partition(".")[0]}
        found |= frameworks_of(own / "__init__.py" if own.is_dir() else own.with_suffix(".py"), seen)
    return found


def pytest_ignore_collect(collection_path):
    """Looking for examples imports every module. A file of tests is never left out: it skips itself, and says so."""
    is_module = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    if REQUIRE_ALL or not is_module or not collection_path.is_relative_to(ROOT):
        return None
    return any(find_spec(name) is None for name in frameworks_of(collection_path, set())) or None


@pytest.fixture(autouse=True)
def _shufcache_as_sc(doctest_namespace):
    doctest_namespace["sc"] = shufcache
