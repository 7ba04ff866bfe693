"""docs/internals/format.md against real files. Caches outlive releases, so these bytes may not change in format 1."""

import base64
import datetime as dt
import decimal
import json
import pathlib
import re
import secrets
import struct
import uuid
import zoneinfo

import msgpack
import numpy as np
import pytest
import zstandard

import shufcache as sc
from stress.forging import blob, forge, take_apart
from tests.records.codec.values import Colour, Pair, Sample, stored
from tests.support import assert_same
from tests.test_docs import ROOT, blocks

PAGE = ROOT / "docs" / "internals" / "format.md"
RECORDS = [{"x": np.uint8([1, 2]), "name": "a"}, {"x": np.uint8([3]), "name": None}]


@pytest.fixture
def example():
    [manifest] = blocks(PAGE, "json")
    return manifest.code, *(bytes.fromhex(re.sub("#.*", "", block.code)) for block in blocks(PAGE, "hex"))


def test_the_example_is_what_is_written(example, tmp_path, monkeypatch):
    text, layout, data, index = example
    shown = json.loads(text)
    monkeypatch.setattr(secrets, "randbits", lambda bits: shown["parts"][0]["salt"])
    stored(RECORDS, tmp_path)
    real = json.loads((tmp_path / "manifest.json").read_bytes())
    name = f"part-{real['parts'][0]['id']}"
    assert (tmp_path / f"{name}.flat").read_bytes() == data
    assert (tmp_path / f"{name}.index").read_bytes() == index
    assert [base64.b64decode(each) for each in real["layouts"][0]] == [layout, layout[:-1] + b"n"]
    for manifest in shown, real:
        del manifest["build"], manifest["checksum"], manifest["parts"][0]["id"], manifest["origin"]["code"]
    assert real == shown


def test_the_example_is_a_cache(example, tmp_path):
    text, _, data, index = example
    (tmp_path / "manifest.json").write_text(text)
    (tmp_path / "part-234d01ab4984959a.flat").write_bytes(data)
    (tmp_path / "part-234d01ab4984959a.index").write_bytes(index)
    assert_same(list(sc.load(tmp_path, return_shuffled=False)), RECORDS)


def test_frames_of_one_size_need_no_index(tmp_path):
    stored([True, False], tmp_path)
    assert take_apart(tmp_path) == ([b"b"], [b"\1\1", b"\1\0"])
    assert list(tmp_path.glob("*.index")) == []


def test_a_compressed_part_marks_each_body(backend, tmp_path):
    stored([b"a", b"a" * 100], tmp_path, backend=backend, compression="zstd")
    _, (short, long) = take_apart(tmp_path)
    assert short == b"\0\1\1a"
    assert (long[0], zstandard.decompress(long[1:])) == (1, b"\1\x64" + b"a" * 100)


def packed(description):
    return blob(msgpack.packb(description))


def wrapped(kind, count, parts, *rest):
    return b"w" + packed([kind, *rest]) + bytes([count]) + parts


def ints(*values):
    return struct.pack(f"<{len(values)}q", *values)


HERE = Sample.__module__
SPECIFIED = [
    (-2, b"i", ints(-2)),
    (0.5, b"f", bytes(6) + b"\xe0\x3f"),
    ("é\ud800", b"s", b"\5\xc3\xa9\xed\xa0\x80"),
    (b"a" * 300, b"y", b"\xac\2" + b"a" * 300),
    ([], b"I", b"\0\1"),
    ([-1, 128], b"I", b"\2\2\xff\xff\x80\0"),
    ([True, False], b"Lb", b"\2\1\0"),
    ([None, None], b"l\2nn", b"\2"),
    (["a", True], b"l\2sb", b"\2\1a\1"),
    ((None, True), b"t\2nb", b"\1"),
    (np.int16(1), b"g" + packed("<i2"), b"\1\0"),
    (np.array([[1, 2], [3, 4]], ">u2").T, b"a" + packed(">u2") + b"\2", b"\2\2\0\1\0\3\0\2\0\4"),
    (
        np.ones((), [("a", "u1", 2)]),
        b"a" + packed(["struct", [["a", ["subarray", "|u1", [2]], 0]], 2, False]) + b"\0",
        b"\1\1",
    ),
    (2**63, wrapped("int", 1, b"y"), blob(bytes(7) + b"\x80\0")),
    (1j, wrapped("complex", 2, b"ff"), struct.pack("<dd", 0, 1)),
    ({5: "a"}, wrapped("dict", 2, b"ILs"), b"\1\1\5\1\1a"),
    ({5}, wrapped("set", 1, b"I"), b"\1\1\5"),
    (decimal.Decimal("1.0"), wrapped("Decimal", 1, b"s"), b"\0031.0"),
    (uuid.UUID(int=1), wrapped("UUID", 1, b"y"), blob(bytes(15) + b"\1")),
    (pathlib.Path("a", "b"), wrapped("Path", 1, b"s"), b"\3a/b"),
    (dt.datetime(1, 1, 2, 3, 4, 5, 6), wrapped("datetime", 7, b"iiiiini"), ints(2, 3, 4, 5, 6, 0)),
    (dt.UTC, wrapped("timezone", 2, wrapped("timedelta", 3, b"iii") + b"s"), ints(0, 0, 0) + b"\3UTC"),
    (zoneinfo.ZoneInfo("UTC"), wrapped("ZoneInfo", 1, b"s"), b"\3UTC"),
    (Pair(True, None), wrapped("namedtuple", 2, b"bn", HERE, "Pair", ["left", "right"], []), b"\1"),
    (Sample(True), wrapped("dataclass", 2, b"bn", HERE, "Sample", ["x", "y"], []), b"\1"),
    (Colour.RED, wrapped("enum", 1, b"s", HERE, "Colour"), b"\3RED"),
    (np.array(["a"], object), wrapped("objects", 2, b"ILs"), b"\1\1\1\1\1a"),
]


@pytest.mark.parametrize(("value", "layout", "values"), SPECIFIED, ids=[type(row[0]).__name__ for row in SPECIFIED])
def test_a_value_is_written_and_read_as_specified(value, layout, values, tmp_path):
    with stored([value]) as data:
        assert take_apart(data.info().path) == ([layout], [b"\1" + values])
    forge(tmp_path, [layout], [b"\1" + values, b"\0" + blob(layout) + values])
    assert_same(list(sc.load(tmp_path)), [value, value])
