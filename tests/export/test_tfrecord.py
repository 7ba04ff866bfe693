import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shufcache as sc
from tests.support import assert_same, require


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def read_back(record, out):
    [found] = sc.sources.tfrecord(sc.export([record], out))
    return found


def test_tensorflow_parses_an_export_in_its_order(out):
    tf, random = require("tensorflow"), np.random.default_rng(0)
    records = [
        {"x": random.random((2, 3), "f4"), "y": y - 5, "name": f"é{y}", "ids": list(range(y % 3)), "box": {"w": 0.25}}
        for y in range(40)
    ]
    data = sc.cache(records).adapt().epoch(0)
    spec = {
        "x": tf.io.FixedLenFeature((2, 3), tf.float32),
        "y": tf.io.FixedLenFeature((), tf.int64),
        "name": tf.io.FixedLenFeature((), tf.string),
        "ids": tf.io.RaggedFeature(tf.int64),
        "box/w": tf.io.FixedLenFeature((), tf.float32),
    }
    payloads = tf.data.TFRecordDataset([str(path) for path in sc.export(data, out, shards=3)])
    for payload, record in zip(payloads, data, strict=True):
        parsed = {name: value.numpy() for name, value in tf.io.parse_single_example(payload, spec).items()}
        assert_same(parsed["x"], record["x"])
        assert (parsed["y"], parsed["name"].decode(), parsed["box/w"]) == (record["y"], record["name"], 0.25)
        assert parsed["ids"].tolist() == record["ids"]


@pytest.mark.parametrize("parse", [True, False])
def test_a_file_of_tensorflow_comes_out_as_it_went_in(tmp_path, parse):
    tf = require("tensorflow")
    with tf.io.TFRecordWriter(str(source := tmp_path / "in.tfrecord")) as writer:
        for y in range(4):
            example = tf.train.Example()
            example.features.feature["y"].int64_list.value.extend([-y, 2**63 - 1])
            example.features.feature["x"].float_list.value.extend([y / 3, float("inf")])
            example.features.feature["b"].bytes_list.value.extend([b"\xff\0" * y, b""])
            writer.write(example.SerializeToString(deterministic=True))
    [path] = sc.export(sc.sources.tfrecord(source, parse=parse), tmp_path / "out")
    assert path.read_bytes() == source.read_bytes()


def test_the_index_gives_the_offset_and_size_of_each_frame(out):
    payloads = [bytes([number % 251]) * (number % 700) for number in range(10_000)]
    found = []
    for path in sc.export(payloads, out, shards=2):
        content, end = path.read_bytes(), 0
        for line in path.with_suffix(".idx").read_text().splitlines():
            offset, size = map(int, line.split(" "))
            assert offset == end
            found.append(content[offset + 12 : (end := offset + size) - 4])
        assert end == len(content)
    assert found == payloads


@pytest.mark.parametrize(
    ("value", "feature"),
    [
        (True, ints(1)),
        (np.array([True, False]), ints(1, 0)),
        (np.arange(6, dtype=">u2").reshape(2, 3).T, ints(0, 3, 1, 4, 2, 5)),
        (np.uint64(2**63 - 1), ints(2**63 - 1)),
        ([[1, 2], [3, 4]], ints(1, 2, 3, 4)),
        ([np.array([1, 2]), np.array([3, 4])], ints(1, 2, 3, 4)),
        ([np.int8(1), 2], ints(1, 2)),
        (np.empty((0, 3), np.int8), ints()),
        (np.empty(0), floats()),
        (0.1, floats(0.1)),
        ([1, 2.5, float("-inf")], floats(1, 2.5, -np.inf)),
        (float("nan"), floats(np.nan)),
        (np.float16(1.5), floats(1.5)),
        (np.array([1 / 3], ">f4"), floats(1 / 3)),
        ([np.float32(1 / 3), 1], floats(1 / 3, 1)),
        ("é", ["é".encode()]),
        (bytearray(b"a\0"), [b"a\0"]),
        (np.array([["a"], ["bc"]]), [b"a", b"bc"]),
        (np.array([b"a\0", b""], object), [b"a\0", b""]),
        ([], []),
        ({}, []),
    ],
    ids=repr,
)
def test_a_field_becomes_one_flat_feature(out, value, feature):
    assert_same(read_back({"v": value}, out), {"v": feature})


def test_nesting_becomes_names_and_none_is_an_absent_feature(out):
    assert_same(read_back(({"a": {"b": 1}, "c": None}, 2), out), {"0/a/b": ints(1), "1": ints(2)})
    assert_same(read_back(np.array([7]), out), {"value": ints(7)})


def test_a_record_of_text_is_its_own_payload(out):
    assert list(sc.sources.tfrecord(sc.export(["é", ""], out), parse=False)) == ["é".encode(), b""]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (2**63, "only int64"),
        (np.array([2**63], np.uint64), "only int64"),
        (1 / 3, "would round 0.3333333333333333 to 0.33333334;"),
        (np.array([0.5, 1700000000.5]), "would round 1700000000.5"),
        (1e-60, "would round"),
        (1e60, "beyond the range"),
        ([0.5, 2**24 + 1], "would round"),
        ([0.5, 2**60 + 1], "among floats"),
        ([[1], [2, 3]], "unequal length"),
        ([1, [2]], "unequal length"),
        ([1, "a"], "mix numbers and strings"),
        ([1, None], "not NoneType"),
        ([{"a": 1}], "not dict"),
        ({1: 2}, "key 1 is not a str"),
        ("\ud800", "lone surrogate"),
        ([np.empty((10**12, 0))], "array with no items"),
        (np.array([1j]), "dtype complex128"),
        (np.datetime64("2020"), "dtype datetime64"),
        ([np.timedelta64(1, "ns")], "dtype timedelta64"),
        (np.ma.array([1], mask=[True]), "type MaskedArray"),
    ],
    ids=ascii,
)
def test_what_an_example_cannot_hold_is_refused(out, value, reason):
    with pytest.raises(ValueError, match=rf"record 1, at record\['v'\]: .*{reason}"):
        sc.export([{"v": 0}, {"v": value}], out)


def test_two_fields_cannot_become_one_feature(out):
    with pytest.raises(ValueError, match=r"record\['a'\]\['b'\]: another field is also the feature 'a/b'"):
        sc.export([{"a/b": 1, "a": {"b": 2}}], out)


FEATURES = st.one_of(
    st.lists(st.integers(-(2**63), 2**63 - 1)).map(lambda values: ints(*values)),
    st.lists(st.floats(width=32, allow_nan=False)).map(lambda values: floats(*values)),
    st.lists(st.binary()),
)


@given(st.lists(st.dictionaries(st.text(), FEATURES).map(lambda found: dict(sorted(found.items()))), max_size=5))
def test_any_parsed_example_is_read_back_the_same(tmp_path_factory, records):
    assert_same(list(sc.sources.tfrecord(sc.export(records, tmp_path_factory.mktemp("out")))), records)
