"""Which epoch a pass, a view or a read by position gets."""

import pickle
import warnings

import numpy as np
import pytest

import shufcache as sc
from tests.engine.model import permutation
from tests.engine.probes import draw, flat


def epoch(number, repetition=0, seed=0):
    return permutation(61, seed, number, repetition)


def test_each_pass_is_the_next_epoch_even_if_it_is_left_early(data):
    assert list(data) == epoch(0)
    assert next(iter(data)) == epoch(1)[0]
    assert list(data) == epoch(2)


def test_a_pass_takes_its_epoch_when_its_first_element_is_asked_for(data):
    unused, late, early = iter(data), iter(data.prefetch()), iter(data)
    assert unused.state_dict()["epoch"] == 0
    assert [list(early), list(late), list(data)] == [epoch(0), epoch(1), epoch(2)]


def test_passes_that_overlap_keep_their_own_epochs(data):
    assert list(zip(data, data, strict=True)) == list(zip(epoch(0), epoch(1), strict=True))


def test_a_pass_that_cannot_start_takes_no_epoch():
    with sc.cache(range(61)) as data:
        with pytest.raises(sc.NotAdaptedError):
            next(iter(data))
        assert list(data.adapt()) == epoch(0)


def test_pipelines_made_inside_the_loop_share_their_sources_counter(data):
    assert [flat(data.batch(8)) for _ in range(3)] == [epoch(0), epoch(1), epoch(2)]


def test_every_kind_of_source_keeps_an_epoch_counter(tmp_path):
    for number in range(20):
        (tmp_path / f"{number}.txt").touch()
    for source in (sc.from_sequence(range(20)), sc.from_iterable(range(20)), sc.list_files(tmp_path / "*")):
        passes = [list(source.shuffle(20)) for _ in range(2)]
        assert passes == [list(source.shuffle(20).epoch(number)) for number in range(2)]
        assert passes[0] != passes[1]


def test_a_pass_runs_at_the_highest_counter_of_its_sources_and_moves_them_all(data):
    labels = sc.from_sequence(range(61)).shuffle()
    list(labels), list(labels)
    assert list(data.zip(labels)) == [(number, number) for number in epoch(2)]
    assert [list(data), list(labels)] == [epoch(3), epoch(3)]


def test_zipped_views_of_one_source_stay_aligned_and_count_once(data):
    for number in range(2):
        assert list(data.zip(data.map(str))) == [(n, str(n)) for n in epoch(number)]


def test_each_part_of_a_split_counts_on_its_own(data):
    train, test = data.split([0.5, 0.5])
    assert [list(train), list(train)] == [list(train.epoch(0)), list(train.epoch(1))]
    assert list(test) == list(test.epoch(0))
    assert list(data) == epoch(0)


def test_a_fixed_view_never_changes_and_moves_no_counter(data):
    fixed = data.epoch(4)
    fixed.set_epoch(1)
    assert list(fixed) == flat(fixed.batch(5)) == list(fixed.filter(lambda _: True)) == epoch(4)
    assert list(fixed.epoch(2)) == [fixed[position] for position in range(61)] == epoch(4)
    assert list(data) == epoch(0)


def test_operations_after_a_fixed_view_run_at_its_epoch(data):
    assert list(data.epoch(4).map(draw, seed=0)) == list(data.map(draw, seed=0).epoch(4))


def test_set_epoch_makes_that_epoch_the_next_for_every_view(data):
    view = data.batch(4)
    view.set_epoch(2**70)
    assert [list(data), flat(view)] == [epoch(2**70), epoch(2**70 + 1)]
    data.set_epoch(0)
    assert flat(view) == epoch(0)


def test_a_sharded_pipeline_warns_once_after_a_pass_that_was_left_early(data):
    next(iter(data))
    with pytest.warns(UserWarning, match="set_epoch") as caught:
        next(iter(data.shard(2, 0)))
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        assert list(data.shard(2, 0)) == epoch(2)[::2]


