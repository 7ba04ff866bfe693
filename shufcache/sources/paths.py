"""From users' patterns to the files that a source reads."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from shufcache.globs import StrPath, distinct, files_under, holds_cache, matched, pattern_texts
from shufcache.sources import doubts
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
        if format:
            doubts.refuse_mixed_export(files, pattern)
        found += files
        others += rest
    if others:
        folders = {folder for each in set(map(os.path.dirname, found)) for folder in PurePath(each, "_").parents}
        if left_out := {path for path in set(others).difference(found) if PurePath(path) not in folders}:
            log.warning(
                "Left out, as folders or as not named like the format: %d, such as %r.", len(left_out), min(left_out)
            )
    found = distinct(found)
    if format:
        doubts.tell(found)
    return found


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
    if holds_cache(folder):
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
