"""Limiting a process's memory, page cache included. It imports nothing large, so that a child can join at once."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def limited(size: int) -> Iterator[Path]:
    """A memory cgroup under this process's own."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    mount, limit = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    path = Path("/sys/fs/cgroup", mount, groups[mount].lstrip("/"), f"shufcache-{os.getpid()}")
    try:
        path.mkdir()
        try:
            (path / limit).write_text(str(size))
            yield path
        finally:
            path.rmdir()
    except PermissionError as error:
        raise SystemExit(f"The disk section needs the right to make a memory cgroup: {error}") from None


def join(group: Path) -> None:
    """What the process holds already, such as its imports, is not counted."""
    (group / "cgroup.procs").write_text(str(os.getpid()))
