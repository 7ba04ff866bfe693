"""From users' patterns to the files that a source reads."""

import glob
import logging
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import PurePath

from shufcache.folder import LOCK
from shufcache.pipeline.factories import StrPath, pattern_texts
from shufcache.sources.names import format_of

log = logging.getLogger("shufcache")

Patterns = StrPath | Iterable[StrPath]

_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


def find(patterns: Patterns, format: str | None = None) -> list[str]:
    """The files, sorted, each once. A folder stands for those under it, or for those whose names show `format`."""
    found: list[str] = []
    others: list[str] = []
    for pattern in spelled_out(pattern_texts(patterns)):
        files, rest = in_folder(pattern, format) if os.path.isdir(pattern) else matched(pattern)
        found += files
        others += rest
    if others:
        folders = {folder for each in set(map(os.path.dirname, found)) for folder in PurePath(each, "_").parents}
        if left_out := {path for path in set(others).difference(found) if PurePath(path) not in folders}:
            log.warning(
                "Left out, as folders or as not named like the format: %d, such as %r.", len(left_out), min(left_out)
            )
    return distinct(found)


def distinct(paths: Iterable[str]) -> list[str]:
    """Sorted, and without second ways to a name in a folder, which would repeat records.

    Two links to one file both stay: stores such as Hugging Face's and git-annex make those of files that are equal.
    """
    real = cache(os.path.realpath)
    kept: dict[tuple[str, str], str] = {}
    for path in sorted(paths, key=lambda path: (len(path), path)):
        folder, name = os.path.split(path)
        kept.setdefault((real(folder), name), path)
    return sorted(kept.values())


def spelled_out(patterns: Iterable[str]) -> Iterator[str]:
    """Each number of a range such as {000..127}. Unlike a glob, a range lets a missing shard be noticed."""
    for pattern in patterns:
        match = _RANGE.search(pattern)
        if match is None or os.path.lexists(pattern):
            yield pattern
            continue
        first, last = sorted(match.groups(), key=int)
        before, after = pattern[: match.start()], pattern[match.end() :]
        yield from spelled_out(f"{before}{n:0{len(first)}}{after}" for n in range(int(first), int(last) + 1))


def in_folder(folder: str, format: str | None) -> tuple[list[str], list[str]]:
    """The files of the format, and the others that might have been meant."""
    if _is_cache(folder):
        raise ValueError(f"{folder!r} is a cache. Give the files that it was made from, or open it with load().")
    found: list[str] = []
    others: list[str] = []
    for path in files_under(folder):
        if format is None or format_of(path) == format:
            found.append(path)
        elif not path.endswith(".idx"):
            others.append(path)
    if found:
        return found, others
    if format is None:
        raise FileNotFoundError(f"The folder {folder!r} holds no files, hidden ones aside.")
    raise FileNotFoundError(
        f"No file in the folder {folder!r} is named like a {format} file. "
        f"Choose its files with a glob, such as {os.path.join(folder, '*')!r}."
    )


def matched(pattern: str) -> tuple[list[str], list[str]]:
    """The files that match, and the folders."""
    found: list[str] = []
    folders: list[str] = []
    for path in matches(pattern):
        if os.path.isfile(path):
            found.append(path)
        elif os.path.isdir(path):
            folders.append(path)
        elif not os.path.exists(path):
            raise FileNotFoundError(f"The link {path!r} leads to no file. Restore its target, or remove it.")
    if found:
        return found, folders
    hint = f", only folders do. For the files in them, use {os.path.join(pattern, '*')!r}" if folders else ""
    raise FileNotFoundError(f"No file matches {pattern!r}{hint}.")


def matches(pattern: str) -> list[str]:
    """What a path or a glob names, without caches and their files."""
    if os.path.lexists(pattern):
        return [_tidied(pattern)]
    is_cache = cache(_is_cache)
    return [
        path
        for path in map(_tidied, _globbed(pattern))
        if not (is_cache(os.path.dirname(path)) or (os.path.isdir(path) and is_cache(path)))
    ]


def _globbed(pattern: str) -> Iterator[str]:
    """The `**` of the glob module goes round a circle of links dozens of times, and round two almost for ever."""
    parts = PurePath(pattern).parts
    if "**" not in parts:
        yield from glob.iglob(pattern)
        return
    at = parts.index("**")
    rest = os.path.join(*parts[at + 1 :] or ["*"])
    for top in glob.iglob(os.path.join(*parts[:at] or [os.curdir], "")):
        for folder, _ in _walk(top):
            yield from _globbed(os.path.join(glob.escape(folder), rest))


def _tidied(path: str) -> str:
    """After a link, `..` does not undo the part before it."""
    return path if os.pardir in path else os.path.normpath(path)


def _is_cache(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, LOCK))


def visible(folder: str) -> list[os.DirEntry[str]]:
    """A folder's entries without the hidden ones, and without caches, which may be kept beside their source."""
    with os.scandir(_tidied(folder)) as scan:
        # Only root may list the lost+found at the top of a disk.
        entries = [entry for entry in scan if not entry.name.startswith(".") and entry.name != "lost+found"]
    return [entry for entry in entries if not (entry.is_dir() and _is_cache(entry.path))]


def _walk(top: str) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Each folder once, with what else it holds. Links wait, so that a folder goes by its own name where it can."""
    waiting, seen = deque([top]), set()
    while waiting:
        folder = waiting.popleft()
        if (real := os.path.realpath(folder)) not in seen:
            seen.add(real)
            entries = visible(folder)
            inner = sorted((entry.path, entry.is_symlink()) for entry in entries if entry.is_dir())
            waiting.extendleft(path for path, is_link in inner if not is_link)
            waiting.extend(path for path, is_link in inner if is_link)
            yield folder, [entry for entry in entries if not entry.is_dir()]


def files_under(folder: str) -> Iterator[str]:
    """At any depth, through links. A dangling link is kept, so that its lost file is reported."""
    for _, entries in _walk(folder):
        for entry in entries:
            if entry.is_file() or entry.is_symlink():
                yield entry.path.removeprefix(os.curdir + os.sep)
