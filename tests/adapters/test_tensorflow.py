"""`shufcache.tensorflow.as_dataset`."""

import dataclasses
import datetime
import gc
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import shufcache as sc
from tests import processes
from tests.adapters.tensorflow_cases import CASES, exact, tf
from tests.support import require

as_dataset = require("shufcache.tensorflow").as_dataset
Spec = tf.TensorSpec
Failed = tf.errors.OpError


def stored(records, **options):
    return sc.cache(records, **options).adapt()


def lists(dataset):
    return [element.numpy().tolist() for element in dataset]


@pytest.fixture(scope="module")
def late():
    """Sorted by length, so that the first thousands of records have one shape."""
    return stored({"ids": np.ones(3 + (n >= 4000), np.int32), "x": np.zeros(2, np.float32)} for n in range(5000))


PIPELINES = {
    "records": lambda data: data,
    "batches": lambda data: data.batch(64),
    "whole batches": lambda data: data.batch(64, drop_remainder=True),
    "mapped": lambda data: data.map(lambda n: [n] * (n % 3)),
    "filtered": lambda data: data.filter(lambda n: n % 3).batch(7).prefetch(),
    "sharded": lambda data: data.shard(3, 1).repeat(2),
    "on threads": lambda data: data.map(lambda n, rng: n + rng.random(), seed=1, workers=2).batch(50),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_each_iteration_is_the_next_epoch(name):
    data = PIPELINES[name](stored(range(900), seed=4))
    dataset = as_dataset(data)
    assert int(dataset.cardinality()) == (data.cardinality or tf.data.UNKNOWN_CARDINALITY)
    for epoch in range(2):
        assert lists(dataset) == [np.asarray(element).tolist() for element in data.epoch(epoch)]


@pytest.mark.parametrize("varying", [False, True])
def test_records_that_fill_many_blocks_all_arrive(varying):
    data = stored(np.full(300 + varying * (n % 7), n, np.int32) for n in range(9000))
    found = as_dataset(data).map(lambda x: [tf.reduce_min(x), tf.reduce_max(x), tf.size(x)]).batch(9000)
    assert np.stack(next(iter(found)), 1).tolist() == [[x[0], x[0], len(x)] for x in data]


def test_it_counts_epochs_on_its_own_from_the_one_that_was_set():
    data = stored(range(50))
    list(data)
    first = as_dataset(data)
    data.set_epoch(5)
    second, fixed = as_dataset(data), as_dataset(data.epoch(2))
    iter(first)  # never asked for an element, so it takes no epoch
    found = [lists(each) for each in (first, second, fixed, first, second, fixed)] + [list(data)]
    assert found == [list(data.epoch(epoch)) for epoch in (0, 5, 2, 1, 6, 2, 5)]


def test_repeat_and_tf_function_reshuffle():
    data = stored(range(20))
    dataset = as_dataset(data)
    assert lists(dataset.repeat(2)) == [*data.epoch(0), *data.epoch(1)]
    first = tf.function(lambda: next(iter(dataset.batch(20))), autograph=False)
    assert [first().numpy().tolist() for _ in range(2)] == [list(data.epoch(2)), list(data.epoch(3))]


def test_an_endless_pipeline_is_infinite():
    data = stored(range(5)).repeat().batch(4)
    dataset = as_dataset(data)
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    assert lists(dataset.take(4)) == [batch.tolist() for batch in data.take(4)]


@dataclasses.dataclass
class Example:
    weight: float
    tags: list


def test_python_values_become_tensors():
    record = {
        "text": "é\0",
        "pair": (True, b"\xff\0"),
        "example": Example(0.1, ["a", "bc"]),
        "matrix": [[1, 2]],
        "swapped": np.array([1], ">i2"),
        "letters": np.array(["é", "bc"]),
        "absent": None,
    }
    expected = {
        "text": "é\0".encode(),
        "pair": (np.True_, b"\xff\0"),
        "example": {"weight": np.float64(0.1), "tags": np.array([b"a", b"bc"], object)},
        "matrix": np.int64([[1, 2]]),
        "swapped": np.int16([1]),
        "letters": np.array(["é".encode(), b"bc"], object),
        "absent": None,
    }
    for data in stored([record] * 2), sc.from_sequence([record] * 2):
        assert exact(as_dataset(data)) == exact(as_dataset(data.batch(2)).unbatch()) == exact([expected] * 2)


def test_torch_tensors_become_tensors():
    torch = require("torch")
    assert lists(as_dataset(stored([torch.ones(2)] * 2).batch(2))) == [[[1, 1], [1, 1]]]


SHAPES = {
    "records": (lambda data: data, [None], [2]),
    "mapped": (lambda data: data.map(dict), [None], [2]),
    "filtered": (lambda data: data.filter(bool), [None], [2]),
    "a few that change": (lambda data: data.shuffle().take(1), [None], [2]),
    "a few that stay": (lambda data: data.take(2000), [3], [2]),
    "chosen": (lambda data: data.where(lambda record: len(record["ids"]) == 3), [3], [2]),
    "padded": (lambda data: data.shuffle().padded_batch(100), [None, None], [None, 2]),
    "whole": (lambda data: data.padded_batch(8, drop_remainder=True).prefetch(), [8, None], [8, 2]),
    "to a size": (lambda data: data.padded_batch(8, padded_shapes={"ids": [9]}), [None, 9], [None, 2]),
    "padded and mapped": (lambda data: data.shuffle().padded_batch(99).map(dict), [None, None], [None, 2]),
    "buckets": (lambda data: data.bucket_batch(lambda record: len(record["ids"]), 8), [None, None], [None, 2]),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_size_is_static_only_if_it_never_varies(late, name):
    make, ids, x = SHAPES[name]
    assert as_dataset(make(late.unshuffled())).element_spec == {"ids": Spec(ids, tf.int32), "x": Spec(x, tf.float32)}


@pytest.mark.parametrize("size", [1, 9])
@pytest.mark.parametrize("then", [lambda data: data, lambda data: data.map(np.negative)], ids=["stored", "mapped"])
def test_one_odd_record_among_many_is_found(size, then):
    data = stored(np.zeros(size if n == 77_777 else 4) for n in range(100_000))
    assert as_dataset(then(data)).element_spec == Spec([None], tf.float64)


def test_the_start_of_a_long_iterable_fixes_no_size():
    def source(count):
        return sc.from_iterable(lambda: (np.zeros(2 + (n > 3000)) for n in range(count)))

    assert as_dataset(source(4000)).element_spec == Spec([None], tf.float64)
    assert as_dataset(source(40)).element_spec == Spec([2], tf.float64)


def test_dtypes_promote_as_in_a_batch_and_an_empty_list_has_none():
    records = [(1, [], []), (0.5, np.float32([[1, 2]]), ["a"])]
    dataset = as_dataset(sc.from_sequence(records))
    assert dataset.element_spec == (Spec([], tf.float64), Spec([None, None], tf.float32), Spec([None], tf.string))
    assert [[part.numpy().tolist() for part in element] for element in dataset] == [
        [1, [], []],
        [0.5, [[1, 2]], [b"a"]],
    ]


@settings(max_examples=15)
@given(st.data())
def test_any_arrays_arrive_unchanged(draw):
    dtype = draw.draw(st.sampled_from(["?", "u1", "i2", "u8", "f2", "f8", "c8"]))
    shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
    shape = draw.draw(st.just(shapes) | shapes.map(st.just))
    records = draw.draw(st.lists(arrays.arrays(dtype, shape), min_size=1, max_size=6))
    found = [np.asarray(element) for element in as_dataset(stored(records, return_shuffled=False))]
    assert [(a.dtype, a.shape, a.tobytes()) for a in found] == [(a.dtype, a.shape, a.tobytes()) for a in records]


@pytest.mark.parametrize("case", ["ragged", "ragged text", "ragged batches", "sparse", "sparse rows"])
def test_stored_ragged_and_sparse_tensors_come_back(case):
    source = CASES[case]()
    assert exact(as_dataset(stored(source).unshuffled())) == exact(source)


@pytest.mark.parametrize("case", ["ragged", "sparse rows"])
def test_batches_of_ragged_and_sparse_tensors_are_those_of_tf_data(case):
    source = CASES[case]()
    assert exact(as_dataset(stored(source).unshuffled().batch(13))) == exact(source.batch(13))


def test_a_buffer_that_is_filled_again_and_again_arrives_value_by_value():
    def refilled():
        buffer = np.zeros(16)
        for buffer[:] in range(100):
            yield buffer

    assert lists(as_dataset(sc.from_iterable(refilled))) == [[n] * 16 for n in range(100)]


def test_tensors_that_are_kept_never_change_while_later_blocks_are_made():
    data = sc.from_sequence(range(150)).map(lambda n: np.full((1 + n % 2, 1 << 16), n, np.int64))
    kept = [element for n, element in enumerate(as_dataset(data)) if n % 40 == 1]
    assert [np.unique(element).tolist() for element in kept] == [[1], [41], [81], [121]]


def test_a_given_spec_is_used_and_nothing_is_read_for_it():
    spec = {"x": Spec([None], tf.float32), "ids": tf.RaggedTensorSpec([None], tf.int32, ragged_rank=0)}
    dataset = as_dataset(sc.from_iterable({"x": [0.1], "ids": [7] * n} for n in range(3)), element_spec=spec)
    assert dataset.element_spec == spec
    [batch] = dataset.batch(3)
    assert batch["ids"].to_list() == [[], [7], [7, 7]]
    assert batch["x"].numpy().tolist() == [[np.float32(0.1)]] * 3


@pytest.mark.parametrize("source", [stored, sc.from_sequence])
@pytest.mark.parametrize(
    ("good", "bad", "spec", "message"),
    [
        (1, 1.7, Spec([], tf.int64), r"record\['v'\] is float64 and holds 1.7"),
        (1, -1, Spec([], tf.uint64), "holds -1"),
        (1.0, 1e300, Spec([], tf.float32), r"holds 1e\+300"),
        ([1], [1, 2], Spec([1], tf.int64), r"record\['v'\].*\(2,\).*element_spec"),
        (np.ones((1, 2)), np.ones((1, 3)), Spec([None, 2], tf.float64), r"\(1, 3\)"),
        (1, "a", Spec([], tf.int64), r"record\['v'\]"),
        (1, None, Spec([], tf.int64), "None"),
        ({"a": 1}, {"a": 1, "b": 2}, {"a": Spec([], tf.int64)}, r"\['a', 'b'\]"),
    ],
    ids=["fraction", "sign", "overflow", "shape", "static size", "text", "None", "keys"],
)
def test_an_element_that_does_not_fit_is_an_error(source, good, bad, spec, message):
    with pytest.raises(Failed, match=message):
        list(as_dataset(source([{"v": good}, {"v": bad}]), element_spec={"v": spec}))


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"v": 1}, {"v": None}], r"record\['v'\], which is None in some"),
        ([{"v": 1}, {"v": "a"}], "No tensor can hold"),
        ([{"v": 1}, {"w": 1}], "nesting of record differs"),
        ([{"v": Path("a")}], r"Path in record\['v'\]"),
        ([datetime.date.min], "date in record"),
        ([np.datetime64("2020")], "datetime64"),
        ([2**70], "cannot hold the int"),
        ([[-1, 2**63]], "past 64 bits"),
        ([[[1], [1, 2]]], "differ in length"),
        ([np.ma.array([1], mask=[True])], "mask"),
        ([{}], "at least one tensor"),
        ([], "empty"),
    ],
)
def test_records_that_no_tensor_can_hold_are_refused_at_once(records, message):
    with pytest.raises((sc.UnsupportedTypeError, ValueError), match=message):
        as_dataset(sc.from_sequence(records))


