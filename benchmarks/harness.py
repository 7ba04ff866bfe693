"""What every benchmark command needs: clocks, child processes and files. Linux only."""

import argparse
import ctypes
import os
import platform
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Self, TypeVar

T = TypeVar("T")

_hosted: Any = None  # in a child, the object that `Child.host` made


def options(command: str, description: str | None) -> argparse.ArgumentParser:
    """A command line with the flags that every benchmark has."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{command}", description=description)
    parser.add_argument("--scale", type=_positive(float), default=1.0, help="of the sizes; 0.001 is a smoke test")
    parser.add_argument("--rounds", type=_positive(int), default=3, help="timings behind each median (default: 3)")
    parser.add_argument("--dir", type=_folder, default=tempfile.gettempdir(), help="for some GB of data")
    return parser


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not kind(text) > 0:
            raise ValueError
        return kind(text)

    return positive_number


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)


def log(message: str) -> None:
    """Report progress on stderr, which leaves stdout to the Markdown."""
    print(message, file=sys.stderr, flush=True)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def rate(steps: Iterator[int], seconds: float) -> float:
    """Records a second over one window. Each step does some work and yields how many records that was."""
    done, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed < seconds:
        done += next(steps)
        elapsed = time.perf_counter() - start
    return done / elapsed


def keep_freed_memory() -> None:
    """Have glibc reuse freed memory, and not hand it back to the kernel.

    By default, whether a freed batch is handed back depends on what happens to lie above it on the heap.
    If it is, the next batch takes a fault on every page, which for large records outweighs the read.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)  # the most that it allows


def sync_tree(folder: Path) -> None:
    """Flush every file and folder under `folder` to the disk."""
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def evict(folder: Path) -> None:
    """Drop the synced files under `folder` from the page cache, as far as no process has them mapped."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def tree_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def proc_field(file: str, name: str) -> str:
    """The value on the `name: value` line of a file under /proc, or "" if there is none."""
    match = re.search(rf"^{name}\s*:\s*(.*)$", Path("/proc", file).read_text(), re.MULTILINE)
    return match[1] if match else ""


def proc_bytes(file: str, name: str) -> int:
    return int(proc_field(file, name).removesuffix("kB")) * 1024


class Child:
    """A fresh interpreter, so that no library inherits the imports, threads or heap of another.

    It idles between calls, which lets several children take turns at being timed.
    """

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, get_context("spawn"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def run(self, function: Callable[..., T], *args: Any) -> T:
        return self._pool.submit(function, *args).result()

    def host(self, factory: Callable[..., object], *args: Any) -> None:
        """Make an object that stays in the child, for `call`."""
        self.run(_host, factory, *args)

    def call(self, method: Callable[..., T], *args: Any) -> T:
        """Call an unbound method on the hosted object."""
        return self.run(_call, method, *args)

    @contextmanager
    def private_memory(self, interval: float = 0.002) -> Iterator[list[int]]:
        """Sample the child's RssAnon into a list. This is done from outside, where its GIL hides no peak."""
        status = f"{self.run(os.getpid)}/status"
        samples = [proc_bytes(status, "RssAnon")]
        finished = threading.Event()

        def sample() -> None:
            while not finished.wait(interval):
                samples.append(proc_bytes(status, "RssAnon"))

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            yield samples
        finally:
            finished.set()
            sampler.join()


def _host(factory: Callable[..., object], *args: Any) -> None:
    global _hosted
    _hosted = factory(*args)


def _call(method: Callable[..., T], *args: Any) -> T:
    return method(_hosted, *args)
