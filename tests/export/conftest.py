import pytest


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(params=["tfrecord", "tar", "jsonl"])
def format(request):
    return request.param
