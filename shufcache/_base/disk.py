"""Mapping, appending to, syncing and replacing a cache's files, and all that differs between platforms."""

import ctypes
import io
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

if sys.platform != "win32":
    import resource

NO_BYTES: NDArray[np.uint8] = np.empty(0, np.uint8)
_HUGE_PAGE = 2 << 20
# Reads past the page cache keep to these blocks. Many disks take 512 bytes too, but read a part of a block more slowly.
BLOCK_BYTES = 4096


class Appender:
    """A file that grows at its end, from a given size. What was written since the last `flush` is lost on `close`.

    It writes whole, aligned huge pages. Linux can then keep them whole in the page cache, and map each in one fault,
    which makes both writing and random reads faster.
    """

    def __init__(self, path: Path, size: int = 0) -> None:
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self._file.truncate(size)
        self._page = np.empty(_HUGE_PAGE, np.uint8).data
        self._written = self._filled = size % _HUGE_PAGE

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            piece, rest = rest[: _HUGE_PAGE - self._filled], rest[_HUGE_PAGE - self._filled :]
            self._page[self._filled : self._filled + len(piece)] = piece
            self._filled += len(piece)
            if self._filled == _HUGE_PAGE:
                self.flush()
                self._written = self._filled = 0

    def flush(self) -> None:
        while self._written < self._filled:
            self._written += os.write(self._file.fileno(), self._page[self._written : self._filled])

    def sync(self) -> None:
        self.flush()
        self.sync_written()

    def sync_written(self) -> None:
        """Sync what has reached the system so far. Another thread may call this while writing goes on."""
        _sync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # there, fsync leaves the data in the drive's own cache
        import fcntl

        with suppress(OSError):  # network file systems lack the call
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's names, survive a power cut."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        sync(folder.parent)


def replace(path: Path, data: bytes, draft: Path) -> None:
    """Give `path` this content, whole or not at all, after every name made in its folder so far."""
    file = Appender(draft)
    try:
        file.write(data)
        file.sync()
    finally:
        file.close()
    sync(path.parent)
    os.replace(draft, path)
    sync(path.parent)


def map_file(path: Path) -> NDArray[np.uint8]:
    """A file as a read-only array. It holds no descriptor, and is unmapped with its last view."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size == 0:
            return NO_BYTES
        if sys.platform == "win32":
            return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
        # Before Python 3.13 the mmap module keeps a descriptor for each map, and a cache may have thousands.
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return np.asarray(_Mapping(address, size))


def open_for_ranges(path: Path, direct: bool) -> io.FileIO:
    """A file for which the system reads no further than it is asked, and if `direct` keeps no copy."""
    extra = getattr(os, "O_DIRECT", 0) if direct else 0
    file = io.FileIO(path, opener=lambda name, flags: os.open(name, flags | extra))
    if sys.platform == "linux" and not direct:
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
    return file


def lazy_bytes(size: int, huge_pages: bool = False) -> NDArray[np.uint8]:
    """Zeros that take memory only as they are written, and give it back to the system when they are dropped."""
    if size < mmap.PAGESIZE:
        return np.zeros(size, np.uint8)
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(-1, size), np.uint8)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def major_faults() -> int:
    """How often this thread has waited for the disk on touching a page. Windows does not say."""
    if sys.platform != "win32":
        return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_majflt
    return 0


def physical_memory() -> int:
    if sys.platform == "win32":
        return 8 << 30
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def after_fork(call: Callable[[], object]) -> None:
    """Make this call in each child that is forked from now on."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=call)


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, True), "shape": (size,), "typestr": "|u1"}
        weakref.finalize(self, _libc().munmap, address, size).atexit = False  # threads may still be reading


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc
