"""A leader and its tasks, taken through the turns of events that a real cluster seldom shows."""

import os
from dataclasses import replace

import pytest

import shufcache as sc
from shufcache.adapt import distributed
from shufcache.adapt.staleness import Demand
from shufcache.bucket import Bucket
from shufcache.folder import Folder
from tests.processes import answer, started
from tests.remote.conftest import quick_retries, s3  # noqa: F401


@pytest.fixture
def bucket(s3):  # noqa: F811
    return Bucket(s3.url, s3.options)


@pytest.fixture(params=["folder", "bucket"])
def home(request, tmp_path):
    return Folder(tmp_path / "train") if request.param == "folder" else request.getfixturevalue("bucket")


def build(home, run, force=True):
    distributed.build(home, distributed.Job("flat", None, Demand(None, ()), run, lambda function: function()), force)


def storing(*records):
    return lambda task: task.write(records)


def stored(home):
    options = home.url.options if isinstance(home, Bucket) else None
    return list(sc.load(home.path, return_shuffled=False, storage_options=options))


def is_tidy(home):
    names = home.sizes() if isinstance(home, Bucket) else home.names()
    return set(names) - {"shufcache.lock"} == {"manifest.json", *home.read().files}


def test_only_the_attempts_that_the_leader_is_handed_are_kept(home):
    def run(task):
        task.write("ab")
        second = task.write("cd")
        return task.write("ab") + task.write("") + second

    build(home, run)
    assert stored(home) == list("abcd")
    assert is_tidy(home)


def test_a_task_that_outlives_its_write_leaves_nothing(home):
    tasks = []
    build(home, lambda task: tasks.append(task) or task.write("ab"))
    with pytest.raises(sc.CacheChangedError, match="ended"):
        tasks[0].write("ab")

    def ended_meanwhile():
        yield "c"
        home.remove("shufcache.builder")  # as the leader does before it sweeps

    def run(task):
        with pytest.raises(sc.CacheChangedError, match="ended"):
            task.write(ended_meanwhile())
        assert is_tidy(home)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(home, run)
    assert stored(home) == list("ab")


def test_a_task_that_fails_after_its_leader_has_gone_leaves_no_half_part(tmp_path):
    folder, tasks = Folder(tmp_path), []
    build(folder, lambda task: tasks.append(task) or task.write("ab"))
    (tmp_path / "shufcache.builder").write_text(tasks[0].note)  # what the task saw, just before the leader went

    def cancelled():
        folder.remove("shufcache.builder")
        yield from [bytes(1 << 20)] * 2
        assert not is_tidy(folder)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tasks[0].write(cancelled())
    assert is_tidy(folder)


def test_a_machine_that_does_not_share_the_folder_is_told_so(tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with pytest.raises(sc.CacheChangedError, match="every machine has mounted"):
        build(Folder(tmp_path / "train"), lambda task: replace(task, home=Folder(elsewhere)).write("ab"))
    assert os.listdir(elsewhere) == []


def test_a_build_that_lacks_a_part_is_not_committed(home):
    def run(task):
        parts = task.write("cd")
        home.remove(parts[0].data_file)
        return parts

    build(home, storing("a"))
    with pytest.raises(sc.CacheChangedError, match="nothing was committed"):
        build(home, run)
    assert stored(home) == ["a"]


@pytest.mark.parametrize("victim", ["manifest", "part"])
def test_a_damaged_cache_is_replaced_only_by_force(home, victim):
    build(home, storing("a"))
    name = "manifest.json" if victim == "manifest" else home.read().parts[0].data_file
    home.put(name, lambda: [b"{"]) if isinstance(home, Bucket) else (home.path / name).write_bytes(b"{")
    with pytest.raises(sc.CorruptCacheError, match="force=True"):
        build(home, storing("b"), force=False)
    build(home, storing("b"))
    assert stored(home) == ["b"]
    assert is_tidy(home)


def test_of_two_writes_to_one_url_the_later_wins(bucket):
    def overtaken(task):
        parts = task.write("ab")
        build(bucket, storing("c"))
        return parts

    with pytest.raises(sc.CacheChangedError, match="took over"):
        build(bucket, overtaken)
    assert stored(bucket) == ["c"]
    assert is_tidy(bucket)


def test_parts_stay_until_the_next_write_when_sending_the_manifest_fails(bucket, s3):  # noqa: F811
    build(bucket, storing("a"))
    s3.server.fault = lambda request: 403 if (request.method, request.name) == ("PUT", "manifest.json") else None
    with pytest.raises(OSError, match=r"manifest\.json"):
        build(bucket, storing("b"))
    assert stored(bucket) == ["a"]
    assert sum(name.endswith(".flat") for name in s3.names()) == 2
    s3.server.fault = lambda request: None
    build(bucket, storing("c"))
    assert is_tidy(bucket)


def test_an_adapt_waits_for_the_leader_and_reuses_its_build(tmp_path):
    code = "print(json.dumps(list(sc.cache([0], sys.argv[1], return_shuffled=False).adapt())))"
    with started(f"sys.stdin.readline()\n{code}", tmp_path) as waiter:

        def run(task):
            print(file=waiter.stdin, flush=True)
            assert f"Waiting for process {os.getpid()}" in waiter.stderr.readline()
            return task.write("ab")

        build(Folder(tmp_path), run)
        assert answer(waiter) == ["a", "b"]


def test_an_unfinished_adapt_is_not_continued_over_the_new_build(tmp_path):
    with pytest.raises(ZeroDivisionError):
        sc.cache(sc.from_sequence([1, 0]).map(lambda n: 1 / n), tmp_path).adapt()
    assert (tmp_path / "shufcache.checkpoint").exists()
    build(Folder(tmp_path), storing("a"), force=False)
    assert stored(Folder(tmp_path)) == ["a"]
    assert is_tidy(Folder(tmp_path))
