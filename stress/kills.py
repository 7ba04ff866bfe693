"""SIGKILL at a random moment of a write. The folder must hold the old state or the new one, and a rerun must end it."""

import random
import time
from itertools import count

from stress.scenarios import checkpointed, scenario
from stress.trial import Child, Tally

_TRIES = 8  # for each scenario


def _seconds(write, path):
    began = time.perf_counter()
    write.act(path)
    return time.perf_counter() - began


def run(cases, seed):
    rng, tally = random.Random(seed), Tally()
    for number in count():
        with scenario(number, rng) as write, tally.case(write):
            write.prepare(write.root / "timed")
            seconds = Child(_seconds, write, write.root / "timed").wait()
            for attempt in range(min(_TRIES, 1 + cases // 12)):
                path = write.root / str(attempt)
                write.prepare(path)
                # A third of the folders see a second kill, in the run that recovers from the first.
                for _ in range(rng.choice([1, 1, 2])):
                    if tally["kills"] < cases:
                        child = Child(write.act, path)
                        time.sleep(rng.uniform(0, seconds))
                        child.kill()
                        child.wait()
                        tally["kills"] += child.killed  # not those that came too late
                        write.state(path)
                tally[write.recover(path, checkpointed(path))] += 1
                if tally["kills"] >= cases:
                    break
        if tally["kills"] >= cases or tally["violations"]:
            return tally.counts()