def test_there_is_no_such_warning_where_the_ranks_cannot_be_out_of_step(data):
    mine = data.shard(2, 0)
    with warnings.catch_warnings(action="error"):
        iterator = iter(mine)
        assert [next(iterator) for _ in range(len(mine))] == epoch(0)[::2]  # every element, but never the stop
        next(iter(mine))
        assert list(mine.epoch(5)) == epoch(5)[::2]
        mine.set_epoch(6)
        next(iter(mine))
        assert list(data) == epoch(7)


def test_each_repetition_of_repeat_has_its_own_order_and_repetition_0_is_the_epochs(data):
    data.set_epoch(1)
    assert list(data.repeat(3)) == epoch(1) + epoch(1, 1) + epoch(1, 2)
    assert flat(data.repeat().batch(50).take(3)) == (epoch(2) + epoch(2, 1) + epoch(2, 2))[:150]
    assert list(data) == epoch(3)


def test_repeats_nest_to_any_depth(data):
    nested = data
    for _ in range(4):
        nested = nested.repeat().take(61)
    repetitions = [tuple(batch.tolist()) for batch in nested.repeat(20).batch(61)]
    assert len(set(repetitions)) == 20
    assert {tuple(sorted(each)) for each in repetitions} == {tuple(range(61))}


def test_seeds_and_epochs_give_unrelated_orders_for_every_pair():
    views = [sc.from_sequence(range(61)).shuffle(seed=seed).epoch(number) for seed in range(4) for number in range(4)]
    assert len({tuple(view) for view in views}) == 16


def test_without_reshuffling_every_epoch_and_repetition_is_epoch_0(caches):
    data = sc.load(caches[61][0], seed=3, reshuffle_each_iteration=False)
    assert list(data) + list(data) == list(data.repeat(2)) == epoch(0, seed=3) * 2


def test_reads_by_position_do_not_depend_on_past_iteration(data):
    list(data)
    assert [data.at(position) for position in range(61)] == epoch(0)
    assert (data[-1], data[np.int8(-61)]) == (epoch(0)[-1], epoch(0)[0])
    assert list(data) == epoch(1)
    data.set_epoch(5)
    list(data)
    assert [data[position] for position in range(61)] == epoch(5)


def test_unshuffled_turns_every_shuffle_off(data):
    assert list(data.unshuffled()) == list(range(61))
    assert flat(data.shuffle(seed=1).map(abs).batch(4).unshuffled()) == list(range(61))
    assert list(data.filter(bool).shuffle(9).unshuffled()) == list(range(1, 61))


def test_shuffles_compose(data):
    assert list(data.shuffle(2, seed=1)) == [epoch(0)[index] for index in epoch(0, seed=1)]


def test_the_order_is_the_same_for_any_back_end_batch_size_and_worker_count(backend):
    expected = list(sc.from_sequence(range(1500)).shuffle(seed=8).epoch(2))
    with sc.cache(range(1500), backend=backend, seed=8).adapt() as data:
        fixed = data.epoch(2)
        assert list(fixed) == flat(fixed.batch(7)) == flat(fixed.map(abs, workers=3).batch(1024)) == expected


def test_a_pickled_cache_carries_neither_its_records_nor_its_source():
    with sc.cache(np.full(100, n) for n in range(1000)).adapt() as data:
        data.set_epoch(3)
        pickled = pickle.dumps(data.shard(2, 1).batch(4))
        assert len(pickled) < 4000
        assert [row[0] for row in flat(pickle.loads(pickled))] == permutation(1000, 0, 3)[1::2]


def test_a_pickled_pipeline_refuses_a_later_build(tmp_path):
    pickled = pickle.dumps(sc.cache(range(5), tmp_path).adapt().batch(2))
    sc.cache(range(5, 10), tmp_path).adapt(force=True)
    with pytest.raises(sc.CacheChangedError):
        list(pickle.loads(pickled))
