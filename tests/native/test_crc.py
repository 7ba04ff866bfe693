"""Each of the kernel's ways to a CRC32C gives what google-crc32c does."""

import random

import google_crc32c
import pytest

pytestmark = pytest.mark.parametrize("portable", [False, True], ids=["chosen for this processor", "portable"])


def test_the_check_value_of_crc32c(kernel, portable):
    assert kernel.crc32c(0, b"123456789", portable) == 0xE3069283


def test_every_short_length_and_some_long_ones_from_any_start(kernel, portable):
    rng = random.Random(0)
    for size in [*range(4200), *(rng.randrange(1 << 18) for _ in range(30))]:
        start, data = rng.getrandbits(32), rng.randbytes(size)
        assert kernel.crc32c(start, data, portable) == google_crc32c.extend(start, data), size


@pytest.mark.parametrize("start", [0, 2**32 - 1])
@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_runs_of_one_byte(kernel, portable, start, byte):
    assert kernel.crc32c(start, byte * 10_001, portable) == google_crc32c.extend(start, byte * 10_001)
