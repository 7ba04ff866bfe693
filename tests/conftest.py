import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support", "tests.cli.shell")

from shufcache._storage.mapped import MappedStore  # noqa: E402
from tests import servers  # noqa: E402
from tests.support import REQUIRE_ALL, require  # noqa: E402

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


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    """One server for all tests, since it takes no write in its first 15 seconds."""
    require("s3fs")
    if not shutil.which("weed") and not REQUIRE_ALL:
        pytest.skip("SeaweedFS is not installed")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in servers.ENVIRONMENT.items():
            patch.setenv(name, value)
        with servers.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as port:
            yield port


@pytest.fixture(params=["flat", "lmdb"])
def backend(request):
    return request.param


@pytest.fixture
def write(tmp_path):
    """Makes a file under the test's folder, and gives its path."""

    def write(name, data=b""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    return write


@pytest.fixture
def in_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
