"""The files that a cache depends on, as names, sizes and times."""

import glob
import os
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path


def fingerprints(patterns: Sequence[Path], own_folder: Path) -> Iterator[str]:
    """A line for each file. Names are relative to their pattern, so that moving the data changes nothing."""
    own = os.path.realpath(own_folder)
    for pattern in patterns:
        if pattern.exists():
            root, matches = pattern if pattern.is_dir() else pattern.parent, [str(pattern)]
        else:
            fixed = list(takewhile(lambda name: not glob.has_magic(name), pattern.parts[:-1]))
            while Path(*pattern.parts[: len(fixed) + 1]).is_dir():  # a real folder may have "[" in its name
                fixed.append(pattern.parts[len(fixed)])
            root = Path(*fixed)
            found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
            matches = [str(root / name) for name in found]
        if not matches:
            raise FileNotFoundError(
                f"depends_on names {str(pattern)!r}, which matches no file. Nothing was changed. "
                "To read an existing cache without its source files, use shufcache.load()."
            )
        for path in sorted({path for match in matches for path in _files(match, own)}):
            status = os.stat(path)
            name = os.path.relpath(path, root).replace(os.sep, "/")
            yield f"{name} {status.st_size} {status.st_mtime_ns}"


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
