"""Running the command: in this process, which is quick, or in a new one.

Give `fresh=True`, or any option of `subprocess.Popen`, for a test of signals, pipes, terminals, the environment, or
what a new interpreter has loaded.
"""

import logging
import os
import shlex
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import pytest

from shufcache.cli import main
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


@contextmanager
def _as_a_new_process(line):
    """Gives the three streams, and afterwards undoes what the command sets for its whole process."""
    with ExitStack() as stack:
        streams = {
            name: stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", newline=""))
            for name in ("stdin", "stdout", "stderr")
        }
        stack.enter_context(mock.patch.multiple(sys, argv=["shufcache", *shlex.split(line)], **streams))
        stack.enter_context(mock.patch.multiple(logging.getLogger("shufcache"), handlers=[], propagate=True))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("default", UserWarning)
        stack.callback(sys.set_int_max_str_digits, sys.get_int_max_str_digits())
        yield streams.values()


def _run_here(line):
    with _as_a_new_process(line) as (_, output, errors):
        with pytest.raises(SystemExit) as ended:
            main()
        output.seek(0), errors.seek(0)
        return ended.value.code, output.read(), errors.read()


def run(line, input=None, fresh=False, **options):
    """The status, and what was printed on each stream. Any `input` goes through a pipe."""
    if input is None and not fresh and not options:
        return _run_here(line)
    with running(line, **options) as process:
        output, errors = process.communicate(input, PATIENCE)
    return process.returncode, (output or b"").decode(), errors.decode()


def output(line, input=None, **options):
    status, printed, errors = run(line, input, **options)
    assert status == 0, errors
    return printed


def lines(line, input=None, **options):
    return output(line, input, **options).split("\n")[:-1]


def mistake(line, input=None, **options):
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
