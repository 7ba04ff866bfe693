"""Examples in docstrings may use `sc`, as users' code does."""

import pytest

import shufcache


@pytest.fixture(autouse=True)
def _shufcache_as_sc(doctest_namespace):
    doctest_namespace["sc"] = shufcache
