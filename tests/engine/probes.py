"""Sources and helpers that show what a pipeline did."""

import json
from itertools import islice


class Watched:
    """A sequence of numbers that notes each read."""

    def __init__(self, length):
        self.length, self.reads = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, number):
        self.reads.append(number)
        return number


def flat(batches):
    return [number for batch in batches for number in batch.tolist()]


def resumed(data, state):
    iterator = iter(data)
    if state is not None:
        iterator.load_state_dict(json.loads(json.dumps(state)))
    return iterator


def interrupted(data, steps, state=None):
    """Some elements of a pass, and the state after them."""
    iterator = resumed(data, state)
    return list(islice(iterator, steps)), iterator.state_dict()


def draw(record, rng):
    return record, int(rng.bit_generator.random_raw())
