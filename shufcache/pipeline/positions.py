"""Arithmetic on positions that refuses to pass 64 bits, where NumPy's would wrap around to other records."""

import math

from shufcache.pipeline.ops import Length, Numbers

LIMIT = (1 << 63) - 1  # the most that len() can give


def spaced(positions: Numbers, step: int, start: int = 0) -> Numbers:
    """`positions * step + start`, for an int or an array."""
    highest = (positions if isinstance(positions, int) else int(positions.max(initial=0))) * step + start
    if highest >= LIMIT:
        raise ValueError(
            f"This pipeline reaches position {highest:,} of one of its steps, and positions end below 2**63. "
            "Give smaller numbers to skip(), shard(), window() or batch()."
        )
    return positions * step + start


def countable(length: Length, operation: str) -> Length:
    if length is not None and LIMIT < length < math.inf:
        raise ValueError(
            f"{operation}() would give {length:,} elements, and a Dataset holds fewer than 2**63. "
            "For data without an end, use repeat() with no count."
        )
    return length
