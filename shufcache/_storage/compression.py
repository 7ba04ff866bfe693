"""Compression of single bodies. In a compressed part, each starts with a byte that says how it is stored."""

from collections.abc import Iterable, Iterator

import zstandard

from shufcache._native.types import MAX_RECORD_BYTES

RAW, ZSTD = b"\0", b"\1"
_BEST_RATIO = 1 << 15  # a zstd block of 4 bytes stands for 128 KiB at most


def compress(bodies: Iterable[bytes]) -> tuple[bytes, ...]:
    squeeze = zstandard.ZstdCompressor(level=3).compress
    return tuple(ZSTD + small if len(small := squeeze(body)) < len(body) else RAW + body for body in bodies)


def expand(stored: Iterable[memoryview], limit: int) -> Iterator[list[bytes | memoryview | None]]:
    """The original of each checked body, or None where it has none, in at least one list of about `limit` bytes."""
    decompressor, size = zstandard.ZstdDecompressor(), 0
    bodies: list[bytes | memoryview | None] = []
    for body in stored:
        if size > limit:
            yield bodies
            bodies, size = [], 0
        bodies.append(original := _expand(decompressor, body[:1], body[1:]))
        size += len(original) if original else 0
    yield bodies


def _expand(decompressor: zstandard.ZstdDecompressor, how: memoryview, data: memoryview) -> bytes | memoryview | None:
    if how == RAW:
        return data
    try:
        if how == ZSTD and 0 < zstandard.frame_content_size(data) <= min(MAX_RECORD_BYTES, _BEST_RATIO * len(data)):
            return decompressor.decompress(data, allow_extra_data=False)
    except zstandard.ZstdError:
        pass
    return None
