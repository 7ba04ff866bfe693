"""A tf.data.Dataset as a source, and ragged and sparse tensors as parts of records."""

import math
from collections import namedtuple

import numpy as np
import pytest

import shufcache as sc
from shufcache._records.codec import composites
from tests.adapters.tensorflow_cases import CASES, exact, tf
from tests.support import assert_same

Dataset = tf.data.Dataset
Pair = namedtuple("Pair", "left right")


@pytest.mark.parametrize("case", CASES)
def test_a_cache_holds_exactly_what_the_dataset_gave(case):
    dataset = CASES[case]()
    assert exact(sc.cache(dataset).adapt().unshuffled()) == exact(dataset)


@pytest.mark.parametrize("varying", [False, True], ids=["in blocks", "one by one"])
def test_dense_values_are_those_of_as_numpy_iterator(varying):
    def record(n):
        return {"n": n, "pair": Pair(tf.strings.as_string(n), (tf.fill([n % 3 if varying else 2], "a\0"),)), "no": ()}

    dataset = Dataset.range(100).map(record)
    assert_same(list(sc.cache(dataset).adapt().unshuffled()), list(dataset.as_numpy_iterator()))


def test_a_function_may_return_the_dataset():
    assert_same(list(sc.cache(lambda: Dataset.range(3)).adapt().unshuffled()), list(np.arange(3)))


def test_a_stream_has_the_cardinality_of_its_dataset():
    datasets = Dataset.range(7), Dataset.range(7).filter(lambda n: n > 2), Dataset.range(7).repeat()
    assert [sc.from_iterable(dataset).cardinality for dataset in datasets] == [7, None, math.inf]


def test_progress_knows_the_length(capsys):
    sc.cache(Dataset.range(123)).adapt(progress=True)
    assert "/123" in capsys.readouterr().err


def test_an_infinite_dataset_is_refused_but_its_start_can_be_stored():
    endless = Dataset.range(3).repeat()
    for source in endless, lambda: endless, sc.from_iterable(endless).filter(bool):
        with pytest.raises(ValueError, match="endless"):
            sc.cache(source).adapt()
    assert list(sc.from_iterable(endless).take(4).cache().adapt().unshuffled()) == [0, 1, 2, 0]


def test_windows_are_refused_with_the_fix():
    with pytest.raises(sc.UnsupportedTypeError, match="flat_map"):
        sc.cache(Dataset.range(4).window(2)).adapt()


def test_a_dataset_that_fails_halfway_leaves_no_cache(tmp_path):
    data = sc.cache(Dataset.range(5000).map(lambda n: 1 // (3000 - n)), tmp_path)
    with pytest.raises(tf.errors.InvalidArgumentError, match="division by zero"):
        data.adapt()
    assert not data.adapted


def test_ragged_and_sparse_tensors_keep_their_partitions_and_their_order():
    inner = tf.ragged.constant([[b"a\0"], [], [b"", b"b"], [b"c"]], row_splits_dtype=tf.int32)
    tensors = [
        inner,
        tf.RaggedTensor.from_uniform_row_length(inner, 2),
        tf.RaggedTensor.from_uniform_row_length(tf.zeros([0, 3]), 0, nrows=4),
        tf.ragged.constant([[1, 2], [3, 4]]),
        tf.SparseTensor([[2, 1], [0, 0]], [0.0, 1.5], [10**9, 2]),
    ]
    data = sc.cache([{"t": tensor} for tensor in tensors]).adapt()
    found = [record["t"] for record in data.unshuffled()]
    assert exact(found) == exact(tensors)
    assert list(map(tf.type_spec_from_value, found)) == list(map(tf.type_spec_from_value, tensors))
    assert data.info().fields == {"t": "tf.RaggedTensor | tf.SparseTensor"}


@pytest.mark.parametrize(
    ("splits", "uniform"), [([0, 9], None), ([1, 3], None), ([0, 4, 3], None), ([], None), ([0, 1, 3], 1)]
)
def test_row_splits_that_do_not_fit_their_values_never_reach_tensorflow(monkeypatch, splits, uniform):
    monkeypatch.setattr(composites, "ragged_parts", lambda _: (np.arange(3), np.int64(splits), uniform))
    with pytest.raises(sc.UnsupportedTypeError, match="could not be rebuilt"):
        sc.cache([tf.ragged.constant([[1], []])]).adapt()


def test_the_built_in_names_cannot_be_registered():
    with pytest.raises(ValueError, match="built into"):
        sc.register(Pair, "tf.RaggedTensor", tuple, Pair._make)


def test_a_path_that_holds_another_shard_is_refused(tmp_path):
    def cached(index):
        return sorted(sc.cache(Dataset.range(6).shard(2, index).map(abs), tmp_path).adapt())

    assert cached(0) == cached(0) == [0, 2, 4]
    with pytest.raises(ValueError, match="another shard"):
        cached(1)
