"""An error from each write, sync and rename of a scenario in turn. It must be reported, and cost nothing committed."""

import errno
import os
import random
from itertools import count
from unittest import mock

import lmdb

from stress.scenarios import checkpointed, scenario, stored, watching
from stress.trial import Tally, expect


class _FaultInjector:
    """Fails one call. A write gets half of its bytes out first."""

    def __init__(self, path, target):
        self._path, self._target, self._calls = path, target, count()
        self.failed = None
        self.committed, self.found = 0, None

    def _is_due(self, name):
        if next(self._calls) != self._target:
            return False
        self.failed, self.committed, self.found = name, checkpointed(self._path), stored(self._path)
        return True

    def __call__(self, name, real, *arguments):
        if self._is_due({"write": "writes", "fsync": "syncs", "replace": "renames"}[name]):
            if name == "write":
                real(arguments[0], arguments[1][: len(arguments[1]) // 2])
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return None if name == "fsync" else real(*arguments)

    def open_lmdb(self, *arguments, real=lmdb.open, **options):
        """liblmdb's own writes are out of reach here. The full disk makes those fail."""
        if self._is_due("writes"):
            real(*arguments, **options).close()
            raise lmdb.DiskError("No space left on device")
        return real(*arguments, **options)


def expect_clear(error, path):
    expect(any(str(path) in note for note in getattr(error, "__notes__", ())), f"{error!r} does not name the cache")


def run(cases, seed):
    rng, tally = random.Random(seed), Tally()
    for number in range(cases):
        with scenario(number, rng) as write, tally.case(write):
            for target in count():
                path = write.root / str(target)
                write.prepare(path)
                saboteur = _FaultInjector(path, target)
                try:
                    with watching(saboteur), mock.patch.object(lmdb, "open", saboteur.open_lmdb):
                        write.act(path)
                except OSError as error:
                    expect_clear(error, path)
                else:
                    if not saboteur.failed:
                        break
                    # Only the removal of leftovers may fail unseen, and it comes after the commit.
                    expect(saboteur.found == write.new, f"the failure of call {target} went unreported")
                tally[f"failed {saboteur.failed}"] += 1
                write.recover(path, saboteur.committed)
    return tally.counts()
