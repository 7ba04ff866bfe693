"""A Dataset as a Grain source."""

import pickle
from itertools import islice

import numpy as np
import pytest

import shufcache as sc
from tests import processes
from tests.support import assert_same, require

grain = require("grain")
RECORDS = [{"x": np.full(3, n, np.float32), "y": n} for n in range(300)]


@pytest.fixture
def path(tmp_path, backend):
    return sc.cache(RECORDS, tmp_path, backend=backend).adapt().info().path


def loader(source, seed=1):
    sampler = grain.samplers.IndexSampler(len(source), shuffle=True, num_epochs=2, seed=seed)
    return grain.DataLoader(data_source=source, sampler=sampler)


def test_many_threads_read_what_they_read_from_a_list(path):
    def batches(source):
        dataset = grain.MapDataset.source(source).shuffle(seed=3).repeat(2).batch(32)
        return list(dataset.to_iter_dataset(grain.ReadOptions(num_threads=16)))

    assert_same(batches(sc.load(path, return_shuffled=False)), batches(RECORDS))


def test_a_shuffled_source_keeps_one_order_whatever_else_iterates_it(path):
    data = sc.load(path, seed=2)
    source, expected = grain.MapDataset.source(data), list(data)
    list(data)
    assert_same(list(source), expected)


def test_a_checkpoint_restores_into_the_cache_opened_again(path):
    def source():
        return sc.load(path).split([0.9, 0.1])[0].map(lambda record: record["y"])

    first, second = iter(loader(source())), iter(loader(source()))
    before = list(islice(first, 100))
    second.set_state(first.get_state())
    assert before + list(second) == list(loader(list(source())))


def test_a_checkpoint_of_another_order_is_refused(path):
    state = iter(loader(sc.load(path, seed=0))).get_state()
    with pytest.raises(ValueError, match="DataSource"):
        iter(loader(sc.load(path, seed=1))).set_state(state)


def test_a_pickled_source_has_the_same_repr(path):
    data = sc.load(path).take(5)
    assert repr(pickle.loads(pickle.dumps(data))) == repr(data)


def test_worker_processes_read_every_record_once_and_resume():
    code = """
        import itertools
        import grain
        from absl import flags

        flags.FLAGS.mark_as_parsed()
        data = sc.cache(range(200)).adapt().map(lambda n: -n)
        sampler = grain.samplers.IndexSampler(len(data), shuffle=True, num_epochs=1, seed=0)
        loader = grain.DataLoader(data_source=data, sampler=sampler, worker_count=2)
        first, second = iter(loader), iter(loader)
        before = list(itertools.islice(first, 70))
        second.set_state(first.get_state())
        print(json.dumps(before + list(second)))
    """
    assert sorted(processes.run(code)) == list(range(-199, 1))
