import pytest

from shufcache.sources import compression, text


@pytest.fixture
def write(tmp_path):
    """Makes a file beneath the test's folder, and gives its path."""

    def write(name, data=b""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    return write


@pytest.fixture
def in_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_pieces(monkeypatch):
    """Small files then meet every boundary that large ones do."""
    monkeypatch.setattr(compression, "PIECE_BYTES", 7)
    monkeypatch.setattr(compression, "_FED_BYTES", 3)
    monkeypatch.setattr(text, "_RUN_BYTES", 8)
    monkeypatch.setattr(text, "_KEPT_BYTES", 10)
