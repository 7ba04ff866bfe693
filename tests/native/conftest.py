import pytest

from tests.support import require


@pytest.fixture
def kernel():
    """The C kernel, also where the library itself runs on the fallback."""
    return require("shufcache._native._kernel")
