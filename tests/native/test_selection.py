import os
import subprocess
import sys

import pytest

import shufcache as sc
from tests.support import REQUIRE_ALL


@pytest.mark.skipif(not REQUIRE_ALL, reason="the kernel is optional unless SHUFCACHE_REQUIRE_ALL=1")
def test_the_kernel_runs_unless_the_fallback_is_asked_for():
    assert sc.cache([1]).adapt().info().native == (os.environ.get("SHUFCACHE_NO_NATIVE", "") in ("", "0"))


def test_the_environment_selects_the_fallback():
    code = "import shufcache as sc; assert not sc.cache([1]).adapt().info().native"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"SHUFCACHE_NO_NATIVE": "1"}, check=True)
