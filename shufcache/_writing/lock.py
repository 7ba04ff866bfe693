"""One writer for each folder. The lock is the operating system's, so it dies with its process."""

import os
import platform
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from shufcache._base import disk, log
from shufcache._storage.folder import BUILDER, CHECKPOINT, LOCK, Folder
from shufcache._writing import staleness
from shufcache.errors import ShufcacheError

if TYPE_CHECKING:
    from filelock import BaseFileLock

_QUIET_SECONDS = 1.0
_taken: "WeakValueDictionary[tuple[int, int, str], BaseFileLock]" = WeakValueDictionary()  # by process, thread, folder


def _acquire(folder: Folder, seconds: float) -> "BaseFileLock | None":
    import filelock  # here, since it is slow to import and readers never need it

    lock = filelock.FileLock(folder.path / LOCK)
    try:
        lock.acquire(timeout=seconds, poll_interval=0.05)
    except filelock.Timeout:
        return None
    return lock


@contextmanager
def writing(folder: Folder) -> Iterator[None]:
    """Wait, for as long as it takes, to be the folder's only writer. Leaves no unneeded file behind."""
    folder.refuse_foreign()
    holder = os.getpid(), threading.get_ident(), os.path.realpath(folder.path)
    if (earlier := _taken.get(holder)) and earlier.is_locked:
        raise ValueError(
            f"{folder} is already being written by the adapt() that reads this source, and this call would wait for "
            "it for ever. Give each cache its own path."
        )
    with folder.explaining_failures():
        disk.make_folder(folder.path)
        lock = _acquire(folder, _QUIET_SECONDS)
        if lock is None:
            log.warning("Waiting for %s, which is writing %s.", _builder(folder), folder)
        while lock is None:
            lock = _acquire(folder, 3600)
    try:
        _taken[holder] = lock
        yield
    finally:
        _clean_and_release(folder, lock)


def _clean_and_release(folder: Folder, lock: "BaseFileLock") -> None:
    try:
        with suppress(OSError):  # the next writer cleans up instead
            folder.remove_orphans()
    finally:  # also on Ctrl-C: a notebook keeps the traceback, which would keep the lock
        lock.release()


def process_name() -> str:
    return f"process {os.getpid()} on {platform.node()}"


def announce(folder: Folder, name: str | None = None) -> bool:
    """Tell waiters who is building. Returns whether an earlier builder left without finishing."""
    marker = folder.path / BUILDER
    unfinished = marker.exists()
    with closing(disk.Appender(marker)) as file:
        file.write((name or process_name()).encode(errors="replace"))
        file.flush()
    return unfinished


def _builder(folder: Folder) -> str:
    try:
        name = (folder.path / BUILDER).read_text("utf-8", "replace")[:300]
    except OSError:
        name = ""
    return name if name and name.isprintable() else "another process"


def clean_up(folder: Folder) -> None:
    """Remove what dead writers left beside a finished build, if that is possible without waiting."""
    with suppress(OSError, ShufcacheError):
        has_leftovers = folder.leftovers(folder.read()) or {BUILDER, CHECKPOINT} & set(folder.names())
        if has_leftovers and (lock := _acquire(folder, 0)):
            try:
                current, checkpoint = folder.read(), folder.checkpoint()
                # A checkpoint stays if the call that began it would still build, and so continue it.
                if not checkpoint or (current and not staleness.why_stale(current.origin, checkpoint.origin)):
                    folder.remove(CHECKPOINT, BUILDER)
            finally:
                _clean_and_release(folder, lock)
