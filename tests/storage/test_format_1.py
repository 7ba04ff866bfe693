"""Caches that an earlier release wrote still open. The files in tests/fixtures/format-1 must never be rewritten."""

import datetime as dt
import decimal
import enum
import uuid
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pytest

import shufcache as sc
from tests.processes import snapshot
from tests.support import assert_same

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
STORAGE = {"flat": ("flat", None), "lmdb": ("lmdb", None), "zstd": ("flat", "zstd")}


class Colour(enum.Enum):
    RED = 1
    BLUE = "b"


class Pair(NamedTuple):
    left: int
    right: str


@dataclass
class Box:
    corners: np.ndarray
    colour: Colour


for cls in (Colour, Pair, Box):
    cls.__module__ = "tests.stores.test_format_1"  # the name that the fixtures hold

# Each fixture is the merge of these two: a part whose records are all alike, and one where none are.
ROWS = [{"x": np.arange(n, n + 3, dtype="<f4"), "y": n} for n in range(6)]
ASSORTED = [
    None,
    (True, -1, 2**63, -(10**30), 0.1, float("-inf"), 1 - 2j),
    ["", "naïve \U0001f600", b"\0\xff\0", bytearray(b"ab")],
    {"ints": [1, 2, 3], "floats": [0.5, 1.5], "texts": ["a", "bc"], "none": None, "empty": []},
    {1: "int", (2, "b"): "tuple", None: {"deep": ({"er": 0},)}},
    [{1, 2}, frozenset({"a"})],
    [dt.date(2024, 2, 29), dt.time(1, 2, 3, 4), dt.datetime(2001, 2, 3, 4, tzinfo=dt.UTC), dt.timedelta(-1, 2, 3)],
    [decimal.Decimal("1.50"), uuid.UUID(int=2**100 + 7), PurePosixPath("a/b.txt")],
    [Pair(1, "r"), Box(np.array([[1, 2], [3, 4]], "<i2"), Colour.BLUE)],
    [np.float16(1.5), np.uint8(200), np.bool_(True), np.datetime64("2020-01-02"), np.str_("s")],
    [np.array(7, "<i8"), np.zeros((0, 3), "<f8"), np.array([1, 2], ">u4"), np.array([1j], "<c8"), np.array(["ab"])],
    np.array([(1, (2.0, 3.0))], [("id", "<i4"), ("at", "<f4", (2,))]),
    np.array([1, "two", None], object),
    "long and dull " * 400,
]
RECORDS = ROWS + ASSORTED
ORDERS = {
    0: [15, 11, 0, 18, 12, 16, 10, 13, 3, 4, 14, 7, 5, 9, 1, 17, 6, 8, 2, 19],
    1: [19, 6, 9, 18, 14, 11, 10, 13, 0, 16, 7, 2, 4, 12, 17, 3, 5, 15, 8, 1],
}


@pytest.mark.parametrize("name", STORAGE)
def test_a_cache_of_format_1_opens_whole_and_in_its_pinned_order(name):
    before = snapshot(FIXTURES)
    data = sc.load(FIXTURES / name, seed=7)
    info = data.info()
    assert (info.backend, info.compression, info.parts, data.verify()) == (*STORAGE[name], 2, [])
    assert_same(list(data.unshuffled()), RECORDS)
    for epoch, order in ORDERS.items():
        assert_same(list(data.epoch(epoch)), [RECORDS[number] for number in order])
    rows = {"x": np.stack([row["x"] for row in ROWS]), "y": np.arange(6, dtype=np.int64)}
    assert_same(data.unshuffled().batch(6)[0], rows)
    assert snapshot(FIXTURES) == before


@pytest.mark.parametrize("name", STORAGE)
def test_a_cache_of_format_1_merges_with_a_new_one(name, tmp_path):
    sc.cache(["new"], tmp_path / "new").adapt()
    merged = sc.merge([FIXTURES / name, tmp_path / "new"], tmp_path / "both")
    assert_same(list(merged.unshuffled()), [*RECORDS, "new"])


@pytest.mark.parametrize("name", STORAGE)
def test_a_cache_of_format_1_is_still_current_for_the_call_that_made_it(name):
    source = sc.from_sequence(ROWS).skip(0).take(6)
    assert len(sc.cache(source, FIXTURES / name, key={"b": [1, 2.5], "a": "é"})) == len(RECORDS)
