"""Seeded random pipelines over sequences, caches and streams, against plain lists."""

import json
import os
import pickle
import random
from itertools import islice

import pytest

import shufcache as sc
from shufcache._base.cursors import SKIPPED
from shufcache._engine.context import new_pass
from tests.engine.model import plain, random_case, read

pytestmark = pytest.mark.filterwarnings("ignore:This sharded pipeline", "ignore:This source shuffles")

CASES = int(os.environ.get("SHUFCACHE_PIPELINES", "400"))


def cases(caches, first, count=CASES):
    return ((seed, random_case(seed, caches)) for seed in range(first, first + count))


def test_each_pass_gives_the_next_epoch_of_the_model(caches):
    for seed, case in cases(caches, 0):
        for epoch in range(2):
            assert read(case.data) == case.values(epoch), (seed, case.data)
        assert read(case.data.epoch(9)) == case.values(9), (seed, case.data)
        assert case.data.cardinality in (None, len(case.values(0))), (seed, case.data)


def test_a_dataset_has_the_length_and_the_positions_of_the_model(caches):
    for seed, case in cases(caches, 10**6):
        assert isinstance(case.data, sc.Dataset) == case.dataset, (seed, case.data)
        if not case.dataset:
            with pytest.raises(sc.NotIndexableError):
                len(case.data)
            continue
        length = len(case.values(0))
        assert len(case.data) == case.data.cardinality == length, (seed, case.data)
        positions = random.Random(seed).sample(range(-length, length), min(8, length))
        for epoch in (0, 3):
            expected = case.values(epoch)
            assert [plain(case.data[p]) for p in positions] == [expected[p] for p in positions], (seed, case.data)
            case.data.set_epoch(3)
        for position in (length, -length - 1):
            with pytest.raises(IndexError):
                case.data.at(position)


@pytest.mark.slow
def test_a_pickled_pipeline_carries_its_epoch_and_then_counts_on_its_own(caches):
    for seed, case in cases(caches, 2 * 10**6, CASES // 2):
        next(iter(case.data), None)
        copy = pickle.loads(pickle.dumps(case.data))
        assert [read(copy), read(copy)] == [case.values(1), case.values(2)], (seed, case.data)
        assert read(case.data) == case.values(1), (seed, case.data)


@pytest.mark.slow
def test_a_pipeline_stopped_at_any_step_resumes_into_the_rest_and_the_same_later_epochs(caches):
    for seed, case in cases(caches, 3 * 10**6, CASES // 3):
        case.data.set_epoch(2)
        expected, iterator = case.values(2), iter(case.data)
        length = len(expected)
        stops = range(length + 1) if length < 10 else {0, length, *random.Random(seed).sample(range(length), 4)}
        states = {}
        for taken in range(length + 2):
            if taken in stops or taken > length:  # the last state is that of a pass that has said stop
                states[taken] = json.dumps(iterator.state_dict())
            next(iterator, None)

        restarted = random_case(seed, caches).data
        for taken, state in states.items():
            first, second = iter(restarted), iter(restarted)
            first.load_state_dict(json.loads(state))
            rest = read(islice(first, 2))
            second.load_state_dict(json.loads(json.dumps(first.state_dict())))
            first.close()
            assert rest + read(second) == expected[taken:], (seed, taken, case.data)
        assert read(restarted) == case.values(3), (seed, case.data)


def test_a_cache_of_a_pipeline_holds_its_epoch_0_and_moves_no_counter(caches):
    for seed, case in cases(caches, 4 * 10**6, CASES // 8):
        assert read(case.data) == case.values(0)
        with case.data.map(plain).cache(return_shuffled=False).adapt() as stored:
            assert list(stored) == case.values(0), (seed, case.data)
        assert read(case.data) == case.values(1), (seed, case.data)


def test_reading_from_any_cursor_gives_exactly_what_follows_it(caches):
    """This is how adapt() goes on from a checkpoint."""

    def seen(items):
        return [(json.dumps(cursor), number, plain(record)) for cursor, number, record in items]

    for seed, case in cases(caches, 5 * 10**6, CASES // 2):
        op = case.data._op
        items = list(op.items(new_pass(0)))
        assert read(record for _, _, record in items if record is not SKIPPED) == case.values(0), (seed, case.data)
        for stop in random.Random(seed).sample(range(len(items)), min(3, len(items)) if op.resumable else 0):
            rest = op.items(new_pass(0), json.loads(json.dumps(items[stop][0])))
            assert seen(rest) == seen(items[stop + 1 :]), (seed, stop, case.data)
