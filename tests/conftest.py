import os

import pytest
from hypothesis import HealthCheck, settings

from shufcache.stores.mapped import MappedStore

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def cold(monkeypatch):
    """Every pass takes its files for cold, and so goes through the read planner."""
    monkeypatch.setattr(MappedStore, "is_warm", lambda *_: False)


@pytest.fixture(autouse=os.environ.get("SHUFCACHE_TEST_COLD") == "1")
def _always_cold(request):
    """For running tests that know nothing of the planner through it."""
    if not request.node.get_closest_marker("unplanned"):
        request.getfixturevalue("cold")


@pytest.fixture(params=["flat", "lmdb"])
def backend(request):
    return request.param
