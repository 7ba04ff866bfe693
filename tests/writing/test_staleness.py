"""When a cache is rebuilt, and what its readers see meanwhile."""

import functools
import os
import pickle

import pytest

import shufcache as sc
from tests.processes import run, snapshot
from tests.writing.sources import Maker, SourceError, leftovers, mapped, stored


@pytest.fixture
def builds(path):
    """Adapts, and tells whether that read the source."""

    def builds(pipeline=lambda data: data, **options):
        sc.cache(pipeline(mapped(maker := Maker(), 12)), path, **options).adapt()
        return bool(maker.asked)

    return builds


@pytest.fixture
def inputs(tmp_path):
    for name in "a.txt", "b.txt", "deep/er/c.txt":
        (file := tmp_path / "in [1]" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
    return tmp_path / "in [1]"


def test_another_key_rebuilds_and_says_why(builds, said):
    assert builds(key="v1")
    assert not builds(key="v1")
    assert said() == ""
    assert builds(key="v2")
    assert 'its key is "v1", not "v2"' in said()


def test_no_key_accepts_any_but_a_key_does_not_accept_none(builds):
    assert [builds(), builds(key="a"), builds(), builds(key="a")] == [True, True, False, False]


def test_keys_are_compared_as_json(builds):
    assert all(builds(key=key) for key in (0, False, "", [], {}, "0", 1, 1.5, {"a": (1, 2), "b": None}))
    assert not builds(key={"b": None, "a": [1, 2]})


def test_a_stale_cache_is_not_read_before_adapt(path):
    sc.cache([1], path, key="a").adapt()
    data = sc.cache([2], path, key="b")
    assert not data.adapted
    with pytest.raises(sc.NotAdaptedError, match="stale, since its key"):
        list(data)


def grow(file):
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    file.write_text(file.read_text() + "more")
    os.utime(file, ns=times)


EDITS = {
    "size": (lambda folder: grow(folder / "b.txt"), "'b.txt' has changed"),
    "time": (lambda folder: os.utime(folder / "deep/er/c.txt", (1, 1)), "'deep/er/c.txt' has changed"),
    "new": (lambda folder: (folder / "a2.txt").touch(), "'a2.txt' is new"),
    "gone": (lambda folder: (folder / "a.txt").unlink(), "'a.txt' is gone"),
    "renamed": (lambda folder: (folder / "b.txt").rename(folder / "b2.txt"), "'b2.txt' is new"),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("pattern", ["", "**/*.txt"], ids=["folder", "glob"])
def test_a_change_in_depends_on_rebuilds_and_names_the_file(builds, said, inputs, pattern, edit):
    change, reason = EDITS[edit]
    assert [builds(depends_on=inputs / pattern) for _ in range(2)] == [True, False]
    change(inputs)
    assert [builds(depends_on=inputs / pattern) for _ in range(2)] == [True, False]
    assert reason in said()


@pytest.mark.parametrize("edit", EDITS)
def test_the_files_of_list_files_count_as_depends_on(path, said, inputs, monkeypatch, edit):
    def build():
        read = []
        names = sc.from_sequence(range(9)).zip(sc.list_files("**/*.txt")).filter(lambda pair: True)
        sc.cache(names.map(lambda pair: read.append(pair)), path).adapt()
        return bool(read)

    change, reason = EDITS[edit]
    monkeypatch.chdir(inputs)
    assert [build(), build()] == [True, False]
    change(inputs)
    assert [build(), build()] == [True, False]
    assert reason in said()


def test_a_change_far_down_a_long_list_of_files_is_seen(builds, inputs):
    for number in range(300):
        (inputs / f"{number:03}.txt").touch()
    builds(depends_on=inputs)
    grow(inputs / "299.txt")
    assert builds(depends_on=inputs)


def test_moving_the_files_or_listing_them_in_another_order_changes_nothing(builds, inputs, tmp_path):
    builds(depends_on=[inputs / "a.txt", str(inputs / "deep")])
    moved = inputs.rename(tmp_path / "moved")
    assert not builds(depends_on=(moved / "deep", moved / "a.txt"))


def test_moving_the_files_of_list_files_changes_nothing(path, inputs, tmp_path):
    sc.cache(sc.list_files([inputs / "a.txt", inputs / "deep/er/c.txt"]).map(len), path).adapt()
    moved = inputs.rename(tmp_path / "moved")
    assert sc.cache(sc.list_files(moved / "**/[ac].txt").map(len), path).adapted


def test_a_cache_never_depends_on_its_own_folder(inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    for path in "deep/cache", "cache":
        sc.cache(sc.list_files("**/*"), path, depends_on=[".", "**/*"]).adapt()
        assert sc.cache(sc.list_files("**/*"), path, depends_on=[".", "**/*"]).adapted


def test_linked_files_count_and_loops_and_dangling_links_do_no_harm(builds, inputs, tmp_path):
    (target := tmp_path / "target").write_text("a")
    for name, to in ("link", target), ("loop", inputs), ("dangling", tmp_path / "nowhere"):
        (inputs / name).symlink_to(to)
    assert [builds(depends_on=inputs), builds(depends_on=inputs)] == [True, False]
    grow(target)
    assert builds(depends_on=inputs)


@pytest.mark.parametrize("how", ["path", "glob", "list_files"])
def test_a_missing_file_is_an_error_that_points_to_load_and_the_cache_stays(path, inputs, how):
    source = sc.list_files(inputs / "a.txt").map(os.path.basename) if how == "list_files" else ["a.txt"]
    depends_on = {"path": inputs / "a.txt", "glob": inputs / "a.*", "list_files": ()}[how]
    sc.cache(source, path, depends_on=depends_on).adapt()
    (inputs / "a.txt").unlink()
    before = snapshot(path)
    with pytest.raises(FileNotFoundError, match=r"a\.(txt|\*).*load\(\)"):
        sc.cache(source, path, depends_on=depends_on).adapt(force=True)
    assert (snapshot(path), stored(path)) == (before, ["a.txt"])


def test_other_operations_or_plain_arguments_rebuild(builds, said):
    pipelines = [lambda d: d.take(5), lambda d: d.take(6), lambda d: d.skip(6), lambda d: d.skip(6).batch(2)]
    pipelines += [lambda d: d.select([1, 2]), lambda d: d.select([1, 3])]
    assert [(builds(pipeline), builds(pipeline)) for pipeline in pipelines] == [(True, False)] * 6
    assert "had 'take(count=5)' where this one has 'take(count=6)'" in said()


@pytest.mark.filterwarnings("ignore:This source shuffles")
def test_another_seed_epoch_or_part_of_a_split_rebuilds(builds):
    pipelines = [lambda d: d.shuffle(seed=1), lambda d: d.shuffle(seed=2)]
    pipelines += [lambda d: d.shuffle().epoch(1), lambda d: d.shuffle().epoch(2)]
    pipelines += [lambda d: d.split([0.5, 0.5])[0], lambda d: d.split([0.5, 0.5])[1]]
    assert [(builds(pipeline), builds(pipeline)) for pipeline in pipelines] == [(True, False)] * 6


def test_the_same_operations_on_other_inputs_rebuild(path):
    a, b, c = (sc.from_sequence(range(start, start + 5)) for start in (0, 10, 20))
    for source in (
        a.take(2).concatenate(b),
        a.concatenate(b.take(2)),
        a.zip(b),
        a.zip(b, c),
        a.zip(b).zip(c),
        a.zip(b.zip(c)),
        a.zip(b.zip(c), a),
        a.zip(b, c).zip(a),
    ):
        assert list(source.cache(path).adapt().unshuffled()) == list(source)


def test_the_seed_of_a_cache_that_is_read_unshuffled_does_not_rebuild(path, tmp_path):
    for seed in (0, 1):
        first = sc.cache(range(12), tmp_path / "first", seed=seed).adapt()
        first.unshuffled().map(maker := Maker()).cache(path).adapt()
        assert bool(maker.asked) == (seed == 0)


def test_workers_and_prefetch_do_not_rebuild(builds):
    builds(lambda data: data.map(len))
    assert not builds(lambda data: data.map(len, workers=2).prefetch())


def test_a_cache_of_a_cache_is_rebuilt_after_that_one(path, tmp_path):
    for version in "a", "b":
        first = sc.cache([version], tmp_path / "first", key=version, return_shuffled=False).adapt()
        assert list(first.map(str.upper).cache(path).adapt()) == [version.upper()]


def test_a_cache_is_not_built_from_itself(path):
    data = sc.cache([1], path, return_shuffled=False).adapt()
    with pytest.raises(ValueError, match="reads the cache"):
        data.map(lambda n: n + 1).cache(path).adapt()
    assert stored(path) == [1]


def test_another_back_end_does_not_rebuild_but_says_so(builds, said):
    builds()
    assert not builds(backend="lmdb", compression="zstd")
    assert "keeps backend='flat' and compression=None" in said()


@pytest.mark.parametrize("force", [False, True])
def test_a_path_built_from_another_shard_is_refused(path, force):
    sc.from_sequence(range(6)).shard(2, 0).cache(path).adapt()
    with pytest.raises(ValueError, match=r"another shard.*after cache\(\)"):
        sc.from_sequence(range(6)).shard(2, 1).cache(path).adapt(force=force)
    assert stored(path) == [0, 2, 4]


def numbers_class(body):
    return type("Numbers", (), {"__iter__": body})()


CODE = {
    "function": (lambda: [1], lambda: [2]),
    "default": (lambda n=1: [n], lambda n=2: [n]),
    "partial": (functools.partial(range, 1, 2), functools.partial(range, 2, 3)),
    "method": (numbers_class(lambda self: iter([1])), numbers_class(lambda self: iter([2]))),
    "map": (sc.from_sequence([0]).map(lambda n: n + 1), sc.from_sequence([0]).map(lambda n: n + 2)),
}


@pytest.mark.parametrize("kind", CODE)
def test_changed_code_warns_at_the_call_and_keeps_the_cache(path, kind):
    before, after = CODE[kind]
    sc.cache(before, path).adapt()
    with pytest.warns(UserWarning, match=r"code has changed.*key=.*force=True") as caught:
        assert list(sc.cache(after, path).adapt()) == [1]
    assert caught[0].filename == __file__
    assert list(sc.cache(after, path).adapt(force=True).adapt()) == [2]


def test_closures_are_not_tracked(path):
    def build(number):
        return list(sc.cache(lambda: [number], path).adapt())

    assert [build(1), build(2)] == [[1], [1]]


def test_the_same_code_on_other_lines_in_another_process_does_not_warn(path):
    code = """
        import warnings
        warnings.simplefilter("error")
        def source(marker=object()):
            return (name for name in sys.argv[2:] if name in {"a", "b", "c", "d"})
        print(json.dumps(list(sc.cache(source, sys.argv[1]).adapt())))
    """
    assert run(code, path, "a", env=os.environ | {"PYTHONHASHSEED": "1"}) == ["a"]
    assert run("\n\n" + code, path, "b", env=os.environ | {"PYTHONHASHSEED": "2"}) == ["a"]


def test_a_rebuild_keeps_the_old_cache_whole_until_it_commits(path, backend):
    def source(fail):
        yield from ["new"] * 50_000
        assert stored(path) == ["old"]
        if fail:
            raise SourceError

    sc.cache(["old"], path, backend=backend, key=1).adapt()
    with pytest.raises(SourceError):
        sc.cache(source(True), path, backend=backend, key=2).adapt()
    assert (stored(path), len(sc.cache(source(False), path, backend=backend, key=2).adapt())) == (["old"], 50_000)
    assert leftovers(path) == set()


def test_an_open_reader_goes_on_with_its_build_and_a_pickled_one_raises(path, backend):
    data = sc.cache(range(5000), path, backend=backend, return_shuffled=False).adapt()
    begun, pickled = iter(data), pickle.dumps(data)
    first = next(begun)
    sc.cache(["new"], path, backend=backend).adapt(force=True)
    assert [first, *begun] == list(data) == list(range(5000))
    assert (len(data), data.verify()) == (5000, [])
    with pytest.raises(sc.CacheChangedError, match="rebuilt"):
        list(pickle.loads(pickled))


def test_views_keep_their_build_when_their_cache_is_rebuilt(path):
    records = [1]
    data = sc.cache(lambda: records, path).adapt()
    view = data.map(str)
    records += [1]
    assert (list(data.adapt(force=True)), list(view), list(data.map(str))) == ([1, 1], ["1"], ["1", "1"])


def test_an_upgrade_of_a_function_of_shufcache_is_no_change_of_the_source(path, monkeypatch):
    source = sc.from_sequence([[1], [2]])
    sc.cache(source.flat_map(sc.from_sequence), path).adapt()
    monkeypatch.setattr(sc.from_sequence, "__code__", (lambda sequence: sequence).__code__)
    assert sorted(sc.cache(source.flat_map(sc.from_sequence), path).adapt()) == [1, 2]  # a warning would raise
    with pytest.warns(UserWarning, match="code has changed"):
        sc.cache(source.flat_map(sc.from_iterable), path).adapt()
