"""Compression of single bodies. In a compressed part, each starts with a byte that says how it is stored."""

from collections.abc import Iterable

import zstandard

from shufcache._native.types import MAX_RECORD_BYTES

RAW, ZSTD = b"\0", b"\1"
_BEST_RATIO = 1 << 15  # a zstd block of 4 bytes stands for 128 KiB at most


def compress(bodies: Iterable[bytes]) -> tuple[bytes, ...]:
    squeeze = zstandard.ZstdCompressor(level=3).compress
    return tuple(ZSTD + small if len(small := squeeze(body)) < len(body) else RAW + body for body in bodies)


def expand(stored: Iterable[memoryview]) -> list[bytes | memoryview | None]:
    """The original of each checked body, or None where it has none."""
    decompressor = zstandard.ZstdDecompressor()
    return [_expand(decompressor, body[:1], body[1:]) for body in stored]


def _expand(decompressor: zstandard.ZstdDecompressor, how: memoryview, data: memoryview) -> bytes | memoryview | None:
    if how == RAW:
        return data
    try:
        if how == ZSTD and 0 < zstandard.frame_content_size(data) <= min(MAX_RECORD_BYTES, _BEST_RATIO * len(data)):
            return decompressor.decompress(data, allow_extra_data=False)
    except zstandard.ZstdError:
        pass
    return None
