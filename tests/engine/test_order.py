"""The shuffle is a bijection, passes for a uniform one, and never changes. Seeds are fixed, so nothing is flaky."""

import hashlib
import itertools
import math
import random
import re
from collections import Counter

import numpy as np
import pytest
from scipy import stats

import shufcache as sc
from shufcache._engine.order import permute
from tests.test_docs import ROOT, blocks

PAGE = ROOT / "docs" / "internals" / "order.md"
AWKWARD_LENGTHS = [1021, 1025, 4097, 10_007, 65_537, 100_003]
UNLIKELY, DEVIATIONS = 1e-4, 4.5


def order(length, seed=0, epoch=0, repetition=0):
    return permute(np.arange(length), length, seed, epoch, repetition)


def shuffled(length, seed, epoch):
    return sc.from_sequence(range(length)).shuffle(seed=seed).epoch(epoch)


def assert_uniform(counts):
    """Counts that are too even are as suspect as counts that are too uneven."""
    assert UNLIKELY < stats.chisquare(counts).pvalue < 1 - UNLIKELY


def assert_unrelated(first, second, length):
    """No linear correlation, and no dependence between either the high or the low digits."""
    assert abs(np.corrcoef(first, second)[0, 1]) * math.sqrt(len(first)) < DEVIATIONS
    for digit in (lambda values: values * 8 // length), (lambda values: values % 8):
        table = np.bincount(8 * digit(first) + digit(second), minlength=64).reshape(8, 8)
        assert UNLIKELY < stats.chi2_contingency(table).pvalue < 1 - UNLIKELY


@pytest.fixture(scope="module")
def record_at():
    """The plain-Python function that the docs give as the specification."""
    [code] = [block.code for block in blocks(PAGE, "python") if "def record_at" in block.code]
    assert "import shufcache" not in code
    exec(code, names := {})
    return names["record_at"]


def test_every_length_up_to_2000_is_a_bijection():
    for length in range(2001):
        assert np.array_equal(np.sort(order(length, seed=length % 7, epoch=length % 3)), np.arange(length)), length


@pytest.mark.parametrize("length", [65_537, 1_000_003, 2**20 + 1])
def test_large_lengths_are_bijections(length):
    assert np.array_equal(np.sort(order(length)), np.arange(length))


def test_sampled_positions_of_a_trillion_give_distinct_records_all_over_the_range():
    length = 10**12
    scattered = random.Random(0).sample(range(50_000, length - 50_000), 100_000)
    records = permute(np.array([*range(50_000), *scattered, *range(length - 50_000, length)]), length, 0, 0)
    assert len(np.unique(records)) == 200_000
    assert 0 <= records.min() <= records.max() < length
    assert_uniform(np.bincount(records // 10**9))
    assert_uniform(np.bincount(records % 1000))


@pytest.mark.parametrize("varied", ["seed", "epoch"])
@pytest.mark.parametrize("length", [3, 4, 5])
def test_all_orders_of_a_few_records_are_equally_likely(length, varied):
    seen = Counter(tuple(order(length, **{varied: number}).tolist()) for number in range(6000))
    assert set(seen) == set(itertools.permutations(range(length)))
    assert_uniform(list(seen.values()))


@pytest.mark.parametrize("length", [17, 1025, 1031])
def test_any_record_is_equally_likely_at_a_position_and_at_any_distance_from_another(length):
    positions = np.array([0, 1, math.isqrt(length) + 1, length // 2, length - 1])  # the third is below the first
    records = np.array([permute(positions, length, 0, epoch) for epoch in range(6000)])
    for column in records.T:
        assert_uniform(np.bincount(column, minlength=length))
    for column in records.T[1:]:
        assert_uniform(np.bincount((column - records[:, 0]) % length, minlength=length)[1:])


@pytest.mark.parametrize("length", AWKWARD_LENGTHS)
def test_a_position_says_nothing_about_its_record(length):
    assert_unrelated(np.arange(length), order(length), length)


@pytest.mark.parametrize("length", AWKWARD_LENGTHS)
def test_a_record_says_nothing_about_its_neighbours(length):
    records = order(length, seed=1)
    for series in records, np.argsort(records):  # neighbours in the output, and neighbours in the source
        for lag in 1, 2, math.isqrt(length - 1) + 1:
            assert_unrelated(series[:-lag], series[lag:], length)


@pytest.mark.parametrize("varied", ["seed", "epoch", "repetition"])
@pytest.mark.parametrize("length", AWKWARD_LENGTHS)
def test_an_order_says_nothing_about_the_next(length, varied):
    this, following = (order(length, **{varied: number}) for number in (2, 3))
    assert_unrelated(this, following, length)
    assert_unrelated(np.argsort(this), np.argsort(following), length)


@pytest.mark.parametrize("length", [257, 1025, 4099])
def test_fixed_points_and_rises_are_as_common_as_in_a_uniform_shuffle(length):
    orders = np.array([order(length, epoch=epoch) for epoch in range(400)])
    steps = np.diff(orders)
    for count, mean, variance in [
        ((orders == np.arange(length)).sum(), 1, 1),
        ((steps == 1).sum(), 1, 1),
        ((steps > 0).sum(), (length - 1) / 2, (length + 1) / 12),
    ]:
        assert abs(count - 400 * mean) < DEVIATIONS * math.sqrt(400 * variance)


@pytest.mark.parametrize("length", [1000, 10_007])
def test_every_pair_of_seed_and_epoch_has_an_unrelated_order(length):
    # Among them are pairs with one sum, with the same digits in a row, and with seeds equal in their low bits.
    pairs = list(itertools.product([0, 1, 2, 0x11, 2**32, 2**64, 2**64 + 1], [0, 1, 2, 0x11]))
    orders = [order(length, *pair) for pair in pairs]
    correlations = np.corrcoef(orders)[np.triu_indices(len(pairs), 1)]
    assert np.abs(correlations).max() * math.sqrt(length) < DEVIATIONS
    assert max((a == b).sum() for a, b in itertools.combinations(orders, 2)) < 10


def test_the_vectors_of_the_docs_hold(record_at):
    rows = re.findall(r"^\|[\d ,|]+\|$", PAGE.read_text("utf-8"), re.MULTILINE)
    assert len(rows) == 9
    for row in rows:
        length, seed, epoch, repetition, *records = map(int, re.findall(r"\d+", row))
        data = sc.from_sequence(range(length)).shuffle(seed=seed).repeat(repetition + 1).epoch(epoch)
        positions = [0, 1, 2, length - 1]
        assert [data[repetition * length + position] for position in positions] == records
        assert [record_at(position, length, seed, epoch, repetition) for position in positions] == records


@pytest.mark.parametrize(
    ("length", "digest"),
    [(1000, "23003f465cbaea0b"), (1024, "5b6574898f0b1d3f"), (1025, "232a095c2a537f45"), (100_003, "e6bcc2124a1a79a0")],
)
def test_whole_orders_never_change(length, digest):
    """Users' runs depend on these numbers. If this fails, repair the code and leave the digests."""
    text = ",".join(map(str, shuffled(length, seed=5, epoch=2)))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == digest


def test_the_specification_agrees_at_random_lengths_seeds_and_epochs(record_at):
    rng = random.Random(0)
    for _ in range(150):
        length, seed, epoch = 1 + rng.getrandbits(rng.randrange(62)), rng.getrandbits(80), rng.getrandbits(20)
        positions = [rng.randrange(length) for _ in range(rng.choice([3, 35]))]  # 32 go through the kernel at once
        expected = [record_at(position, length, seed, epoch) for position in positions]
        assert [shuffled(length, seed, epoch)[position] for position in positions] == expected
        assert permute(np.array(positions), length, seed, epoch).tolist() == expected


@pytest.mark.parametrize("length", [1, 2, 100, 1025, 1056, 1057, 1089, 1090])  # around grids with no spare cell
def test_a_cache_is_read_in_the_specified_order(length, backend, record_at):
    with sc.cache(range(length), seed=9, backend=backend).adapt() as data:
        passes = [list(data), np.concatenate(list(data.batch(7))).tolist()]
    assert passes == [[record_at(position, length, 9, epoch) for position in range(length)] for epoch in (0, 1)]
