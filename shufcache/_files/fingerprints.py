"""The files that a cache depends on, as names, sizes and times."""

import os
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from shufcache._files.patterns import escaped, expand_ranges, fixed_part, globbed, unhidden


def fingerprints(patterns: Sequence[Path], own_folder: Path) -> Iterator[str]:
    """A line for each file. Names are relative to their pattern, so that moving the data changes nothing."""
    own = os.path.realpath(own_folder)
    for pattern in expand_ranges(map(str, patterns)):
        root = pattern if os.path.isdir(pattern) else fixed_part(pattern)
        # The pattern was made absolute, so a "[" in the name of the working folder must not act as a glob.
        matches = [pattern] if os.path.exists(pattern) else list(globbed(escaped(pattern), unhidden))
        if not matches:
            raise _missing(f"depends_on names {pattern!r}, which matches no file")
        for path in sorted({path for match in matches for path in _files(match, own)}):
            yield _line(path, os.path.relpath(path, root))


def listed_fingerprints(paths: Sequence[str], own_folder: Path) -> Iterator[str]:
    """A line for each of a source's own files. Names are relative to the deepest folder that holds them all."""
    own = os.path.realpath(own_folder)
    places = [os.path.split(path) for path in paths]
    folders = {folder for folder, _ in places}  # few, where files may be millions
    routes = {folder: Path(os.path.abspath(folder)).parts for folder in folders if os.path.realpath(folder) != own}
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*routes.values(), strict=False))))
    prefixes = {folder: "".join(f"{name}/" for name in route[shared:]) for folder, route in routes.items()}
    for path, (folder, name) in zip(paths, places, strict=True):
        if folder in prefixes:
            yield _line(path, prefixes[folder] + name)


def _line(path: str, name: str) -> str:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise _missing(f"The cache depends on {path!r}, which is gone") from None
    return f"{name.replace(os.sep, '/')} {status.st_size} {status.st_mtime_ns}"


def _missing(what: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"{what}. Nothing was changed. To read an existing cache without its source files, use shufcache.load()."
    )


def _files(path: str, own: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    real = os.path.realpath(path)
    if real == own or os.path.dirname(real) == own or real in above:
        return
    if not os.path.isdir(path):
        if os.path.exists(path):  # not a dangling link
            yield path
        return
    with os.scandir(path) as scan:
        entries = list(scan)
    for entry in entries:
        if entry.is_file(follow_symlinks=False):
            yield entry.path
        else:
            yield from _files(entry.path, own, above | {real})
