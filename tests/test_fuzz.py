"""A seeded share of the fuzzer, and a small case for each way in which a file with valid checksums can be wrong."""

import json
import struct

import msgpack
import pytest
import zstandard

import shufcache as sc
from stress import fuzz
from stress.forging import blob, forge, sign, varint

HUGE = varint(2**62)


def tag(*description):
    return blob(msgpack.packb(description))


def array(description, rank=1):
    return b"a" + blob(msgpack.packb(description)) + varint(rank)


def ints(*values):
    return varint(len(values)) + b"\x08" + struct.pack(f"<{len(values)}q", *values)


def assert_refused(path, error=sc.CorruptCacheError):
    for read in (
        (lambda data: data[0]),
        list,
        (lambda data: list(data.batch(2))),
        (lambda data: data.padded_batch(2)[0]),
    ):
        with pytest.raises(error):
            read(sc.load(path))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_fuzzer_finds_nothing():
    counts = fuzz.run(600, seed=0)
    assert counts.pop("violations") == 0
    assert counts["read"] + counts["refused"] == 600
    assert len(counts) == 8 and min(counts.values()) > 20


def test_a_forged_cache_that_is_sound_is_read(tmp_path):
    """So the cases below are refused for what they hold, and not for how they were written."""
    forge(tmp_path, [b"t\2I" + array("|u1")], [b"\1" + ints(5) + b"\1\6", b"\0" + blob(b"s") + blob(b"a")])
    (numbers, small), text = sc.load(tmp_path, return_shuffled=False)
    assert (numbers, small.tolist(), text) == ([5], [6], "a")


MALFORMED = {
    "an empty layout": (b"", b""),
    "an unknown code": (b"?", b""),
    "bytes after the layout": (b"nn", b""),
    "a layout nested without end": (b"t\1" * 5000 + b"n", b""),
    "more members than the layout has": (b"t" + HUGE + b"n", b""),
    "a key that is not UTF-8": (b"d\1\1\xffn", b""),
    "a key that comes twice": (b"d\2\1ab\1ab", b"\0\1"),
    "a long sequence of nothing": (b"Ln", HUGE),
    "a sequence longer than its body": (b"Lb", HUGE + b"\1"),
    "a list of another length than its layout": (b"l\1b", b"\2\1"),
    "a cut number": (b"i", bytes(7)),
    "bytes after the value": (b"i", bytes(9)),
    "a varint without end": (b"y", b"\x80" * 20),
    "bytes longer than their body": (b"y", HUGE),
    "text that is not UTF-8": (b"s", b"\1\xff"),
    "ints of width 3": (b"I", b"\1\3abc"),
    "ints of width 0": (b"I", varint(2**30) + b"\0"),
    "ints whose size overflows": (b"I", varint(2**61) + b"\x08"),
    "a shape whose size overflows": (array("|u1", 2), varint(2**32) * 2),
    "an empty shape that NumPy cannot make": (array("<f8", 3), b"\0" + HUGE * 2),
    "65 axes": (array("|u1", 65), b"\1" * 66),
    "an array of pointers": (array("|O"), b"\1" + b"A" * 8),
    "a field of pointers": (array(["struct", [["a", "|O", 0]], 8, False]), b"\1" + b"A" * 8),
    "a field outside its item": (array(["struct", [["a", "<i8", 1 << 20]], 8, False]), b"\1" + b"A" * 8),
    "a time unit of zero": (array("<M8[0s]"), b"\0"),
    "items without bytes": (array("|V0"), HUGE),
    "a tag that is not msgpack": (b"w\1\xc1\0", b""),
    "an unknown tag": (b"w" + tag("eval") + b"\1s", blob(b"1")),
    "a number for a bytearray": (b"w" + tag("bytearray") + b"\1i", struct.pack("<q", 2**40)),
    "a list for a dict's key": (b"w" + tag("dict") + b"\2LII", b"\1" + ints(1) + ints(2)),
    "a key of any type that comes twice": (b"w" + tag("dict") + b"\2II", ints(1, 1) + ints(2, 3)),
    "too few objects for their shape": (b"w" + tag("objects") + b"\2II", ints(2**40) + ints(1)),
    "too many hollow items": (b"w" + tag("hollow", "<U0") + b"\1I", ints(2**40)),
    "a day out of range": (b"w" + tag("date") + b"\1i", bytes(8)),
    "a time zone that is a path": (b"w" + tag("ZoneInfo") + b"\1s", blob(b"../zone")),
    "an image larger than its pixels": (
        b"w" + tag("image") + b"\7siiysyd\0",
        b"\1L" + b"\0\0\1\0\0\0\0\0" * 2 + bytes(3),
    ),
    "fewer values than fields": (b"w" + tag("dataclass", "m", "C", ["a", "b"], []) + b"\1n", b""),
}


