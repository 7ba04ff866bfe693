"""The same random calls on a shufcache pipeline and on a real tf.data one."""

import random

import numpy as np
import pytest

import shufcache as sc
from tests.engine.model import read
from tests.support import require


@pytest.fixture(scope="module")
def tf():
    return require("tensorflow")


def pair(tf, rng, steps):
    """Two pipelines of integers."""
    length = rng.choice([0, 1, 5, 12, 12, 23, 23])
    ours, theirs = (
        rng.choice([sc.from_sequence, sc.from_sequence, sc.from_iterable])(range(length)),
        tf.data.Dataset.range(length),
    )
    for _ in range(steps):
        ours, theirs = step(tf, rng, ours, theirs)
    return ours, theirs


def step(tf, rng, ours, theirs):
    a, b, c, drop = rng.randint(1, 4), rng.randint(1, 4), rng.randint(1, 3), rng.random() < 0.5

    def both(call):
        return call(ours), call(theirs)

    match rng.randrange(14):
        case 0:
            return both(lambda data: data.map(lambda n: n * a + 1))
        case 1:
            return both(lambda data: data.filter(lambda n: n % (a + 1) > 0))
        case 2:
            return both(lambda data: data.take(a * (b + c - 2)))
        case 3:
            return both(lambda data: data.skip(a - 1))
        case 4:
            return both(lambda data: data.shard(a, b % a))
        case 5:
            return both(lambda data: data.repeat(a - 1))
        case 6:
            return both(lambda data: data.repeat().take(a * 7))
        case 7:
            return both(lambda data: data.batch(a, drop_remainder=drop).prefetch(b).skip(c - 1).unbatch())
        case 8:
            return both(lambda data: data.window(a, b, c, drop).flat_map(lambda window: window))
        case 9:
            return ours.flat_map(lambda n: range(n % 3)), theirs.flat_map(lambda n: tf.data.Dataset.range(n % 3))
        case 10 | 11:
            return (
                ours.interleave(lambda n: range(9 * n, 9 * n + n % 5), a, b, workers=c - 1),
                theirs.interleave(lambda n: tf.data.Dataset.range(9 * n, 9 * n + n % 5), a, b),
            )
        case 12:
            more = pair(tf, rng, 1)
            return ours.concatenate(more[0]), theirs.concatenate(more[1])
    more = pair(tf, rng, 1)
    return ours.zip(more[0]).map(lambda p: 50 * p[0] + p[1]), tf.data.Dataset.zip(theirs, more[1]).map(
        lambda x, y: 50 * x + y
    )


def test_random_pipelines_give_what_tf_data_gives(tf):
    for seed in range(100):
        rng = random.Random(seed)
        ours, theirs = pair(tf, rng, rng.randint(1, 4))
        size, shift, stride, drop = (
            rng.randint(1, 4),
            rng.choice([None, 1, 2, 5]),
            rng.randint(1, 3),
            rng.random() < 0.5,
        )
        if seed % 3 == 1:
            ours, theirs = (data.batch(size, drop_remainder=drop) for data in (ours, theirs))
        if seed % 3 == 2:
            ours, theirs = (data.window(size, shift, stride, drop) for data in (ours, theirs))
            expected = read(theirs.flat_map(lambda window: window.batch(4)).as_numpy_iterator())
        else:
            expected = read(theirs.as_numpy_iterator())
        assert read(ours) == expected, (seed, ours)
        known = int(theirs.cardinality())
        if isinstance(ours, sc.Dataset) or (expected and ours.cardinality is not None):
            assert known in (ours.cardinality, tf.data.UNKNOWN_CARDINALITY), (seed, ours)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop_remainder": True, "padding_values": -1},
        {"padding_values": {"row": 7, "grid": -2}},
        {"padded_shapes": {"row": [6], "grid": [None, 4]}},
    ],
)
def test_padded_batches_equal_tf_datas(tf, options):
    records = [
        {"row": np.arange(n % 5, dtype=np.int32), "grid": np.full((n % 3, n % 4), n, np.int32)} for n in range(11)
    ]
    signature = {"row": tf.TensorSpec([None], tf.int32), "grid": tf.TensorSpec([None, None], tf.int32)}
    theirs = tf.data.Dataset.from_generator(lambda: records, output_signature=signature).padded_batch(3, **options)
    expected = list(theirs.as_numpy_iterator())
    with sc.cache(records, return_shuffled=False).adapt() as data:
        for source in (data, sc.from_iterable(records)):
            for ours, batch in zip(source.padded_batch(3, **options), expected, strict=True):
                for key in signature:
                    np.testing.assert_array_equal(ours[key], batch[key], strict=True)
