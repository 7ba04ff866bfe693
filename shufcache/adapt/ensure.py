"""The decision that `adapt()` makes: reuse the build, continue one, or begin one."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

from shufcache.adapt import code, lock, log, staleness
from shufcache.adapt.progress import progress_bar
from shufcache.adapt.writing import Pass, Source
from shufcache.build import Build, open_build
from shufcache.errors import CacheChangedError, CorruptCacheError, FormatVersionError
from shufcache.folder import CHECKPOINT, Folder
from shufcache.manifest import Manifest, Origin, new_id
from shufcache.stores.local import Store
from shufcache.tracking import records_read


@dataclass(frozen=True)
class Job:
    folder: Folder
    backend: str
    compression: str | None
    origin: Callable[[], Origin]  # asked again after waiting for the lock, which may take a day
    source: Callable[[], Source]  # only called to build


def existing(folder: Folder, force: bool) -> Build | None:
    """The folder's build. Force replaces a damaged manifest, but never one of a later format."""
    try:
        return open_build(folder)
    except CorruptCacheError as error:
        if not force or isinstance(error, FormatVersionError):
            raise
        return None


def ensure(job: Job, force: bool, progress: bool | None) -> Build:
    """A complete and current build, made now if need be."""
    folder = job.folder
    before, origin = existing(folder, force), job.origin()
    if before and not force and not staleness.why_stale(before.manifest.origin, origin):
        lock.tidy(folder)
        return _reused(job, before, origin)
    _refuse_other_shard(folder, before, origin)
    with lock.writing(folder):
        current, origin = existing(folder, force), job.origin()
        _refuse_other_shard(folder, current, origin)
        if current:
            if reason := staleness.why_stale(current.manifest.origin, origin):
                log.warning("Rebuilding %s: %s.", folder, reason)
            elif not force or not before or current.manifest.build != before.manifest.build:
                return _reused(job, current, origin)
        source = job.source()
        with folder.explaining_failures():
            start = _starting_point(job, origin, source, current, force)
        done = records_read(start.progress and start.progress["mark"])
        with progress_bar(progress, "adapt", source.unit, source.length, done) as show:
            Pass(folder, start, source).run(show)
        return committed(folder)


def committed(folder: Folder) -> Build:
    if (build := open_build(folder)) is None:
        raise CacheChangedError(f"{folder} was removed while it was being written. Try again.")
    build.store.require_whole()
    return build


def _refuse_other_shard(folder: Folder, build: Build | None, origin: Origin) -> None:
    for stored in (build.manifest if build else None, folder.checkpoint()):
        if stored:
            staleness.refuse_other_shard(folder, stored.origin, origin)


def _reused(job: Job, build: Build, origin: Origin) -> Build:
    build.store.require_whole()
    stored = build.manifest
    if code.differs(stored.origin.code, origin.code):
        warnings.warn(
            f"The source's code has changed since {job.folder} was built, and the cache is used as it is. "
            "If the records would differ, give cache() a new key=, or call adapt(force=True).",
            stacklevel=5,
        )
    if (stored.backend, stored.compression) != (job.backend, job.compression):
        log.warning(
            "%s keeps backend=%r and compression=%r. adapt(force=True) rebuilds it with the ones given.",
            *(job.folder, stored.backend, stored.compression),
        )
    return build


def _starting_point(job: Job, origin: Origin, source: Source, current: Build | None, force: bool) -> Manifest:
    folder = job.folder
    unfinished = lock.announce(folder)
    obstacle: str | None = None
    try:
        checkpoint = folder.read(CHECKPOINT)
    except CorruptCacheError:
        checkpoint, obstacle = None, "its checkpoint is damaged"
    if checkpoint and not (current and current.manifest.build == checkpoint.build):
        obstacle = "force=True begins afresh" if force else _obstacle(job, origin, source, checkpoint)
        if obstacle is None:
            log.warning("Continuing the build in %s after %d stored records.", folder, checkpoint.count)
            folder.sweep()
            return checkpoint
    elif unfinished and not obstacle:
        cannot_seek = "the source cannot seek, as a sequence or a Dataset can"
        obstacle = "it stopped before its first checkpoint" if source.seekable else cannot_seek
    if obstacle:
        log.warning("Starting the unfinished build in %s over: %s.", folder, obstacle)
    folder.remove(CHECKPOINT)
    folder.sweep()
    return Manifest(new_id(), job.backend, job.compression, origin)


def _obstacle(job: Job, origin: Origin, source: Source, checkpoint: Manifest) -> str | None:
    """Why a checkpoint cannot be continued."""
    progress = checkpoint.progress
    if progress is None:
        return "it was a copy"
    if not source.seekable:
        return "this source cannot seek"
    if reason := staleness.why_not_continued(checkpoint.origin, origin):
        return reason
    if progress["length"] != source.length:
        return f"the source's length has changed to {source.length}"
    if (checkpoint.backend, checkpoint.compression) != (job.backend, job.compression):
        return "the back end or the compression has changed"
    if not Store(job.folder.path, checkpoint.parts).is_intact():
        return "the records stored so far are damaged"
    return None
