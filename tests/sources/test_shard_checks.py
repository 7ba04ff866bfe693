"""Sets of files whose names show that records would be missing or come twice."""

import gzip
import lzma
import os
import random
from pathlib import Path

import pytest

import shufcache as sc
from shufcache._files.names import unpacked
from shufcache.sources import files, text_lines

pytestmark = pytest.mark.usefixtures("in_the_folder")


@pytest.mark.parametrize("pattern", ["set", "set/**/*.jsonl"])
def test_an_export_among_other_files_is_refused_unless_each_is_asked_for(write, pattern):
    write("set/a.jsonl", b"1\n2\n")
    sc.export(sc.sources.jsonl(pattern), "set/shuffled", format="jsonl", shards=2)
    with pytest.raises(ValueError, match=r"both an export.*shufcache-0000.*a\.jsonl.*glob of its own"):
        sc.sources.jsonl(pattern)
    assert list(sc.sources.jsonl("set/shuffled")) == [1, 2]
    assert list(sc.sources.jsonl(["set/*.jsonl", "set/shuffled"])) == [1, 2, 1, 2]


def test_an_export_is_read_whole_with_a_shard_compressed_and_notes_beside_it(write):
    first = Path(sc.export(range(8), "set", format="jsonl", shards=4)[0])
    write(f"set/{first.name}.gz", gzip.compress(first.read_bytes()))
    first.unlink()
    write("set/README.md", b"notes")
    assert list(sc.sources.jsonl("set")) == list(range(8))
    assert len(files("set")) == 5


@pytest.mark.parametrize("pattern", ["set", "set/*"])
@pytest.mark.parametrize(
    ("plain", "packed"),
    [
        ("a.txt", "a.txt.gz"),
        ("a.TXT", "a.TXT.GZ"),
        ("a.txt.xz", "a.txt.gz"),
        ("a.txt-0-of-1", "a.txt.gz-0-of-1"),
        ("a.txt-0-of-1", "a.txt-0-of-1.gz"),
    ],
)
def test_a_file_beside_its_compressed_copy_is_reported(write, caplog, pattern, plain, packed):
    write(f"set/{packed}", gzip.compress(b"x"))
    write("set/b.txt", b"y")
    assert (list(text_lines(pattern)), caplog.messages) == (["x", "y"], [])
    write(f"set/{plain}", lzma.compress(b"x") if plain.endswith("xz") else b"x")
    assert list(text_lines(pattern)) == ["x", "x", "y"]
    [message] = caplog.messages
    assert f"{plain}'" in message
    assert f"{packed}'" in message


def test_an_archive_has_one_unpacked_name():
    assert {unpacked(name) for name in ("a.tar", "a.tgz", "a.tar.zst", "a.TXZ")} == {"a.tar"}


def test_shards_that_differ_only_in_their_numbers_are_no_copies(write, caplog):
    for name in ("a.txt.gz-0", "a.txt.gz-1", "a.txt.gz.2", "b.0.txt.gz", "b.1.txt.gz"):
        write(f"set/{name}", gzip.compress(b"x"))
    assert (len(list(text_lines("set"))), caplog.messages) == (5, [])


@pytest.mark.parametrize("name", ["a.txt-0000{}-of-00003", "a-0000{0}-of-00003-f{0}.txt"])
def test_a_missing_shard_is_reported(write, caplog, name):
    shards = [write(f"set/{name.format(n)}", b"x") for n in range(3)]
    assert (len(list(text_lines("set"))), len(list(text_lines(shards[1]))), caplog.messages) == (3, 1, [])
    shards[1].unlink()
    assert len(list(text_lines("set"))) == 2
    assert "only 2 of their 3 shards" in caplog.text


