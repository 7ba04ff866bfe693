"""Fuzzes the readers of users' files. A changed file gives an error that names it, or what another reader gives."""

import io
import random
import tarfile
from unittest import mock

import numpy as np

from shufcache import sources
from shufcache.sources import _compression, _example, _text
from stress import samples
from stress.trial import Child, Tally, expect, limit_memory

_TELLING = [0, 1, 8, 10, 13, 18, 26, 48, 55, 127, 128, 255]  # tags, line ends, octal digits and the edges of a varint


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        byte = bytes([rng.choice([rng.randrange(256), rng.choice(_TELLING)])])
        start, stop, new = rng.choice(
            [(at, at + 1, byte)] * 4
            + [
                (at, at, byte * rng.randint(1, 11)),
                (at, at + 1, b""),
                (at, len(data), b""),
                (at, at, data[other:][:20]),
            ]
        )
        data[start:stop] = new
    return bytes(data)


def outcome(source, data, **options):
    """The records that come, and whether an error follows them."""
    records = []
    try:
        records.extend(source(io.BytesIO(data), **options))
    except ValueError as error:
        expect(str(error).startswith("Cannot read '<file>', at ") and str(error).isprintable(), repr(error))
        return records, True
    return records, False


def frames(rng):
    payloads = [rng.randbytes(rng.choice([0, 3, 40, 900])) for _ in range(rng.randint(1, 5))]
    method = rng.choice(["plain"] * 5 + list(samples.TFRECORD_COMPRESSORS))
    data = mutated(rng, samples.TFRECORD_COMPRESSORS[method](samples.tfrecords(payloads)))
    records, refused = outcome(sources.tfrecord, data, parse=False)
    expect(set(records) <= set(payloads), "a payload was changed")
    expect(refused or samples.tfrecords(records) == data or records == payloads, "a record was lost")
    return refused


def _comparable(record):
    return record and [
        (name, v if isinstance(v, list) else (v.dtype, v.astype(str).tolist())) for name, v in record.items()
    ]


def examples(rng):
    def values(count):
        ints = np.array([rng.getrandbits(rng.choice([3, 20, 64])) for _ in range(count)], np.uint64).view(np.int64)
        return rng.choice([ints, ints.astype(np.float32), [rng.randbytes(2) for _ in range(count)]])

    features = {name: values(rng.randint(0, 3)) for name in rng.sample(["", "a", "ab", "b", "é"], rng.randint(1, 3))}
    payload = mutated(rng, samples.example(features))
    expected = _example.parse(payload)  # protobuf's own reading
    records, refused = outcome(sources.tfrecord, samples.tfrecords([payload]))
    expect(
        list(map(_comparable, records)) == [_comparable(expected)] * (not refused), f"protobuf differs on {payload!r}"
    )
    return refused


def lines(rng):
    encoding = rng.choice(["utf-8", "utf-8", "utf-16", "cp1252", "shift_jis"])
    written = "".join(rng.choices(["abc", "1", "\n", "\r", "\r\n", "é", "漢", "😀", "\ufeff"], k=12))
    data = mutated(rng, written.encode(encoding, "replace"))
    records, refused = outcome(sources.text_lines, data, encoding=encoding)
    try:
        decoded = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeError:
        expect(refused, f"{data!r} is not {encoding}")
        return True
    expected = [line.removesuffix("\n") for line in io.StringIO(decoded.removeprefix("\ufeff"))]
    expect("\0" in decoded[:2] or _compression.by_content(data) if refused else records == expected, repr(data))
    return refused


def compressed(rng):
    method = rng.choice([name for name in samples.COMPRESSORS if name != "plain"])
    first, second = (samples.COMPRESSORS[method](b"%d\n" % n * 30) for n in range(2))
    data = first + mutated(rng, second)
    records, refused = outcome(sources.jsonl, data)
    expect(refused or records == [0] * 30 + [1] * 30 or data.rstrip(b"\0") == first.rstrip(b"\0"), repr(data))
    return refused


def archives(rng):
    """Changes a header or an extended one. Mostly the checksum is then mended, to reach what lies behind it."""
    members = [(f"{key}.{end}", rng.randbytes(rng.choice([0, 9]))) for key in ("a", "é" * 60, "b") for end in "xy"]
    data = bytearray(samples.archive(members, rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])))
    start = 512 * rng.randrange(len(data.rstrip(b"\0")) // 512 + 1)
    at = start + rng.choice([0, 124, 145, 148, 257, 345])
    is_header = data[start + 257 : start + 262] == b"ustar"
    data[at : at + 12] = mutated(rng, data[at : at + 12]).ljust(12, b"\0")[:12]
    if is_header and rng.random() < 0.8:
        data[start + 156] = rng.choice([data[start + 156], *b"0125xgLKS"])
        data[start + 148 : start + 156] = b" " * 8
        data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
    records, refused = outcome(sources.tar, bytes(data))
    if not refused:
        with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as theirs:
            known = {(each.name.lower(), theirs.extractfile(each).read()) for each in theirs if each.isreg()}
        found = {(f"{r['__key__']}.{end}".lower(), r[end]) for r in records for end in r if end != "__key__"}
        expect(found <= known, "tarfile differs")
    return refused


def _cases(cases, seed):
    _example.example_class()
    limit_memory()
    tally = Tally()
    for case in range(cases):
        rng, parser = random.Random(f"{seed} {case}"), (frames, examples, lines, compressed, archives)[case % 5]
        with (
            tally.case(f"{parser.__name__}, seed {seed}, case {case}"),
            mock.patch.object(_compression, "PIECE_BYTES", rng.choice([61, 1 << 20])),
            mock.patch.object(_text, "_RUN_BYTES", rng.choice([8, 1 << 16])),
        ):
            tally[f"{parser.__name__} {'refused' if parser(rng) else 'read'}"] += 1
    return tally.counts()


def run(cases, seed):
    return Child(_cases, cases, seed).wait()
