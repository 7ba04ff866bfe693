"""A build whose parts are written by many tasks, on any machines, and committed once by the process that leads them.

A task may run twice, be killed, or outlive its leader. So each attempt writes parts under new names, the leader
commits only those that it is handed, and it sweeps up the rest. While it leads, its note lies beside the parts. It
takes the note away before it sweeps, and a task that ends and finds no note removes its own parts. If that task
dies too, the next write sweeps them up.
"""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from shufcache import disk
from shufcache.adapt import ensure, lock, log, staleness, transfer, upload
from shufcache.adapt.writing import Pass, Source
from shufcache.bucket import Bucket
from shufcache.build import Build, Home
from shufcache.errors import CacheChangedError, CorruptCacheError, ShufcacheError
from shufcache.folder import BUILDER, CHECKPOINT, MANIFEST, Folder
from shufcache.manifest import PART_FILE, Manifest, Origin, Part, file_sizes, new_id
from shufcache.stores.local import Store


@dataclass(frozen=True)
class Assignment:
    """What each task is sent."""

    home: Home
    start: Manifest  # the build, with no parts yet
    note: str  # names the leader and this build

    def write(self, records: Iterable[Any]) -> tuple[Part, ...]:
        """Store one attempt's records. Its parts are safe on the disk, or checked in the bucket, on return."""
        self._require_leader()
        parts: tuple[Part, ...] = ()
        try:
            if isinstance(self.home, Folder):
                parts = _write_parts(self.home.path, self.start, records).parts
                disk.sync(self.home.path)
            else:
                with tempfile.TemporaryDirectory(prefix=_staging_prefix(self.note)) as staging:
                    content = _write_parts(Path(staging), self.start, records)
                    parts = content.parts
                    staged = Build(Folder(staging), content, Store(Path(staging), parts))
                    upload.send_parts(staged, self.home, set(content.files), progress=False)
            self._require_leader()
        except BaseException:
            with suppress(OSError):
                self.home.remove(*file_sizes(parts))
            if isinstance(self.home, Folder):
                lock.tidy(self.home)  # of a half-written part, if the leader has swept and gone
            raise
        return parts

    def is_led(self) -> bool:
        return _note(self.home) == self.note

    def _require_leader(self) -> None:
        if not self.is_led():
            raise CacheChangedError(
                f"In {self.home}, {lock.signature()} does not find the write that it works for. Either that write has "
                "ended or been taken over, or this machine does not see the same place. Give a folder that every "
                "machine has mounted at the same path, or a URL."
            )


# Runs the tasks, and gives the parts of one attempt at each, in the order of their records.
Run = Callable[[Assignment], Iterable[Part]]

# Calls a function once on every machine that may have run a task.
Everywhere = Callable[[Callable[[], None]], None]


@dataclass(frozen=True)
class Job:
    backend: str
    compression: str | None
    demand: staleness.Demand
    run: Run
    everywhere: Everywhere

    def origin(self, home: Home) -> Origin:
        """Nothing is known of the tasks' code, so a later adapt() must not take it for changed."""
        return replace(self.demand.origin(home, (), (), ()), code=None)

    def assignment(self, home: Home, origin: Origin) -> Assignment:
        start = Manifest(new_id(), self.backend, self.compression, origin)
        return Assignment(home, start, f"{lock.signature()} (build {start.build})".encode(errors="replace").decode())


def build(home: Home, job: Job, force: bool) -> None:
    """Leave a complete and current build there, running the tasks only if there is none."""
    if isinstance(home, Folder):
        _build_in_folder(home, job, force)
    else:
        _build_in_bucket(home, job, force)


def _build_in_folder(folder: Folder, job: Job, force: bool) -> None:
    before, origin = ensure.existing(folder, force), job.origin(folder)
    if before and not force and not staleness.why_stale(before.manifest.origin, origin):
        before.store.require_whole()
        lock.tidy(folder)
        return _say_reused(folder, before.manifest, job, origin)
    with lock.writing(folder):
        current, origin = ensure.existing(folder, force), job.origin(folder)
        is_new = current and (not before or before.manifest.build != current.manifest.build)
        if current and _is_current(folder, current.manifest, origin) and (is_new or not force):
            return current.store.require_whole()
        assignment = job.assignment(folder, origin)
        try:
            with folder.explaining_failures():
                lock.announce(folder, assignment.note)
                folder.remove(CHECKPOINT)
                folder.sweep()
            content = replace(assignment.start, parts=tuple(job.run(assignment)))
            if faults := Store(folder.path, content.parts).faults:
                name = min(faults)
                raise CacheChangedError(
                    f"A task wrote {str(folder.path / name)!r}, and here it {faults[name]}, so nothing was committed. "
                    "Check that the machines share this folder, and that nothing else removes files from it."
                )
            with folder.explaining_failures():
                transfer.commit(folder, content)
        finally:
            with suppress(OSError):
                folder.remove(BUILDER)


