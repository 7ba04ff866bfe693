"""For the examples in docstrings: they may use `sc`, as users' code does, and need no framework that is missing."""

import ast
import os
from importlib.util import find_spec, resolve_name
from pathlib import Path

import pytest

import shufcache

ROOT = Path(__file__).parent
REQUIRE_ALL = os.environ.get("SHUFCACHE_REQUIRE_ALL") == "1"
ADAPTED = {"keras", "ray", "tensorflow", "torch"}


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
    """The frameworks that a file of the package is named after or imports, itself or through other files."""
    if path in seen or not path.is_file():
        return set()
    seen.add(path)
    found = ADAPTED.intersection(path.relative_to(ROOT).with_suffix("").parts)
    found |= frameworks_of(path.with_name("__init__.py"), seen)
    for name in imported_by(path):
        own = ROOT.joinpath(*name.split("."))
        found |= ADAPTED & {name.partition(".")[0]}
        found |= frameworks_of(own / "__init__.py" if own.is_dir() else own.with_suffix(".py"), seen)
    return found


def pytest_ignore_collect(collection_path):
    if REQUIRE_ALL or collection_path.suffix != ".py" or not collection_path.is_relative_to(ROOT / "shufcache"):
        return None
    return any(find_spec(name) is None for name in frameworks_of(collection_path, set())) or None


@pytest.fixture(autouse=True)
def _shufcache_as_sc(doctest_namespace):
    doctest_namespace["sc"] = shufcache
