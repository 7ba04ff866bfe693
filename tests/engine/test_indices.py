"""Positions up to 64 bits are exact, and those past them are refused."""

import random
from itertools import islice

import pytest

import shufcache as sc

RECORDS = sc.from_sequence(range(7))
FAR = 2**62


@pytest.mark.parametrize(
    "pipeline",
    [
        RECORDS.repeat().skip(FAR).skip(FAR),
        RECORDS.repeat().shard(FAR, 1),
        RECORDS.repeat().batch(4).skip(FAR),
        RECORDS.repeat().batch(4, collate=list).skip(FAR // 2),
        RECORDS.repeat().window(3, FAR).flat_map(lambda window: window),
        RECORDS.repeat().window(3, stride=FAR).flat_map(lambda window: window),
        RECORDS.repeat(FAR),
        sc.from_sequence(range(FAR)).concatenate(sc.from_sequence(range(FAR))).shuffle(),
    ],
    ids=repr,
)
def test_a_position_past_64_bits_is_refused(pipeline):
    with pytest.raises(ValueError, match=r"2\*\*63"):
        list(islice(pipeline, 10))


@pytest.mark.parametrize("seed", range(5))
def test_far_positions_give_the_right_records_or_are_refused(seed):
    rng, given = random.Random(seed), 0
    for _ in range(100):
        pipeline, step, start = RECORDS.repeat(), 1, 0
        for _ in range(3):
            number = rng.getrandbits(rng.choice([2, 30, 56, 62])) + 1
            if rng.random() < 0.6:
                pipeline, start = pipeline.skip(number), start + number * step
            else:
                pipeline, start, step = pipeline.shard(number, number - 1), start + (number - 1) * step, step * number
        batches = pipeline.batch(2).take(2)
        if start + 3 * step < 2**63 - 1:
            assert [n for batch in batches for n in batch] == [(start + n * step) % 7 for n in range(4)]
            given += 1
        else:
            with pytest.raises(ValueError, match=r"2\*\*63"):
                list(batches)
    assert 10 < given < 90
