"""A record that cannot be stored exactly is refused at once, with its number and the path to the cause."""

import array
import collections
import dataclasses
import datetime as dt
import fractions
import functools
import re
import tracemalloc

import numpy as np
import pytest

import shufcache as sc
from tests.records.codec.values import Frozen, Pair, Sample, assert_round_trip, stored

BAD = object()


class Zone(dt.tzinfo):
    pass


def subclass(base):
    return type(f"My{base.__name__}", (base,), {})


@pytest.mark.parametrize(
    ("record", "path"),
    [
        ({"a": 1, "b": [0, ("x", BAD)]}, "record['b'][1][1]"),
        ([1.0, 2.0, BAD], "record[2]"),
        ({1: None, (2, 3): [BAD]}, "record[(2, 3)][0]"),
        ({1: None, BAD: 2}, "record.keys()[1]"),
        (Sample(1, Pair(BAD, 2)), "record.y.left"),
        (collections.OrderedDict(a=1, b=BAD), "record['b']"),
        ({"a": np.array([1, BAD])}, "record['a'].flat[1]"),
        (np.array([(1, BAD)], [("a", "i4"), ("b", "O")]), "record['b'].flat[0]"),
        ([dt.datetime(2020, 1, 1, tzinfo=Zone())], "record[0].tzinfo"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_type_is_named_with_its_record_and_path(record, path):
    with pytest.raises(sc.UnsupportedTypeError, match=re.escape(f"record 2, at {path}: the type ") + ".*register"):
        stored([0, 1, record])


@pytest.mark.parametrize(
    "value",
    [
        len,
        int,
        range(3),
        memoryview(b"a"),
        iter([]),
        array.array("i"),
        collections.deque(),
        fractions.Fraction(1, 3),
        np.dtype("f4"),
        np.ones(1, "i4,i4").view(np.recarray),
        np.ones(1).view(subclass(np.ndarray)),
        subclass(dt.date)(2020, 1, 1),
        *(subclass(base)() for base in (int, float, str, bytes, list, tuple, set, np.float64)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_types_and_subclasses_are_refused_and_not_converted(value):
    with pytest.raises(sc.UnsupportedTypeError, match=f"record 0: the type .*{type(value).__name__} is not supported"):
        stored([value])


def test_a_refusal_stops_the_source_and_leaves_no_cache(tmp_path):
    source = iter([0, BAD, 2])
    with pytest.raises(TypeError):
        stored(source, tmp_path)
    assert list(source) == [2]
    with pytest.raises(FileNotFoundError):
        sc.load(tmp_path)


def test_the_record_number_counts_from_the_start_of_a_long_source():
    with pytest.raises(sc.UnsupportedTypeError, match="record 20000:"):
        stored([*range(20_000), BAD])


def test_a_dataclass_with_a_field_that_is_not_set_is_refused():
    @dataclasses.dataclass
    class Late:
        x: int = dataclasses.field(init=False)

    with pytest.raises(sc.UnsupportedTypeError, match="'x' is not set"):
        stored([Late()])


def test_a_dataclass_with_state_outside_its_fields_is_refused():
    @dataclasses.dataclass
    class Tagged(list):
        tag: str

    with pytest.raises(sc.UnsupportedTypeError, match="Tagged"):
        stored([Tagged("a")])


def cycles():
    items, mapping, numbered, sample, cells = [1], {}, {}, Sample(1), np.empty(1, object)
    items += [items, items]
    mapping["self"], numbered[0], sample.y, cells[0] = mapping, numbered, [sample], cells
    ordered = collections.OrderedDict()
    ordered["self"] = ordered
    return [items, mapping, numbered, sample, cells, ordered]


@pytest.mark.parametrize("value", cycles(), ids=lambda value: type(value).__name__)
def test_a_cycle_is_refused(value):
    with pytest.raises(ValueError, match=r"record 1: it is cyclic, since record\['a'\]\S* contains itself"):
        stored([0, {"a": value}])


WRAPPERS = {
    "list": lambda inner: [inner],
    "tuple": lambda inner: (inner,),
    "dict": lambda inner: {"a": inner},
    "dict with int keys": lambda inner: {1: inner},
    "frozenset": lambda inner: frozenset([inner]),
    "dataclass": Frozen,
}


@pytest.mark.parametrize("leaf", [1, 1j, dt.datetime(2020, 1, 1, tzinfo=dt.UTC)], ids=lambda leaf: type(leaf).__name__)
@pytest.mark.parametrize("kind", WRAPPERS)
def test_100_levels_of_nesting_are_stored_and_101_are_refused(kind, leaf):
    record = functools.reduce(lambda inner, _: WRAPPERS[kind](inner), range(100), leaf)
    assert stored([record])[0] == record
    with pytest.raises(ValueError, match="record 0: it is nested more than 100 levels deep"):
        stored([WRAPPERS[kind](record)])


def test_nesting_far_past_the_limit_is_refused_in_a_short_message():
    with pytest.raises(ValueError, match="nested more than 100") as caught:
        stored([functools.reduce(lambda inner, _: [inner], range(100_000), [])])
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.broadcast_to(np.uint8(0), 2**31),
        lambda: np.broadcast_to(0.0, (2**20, 2**20)),
        lambda: np.broadcast_to(np.array(None), 2**32),
        lambda: [bytes(1 << 20)] * 2048,
        lambda: [np.broadcast_to(np.uint8(0), 2**30)] * 2,
    ],
    ids=["just past", "terabytes", "objects", "many small values", "two halves"],
)
def test_a_record_past_2_gib_is_refused_without_being_copied(make):
    record = {"big": make()}
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"record 1: at record\['big'\].* passes 2 GiB"):
            stored([0, record])
        assert tracemalloc.get_traced_memory()[1] < 128 << 20
    finally:
        tracemalloc.stop()


def test_a_refusal_does_not_spoil_the_next_build(tmp_path):
    with pytest.raises(sc.UnsupportedTypeError):
        stored([{"a": 1}, {"a": BAD}], tmp_path, key=1)
    assert_round_trip([{"b": "x"}, {"a": 2}], path=tmp_path, key=2)
