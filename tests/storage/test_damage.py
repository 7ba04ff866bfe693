"""Damage gives the right record or CorruptCacheError, and nothing else."""

import os
import random
import shutil

import numpy as np
import pytest

import shufcache as sc
from shufcache._storage.local import LocalStore

# They do not compress, so each can be found in its file. Their sizes differ, so every part has an index.
RECORDS = [random.Random(n).randbytes(200 + n) for n in range(60)]


def data_file(path):
    [file] = (file for file in path.glob("part-*") if file.suffix != ".index")
    return file


def flip(path, record):
    file = next(file for file in path.glob("part-*") if record in file.read_bytes())
    content = bytearray(file.read_bytes())
    content[content.rindex(record) + 9] ^= 4
    file.write_bytes(content)
    return file


def unreadable(data, records=RECORDS):
    """The numbers of the records that raise. All the others must be right."""
    lost, in_order = [], data.unshuffled()
    for number, record in enumerate(records):
        try:
            assert in_order[number] == record
        except sc.CorruptCacheError:
            lost.append(number)
    return lost


READS = {
    "by position": lambda data: data.unshuffled()[17],
    "one by one": list,
    "in batches": lambda data: list(data.batch(8)),
    "in padded batches": lambda data: list(data.padded_batch(8)),
    "through prefetch": lambda data: list(data.map(len).prefetch()),
}


def test_a_flipped_bit_raises_with_the_file_and_the_record_however_it_is_read(store):
    path = store(RECORDS)
    file = flip(path, RECORDS[17])
    for read in READS.values():
        with pytest.raises(sc.CorruptCacheError, match=rf"Record 17 in .*{file.name}"):
            read(sc.load(path))


def test_verify_lists_the_damaged_records_and_the_rest_can_be_read(store):
    path = store(RECORDS)
    for number in 0, 17, 59:
        flip(path, RECORDS[number])
    data = sc.load(path)
    assert data.verify() == unreadable(data) == [0, 17, 59]
    rest = [number for number in range(60) if number not in (0, 17, 59)]
    assert sorted(data.select(rest), key=len) == [RECORDS[number] for number in rest]


def test_damage_in_a_later_part_is_given_by_its_number_in_the_whole_cache(store, tmp_path):
    sc.merge([store(RECORDS[:20], "a"), store(RECORDS[20:], "b")], tmp_path / "both")
    file = flip(tmp_path / "both", RECORDS[25])
    data = sc.load(tmp_path / "both")
    assert data.verify() == [25]
    with pytest.raises(sc.CorruptCacheError, match=rf"Record 25 in .*{file.name}"):
        list(data)


def test_index_entries_that_change_places_never_serve_each_others_records(store):
    path = store(RECORDS)
    [index] = path.glob("*.index")
    entries = index.read_bytes()
    size = len(entries) // len(RECORDS)
    index.write_bytes(entries[size : 2 * size] + entries[:size] + entries[2 * size :])
    assert unreadable(sc.load(path)) == sc.load(path).verify() == [0, 1]


@pytest.mark.parametrize("byte", [b"\0", b"\x7f", b"\xff"], ids=bytes.hex)
@pytest.mark.parametrize("kind", ["index", "data"])
def test_a_file_overwritten_with_one_byte_loses_every_record(store, kind, byte):
    path = store(RECORDS)
    file = data_file(path) if kind == "data" else next(path.glob("*.index"))
    file.write_bytes(byte * file.stat().st_size)
    assert unreadable(sc.load(path)) == sc.load(path).verify() == list(range(60))


def test_a_file_from_another_cache_is_not_served(store):
    ours, theirs = store(RECORDS, "ours"), store([record[::-1] for record in RECORDS], "theirs")
    shutil.copy(data_file(theirs), data_file(ours))
    assert unreadable(sc.load(ours)) == list(range(60))


@pytest.mark.parametrize("harm", ["cut", "emptied", "removed"])
@pytest.mark.parametrize("kind", ["index", "data"])
def test_a_cut_or_missing_file_opens_lists_its_losses_and_is_rebuilt_only_by_force(store, kind, harm):
    path = store(RECORDS)
    file = data_file(path) if kind == "data" else next(path.glob("*.index"))
    if harm == "removed":
        file.unlink()
    else:
        os.truncate(file, file.stat().st_size // 2 + 1 if harm == "cut" else 0)
    data = sc.load(path)
    lost = data.verify()
    assert (len(data), data.adapted, unreadable(data)) == (60, False, lost)
    assert 0 < len(lost) < 60 if harm == "cut" else len(lost) == 60
    for attempt in (lambda: list(data)), data.adapt, sc.cache(RECORDS, path).adapt:
        with pytest.raises(sc.CorruptCacheError, match=file.name):
            attempt()
    assert list(sc.cache(RECORDS, path).adapt(force=True).unshuffled()) == RECORDS


def test_verify_sees_a_file_that_was_cut_after_the_cache_was_opened(store):
    path = store(RECORDS)
    data = sc.load(path)
    os.truncate(data_file(path), 0)
    assert data.verify() == list(range(60))


def change_entry(path, number, **fields):
    [file] = path.glob("*.index")
    entries = np.fromfile(file, [("offset", "<u8"), ("size", "<u4")])
    for name, value in fields.items():
        entries[name][number] = value(entries)
    entries.tofile(file)


def test_a_damaged_size_does_not_have_the_planner_read_the_rest_of_the_part(store, cold, monkeypatch):
    path = store([random.Random(n).randbytes(1000 + n) for n in range(3000)])
    change_entry(path, 17, size=lambda entries: 4_000_000)
    sizes, read = [], LocalStore.read
    monkeypatch.setattr(
        LocalStore, "read", lambda s, reads, *rest: sizes.extend(reads.moves[:, 1]) or read(s, reads, *rest)
    )
    with pytest.raises(sc.CorruptCacheError, match="Record 17 "):
        list(sc.load(path))
    assert 1000 < max(sizes) < 5000


@pytest.mark.parametrize("large", [0, 17, 58, 59])
def test_a_large_record_is_read_though_the_next_entry_points_into_it(store, cold, large):
    records = [*RECORDS[:large], random.Random(0).randbytes(2_000_000), *RECORDS[large + 1 :]]
    path, after = store(records), (large + 1) % 60
    change_entry(path, after, offset=lambda entries: entries["offset"][large] + 8)
    rest = [number for number in range(60) if number != after]
    assert list(sc.load(path).unshuffled().select(rest)) == [records[number] for number in rest]
