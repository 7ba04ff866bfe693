"""The writes that trials interrupt, each with the records that must be there before and after it."""

import json
import os
import random
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import shufcache as sc
from shufcache._base import disk
from shufcache._writing import writer
from stress.trial import expect

LENGTH = 60
KINDS = ("build", "rebuild", "resume", "merge", "grow", "copy")


def record(version, number, ragged=True):
    """Ragged records are alike at first, so that a part gains its index on the way."""
    size = 100 + (number * 37 % 150 if ragged and number > 12 else 0)
    noise = random.Random(f"{version} {number}").randbytes(size)
    return {"version": version, "number": number, "bytes": noise if number % 2 else noise[:1] * size}


def small_parts():
    """Has a build of a few kilobytes go through all that a long one does: checkpoints, and several parts."""
    return mock.patch.multiple(
        writer, CHECKPOINT_SECONDS=0, FLUSH_SECONDS=1e9, FLUSH_BYTES=2000, SMALLEST_PART_BYTES=4000
    )


class _WatchedSystem:
    def __init__(self, watch):
        self._watch = watch

    def __getattr__(self, name):
        real = getattr(os, name)
        if name in ("write", "fsync", "replace"):
            return lambda *arguments: self._watch(name, real, *arguments)
        return real


def watching(watch):
    """Sends each of shufcache's writes, syncs and renames to `watch(name, real_function, *arguments)`."""
    return mock.patch.object(disk, "os", _WatchedSystem(watch))


def without_syncs():
    """For setting up and checking, where waiting for the disk shows nothing."""
    return watching(lambda name, real, *arguments: None if name == "fsync" else real(*arguments))


def stored(path):
    try:
        with sc.load(path, return_shuffled=False) as data:
            return list(data)
    except FileNotFoundError:
        return None


def checkpointed(path):
    """How many of the source's records the checkpoint in a folder covers."""
    try:
        progress = json.loads((path / "shufcache.checkpoint").read_bytes())["progress"]
    except FileNotFoundError:
        return 0
    cursor = progress and progress["mark"]
    while isinstance(cursor, list):
        cursor = cursor[0]
    return cursor or 0


class _InterruptedError(Exception):
    pass


@dataclass
class Scenario:
    kind: str
    backend: str
    compression: str | None
    source: str
    ragged: bool
    root: Path

    @property
    def old(self):
        return None if self.kind == "build" else self._records("old")

    @property
    def new(self):
        if self.kind in ("merge", "grow"):
            return (self.old if self.kind == "grow" else []) + self._records("first") + self._records("second")
        if self.kind == "copy":
            return self._records("first")
        records = self._records("new")
        return [each for r in records if r["number"] % 5 for each in (r, r)] if self.source == "pipeline" else records

    def _records(self, version):
        return [record(version, number, self.ragged) for number in range(LENGTH)]

    def _store(self, source, path, key):
        sc.cache(source, path, backend=self.backend, compression=self.compression, key=key).adapt(progress=False)

    def prepare(self, path):
        with without_syncs():
            if self.kind in ("merge", "grow", "copy"):
                for name in ("first", "second"):
                    self._store(self._records(name), self.root / name, name)
            if self.old:
                self._store(self.old, path, "old")
            if self.kind == "resume":
                with suppress(_InterruptedError):
                    self.act(path, stop_at=LENGTH // 3)

    def act(self, path, stop_at=None):
        """Do the write, and return the numbers that the source was asked for."""
        asked = []

        def make(number):
            if number == stop_at:
                raise _InterruptedError
            asked.append(number)
            return record("new", number, self.ragged)

        inputs = [self.root / "first", self.root / "second"]
        if self.kind in ("merge", "grow"):
            sc.merge([path, *inputs] if self.kind == "grow" else inputs, path)
        elif self.kind == "copy":
            sc.load(inputs[0]).copy_to(path)
        elif self.source == "generator":
            self._store(lambda: map(make, range(LENGTH)), path, "new")
        else:
            source = sc.from_sequence(range(LENGTH)).map(make)
            if self.source == "pipeline":
                source = source.filter(lambda r: r["number"] % 5).flat_map(lambda r: [r, r])
            self._store(source, path, "new")
        return asked

    def state(self, path):
        found = stored(path)
        expect(found in (self.old, self.new), "the folder holds neither the old records nor the new ones")
        return "new" if found == self.new else "old"

    def recover(self, path, committed):
        """Check the folder, then that a rerun completes it without the first `committed` records of the source."""
        state = self.state(path)
        with without_syncs():
            asked = self.act(path)
        expect(stored(path) == self.new, "the rerun differs from a clean build")
        first_needed = LENGTH if state == "new" else committed
        expect(min(asked, default=LENGTH) >= first_needed, "the rerun repeated work that was committed")
        parts = {part["id"] for part in json.loads((path / "manifest.json").read_bytes())["parts"]}
        left = {file.name for file in path.iterdir() if file.stem.removeprefix("part-") not in parts}
        expect(left <= {"manifest.json", "shufcache.lock"}, f"the rerun left {left}")
        return "old state and a checkpoint" if asked and asked[0] else f"{state} state"


@contextmanager
def scenario(number, rng):
    """Successive numbers go through every kind on both back ends. The rest is drawn."""
    kind, backend = KINDS[number % len(KINDS)], ("flat", "lmdb")[(number + number // len(KINDS)) % 2]
    source = rng.choice(["dataset", "pipeline"] + ["generator"] * (kind != "resume"))
    with tempfile.TemporaryDirectory(prefix="shufcache-stress-") as root, small_parts():
        yield Scenario(kind, backend, rng.choice([None, "zstd"]), source, rng.random() < 0.7, Path(root))