def test_whole_sets_of_shards_in_several_folders_and_whole_files_are_not_reported(write, caplog):
    for folder, shard in [("a", 0), ("b", 1), ("c", 0), ("c", 1)]:
        write(f"set/{folder}/t-0000{shard}-of-00002.txt", b"x")
    write("set/portrait-2-of-1999.png")
    assert (len(list(text_lines("set/*/*.txt"))), len(files("set")), caplog.messages) == (4, 5, [])


@pytest.mark.parametrize("pattern", ["set", "set/**/*.jsonl", "."])
def test_an_export_inside_the_one_that_it_was_made_from_is_refused(pattern):
    sc.export(range(4), "set", format="jsonl", shards=2)
    sc.export(sc.sources.jsonl(pattern), "set/in/shuffled", format="jsonl", shards=2)
    with pytest.raises(ValueError, match=r"both an export.*shuffled.*glob of its own"):
        sc.sources.jsonl(pattern)
    assert sorted(sc.sources.jsonl(["set/*.jsonl", "set/in/shuffled/*"])) == sorted([0, 1, 2, 3] * 2)


def test_exports_side_by_side_are_read_without_a_warning(caplog):
    for name, shards in [("set/a", 2), ("set/ab", 3)]:
        sc.export(range(3), name, format="jsonl", shards=shards)
    assert (list(sc.sources.jsonl("set")), caplog.messages) == ([0, 1, 2] * 2, [])


@pytest.mark.parametrize("origin", ["a.jsonl", "shufcache-00000-of-00001.jsonl"])
def test_an_export_among_other_files_is_reported_when_a_shell_has_listed_them(write, caplog, origin):
    write(origin, b"1\n2\n")
    shards = sc.export([1, 2], os.path.abspath("shuffled"), format="jsonl", shards=2)
    assert sorted(sc.sources.jsonl([origin, *shards])) == [1, 1, 2, 2]
    [message] = caplog.messages
    assert f"other files, such as {origin!r}, are read" in message


@pytest.mark.parametrize("name", ["t-{}.txt", "t-{}-{hash}.txt", "t.txt-{}", "shufcache-{}.jsonl"])
def test_two_sets_of_one_name_are_reported_if_they_share_a_folder(write, caplog, name):
    for folder, total in [("a", 2), ("b", 3)]:
        for shard in range(total):
            write(f"{folder}/{name.format(f'{shard:05}-of-{total:05}', hash=folder)}", b"x")
    assert (len(list(text_lines("*/*"))), caplog.messages) == (5, [])
    for path in list(Path("b").iterdir()):
        path.rename(Path("a", path.name))
    assert len(list(text_lines("a/*"))) == 5
    [message] = caplog.messages
    assert "two sets, of 2 and of 3 shards" in message


def test_sets_with_other_suffixes_are_not_of_one_name(write, caplog):
    for language, total in [("en", 2), ("de", 3)]:
        for shard in range(total):
            write(f"set/t-{shard}-of-{total}.{language}.txt", b"x")
    assert (len(list(text_lines("set"))), caplog.messages) == (5, [])


def test_missing_shards_are_counted_in_any_number_of_folders_and_copies(write, caplog):
    rng = random.Random(0)
    for case in range(200):
        total, first = rng.randint(2, 5), rng.randint(0, 1)
        lost = rng.sample(range(first, first + total), rng.randrange(total))
        folders = [f"{case}/{n}" for n in range(rng.randint(2, 3))]
        short = folders if rng.random() < 0.5 else [rng.choice(folders)]
        for folder in folders:
            for shard in set(range(first, first + total)).difference(lost if folder in short else ()):
                for suffix in rng.choice([[""], [".gz"], ["", ".gz"]]):
                    write(f"{folder}/t-{shard:05}-of-{total:05}.txt{suffix}")
        caplog.clear()
        text_lines(str(case))
        due = total * len(folders)
        expected = f"only {due - len(lost) * len(short)} of their {due} shards. See the folder"
        told = [message for message in caplog.messages if "shards" in message]
        assert told == [f"The files named 't-*' are {expected} {os.path.normpath(short[0])!r}."] * bool(lost)
