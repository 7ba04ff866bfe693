"""split, select, where, sample, bucket_batch and the seeded map."""

import warnings
from collections import Counter

import numpy as np
import pytest

import shufcache as sc
from tests.engine.model import permutation, read
from tests.engine.probes import Watched, draw, interrupted, resumed


def test_the_parts_of_a_split_share_no_record_and_keep_their_members(data):
    parts = data.split([0.7, 0.2, 0.1, 0], seed=3)
    assert [len(part) for part in parts] == [43, 12, 6, 0]
    assert sorted(number for part in parts for number in part) == list(range(61))
    for part in parts:
        members = list(part.unshuffled())
        assert list(part.epoch(5)) == [members[index] for index in permutation(len(part), 0, 5)]


def test_the_members_of_a_split_depend_on_its_own_seed_alone(data):
    def members(source, seed):
        return set(source.split([0.5, 0.5], seed=seed)[0])

    assert members(data, 1) == members(data.shuffle(seed=9), 1) == members(data.unshuffled(), 1) != members(data, 2)


def test_a_split_keeps_nothing_for_each_record():
    train, test = sc.from_sequence(range(10**15)).shuffle().split([0.75, 0.25])
    assert (len(train), len(test)) == (75 * 10**13, 25 * 10**13)
    assert len(set(train.take(100)) | set(test.take(100))) == 200


def test_take_and_skip_of_reshuffling_data_warn_and_name_split(data):
    data.take(10)
    with pytest.warns(UserWarning, match=r"split\(\)") as caught:
        data.skip(10)
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        for stable in (data.unshuffled(), data.epoch(1), data.unshuffled().shuffle(reshuffle_each_iteration=False)):
            assert sorted([*stable.take(10), *stable.skip(10)]) == list(range(61))


@pytest.mark.parametrize("given", [list, tuple, iter, np.array, lambda numbers: np.array(numbers, np.uint8)])
def test_select_takes_record_numbers_and_is_shuffled_as_a_dataset_of_its_own_length(data, given):
    chosen = [9, 3, 3, 60, 0, 41]
    subset = data.select(given(chosen))
    assert list(subset.unshuffled().epoch(0)) == chosen
    assert [list(subset), list(subset)] == [[chosen[index] for index in permutation(6, 0, e)] for e in range(2)]


def test_later_changes_to_the_numbers_or_weights_do_not_reach_the_pipeline(data):
    numbers, weights = np.array([1, 2]), np.eye(61)[7]
    subset, draws = data.select(numbers), data.sample(weights, 3)
    numbers[:], weights[:] = 0, 1
    assert (sorted(subset), list(draws)) == ([1, 2], [7, 7, 7])


def test_where_reads_each_record_once_when_it_is_called_and_moves_no_counter():
    source = Watched(30)
    subset = sc.from_sequence(source).shuffle(seed=2).where(lambda n: n % 3 == 0)
    assert source.reads == list(range(30))
    assert list(subset) == [3 * index for index in permutation(10, 2, 0)]
    assert len(source.reads) == 40


def test_a_subset_of_zipped_data_keeps_its_pairs(data):
    pairs = data.zip(sc.from_sequence(range(0, -61, -1)).shuffle())
    assert sorted(pairs.where(lambda pair: pair[0] < 3)) == [(0, 0), (1, -1), (2, -2)]


SUBSETS = {
    "split": lambda data: data.split([0.8, 0.2])[0],
    "select": lambda data: data.select(range(0, len(data), 2)),
    "where": lambda data: data.where(lambda record: np.sum(record) % 3),
    "sample": lambda data: data.sample(np.arange(len(data)) + 1, 50),
    "bucket_batch": lambda data: data.bucket_batch(lambda record: int(np.sum(record)) % 4, 3),
}


@pytest.mark.parametrize("name", SUBSETS)
def test_subsets_of_members_that_change_by_epoch_are_refused(data, name):
    for changing in (data.take(30), data.repeat(1).skip(3), data.shard(2, 0), data.batch(1), data.sample([1] * 61)):
        with pytest.raises(ValueError, match="earlier"):
            SUBSETS[name](changing.map(abs))
    fixed = data.take(30).epoch(1)
    assert set(np.concatenate([np.ravel(each) for each in SUBSETS[name](fixed)])) <= set(permutation(61, 0, 1)[:30])


@pytest.mark.parametrize("name", [*SUBSETS, "seeded map"])
def test_each_subset_works_with_sharding_and_a_resized_resume(data, name):
    made = data.map(draw, seed=1) if name == "seeded map" else SUBSETS[name](data)
    whole = read(made.epoch(2))
    made.set_epoch(2)
    before, state = interrupted(made.shard(2, 0), 3)
    assert read(before) == whole[:6:2]
    assert read(resumed(made.shard(2, 1), state)) == whole[7::2]
    assert [read(resumed(made.shard(3, index), state)) for index in range(3)] == [whole[6 + i :: 3] for i in range(3)]
    assert read(made.shard(3, 1)) == read(made.epoch(3))[1::3] != whole[1::3]


