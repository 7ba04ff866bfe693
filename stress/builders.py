"""Sixteen processes adapt one path at once. The source must be read once, and all must get the same records."""

import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import shufcache as sc
from shufcache._writing import lock
from stress.scenarios import LENGTH, checkpointed, record, small_parts
from stress.trial import Child, Tally, expect

PROCESSES = 16
_SITUATIONS = ("an empty folder", "a stale cache", "force=True", "a builder that is killed")


def _note(file, number):
    with open(file, "a") as log:
        log.write(f"{number}\n")


def _notes(file):
    return [int(line) for line in file.read_text().split()] if file.exists() else []


def _rank(root, backend, force, die_at):
    take_lock = lock.writing

    def arrive(folder):
        _note(root / "arrived", 0)
        return take_lock(folder)

    def make(number):
        while number == 0 and len(_notes(root / "arrived")) < PROCESSES:  # so that all of them do compete
            time.sleep(0.005)
        if number == die_at and not (root / "died").exists():
            _note(root / "died", checkpointed(root / "cache"))
            os.kill(os.getpid(), signal.SIGKILL)
        _note(root / "asked", number)
        return record("new", number)

    lock.writing = arrive
    source = sc.from_sequence(range(LENGTH)).map(make)
    data = sc.cache(source, root / "cache", backend=backend, key=None if force else "new")
    return list(data.adapt(force=force, progress=False).unshuffled())


def _round(root, situation, rng):
    backend = rng.choice(["flat", "lmdb"])
    if situation in ("a stale cache", "force=True"):
        old = sc.from_sequence(range(LENGTH)).map(lambda number: record("old", number))
        sc.cache(old, root / "cache", backend=backend, key="old").adapt(progress=False)
    die_at = rng.randrange(1, LENGTH) if situation == "a builder that is killed" else None
    ranks = [Child(_rank, root, backend, situation == "force=True", die_at) for _ in range(PROCESSES)]
    tally, answers = Tally(), []
    for rank in ranks:
        with tally.case(situation):
            answers.append(rank.wait())
    right = [record("new", number) for number in range(LENGTH)]
    expect(answers.count(right) == PROCESSES - (die_at is not None), "a process failed, or got other records")
    unsaved = range(*_notes(root / "died"), die_at) if die_at else ()
    expect(Counter(_notes(root / "asked")) == Counter([*range(LENGTH), *unsaved]), "the source was read again")


def run(cases, seed):
    rng, tally = random.Random(seed), Tally()
    for number in range(cases):
        situation = _SITUATIONS[number % len(_SITUATIONS)]
        with tempfile.TemporaryDirectory(prefix="shufcache-stress-") as root, small_parts(), tally.case(situation):
            tally[f"rounds with {situation}"] += 1
            _round(Path(root), situation, rng)
    return tally.counts()
