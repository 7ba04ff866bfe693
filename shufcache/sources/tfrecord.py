"""TFRecord files. A frame is a length, its checksum, a payload, and the payload's checksum."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from shufcache import arguments as check
from shufcache._native import NATIVE, kernel
from shufcache._native.types import MAX_RECORD_BYTES, masked_crc
from shufcache.pipeline.stream import Stream
from shufcache.sources import compression, example
from shufcache.sources.content import RESTORE, TOO_LARGE, Content
from shufcache.sources.paths import Patterns
from shufcache.sources.streaming import streamed

_HEADER_BYTES, _FRAME_BYTES = 12, 16


def tfrecord(patterns: Patterns | BinaryIO, parse: bool = True) -> Stream:
    """The records of some TFRecord files, plain, GZIP or ZLIB, with both checksums verified.

    Each tf.train.Example becomes a dict of int64 arrays, float32 arrays and lists of bytes, sorted by name.
    With `parse=False` a record is its bytes.

    >>> from io import BytesIO
    >>> file = bytes.fromhex("0e00000000000000c5e5693f0a0c0a0a0a017912051a030a010790277b1b")
    >>> list(tfrecord(BytesIO(file)))
    [{'y': array([7])}]
    """
    parse = check.flag("parse", parse)
    return streamed("tfrecord", "tfrecord", patterns, _examples if parse else _payloads, parse=parse)


def _examples(content: Content) -> Iterator[list[Any]]:
    number = 0
    for payloads in _payloads(content):
        records = list(map(example.parse, payloads))
        if None in records:
            good = records.index(None)
            yield records[:good]
            offset = content.offset - sum(_FRAME_BYTES + len(payload) for payload in payloads[good:])
            problem = "it is not a tf.train.Example. Read this file unparsed (parse=False) to get each record's bytes."
            raise content.error(f"record {number + good} ({content.at(offset)})", problem)
        number += len(records)
        yield records


def _payloads(content: Content) -> Iterator[list[bytes]]:
    content.compression_of = _compression_of
    number = 0
    while ahead := content.peek():
        payloads, size = kernel.unframe(ahead) if NATIVE else ([], 0)
        content.take(size)
        payloads = payloads or [_carefully(content, number)]
        number += len(payloads)
        yield payloads


def _is_header(data: bytes) -> bool:
    return masked_crc(data[:8]) == data[8:_HEADER_BYTES]


def _compression_of(head: bytes) -> str | None:
    """The header goes first, since a length may spell any compression's first bytes."""
    if _is_header(head):
        return None
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return compression.by_content(head) or ("zlib" if is_zlib else None)


def _carefully(content: Content, number: int) -> bytes:
    """A record that the kernel stopped at: one that runs on into the next piece, or one that cannot be read."""
    start = content.offset
    header = content.read(_HEADER_BYTES)
    size = int.from_bytes(header[:8], "little")
    if len(header) < _HEADER_BYTES:
        problem = f"the file is cut short. {RESTORE}"
    elif not _is_header(header):
        problem = f"its length fails its checksum. {RESTORE}" if number else "it is not a TFRecord file, or is damaged."
    elif size > MAX_RECORD_BYTES:
        problem = f"it claims {size:,} bytes, {TOO_LARGE}. {RESTORE}"
    elif masked_crc(payload := content.read(size)) == content.read(4):
        return payload
    elif content.offset < start + _FRAME_BYTES + size:
        problem = f"the file is cut short. {RESTORE}"
    else:
        problem = f"its data fails its checksum. {RESTORE}"
    raise content.error(f"record {number} ({content.at(start)})", problem)
