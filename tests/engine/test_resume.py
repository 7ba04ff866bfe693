"""Sharding, and going on from a saved state in the same shape or another."""

import json
import random
import threading
from collections import Counter
from itertools import islice, product

import pytest

import shufcache as sc
from tests.engine.model import permutation, read
from tests.engine.probes import Watched, draw, flat, interrupted, resumed


def numbers(length, seed=0):
    return sc.from_sequence(range(length)).shuffle(seed=seed)


@pytest.mark.parametrize("kind", ["dataset", "stream"])
def test_shards_partition_every_epoch_even_with_fewer_records_than_shards(kind):
    for length, shards, epoch in product(range(13), (1, 2, 3, 5, 16), (0, 1)):
        data = numbers(length).epoch(epoch)
        data = data if kind == "dataset" else data.filter(lambda _: True)
        whole = permutation(length, 0, epoch)
        keep, drop, pad = (
            [list(data.shard(shards, index, remainder=remainder)) for index in range(shards)]
            for remainder in ("keep", "drop", "pad")
        )
        assert keep == [whole[index::shards] for index in range(shards)]
        assert drop == [own[: length // shards] for own in keep]
        assert [padded[: len(own)] for padded, own in zip(pad, keep, strict=True)] == keep
        assert {len(own) for own in pad} == {-(-length // shards)}
        assert set().union(*pad) == set(whole)


def test_shards_of_files_are_whole_files(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(f"{name}1 {name}2")

    def words(path):
        with open(path) as file:
            return file.read().split()

    shards = [list(sc.list_files(tmp_path / "*").shard(2, index).flat_map(words)) for index in range(2)]
    assert shards == [["a1", "a2", "c1", "c2"], ["b1", "b2"]]


def test_a_state_at_every_position_shortens_only_its_own_epoch(caches):
    for taken in range(8):
        data = sc.load(caches[7][0])
        list(data)
        before, state = interrupted(data, taken)
        restarted = sc.load(caches[7][0])
        assert before + list(resumed(restarted, state)) == permutation(7, 0, 1)
        assert [list(restarted), list(restarted)] == [permutation(7, 0, 2), permutation(7, 0, 3)]


def test_a_pass_resumes_any_number_of_times(data):
    seen, state = [], None
    for _ in range(25):
        more, state = interrupted(data.map(abs, workers=2).batch(3).prefetch(), 1, state)
        seen += flat(more)
    assert seen == permutation(61, 0, 0)


def test_a_state_rewinds_an_iterator_that_is_under_way_or_has_ended(data):
    iterator = iter(data.prefetch())
    next(iterator)
    state = iterator.state_dict()
    for _ in range(2):
        next(iterator, None)
        iterator.load_state_dict(state)
        assert list(iterator) == permutation(61, 0, 0)[1:]


def test_a_state_counts_what_was_received_and_not_what_was_prefetched():
    ahead = threading.Event()
    data = sc.from_sequence(range(20)).map(lambda n: ahead.set() or n if n == 6 else n).prefetch(8)
    iterator = iter(data)
    assert next(iterator) == 0
    assert ahead.wait(60)
    assert list(resumed(data, iterator.state_dict())) == list(range(1, 20))


def test_an_error_ends_the_iterator_and_its_state_points_at_the_element_that_failed():
    broken = {3}
    data = sc.from_sequence(range(6)).map(lambda n: n // (n not in broken))
    iterator = iter(data)
    with pytest.raises(ZeroDivisionError):
        list(iterator)
    assert list(iterator) == []
    broken.clear()
    assert list(resumed(data, iterator.state_dict())) == [3, 4, 5]


def test_a_state_is_small_whatever_the_pipeline_holds():
    data = numbers(50_000).select(range(0, 50_000, 2)).sample([1.0] * 25_000).shard(2, 0).batch(8)
    assert len(json.dumps(interrupted(data, 3)[1])) < 500


@pytest.mark.parametrize(
    "build",
    [
        lambda data: data,
        lambda data: data.map(draw, seed=1, workers=2).map(lambda pair: pair[0]),
        lambda data: data.shard(3, 1).prefetch(4),
        lambda data: data.split([0.5, 0.5])[0].skip(3),
        lambda data: data.repeat().take(200).prefetch(),
        lambda data: data.concatenate(data.take(0)).zip(data).map(lambda pair: pair[0]),
    ],
)
def test_restoring_a_dataset_reads_nothing_that_was_consumed(build):
    def pipeline(source):
        return build(sc.from_sequence(source).shuffle()).batch(4)

    before, state = interrupted(pipeline(range(200)), 5)
    source = Watched(200)
    rest = flat(resumed(pipeline(source), state))
    assert flat(before) + rest == flat(pipeline(range(200)))
    assert set(source.reads) == set(rest)


def test_a_pass_resumes_trillions_of_records_in():
    source = Watched(10**12)
    data = sc.from_sequence(source).shuffle().repeat().batch(10).take(3 * 10**11 + 1).prefetch()
    state = iter(data).state_dict() | {"taken": 3 * 10**11}
    assert flat(resumed(data, state)) == source.reads
    assert source.reads == [numbers(10**12).repeat(4)[3 * 10**12 + n] for n in range(10)]


@pytest.mark.parametrize("remainder", ["keep", "pad", "drop"])
def test_an_epoch_can_be_interrupted_and_resized_again_and_again(remainder, caches):
    for seed in range(150):
        rng = random.Random(seed)
        length, state, seen = rng.choice([0, 1, 2, 7, 24, 61, 61, 61]), None, []
        for last in (False, False, False, True):
            shards, size, form = rng.choice([1, 2, 3, 8]), rng.choice([1, 2, 5]), rng.randrange(3)
            ranks = []
            for index in range(shards):
                data = sc.load(caches[length][0]) if seed % 5 == 0 else numbers(length)
                data.set_epoch(0 if state else 4)
                mine = data.shard(shards, index, remainder=remainder).map(abs)
                ranks.append([mine.batch(size), mine.padded_batch(size).prefetch(), mine.prefetch().batch(size)][form])
            steps = None if last else rng.randrange(4)
            taken = [interrupted(rank, steps, state) for rank in ranks]
            counts = {len(batches) for batches, _ in taken}
            assert len(counts) == 1 or remainder == "keep", seed
            seen += [number for batches, _ in taken for number in flat(batches)]
            state = taken[0][1]
            if not interrupted(ranks[0], 1, state)[0]:
                break

        whole, excess = permutation(length, 0, 4), len(seen) - length
        if remainder == "pad":
            assert set(seen) == set(whole) and 0 <= excess < shards, seed
        else:
            assert Counter(seen) == Counter(whole[: len(seen)]), seed
            assert excess == 0 if remainder == "keep" else 0 <= -excess < shards, seed
        if remainder == "keep":
            assert flat(ranks[0]) == permutation(length, 0, 5)[::shards], seed


def test_a_resized_pass_keeps_its_augmentation_and_its_repetitions():
    def rank(shards, index, size):
        return numbers(10).repeat().shard(shards, index).map(draw, seed=2).batch(size, collate=list).epoch(1)

    expected = list(numbers(10).map(draw, seed=2).repeat().take(36).epoch(1))
    state = interrupted(rank(2, 0, 3), 2)[1]
    rest = [[pair for batch in interrupted(rank(3, index, 4), 2, state)[0] for pair in batch] for index in range(3)]
    assert rest == [expected[12 + index :: 3] for index in range(3)]


def test_rank_0s_state_serves_every_rank_of_any_pipeline_of_the_same_shape():
    def rank(index):
        return numbers(30).filter(bool).shard(3, index).batch(2)

    state = interrupted(rank(0), 2)[1]
    assert read(islice(resumed(rank(2), state), 9)) == read(rank(2))[2:]


@pytest.mark.parametrize(
    "build",
    [
        lambda shards, size: numbers(30).filter(bool).shard(shards, 0).batch(size),
        lambda shards, size: numbers(30).shard(shards, 0).shuffle().batch(size),
        lambda shards, size: numbers(30).shard(shards, 0).repeat(2).batch(size),
        lambda shards, size: numbers(30).shard(shards, 0).batch(size).batch(2),
        lambda shards, size: numbers(30).shard(shards, 0).batch(size).take(5),
        lambda shards, size: numbers(30).shard(shards, 0).map(abs, on_error="skip").batch(size),
    ],
)
def test_other_pipelines_refuse_a_resized_state(build):
    state = interrupted(build(2, 3), 1)[1]
    for shape in ((3, 3), (2, 2)):
        with pytest.raises(ValueError, match="number of shards and the batch size"):
            resumed(build(*shape), state)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (numbers(30, seed=1), "seed=0.*seed=1"),
        (numbers(31), "30 records.*31 records"),
        (numbers(30).skip(1), "skip"),
        (numbers(30).shard(1, 0), "shard"),
        (sc.from_sequence(range(30)), "shuffle"),
    ],
)
def test_a_state_from_another_pipeline_is_refused_with_the_reason(other, reason):
    with pytest.raises(ValueError, match=reason):
        resumed(other, interrupted(numbers(30), 4)[1])


def test_a_state_of_a_cache_checks_seed_and_length_but_not_the_path(caches):
    state = interrupted(sc.load(caches[24][0]), 4)[1]
    assert list(resumed(sc.load(caches[24][5000]), state)) == [5000 + n for n in permutation(24, 0, 0)[4:]]
    for other in (sc.load(caches[24][0], seed=1), sc.load(caches[61][0]), sc.load(caches[24][0]).unshuffled()):
        with pytest.raises(ValueError, match="another pipeline"):
            resumed(other, state)


def test_a_view_saves_the_length_of_the_build_that_it_reads(tmp_path):
    source = list(range(10))
    data = sc.cache(source, tmp_path).adapt()
    view = data.batch(2)
    source += [10, 11]
    data.adapt(force=True)
    with pytest.raises(ValueError, match=r"10 records.*12 records"):
        resumed(data.batch(2), interrupted(view, 1)[1])


def test_workers_and_prefetching_may_differ_on_resume():
    state = interrupted(numbers(30).map(abs, workers=2).prefetch(), 4)[1]
    assert list(resumed(numbers(30).map(abs), state)) == permutation(30, 0, 0)[4:]


@pytest.mark.parametrize(
    "change", [{"taken": -1}, {"taken": 1.0}, {"epoch": None}, {"steps": "x"}, {"version": 2}, {"shards": 0}]
)
def test_a_damaged_state_is_refused_and_leaves_the_iterator_as_it_was(change):
    iterator = iter(numbers(9).shard(1, 0))
    next(iterator)
    with pytest.raises(ValueError, match="state"):
        iterator.load_state_dict(iterator.state_dict() | change)
    with pytest.raises(TypeError, match="state_dict"):
        iterator.load_state_dict(None)
    assert list(iterator) == permutation(9, 0, 0)[1:]
