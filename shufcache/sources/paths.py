"""From users' patterns to the files that a source reads."""

import os
import re
from collections.abc import Iterable, Iterator

from shufcache.folder import LOCK
from shufcache.pipeline.factories import StrPath, matching_files, pattern_texts
from shufcache.sources.names import format_of

Patterns = StrPath | Iterable[StrPath]

_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


def find(patterns: Patterns, format: str | None = None) -> list[str]:
    """The files, sorted, each once. A folder stands for those under it, or for those whose names show `format`."""
    found: list[str] = []
    for text in pattern_texts(patterns):
        for pattern in _spelled_out(text):
            found += _of_format(pattern, format) if os.path.isdir(pattern) else matching_files(pattern)
    return distinct(found)


def distinct(paths: Iterable[str]) -> list[str]:
    """Sorted, and without second spellings of a path, which would repeat records."""
    here = os.getcwd()
    return sorted({os.path.join(here, path): path for path in sorted(paths)}.values())


def _spelled_out(pattern: str) -> Iterator[str]:
    """Each number of a range such as {000..127}. Unlike a glob, a range lets a missing shard be noticed."""
    match = _RANGE.search(pattern)
    if match is None or os.path.lexists(pattern):
        yield pattern
        return
    first, last = sorted(match.groups(), key=int)
    for number in range(int(first), int(last) + 1):
        yield from _spelled_out(f"{pattern[: match.start()]}{number:0{len(first)}}{pattern[match.end() :]}")


def _of_format(folder: str, format: str | None) -> list[str]:
    if found := [path for path in files_under(folder) if format is None or format_of(path) == format]:
        return found
    if format is None:
        raise FileNotFoundError(f"The folder {folder!r} holds no files, hidden ones aside.")
    raise FileNotFoundError(
        f"No file in the folder {folder!r} is named like a {format} file. "
        f"Choose its files with a glob, such as {os.path.join(folder, '*')!r}."
    )


def visible(folder: str) -> list[os.DirEntry[str]]:
    """A folder's entries without the hidden ones, and without caches, which may be kept beside their source."""
    with os.scandir(folder if os.pardir in folder else os.path.normpath(folder)) as scan:
        entries = [entry for entry in scan if not entry.name.startswith(".")]
    return [entry for entry in entries if not (entry.is_dir() and os.path.exists(os.path.join(entry.path, LOCK)))]


def files_under(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """At any depth, through links. A dangling link is kept, so that its lost file is reported."""
    real = os.path.realpath(folder)
    for entry in [] if real in above else visible(folder):
        if entry.is_dir():
            yield from files_under(entry.path, above | {real})
        elif entry.is_file() or entry.is_symlink():
            yield entry.path.removeprefix(os.curdir + os.sep)
