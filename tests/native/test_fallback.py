"""Whole caches, written and read by the kernel and by its fallback. tests/test_fuzz.py compares them on nonsense."""

import functools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shufcache as sc
from shufcache._native import fallback
from stress.forging import take_apart
from stress.fuzz import running_on
from tests.records.codec.test_round_trips import VALUES
from tests.records.codec.values import RECORDS, Sample, stored
from tests.records.test_collate import outcomes, random_maker
from tests.support import assert_same, require


def on_both(function):
    results = []
    for implementation in require("shufcache._native._kernel"), fallback:
        with running_on(implementation):
            results.append(function())
    return results


def assert_same_bytes(records):
    def write():
        with stored(records) as data:
            return take_apart(data.info().path)

    native, portable = on_both(write)
    assert native == portable


def test_the_switch_reaches_both_writing_and_reading(monkeypatch):
    """Or the other tests here would compare the kernel with itself."""
    called = set()
    for name in fallback.__all__:
        real = getattr(fallback, name)
        monkeypatch.setattr(fallback, name, lambda *given, name=name, real=real: called.add(name) or real(*given))
    with running_on(fallback), sc.cache(range(2000)).adapt() as data:
        assert len(list(data.batch(1000))) == 2
    assert called >= {"encode_many", "compile", "fill", "permute"}


def test_both_write_the_same_bytes_for_every_kind_of_value():
    assert_same_bytes([[value, *values] for values in VALUES.values() for value in values])


@given(st.lists(RECORDS, min_size=1, max_size=4))
def test_both_write_the_same_bytes_for_random_records(records):
    assert_same_bytes(records)


def test_both_write_the_same_bytes_where_a_buffer_has_to_grow():
    sizes = range(4080, 4100)
    assert_same_bytes([record for n in sizes for record in (b"b" * n, {"k" * n: 1}, [1] * n, [0.5] * n + [None])])


def test_both_make_the_same_batches():
    for seed in range(1000, 1100):
        make = random_maker(random.Random(seed))
        with stored([make() for _ in range(8)]) as made:

            def read(path=made.info().path):  # noqa: B008
                data = sc.load(path)
                return outcomes(data.batch(3)), outcomes(data.padded_batch(3, padding_values=1))

            assert_same(*on_both(read))


@pytest.mark.parametrize(
    "record",
    [
        {"a": [1.0, 2.0, Sample({3: object()})]},
        functools.reduce(lambda inner, _: {"a": (inner,)}, range(60), None),
        [1, np.broadcast_to(0.0, 2**30)],
    ],
    ids=["unsupported", "too deep", "too large"],
)
def test_both_refuse_a_record_with_the_same_message(record):
    def refusal():
        with pytest.raises((TypeError, ValueError)) as caught:
            stored([0, record])
        return caught.type, str(caught.value)

    native, portable = on_both(refusal)
    assert native == portable
