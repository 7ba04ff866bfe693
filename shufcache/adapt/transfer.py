"""New builds from the parts of existing ones, with no record decoded: merging and copying."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from shufcache import disk
from shufcache.adapt import lock, log
from shufcache.adapt.ensure import committed, existing
from shufcache.adapt.progress import progress_bar
from shufcache.build import Build
from shufcache.folder import BUILDER, Folder
from shufcache.manifest import Manifest, Origin, Part, new_id
from shufcache.stores.local import Store

_CHUNK_BYTES = 8 << 20


def _ingredients(build: Build) -> tuple[str, ...]:
    """The adapted builds whose records this one holds, in order."""
    return build.manifest.origin.merged or (build.manifest.build,)


def merge(inputs: Sequence[Build | None], folder: Folder, force: bool) -> Build:
    """Join builds in `folder`. None stands for the build that the folder itself holds."""
    before = existing(folder, force)
    if before and not force and _is_merged(before, _resolve(inputs, before)):
        lock.tidy(folder)
        return before
    with lock.writing(folder), folder.explaining_failures():
        current = existing(folder, force)
        builds = _resolve(inputs, current)
        ours = current and (not before or before.manifest.build != current.manifest.build)
        if current and (ours or not force) and _is_merged(current, builds):
            return current
        grows = current is not None and any(build is current for build in builds)
        if current and not grows and not force:
            log.warning("Replacing %s: it was not merged from these builds.", folder)
        lock.announce(folder)
        parts: list[Part] = []
        for build in builds:
            build.require_whole()
            parts += build.manifest.parts if build is current else _bring(build, folder, link=True)
        # A cache that grows in place keeps its origin, so that the call which adapted it still finds it current.
        origin = current.manifest.origin if current and grows else Origin()
        origin = replace(origin, merged=tuple(name for build in builds for name in _ingredients(build)))
        first = builds[0].manifest
        return _commit(folder, Manifest(new_id(), first.backend, first.compression, origin, tuple(parts)))


def _resolve(inputs: Sequence[Build | None], current: Build | None) -> list[Build]:
    """The builds to join. A cache that grows in place takes no build twice, so a rerun adds nothing."""
    if all(inputs):
        return [build for build in inputs if build]
    if current is None:
        raise FileNotFoundError("The cache that was to grow is gone or damaged.")
    held, builds = set(_ingredients(current)), []
    for build in inputs:
        if build is None:
            builds.append(current)
        elif held.isdisjoint(_ingredients(build)):
            builds.append(build)
            held.update(_ingredients(build))
        elif not held.issuperset(_ingredients(build)):
            raise ValueError(
                f"{str(current.store.folder)!r} would hold some of the records of {str(build.store.folder)!r} "
                "twice. Merge only the caches that are new."
            )
    return builds


def _is_merged(current: Build, builds: list[Build]) -> bool:
    wanted = tuple(name for build in builds for name in _ingredients(build))
    return wanted == _ingredients(current) and not current.store.faults


def copy(build: Build, folder: Folder) -> Build:
    """Copy a build, and commit the copy only when each of its records has passed its check."""
    build = build.reopened()
    build.require_whole()
    if (before := existing(folder, force=True)) and _is_copy(before, build):
        lock.tidy(folder)
        return before
    with lock.writing(folder), folder.explaining_failures():
        if current := existing(folder, force=True):
            if _is_copy(current, build):
                return current
            log.warning("Replacing %s: it is not an intact copy of this build.", folder)
        lock.announce(folder)
        with progress_bar(None, "copy", "B", sum(build.manifest.files.values())) as show:
            parts = _bring(build, folder, link=False, show=show)
        copied = Store(folder.path, parts)
        for number in copied.damaged():
            raise (copied if build.store.is_intact() else build.store).damage(number, "its checksum does not match")
        return _commit(folder, replace(build.manifest, parts=tuple(parts)))


def _is_copy(found: Build, build: Build) -> bool:
    return found.manifest.build == build.manifest.build and found.store.is_intact()


def _commit(folder: Folder, manifest: Manifest) -> Build:
    folder.write(manifest)
    folder.remove(BUILDER)
    return committed(folder)


def _bring(build: Build, folder: Folder, link: bool, show: Callable[[int], object] = int) -> list[Part]:
    """Put a build's parts in a folder under new names, which can clash with nothing there."""
    parts, done = [replace(part, id=new_id()) for part in build.manifest.parts], 0
    for number, (old, new) in enumerate(zip(build.manifest.parts, parts, strict=True)):
        for (name, size), new_name in zip(old.files.items(), new.files, strict=True):
            if link and _linked(build.store.folder / name, folder.path / new_name):
                continue
            content = build.store.file(number, name).data[:size]
            with closing(disk.Appender(folder.path / new_name)) as file:
                for start in range(0, size, _CHUNK_BYTES):
                    file.write(chunk := content[start : start + _CHUNK_BYTES])
                    show(done := done + len(chunk))
                file.sync()
    return parts


def _linked(source: os.PathLike[str], target: os.PathLike[str]) -> bool:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # another file system, one without links, or a file that a rebuild has just removed
        return False
    return True
