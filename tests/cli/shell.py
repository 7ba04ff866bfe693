"""The command as a real process."""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from tests.processes import PATIENCE, ROOT

COMMAND = [sys.executable, "-m", "shufcache"]


def environment(**changes):
    return os.environ | {"PYTHONPATH": str(ROOT)} | changes


@contextmanager
def running(line, env=None, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, *shlex.split(line)], env=env or environment(), **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def run(line, input=b"", **options):
    """The status, and what was printed on each stream."""
    with running(line, **options) as process:
        output, errors = process.communicate(input, PATIENCE)
    return process.returncode, (output or b"").decode(), errors.decode()


def output(line, input=b"", **options):
    status, printed, errors = run(line, input, **options)
    assert status == 0, errors
    return printed


def lines(line, input=b"", **options):
    return output(line, input, **options).split("\n")[:-1]


def mistake(line, input=b"", **options):
    """The one line that a failing command prints."""
    status, printed, errors = run(line, input, **options)
    assert status in (1, 2) and printed == ""
    assert errors.startswith("shufcache: ") and errors.count("\n") == 1, errors
    return errors


def on_a_terminal(line, stream="stdout", **options):
    pytest.importorskip("termios")
    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as screen, running(line, **options | {stream: theirs}) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux says that the other side has closed
            while piece := screen.read(4096):
                shown += piece
        process.wait(PATIENCE)
    return shown.decode().replace("\r\n", "\n")
