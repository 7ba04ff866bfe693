import logging

import pytest


@pytest.fixture
def path(tmp_path):
    """Where the test's cache goes. Nothing is there yet."""
    return tmp_path / "cache"


@pytest.fixture
def said(caplog):
    """Gives what shufcache has logged since the last call."""
    caplog.set_level(logging.WARNING, "shufcache")

    def said():
        text = "\n".join(caplog.messages)
        caplog.clear()
        return text

    return said
