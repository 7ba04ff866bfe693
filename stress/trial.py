"""What every trial uses: a tally of outcomes, and child processes forked from this one, which has the imports."""

import os
import pickle
import signal
import sys
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

HANG_SECONDS = 300
_SPARE_BYTES = 256 << 20


class Tally(Counter):
    @contextmanager
    def case(self, description):
        """Any exception in here is a violation."""
        try:
            yield
        except Exception:
            self["violations"] += 1
            if self["violations"] <= 3:
                print(f"Violation in {description}:\n{traceback.format_exc()}", file=sys.stderr)

    def counts(self):
        return dict(sorted(self.items())) | {"violations": self["violations"]}


def expect(condition, message):
    """An assertion that `python -O` keeps."""
    if not condition:
        raise AssertionError(message)


def limit_memory():
    """A huge allocation then raises MemoryError, which is a violation."""
    with suppress(FileNotFoundError):
        import resource  # here, so that the tests can import this module on Windows

        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + _SPARE_BYTES,) * 2)


class Child:
    """Runs a function in a forked process, which has begun by the time this is made. A hang ends in SIGALRM."""

    def __init__(self, function, *arguments):
        reading, writing = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                signal.alarm(HANG_SECONDS)
                os.write(writing, b"!")
                try:
                    outcome = function(*arguments), None
                except BaseException:
                    outcome = None, traceback.format_exc()
                with open(writing, "wb") as pipe:
                    pickle.dump(outcome, pipe)
            finally:
                os._exit(0)
        os.close(writing)
        os.read(reading, 1)
        self._reading = reading
        self.killed = False

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        """The function's result, or None if SIGKILL ended it, which sets `killed`. Any other end is an error."""
        with open(self._reading, "rb") as pipe:
            answer = pipe.read()
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.killed = code == -signal.SIGKILL
        if self.killed:
            return None
        expect(code == 0, f"the child ended with status {code}")
        result, error = pickle.loads(answer)
        expect(error is None, error)
        return result
