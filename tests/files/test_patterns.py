"""The files that a glob or a folder stands for, and links among them."""

import glob
import os

import pytest

import shufcache as sc
from shufcache.sources import files, text_lines

pytestmark = pytest.mark.usefixtures("in_the_folder")


def paths(source):
    return [record["path"].replace(os.sep, "/") for record in source]


def test_links_are_followed_but_not_in_cycles_and_a_dangling_one_is_reported(write):
    write("set/a")
    write("elsewhere/b")
    os.symlink("../elsewhere", "set/link")
    os.symlink("..", "set/link/up")
    assert paths(files("set")) == ["set/a", "set/link/b"]
    os.symlink("nowhere", "set/gone")
    with pytest.raises(FileNotFoundError, match="gone"):
        files("set").cache().adapt()


@pytest.mark.parametrize("patterns", ["set", "set/**", "set/**/*", "**/a", "set/*/a", ["set/v1/a", "set/v1/../v1/a"]])
def test_a_folder_that_can_be_reached_in_several_ways_is_read_once(write, patterns):
    write("set/v1/a")
    os.symlink("v1", "set/latest")
    for circle in ("here", "again"):
        os.symlink(".", f"set/v1/{circle}")
    assert paths(files(patterns)) == ["set/v1/a"]


def test_two_links_to_one_file_are_two_files(write):
    write("blob", b"equal")
    for name in ("a.txt", "b.txt"):
        os.symlink("blob", name)
    assert list(text_lines("*.txt")) == ["equal", "equal"]


@pytest.mark.parametrize("pattern", ["*.txt", "**/*.txt", "{0..1}.txt"])
def test_a_glob_does_not_pass_over_a_dangling_link(write, pattern):
    write("0.txt", b"here")
    os.symlink("nowhere", "1.txt")
    with pytest.raises(FileNotFoundError, match=r"The link '1\.txt' leads to no file"):
        text_lines(pattern)


@pytest.mark.parametrize(
    "pattern", ["**", "**/*.txt", "s/**", "s/**/a.txt", "*/**/d/*", "**/d/**", "s/**/**/a*", "s/**/.h*", "s/d**/*"]
)
def test_a_glob_matches_what_the_glob_module_does(write, tmp_path, pattern):
    for name in ("a.txt", "s/a.txt", "s/.h", "s/.git/a.txt", "s/d/a.txt", "s/d/d/b", "s/[x]/d/a.txt", "s/[x]/.h"):
        write(name)
    for spelled in (pattern, f"./{pattern}", os.path.join(glob.escape(str(tmp_path)), pattern)):
        expected = {os.path.normpath(path) for path in glob.glob(spelled, recursive=True) if os.path.isfile(path)}
        assert [record["path"] for record in files(spelled)] == sorted(expected)


def test_symlink_cycles_repeat_nothing_in_list_files_or_depends_on(write):
    write("set/a.txt")
    os.symlink(".", "set/self")
    os.symlink(".", "set/again")
    assert list(sc.list_files("set/**/*.txt")) == [os.path.join("set", "a.txt")]
    sc.cache([1], "cache", depends_on="set/**/*.txt").adapt()
    assert sc.cache([1], "cache", depends_on="set/**/*.txt").adapted
    write("set/sub/b.txt")
    assert not sc.cache([1], "cache", depends_on="set/**/*.txt").adapted


def test_sources_list_files_and_depends_on_take_the_same_patterns(write):
    for number, pattern in enumerate(["run[1]/*.txt", "run[1]/{0..1}.txt", "**/[01].txt"]):
        expected = [str(write(f"run[1]/{name}.txt").relative_to(os.getcwd())) for name in "01"]
        assert [record["path"] for record in files(pattern)] == list(sc.list_files(pattern)) == expected
        assert sc.cache([1], f"cache{number}", depends_on=pattern).adapt().adapted
        write("run[1]/1.txt", b"changed")
        assert not sc.cache([1], f"cache{number}", depends_on=pattern).adapted


def test_brackets_in_a_folders_name_are_a_glob_where_that_matches(write):
    write("run[1]/a.txt")
    write("run1/a.txt")
    assert paths(files("run[1]/*.txt")) == ["run1/a.txt"]
