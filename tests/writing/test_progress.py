"""The progress bar, on a real terminal and in a real notebook kernel."""

import os
import re
import sys
from contextlib import suppress

import pytest

import shufcache as sc
from tests.processes import PATIENCE, answer, started
from tests.support import require
from tests.writing.sources import Maker, interrupt, mapped


def on_a_terminal(code, size=(24, 100)):
    termios = pytest.importorskip("termios")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, size)
    with open(ours, "rb", buffering=0) as screen, started(code + "\nprint(0)", stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux says that the other side has closed
            while piece := screen.read(4096):
                shown += piece
        answer(process)
    return shown.decode()


@pytest.mark.parametrize("size", [(24, 100), (0, 0)], ids=["sized", "of unknown size"])
def test_a_terminal_shows_the_rate_and_the_time_left(size):
    shown = on_a_terminal("sc.cache(range(500)).adapt()", size)
    assert re.search(r"adapt: 100%.* 500/500 \[\d\d:\d\d<00:00, .*records", shown)


def test_a_source_of_unknown_length_shows_a_count_and_the_rate():
    shown = on_a_terminal("sc.cache(n for n in range(500)).adapt()")
    assert re.search(r"adapt: 500 records \[\d\d:\d\d, .*records", shown)


def test_a_terminal_stays_blank_with_progress_off_and_on_a_hit():
    assert on_a_terminal("sc.cache(range(500)).adapt(progress=False).adapt()") == ""


def test_a_log_file_gets_a_bar_only_when_it_is_asked_for(capsys):
    sc.cache(range(500)).adapt()
    assert capsys.readouterr() == ("", "")
    sc.cache(range(500)).adapt(progress=True)
    assert "500/500" in capsys.readouterr().err


def test_the_bar_of_a_continued_build_starts_where_it_stopped(path, capsys):
    interrupt(path)
    sc.cache(mapped(Maker()), path).adapt(progress=True)
    shares = re.findall(r"(\d+)%", capsys.readouterr().err)
    assert (shares[0], shares[-1]) == ("60", "100")


def test_a_program_without_stderr_can_adapt(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert len(sc.cache(range(3)).adapt()) == 3


def test_a_notebook_shows_a_bar(tmp_path, monkeypatch):
    require("ipykernel")
    for name in "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    manager, client = require("jupyter_client.manager").start_new_kernel(startup_timeout=PATIENCE)
    messages = []
    try:
        code = "import shufcache as sc\nsc.cache(range(500)).adapt().close()"
        reply = client.execute_interactive(code, timeout=PATIENCE, output_hook=messages.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    shown = str([message["content"] for message in messages if message["msg_type"] in ("stream", "display_data")])
    assert reply["content"]["status"] == "ok"
    assert "/500" in shown
    assert "Warning" not in shown
