"""The files that a pattern stands for: each once, whatever links lead to it.

A pattern is a path or a glob, with `**` for any depth and `{000..127}` for a range. A file that exists is not a glob.
"""

import glob
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import PurePath

from shufcache._storage.folder import LOCK

StrPath = str | os.PathLike[str]
Listing = Callable[[str], list[os.DirEntry[str]]]

_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


def pattern_texts(patterns: StrPath | Iterable[StrPath]) -> list[str]:
    given = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str | bytes) else [patterns]
    if not all(isinstance(pattern, str | os.PathLike) for pattern in given):
        raise TypeError(f"patterns must be a path, a glob or a list of them, not {patterns!r}.")
    if not given:
        raise ValueError("patterns is empty. Give at least one pattern.")
    return [os.path.expanduser(os.fsdecode(pattern)) for pattern in given]


def expand_ranges(patterns: Iterable[str]) -> Iterator[str]:
    """Each number of a range such as {000..127}. Unlike a glob, a range lets a missing shard be noticed."""
    for pattern in patterns:
        match = _RANGE.search(pattern)
        if match is None or os.path.lexists(pattern):
            yield pattern
            continue
        first, last = sorted(match.groups(), key=int)
        before, after = pattern[: match.start()], pattern[match.end() :]
        yield from expand_ranges(f"{before}{n:0{len(first)}}{after}" for n in range(int(first), int(last) + 1))


def distinct(paths: Iterable[str]) -> list[str]:
    """Sorted, and with only one path to each directory entry, since more would repeat records.

    Two links to one file both stay: stores such as Hugging Face's and git-annex make those of files that are equal.
    """
    real = cache(os.path.realpath)
    kept: dict[tuple[str, str], str] = {}
    for path in sorted(paths, key=lambda path: (len(path), path)):
        folder, name = os.path.split(path)
        kept.setdefault((real(folder), name), path)
    return sorted(kept.values())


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
    is_cache = cache(holds_cache)
    return [
        path
        for path in map(_tidied, list(globbed(pattern, visible)) or globbed(escaped(pattern), visible))
        if not (is_cache(os.path.dirname(path)) or (os.path.isdir(path) and is_cache(path)))
    ]


def fixed_part(pattern: str) -> PurePath:
    """The folders that a glob begins with and does not search among. A real one may have "[" in its name."""
    fixed = PurePath()
    for name in PurePath(pattern).parts[:-1]:
        if name in ("*", "**") or (glob.has_magic(name) and not os.path.isdir(fixed / name)):
            break
        fixed /= name
    return fixed


def escaped(pattern: str) -> str:
    """The glob with the folders of its fixed part taken literally."""
    fixed = fixed_part(pattern)
    return os.path.join(glob.escape(str(fixed)), PurePath(pattern).relative_to(fixed))


def globbed(pattern: str, listing: Listing) -> Iterator[str]:
    """The glob module's `**` follows a symlink cycle dozens of times, and two cycles almost for ever."""
    parts = PurePath(pattern).parts
    if "**" not in parts:
        yield from glob.iglob(pattern)
        return
    at = parts.index("**")
    rest = os.path.join(*parts[at + 1 :] or ["*"])
    for top in glob.iglob(os.path.join(*parts[:at] or [os.curdir], "")):
        for folder, _ in _walk(top, listing):
            yield from globbed(os.path.join(glob.escape(folder), rest), listing)


def _tidied(path: str) -> str:
    """After a link, `..` does not undo the part before it."""
    return path if os.pardir in path else os.path.normpath(path)


def holds_cache(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, LOCK))


def unhidden(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(_tidied(folder)) as scan:
        # Only root may list the lost+found at the top of a disk.
        return [entry for entry in scan if not entry.name.startswith(".") and entry.name != "lost+found"]


def visible(folder: str) -> list[os.DirEntry[str]]:
    """A folder's entries without the hidden ones, and without caches, which may be kept beside their source."""
    return [entry for entry in unhidden(folder) if not (entry.is_dir() and holds_cache(entry.path))]


def _walk(top: str, listing: Listing) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Each folder once, with what else it holds. Links wait, so that a folder goes by its own name where it can."""
    waiting, seen = deque([top]), set()
    while waiting:
        folder = waiting.popleft()
        if (real := os.path.realpath(folder)) not in seen:
            seen.add(real)
            entries = listing(folder)
            inner = sorted((entry.path, entry.is_symlink()) for entry in entries if entry.is_dir())
            waiting.extendleft(path for path, is_link in inner if not is_link)
            waiting.extend(path for path, is_link in inner if is_link)
            yield folder, [entry for entry in entries if not entry.is_dir()]


def files_under(folder: str) -> Iterator[str]:
    """At any depth, through links. A dangling link is kept, so that its lost file is reported."""
    for _, entries in _walk(folder, visible):
        for entry in entries:
            if entry.is_file() or entry.is_symlink():
                yield entry.path.removeprefix(os.curdir + os.sep)
