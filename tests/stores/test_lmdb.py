"""An LMDB part is an ordinary LMDB file."""

import random

import lmdb
import pytest

import shufcache as sc


def opened(path):
    [file] = path.glob("*.lmdb")
    return lmdb.open(str(file), subdir=False, readonly=True, lock=False)


@pytest.mark.parametrize(("count", "size"), [(1, 10), (30_000, 40), (300, 2100), (30, 700_000)])
def test_the_lmdb_package_opens_and_counts_what_was_written(tmp_path, compression, count, size):
    """The cases give a lone leaf, a tree of three levels, overflow pages, and more than LMDB's default map size."""
    rng = random.Random(0)
    records = [rng.randbytes(size) for _ in range(count)]
    data = sc.cache(records, tmp_path, backend="lmdb", compression=compression).adapt()
    with opened(tmp_path) as environment, environment.begin() as transaction:
        assert environment.stat()["entries"] == count
        keys, values = zip(*transaction.cursor(), strict=True)
        assert list(data.unshuffled()) == records  # while the package has the file open
    assert list(keys) == [number.to_bytes(8, "big") for number in range(count)]
    assert all(record in value for record, value in zip(records, values, strict=True))


def test_a_finished_lmdb_cache_keeps_no_flat_part(tmp_path):
    sc.cache(range(10), tmp_path, backend="lmdb").adapt()
    assert sorted(file.suffix for file in tmp_path.glob("part-*")) == [".index", ".lmdb"]