@pytest.mark.parametrize("inline", [False, True], ids=["in the table", "in the body"])
@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_record_is_refused(case, inline, tmp_path):
    layout, values = MALFORMED[case]
    forge(tmp_path, [b"n" if inline else layout], [(b"\0" + blob(layout) if inline else b"\1") + values])
    assert_refused(tmp_path)


@pytest.mark.parametrize("body", [b"", b"\2", HUGE, b"\0", b"\0\5n"])
def test_a_body_without_a_layout_is_refused(body, tmp_path):
    forge(tmp_path, [b"n"], [body])
    assert_refused(tmp_path)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\2\1",
        b"\1junk",
        b"\1" + zstandard.compress(b"\1")[:-1],
        b"\1" + zstandard.compress(b"\1") + b"\0",
        b"\1\x28\xb5\x2f\xfd\xa0" + struct.pack("<I", 2**31 - 1) + b"\x09\0\0\1",
    ],
    ids=["empty", "an unknown method", "not zstd", "cut", "bytes after the frame", "a false size"],
)
def test_a_malformed_compressed_body_is_refused(body, tmp_path):
    forge(tmp_path, [b"n"], [body], "zstd")
    assert_refused(tmp_path)


@pytest.mark.parametrize(("module", "name"), [("os", "system"), ("subprocess", "Popen"), ("this", "s")])
def test_a_file_cannot_name_code_to_run(module, name, tmp_path):
    for description in ("dataclass", module, name, ["x"], []), ("enum", module, name), ("registered", name):
        forge(tmp_path, [b"w" + tag(*description) + b"\1s"], [b"\1" + blob(b"true")])
        assert_refused(tmp_path, sc.UnsupportedTypeError)


@pytest.mark.parametrize(
    "change",
    [
        {"id": "../../elsewhere"},
        {"backend": "index"},
        {"compression": "gzip"},
        {"salt": 2**32},
        {"count": 2},
        {"count": True},
        {"size": -1},
        {"stride": 3},
        {"layouts": 1},
    ],
    ids=json.dumps,
)
def test_a_malformed_part_is_refused_at_open(change, tmp_path):
    document = forge(tmp_path, [b"n"], [b"\1"])
    sign(tmp_path / "manifest.json", document | {"parts": [document["parts"][0] | change]})
    with pytest.raises(sc.CorruptCacheError, match="not a valid manifest"):
        sc.load(tmp_path)


@pytest.mark.parametrize(
    "change",
    [{"mark": "a"}, {"mark": -1}, {"mark": []}, {"mark": [[0.5], 0]}, {"mark": 4}, {"open": 1}, {"parts": []}],
    ids=json.dumps,
)
def test_a_malformed_checkpoint_is_not_continued(change, tmp_path):
    records = [1, 2, object()]
    with pytest.raises(sc.UnsupportedTypeError):
        sc.cache(records, tmp_path).adapt()
    checkpoint = tmp_path / "shufcache.checkpoint"
    document = json.loads(checkpoint.read_bytes())
    changed = change | {"count": 0} if "parts" in change else {"progress": document["progress"] | change}
    sign(checkpoint, document | changed)
    assert list(sc.cache([4, 5, 6], tmp_path, return_shuffled=False).adapt()) == [4, 5, 6]
