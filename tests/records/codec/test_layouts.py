"""Layouts are stored once, in a table whose size is bounded whatever the records are."""

import json

import numpy as np

import shufcache as sc
from tests.records.codec.values import stored
from tests.support import assert_same


def table_of(path):
    [table] = json.loads((path / "manifest.json").read_bytes())["layouts"]
    return table


def test_keys_are_stored_once_and_sizes_are_no_part_of_a_layout(tmp_path):
    stored(({"a long key": np.zeros((n, 2)), "text": "x" * n, "ids": [300] * n} for n in range(50)), tmp_path)
    assert len(table_of(tmp_path)) == 1
    assert not any(b"a long key" in file.read_bytes() for file in tmp_path.glob("part-*"))


def test_records_whose_keys_never_repeat_fill_the_table_and_still_come_back(tmp_path, backend):
    records = [{f"key {number}": number} for number in range(3000)]
    data = stored(records, tmp_path, backend=backend)
    assert len(table_of(tmp_path)) == 1024
    assert list(data) == [data[number] for number in range(3000)] == records
    assert list(sc.load(tmp_path)) == list(sc.from_sequence(records).shuffle())


def test_large_layouts_fill_the_table_sooner(tmp_path):
    records = [{str(number) * 300_000: number} for number in range(10)]
    assert list(stored(records, tmp_path)) == records
    assert len(table_of(tmp_path)) == 3


def test_a_layout_too_large_for_the_table_is_stored_and_batched(tmp_path):
    key = "k" * (1 << 20)
    data = stored([{key: 1}, {key: 2}], tmp_path)
    assert table_of(tmp_path) == []
    assert_same(list(data.batch(2)), [{key: np.array([1, 2])}])


def test_a_batch_joins_records_from_inside_and_outside_the_table():
    data = stored([{"text": np.array("x" * size)} for size in range(1, 1101)])  # each length is another dtype
    found = [text for batch in data.batch(100) for text in batch["text"].tolist()]
    assert found == ["x" * size for size in range(1, 1101)]


def test_merged_caches_keep_their_own_numbering_of_layouts(tmp_path):
    first, second = [{"x": 1}, {"x": 2.5}], [{"x": 3.5}, {"x": 4}]
    paths = [stored(records, tmp_path / name).info().path for name, records in (("a", first), ("b", second))]
    merged = sc.merge(paths, tmp_path / "merged").unshuffled()
    assert_same(list(merged), first + second)
    assert_same(list(merged.batch(4)), [{"x": np.array([1, 2.5, 3.5, 4])}])
