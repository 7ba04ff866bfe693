"""merge() and copy_to()."""

import errno
import os
import shutil
from dataclasses import make_dataclass

import numpy as np
import pytest

import shufcache as sc
from tests.processes import run, snapshot
from tests.support import assert_same
from tests.writing.sources import leftovers, stored


@pytest.fixture
def make(tmp_path):
    def make(name, records, **options):
        return sc.cache(records, tmp_path / name, **options).adapt().info().path

    return make


def damage(path):
    [file] = path.glob("*.flat")
    content = file.read_bytes()
    file.unlink()  # the file may be linked from another cache
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_merge_joins_caches_of_any_layout_back_end_and_compression(make, path):
    rows = [{"x": np.full(2, n)} for n in range(30)]
    inputs = [
        make("a", rows[:10]),
        make("b", []),
        make("c", ["text", *rows[10:20]], backend="lmdb"),
        make("d", [None, 1.5, *rows[20:]], compression="zstd"),
    ]
    data = sc.merge(inputs, path)
    records = [*rows[:10], "text", *rows[10:20], None, 1.5, *rows[20:]]
    assert_same(list(data), list(sc.from_sequence(records).shuffle()))
    [batch] = data.where(lambda record: isinstance(record, dict)).unshuffled().batch(30)
    assert_same(batch, {"x": np.stack([row["x"] for row in rows])})
    assert (data.info().backend, data.info().compression) == ("mixed", "mixed")


def test_merge_links_the_files_and_outlives_its_inputs(make, path):
    inputs = [make("a", [1]), make("b", [2])]
    sc.merge(inputs, path)
    assert [file.stat().st_nlink for file in path.glob("part-*")] == [2, 2]
    sc.cache([3], inputs[0]).adapt(force=True)
    shutil.rmtree(inputs[1])
    assert stored(path) == [1, 2]


def test_merge_copies_where_it_cannot_link(make, path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    sc.merge([make("a", ["a", "bb"]), make("b", [2], backend="lmdb")], path)
    assert stored(path) == ["a", "bb", 2]


def test_merge_info_verify_and_copy_need_none_of_the_records_classes(make, path):
    source = make("a", [make_dataclass("OnlyHere", ["x"])(1)])
    code = """
        data = sc.merge([sys.argv[1]] * 2, sys.argv[2]).copy_to(sys.argv[2] + "-copy")
        print(json.dumps([data.info().count, data.verify()]))
    """
    assert run(code, source, path) == [2, []]


def test_merging_again_does_nothing_until_an_input_is_rebuilt(make, path, said):
    inputs = [make("a", [1]), make("b", [2])]
    sc.merge(inputs, path)
    before = snapshot(path)
    sc.merge(inputs, path)
    assert snapshot(path) == before
    sc.merge(inputs, path, force=True)
    assert snapshot(path) != before
    make("a", [3], key="new")
    assert list(sc.merge(inputs, path).unshuffled()) == [3, 2]
    assert "Replacing" in said()
    assert leftovers(path) == set()


@pytest.mark.parametrize("force", [False, True])
def test_a_cache_grows_in_place_and_appending_the_same_cache_again_does_nothing(make, force):
    path, b, c = make("a", [1], key="k"), make("b", [2]), make("c", [3])
    reader = sc.load(path)
    for inputs in [path, b, b], [path, b], [path, b, c], [path, c]:
        sc.merge(inputs, path, force=force)
    assert (stored(path), list(reader)) == ([1, 2, 3], [1])
    assert len(sc.cache([1], path, key="k").adapt()) == 3


def test_growing_by_a_cache_that_is_partly_there_is_refused(make, tmp_path):
    path, b, c = make("a", [1]), make("b", [2]), make("c", [3])
    sc.merge([b, c], tmp_path / "bc")
    with pytest.raises(ValueError, match="twice"):
        sc.merge([path, b, tmp_path / "bc"], path)
    assert stored(path) == [1]


def test_merge_refuses_wrong_inputs_and_commits_nothing(make, path, tmp_path):
    good, cut = make("good", [1]), make("cut", [2])
    os.truncate(next(cut.glob("*.flat")), 1)
    wrong = [(good, TypeError), ([sc.load(good)], TypeError), ([], ValueError), ([good, path], FileNotFoundError)]
    for inputs, error in wrong:
        with pytest.raises(error):
            sc.merge(inputs, path)
    assert not path.exists()
    with pytest.raises(sc.CorruptCacheError):
        sc.merge([good, cut], path)
    assert list(path.glob("part-*")) == []
    with pytest.raises(ValueError, match="other files"):
        sc.merge([good], tmp_path)


def test_a_copy_has_its_own_files_and_the_same_records_order_and_key(tmp_path, path, backend):
    records = ["x" * n for n in range(50)]
    with sc.cache(records, backend=backend, seed=3, key="k").adapt() as data:
        copy = data.copy_to(path)
        assert {file.stat().st_nlink for file in path.iterdir()} == {1}
    assert list(copy) == list(sc.from_sequence(records).shuffle(seed=3))
    assert sc.cache([], path, key="k").adapted


def test_copying_again_does_nothing_unless_the_copy_is_damaged(make, path):
    data = sc.load(make("a", range(9)))
    data.copy_to(path)
    before = snapshot(path)
    data.copy_to(path).copy_to(path)
    assert snapshot(path) == before
    damage(path)
    assert data.copy_to(path).verify() == []
    assert leftovers(path) == set()


def test_a_damaged_cache_is_not_copied_and_what_was_there_stays(make):
    source, target = make("source", range(9)), make("target", ["old"])
    damage(source)
    with pytest.raises(sc.CorruptCacheError, match=r"Record 8 in .*source"):
        sc.load(source).copy_to(target)
    assert stored(target) == ["old"]
    assert len(list(target.glob("*.flat"))) == 1
