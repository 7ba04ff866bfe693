"""The kernel's short cuts: rows that look alike, large values that are summed as they are copied, and chunks."""

import random

import numpy as np
import pytest

import shufcache as sc
from shufcache._writing import writer
from stress.forging import take_apart
from tests.records.codec.values import Sample, assert_round_trip, stored
from tests.support import assert_same


def noise(size, seed=0):
    return np.frombuffer(random.Random(seed).randbytes(size), np.uint8)


@pytest.mark.parametrize("odd_row", [0, 1, 39])
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (np.ones((2, 3)), np.ones((3, 2))),
        ((np.ones(2), np.ones(3)), (np.ones(3), np.ones(2))),
        ((noise(2000), noise(2001)), (noise(2001), noise(2000))),
        ((1, np.ones((0, 2))), (1, np.ones((0, 3)))),
    ],
    ids=["transposed", "sizes traded", "large sizes traded", "empty and last"],
)
def test_rows_of_one_size_but_other_shapes_are_not_taken_for_alike(usual, odd, odd_row):
    records = [odd if row == odd_row else usual for row in range(40)]
    data = stored(records)
    with pytest.raises(ValueError, match="shapes differ"):
        data.batch(40)[0]
    assert_same(data.padded_batch(40)[0], sc.from_sequence(records).padded_batch(40)[0])


def test_rows_of_one_size_but_other_layouts_are_not_taken_for_alike(tmp_path):
    first, second = [(1, 2), (3, 0.5)], [(4, 1.5), (5, 6)]  # each part numbers the two layouts its own way
    paths = [stored(records, tmp_path / name).info().path for name, records in (("a", first), ("b", second))]
    merged = sc.merge(paths, tmp_path / "merged").unshuffled()
    assert_same(merged.select([0, 2]).batch(2)[0], (np.array([1, 4]), np.array([2, 1.5])))
    assert_same(stored([(1,), (np.int64(2),), (3,)]).batch(3)[0], (np.array([1, 2, 3]),))


def test_values_of_every_size_around_the_strides_of_the_checksum_are_copied_whole():
    sizes = [size + step for size in (768, 1024, 1536, 2304, 3328, 3840, 70_000) for step in range(-9, 10)]
    records = [(noise(size, row), row, noise(size, ~row).tobytes()) for size in sizes for row in range(2)]
    assert_round_trip(records)
    for each in records, [record[:2] for record in records]:
        assert_same(list(stored(each).batch(2)), list(sc.from_sequence(each).batch(2)))


LARGE = {
    "arrays alone": lambda n: (n, noise(1030, n), np.int16(n), noise(1100, ~n), n / 2),
    "among other leaves": lambda n: ("before", noise(1030, n).tobytes(), [n, 300], noise(1100, n), "after"),
    "ragged": lambda n: (noise(1030 + 5 * n, n).reshape(5, -1), noise(1100 + n, n), n),
    "in classes": lambda n: (Sample(noise(1030, n)), {n}, noise(1100, ~n), {n}),
}


@pytest.mark.parametrize("row", [0, 2])
@pytest.mark.parametrize("shape", LARGE)
def test_a_flip_before_inside_or_after_a_large_value_is_seen_by_every_way_of_reading(shape, row, tmp_path):
    records = [LARGE[shape](number) for number in range(3)]
    stored(records, tmp_path).close()
    sizes = [len(body) + 4 for body in take_apart(tmp_path)[1]]
    start, size = sum(sizes[:row]), sizes[row]
    [file] = tmp_path.glob("*.flat")
    content = file.read_bytes()
    for at in sorted({*range(16), *range(1025, 1060), *range(size - 20, size), *range(0, size, 97)}):
        file.write_bytes(content[: start + at] + bytes([content[start + at] ^ 1 << at % 8]) + content[start + at + 1 :])
        with sc.load(tmp_path, return_shuffled=False) as data:
            assert data.verify() == [row]
            assert_same(data[1], records[1])
            for read in data, data.batch(3), data.padded_batch(3):
                with pytest.raises(sc.CorruptCacheError, match=f"Record {row} "):
                    list(read)


@pytest.mark.parametrize("chunk_bytes", [1, 200, 1 << 20])
def test_no_record_is_lost_or_repeated_where_a_chunk_ends_or_a_layout_begins(chunk_bytes, monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_BYTES", chunk_bytes)
    records = [{f"key {number // 7}": number} if number % 5 else number for number in range(300)]

    def kept(record):
        return not isinstance(record, int) or record % 3 == 0

    assert list(stored(sc.from_sequence(records).filter(kept))) == list(filter(kept, records))


def test_dtypes_that_take_turns_or_change_in_place_keep_their_own_tags():
    dtypes = ["<i4", ">i4", "U1", "U2", "M8[s]", "M8[ms]", "?", "f2", "O", "S1", "i4,i4"]
    assert_round_trip([np.ones(2, dtype) for dtype in dtypes * 3])

    def renamed():
        array = np.ones(1, [("a", "i4")])
        for name in "aabba":
            array.dtype.names = (name,)
            yield array

    assert [array.dtype.names[0] for array in stored(renamed)] == list("aabba")