def test_other_mistakes_are_refused_at_once():
    with pytest.raises(TypeError, match="not list"):
        as_dataset([1])
    with pytest.raises(TypeError, match=r"for record\[0\] it has tf.int64"):
        as_dataset(stored([(1,)]), element_spec=(tf.int64,))
    with pytest.raises(sc.NotAdaptedError):
        as_dataset(sc.cache([1]))
    once = iter([1, 2])
    with pytest.raises(ValueError, match="only once"):
        as_dataset(sc.from_iterable(once))
    assert list(once) == [1, 2]


def test_an_error_in_the_pipeline_comes_after_the_elements_before_it():
    seen, data = [], sc.from_sequence(range(100)).map(lambda n: {n: n for n in range(60)}[n])
    with pytest.raises(Failed, match="KeyError: 60"):
        seen.extend(int(n) for n in as_dataset(data, element_spec=Spec([], tf.int64)))
    assert seen == list(range(60))


def test_a_damaged_record_is_an_error(tmp_path):
    dataset = as_dataset(sc.cache(range(100), tmp_path).adapt())
    with next(tmp_path.glob("*.flat")).open("r+b") as file:
        file.seek(30)
        file.write(b"\xff")
    with pytest.raises(Failed, match=r"Record 2 .* is damaged"):
        list(dataset)


def test_an_iterator_that_is_dropped_ends_the_threads_of_its_pass():
    def running():
        gc.collect()  # a dataset lies in cycles of TensorFlow's making
        return [thread for thread in threading.enumerate() if thread.name.startswith("shufcache-prefetch")]

    iterator = iter(as_dataset(stored(range(9)).repeat().prefetch()))
    next(iterator)
    assert running()
    del iterator
    processes.wait_until(lambda: not running())


def test_a_program_can_end_in_mid_epoch():
    code = """
        from shufcache.tensorflow import as_dataset
        iterator = iter(as_dataset(sc.cache(range(9)).adapt().repeat().map(abs, workers=2).batch(2)))
        print(len(next(iterator)))
    """
    assert processes.run(code) == 2