def test_sample_draws_by_the_weights_of_record_numbers_anew_in_each_epoch_and_repetition(data):
    weights = np.zeros(61)
    weights[[0, 30, 59]] = 1e300, 3e300, 6e300
    draws = data.sample(weights, 10_000)
    counts = Counter(draws)
    assert counts == pytest.approx({0: 1000, 30: 3000, 59: 6000}, abs=200)
    few = data.sample(weights)
    assert len(few) == 61
    assert len({tuple(batch) for _ in range(2) for batch in few.repeat(2).batch(61, collate=list)}) == 4


def test_sample_over_concatenate_mixes_data_sets(caches):
    both = sc.load(caches[1100][0]).concatenate(sc.load(caches[7][5000]))
    drawn = both.sample([0.25 / 1100] * 1100 + [0.75 / 7] * 7, 4000).batch(4000).at(0)
    assert np.mean(drawn >= 5000) == pytest.approx(0.75, abs=0.03)


def sentences(count):
    """Each holds its own number plus 1, so that padding stands out."""
    lengths = np.random.RandomState(0).lognormal(4, 0.7, count).clip(1, 400).astype(int)
    return [np.full(length, number + 1, np.int32) for number, length in enumerate(lengths)]


@pytest.mark.parametrize(("size", "max_tokens"), [(16, None), (None, 1000), (16, 1000)])
def test_bucket_batch_gives_every_record_once_in_as_many_batches_with_little_padding(size, max_tokens):
    records, groupings = sentences(3000), set()
    with sc.cache(records).adapt() as data:
        batched = data.bucket_batch(len, size, max_tokens=max_tokens)
        for batches in (list(batched), list(batched)):
            assert len(batches) == len(batched)
            assert all(len(batch) <= (size or 3000) and batch.size <= (max_tokens or 10**6) for batch in batches)
            rows = sorted(row[row > 0].tolist() for batch in batches for row in batch)
            assert rows == [record.tolist() for record in records]
            assert sum(batch.size for batch in batches) < 1.05 * sum(map(len, records))
            assert abs(np.corrcoef([batch.shape[1] for batch in batches], range(len(batches)))[0, 1]) < 0.3
            groupings.add(frozenset(frozenset(batch[:, 0].tolist()) for batch in batches))
    assert len(groupings) == 2


def test_bucket_batch_takes_no_records_and_empty_ones():
    assert list(sc.from_sequence([]).bucket_batch(len, 4)) == []
    assert read(sc.from_sequence([[], [], []]).bucket_batch(len, max_tokens=5)) == [[[], [], []]]


def test_bucket_batch_names_a_record_that_fits_no_batch():
    with pytest.raises(ValueError, match=r"(?s)max_tokens=2.*record 1"):
        sc.from_sequence([[1], [1, 2, 3]]).shuffle().bucket_batch(len, max_tokens=2)


def test_a_seeded_map_follows_the_record_wherever_it_stands(data):
    expected = dict(sc.from_sequence(range(61)).map(draw, seed=1).epoch(2))
    stream = sc.from_iterable(range(61))
    for before in (data, data.shard(3, 1), data.filter(bool), stream.shard(3, 1).shuffle(8), stream.skip(5).prefetch()):
        for workers in (0, 3):
            drawn = dict(before.map(draw, seed=1, workers=workers).epoch(2))
            assert drawn and drawn.items() <= expected.items()


def test_a_seeded_map_differs_by_seed_epoch_repetition_and_record(data):
    views = [data.repeat(2).map(draw, seed=seed).epoch(epoch) for seed in range(2) for epoch in range(2)]
    assert len({word for view in views for _, word in view}) == 8 * 61


@pytest.mark.parametrize(
    "between", [lambda s: s.filter(lambda _: True), lambda s: s.map(abs, on_error="skip").shuffle(9).prefetch()]
)
def test_a_seeded_map_knows_the_repetition_when_a_stream_lies_between_it_and_the_repeat(data, between):
    expected = sorted(data.map(draw, seed=1).repeat(3).epoch(0))
    for source in (data, sc.from_iterable(range(61))):
        assert sorted(between(source.repeat(3)).map(draw, seed=1).epoch(0)) == expected


def test_after_sample_each_draw_of_a_record_is_augmented_differently():
    assert len(set(sc.from_sequence([7]).sample([1], 20).map(draw, seed=0))) == 20
