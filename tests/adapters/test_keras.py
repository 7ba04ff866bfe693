"""`shufcache.keras.as_dataset`, in real `fit` calls on each back end."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import shufcache as sc
from tests.support import require

COUNT, BATCH = 22, 4
ORDER = sc.from_sequence(range(COUNT)).shuffle(seed=5)
on_each_back_end = pytest.mark.parametrize("back_end", ["tensorflow", "torch", "jax"])


@cache
def results(back_end):
    require(back_end)
    command = [sys.executable, Path(__file__).with_name("keras_script.py"), back_end]
    environment = os.environ | {"KERAS_BACKEND": back_end, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.fixture(autouse=True)
def as_dataset():
    return require("shufcache.keras").as_dataset


def epochs(*numbers, of=ORDER):
    return [batch for number in numbers for batch in of.epoch(number).batch(BATCH, collate=list)]


@on_each_back_end
@pytest.mark.parametrize("way", ["plain", "twice", "several at once"])
def test_fit_sees_each_epoch_in_its_seeded_order(back_end, way):
    assert results(back_end)[way] == epochs(0, 1, 2)


@on_each_back_end
def test_steps_per_epoch_cuts_a_pass_into_several_epochs(back_end):
    assert results(back_end)["in steps"] == epochs(0, 1)
    assert results(back_end)["endless"] == epochs(0, of=ORDER.repeat().take(15 * BATCH))


@on_each_back_end
def test_a_peek_at_the_only_batch_is_no_epoch(back_end):
    assert results(back_end)["one batch"] == epochs(0, 1, of=ORDER.take(BATCH))


@on_each_back_end
def test_a_late_batch_may_be_wider_than_the_first_two(back_end):
    assert results(back_end)["padded"] == epochs(0, of=ORDER.unshuffled())
    assert results(back_end)["padded alone"] == [[18, 19, 20, 21]]


@on_each_back_end
def test_training_goes_on_at_the_next_epoch_or_the_one_that_was_set(back_end):
    assert results(back_end)["interrupted"] == epochs(1)
    assert results(back_end)["resumed"] == epochs(2, 3)


@on_each_back_end
def test_a_callback_that_looks_at_a_batch_takes_none_away(back_end):
    seen = results(back_end)["meddled"]
    assert [sorted(seen[:6]), sorted(seen[6:])] == [sorted(epochs(0)), sorted(epochs(1))]


@on_each_back_end
def test_a_peek_that_is_not_recognised_costs_only_an_epoch_number(back_end):
    assert results(back_end)["unrecognised"] in (epochs(0, 1), epochs(1, 2))


@on_each_back_end
def test_predict_and_evaluate_see_every_record(back_end):
    predictions, mean = results(back_end)["evaluated"]
    assert predictions == list(range(1, COUNT + 1))
    assert mean == pytest.approx((COUNT + 1) / 2)


def test_text_reaches_a_model_on_tensorflow():
    assert results("tensorflow")["text"] == [1, 2, 0] * 2


def test_looking_at_batches_takes_no_epoch(as_dataset):
    batches = as_dataset(ORDER.batch(BATCH))
    assert [batch.tolist() for batch in batches] == [batches[n].tolist() for n in range(-6, 0)] == epochs(0)
    with pytest.raises(IndexError):
        batches[6]


def test_a_cache_of_batches_keeps_its_build_when_it_is_rebuilt(as_dataset):
    source = [[0.0], [1.0]]
    data = sc.cache(lambda: source, return_shuffled=False).adapt()
    batches = as_dataset(data)
    assert batches[0].tolist() == [0.0]
    source = [[5.0], [6.0], [7.0]]
    data.adapt(force=True)
    assert (len(batches), [batch.tolist() for batch in batches]) == (2, [[0.0], [1.0]])


def test_processes_that_share_the_batches_out_get_each_once(as_dataset):
    keras = require("keras")
    from keras.src.trainers.data_adapters import get_data_adapter

    seen = []
    for rank in range(2):

        class Distribution(keras.distribution.DataParallel):
            auto_shard_dataset, num_data_shards, data_shard_id = True, 2, rank

        with Distribution.__new__(Distribution).scope():
            adapter = get_data_adapter(as_dataset(ORDER.batch(BATCH)), shuffle=True)
            adapter.on_epoch_begin()
            seen += [batch.tolist() for [batch] in adapter.get_numpy_iterator()]
    assert sorted(seen) == sorted(epochs(0))


def test_mistakes_are_refused_with_the_fix(as_dataset):
    with pytest.raises(TypeError, match="not list"):
        as_dataset([1])
    with pytest.raises(sc.NotIndexableError, match=r"filter\(\)"):
        as_dataset(ORDER.filter(bool).batch(2))
    batches = as_dataset(ORDER.batch(2))
    batches.workers = 4
    with pytest.raises(ValueError, match=r"map\(fn, workers=n\)"):
        batches.on_epoch_begin()