def _build_in_bucket(bucket: Bucket, job: Job, force: bool) -> None:
    upload.require_writable(bucket)
    sizes, origin = bucket.sizes(), job.origin(bucket)
    current = upload.existing(bucket, sizes, force)
    if current and _is_current(bucket, current, origin) and not force:
        if gone := upload.lacking(current, sizes):
            raise CorruptCacheError(f"{bucket.where(min(gone))} is missing or cut. Rebuild the cache with force=True.")
        return _say_reused(bucket, current, job, origin)
    # A bucket has no lock, and a dead leader looks like a live one. So the latest takes over, and the other stops.
    assignment = job.assignment(bucket, origin)
    notes = [assignment.note]
    if earlier := _note(bucket):
        log.warning("Taking over %s from a write that has not finished: %a.", bucket, earlier[:300])
        notes.append(earlier)
    bucket.put(BUILDER, lambda: [assignment.note.encode()])
    try:
        content = replace(assignment.start, parts=tuple(job.run(assignment)))
        if not assignment.is_led():
            raise CacheChangedError(
                f"Another write took over {bucket}, so this one committed nothing. "
                "Write to one URL from one process at a time."
            )
    except BaseException:
        _sweep(bucket, assignment)
        raise
    else:
        upload.commit(bucket, content)  # if this fails the parts stay, since the manifest may yet arrive
        _sweep(bucket, assignment)
    finally:
        job.everywhere(_staging_remover(tuple(map(_staging_prefix, notes))))


def _sweep(bucket: Bucket, assignment: Assignment) -> None:
    with suppress(OSError, ShufcacheError):  # the next write tidies up instead
        if not assignment.is_led():
            return
        bucket.remove(BUILDER)
        names = set(filter(PART_FILE.fullmatch, bucket.sizes()))
        # Asked after the listing: another write with parts in it has its note there still, or has committed by now.
        if _note(bucket) is None:
            committed = bucket.read()
            bucket.remove(*names.difference(committed.files if committed else ()))


def _is_current(home: Home, stored: Manifest, origin: Origin) -> bool:
    if reason := staleness.why_stale(stored.origin, origin):
        log.warning("Rebuilding %s: %s.", home, reason)
    return not reason


def _say_reused(home: Home, stored: Manifest, job: Job, origin: Origin) -> None:
    """Other writers of data sets always write, so a caller that named no version may not expect this."""
    if origin == Origin() or (stored.backend, stored.compression) != (job.backend, job.compression):
        log.warning(
            "%s holds a cache with backend=%r and compression=%r, which is used as it is. "
            "To replace it, give a new key=, or force=True.",
            *(home, stored.backend, stored.compression),
        )


def _note(home: Home) -> str | None:
    try:
        data = (home.path / BUILDER).read_bytes() if isinstance(home, Folder) else home.get(BUILDER)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return data.decode(errors="replace")


def _staging_prefix(note: str) -> str:
    """Of the temporary folders where one build's parts wait for their upload."""
    return f"shufcache-{hashlib.sha256(note.encode()).hexdigest()[:16]}-"


def _staging_remover(prefixes: Sequence[str]) -> Callable[[], None]:
    """For what killed tasks left. A closure travels by value, so a machine that runs no task needs no shufcache."""

    def remove() -> None:
        for prefix in prefixes:
            for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
                shutil.rmtree(folder, ignore_errors=True)

    return remove


class _Uncommitted(Folder):
    """A folder as a task may use it: the pass writes parts there, and its manifest stays in memory."""

    content: Manifest

    def write(self, content: Manifest, name: str = MANIFEST) -> None:
        if name == MANIFEST:
            self.content = content

    def remove(self, *names: str) -> None:
        super().remove(*filter(PART_FILE.fullmatch, names))


def _write_parts(path: Path, start: Manifest, records: Iterable[Any]) -> Manifest:
    folder = _Uncommitted(path)
    source = Source(lambda _: zip(count(1), count(), records), seekable=False, length=None)
    Pass(folder, start, source).run(lambda done: None)
    return folder.content
