import pytest

from shufcache.sources import _compression, _text


@pytest.fixture
def small_pieces(monkeypatch):
    """Small files then meet every boundary that large ones do."""
    monkeypatch.setattr(_compression, "PIECE_BYTES", 7)
    monkeypatch.setattr(_compression, "_FED_BYTES", 3)
    monkeypatch.setattr(_text, "_RUN_BYTES", 8)
    monkeypatch.setattr(_text, "_KEPT_BYTES", 10)
