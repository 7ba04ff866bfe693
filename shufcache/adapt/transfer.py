"""New builds from the parts of existing ones, with no record decoded: merging and copying."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from shufcache import disk
from shufcache.adapt import lock, log
from shufcache.adapt.ensure import committed, existing
from shufcache.adapt.progress import progress_bar
from shufcache.build import Build
from shufcache.folder import BUILDER, CHECKPOINT, Folder
from shufcache.manifest import Manifest, Origin, Part, file_sizes, new_id
from shufcache.stores.local import Store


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
            build.store.require_whole()
            parts += build.manifest.parts if build is current else _linked_parts(build, folder)
        # A cache that grows in place keeps its origin, so that the call which adapted it still finds it current.
        origin = current.manifest.origin if current and grows else Origin()
        origin = replace(origin, merged=tuple(name for build in builds for name in _ingredients(build)))
        first = builds[0].manifest
        return commit(folder, Manifest(new_id(), first.backend, first.compression, origin, tuple(parts)))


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
                f"{current.home} would hold some of the records of {build.home} "
                "twice. Merge only the caches that are new."
            )
    return builds


def _is_merged(current: Build, builds: list[Build]) -> bool:
    wanted = tuple(name for build in builds for name in _ingredients(build))
    return wanted == _ingredients(current) and not current.store.faults


def copy(build: Build, folder: Folder) -> Build:
    """Copy a build, and commit the copy only when each of its records has passed its check."""
    build = build.reopened()
    build.store.require_whole()
    if (before := existing(folder, force=True)) and _is_copy(before, build):
        lock.tidy(folder)
        return before
    with lock.writing(folder), folder.explaining_failures():
        if current := existing(folder, force=True):
            if _is_copy(current, build):
                return current
            log.warning("Replacing %s: it is not an intact copy of this build.", folder)
        lock.announce(folder)
        if not (copied := _continued(build, folder, current)):
            copied = replace(build.manifest, parts=_renamed(build))
            folder.write(copied, CHECKPOINT)
            folder.sweep()
            for number in (store := _filled(build, folder, copied.parts)).damaged():
                folder.remove(CHECKPOINT)
                raise (store if build.store.is_intact() else build.store).damage(number, "its checksum does not match")
        return commit(folder, copied)


def _continued(build: Build, folder: Folder, current: Build | None) -> Manifest | None:
    """Finish an interrupted copy of this build. Its files were not all synced, so only the check vouches for them."""
    begun = folder.checkpoint()
    if not begun or begun.progress is not None or (current and current.manifest.parts == begun.parts):
        return None
    unnamed = [[replace(part, id="") for part in each.parts] for each in (begun, build.manifest)]
    if begun.build != build.manifest.build or unnamed[0] != unnamed[1]:
        return None
    log.warning("Continuing the copy in %s.", folder)
    return begun if _filled(build, folder, begun.parts).is_intact() else None


def _filled(build: Build, folder: Folder, parts: Sequence[Part]) -> Store:
    """Append to each file what it lacks."""
    sizes = file_sizes(parts)
    there = {
        name: min(size, (folder.path / name).stat().st_size) for name in folder.names() if (size := sizes.get(name))
    }
    done = sum(there.values())
    with progress_bar(None, "copy", "B", sum(sizes.values()), done) as show:
        for old, new in zip(build.manifest.parts, parts, strict=True):
            for name, new_name in zip(old.files, new.files, strict=True):
                start = there.get(new_name, 0)
                _append(counted(build.store.content(old, name, start), done, show), folder.path / new_name, start)
                done += sizes[new_name] - start
    return Store(folder.path, parts)


def counted(pieces: Iterable[memoryview], done: int, show: Callable[[int], object]) -> Iterator[memoryview]:
    """The same pieces, each added to a progress bar once it has been used."""
    for piece in pieces:
        yield piece
        show(done := done + len(piece))


def _append(pieces: Iterable[memoryview], path: Path, start: int = 0) -> None:
    with closing(disk.Appender(path, start)) as file:
        for piece in pieces:
            file.write(piece)
        try:
            file.sync()
        except OSError:  # a sync that is tried again can falsely pass
            path.unlink()
            raise


def _is_copy(found: Build, build: Build) -> bool:
    return found.manifest.build == build.manifest.build and found.store.is_intact()


def commit(folder: Folder, manifest: Manifest) -> Build:
    folder.write(manifest)
    folder.remove(CHECKPOINT, BUILDER)
    return committed(folder)


def _renamed(build: Build) -> tuple[Part, ...]:
    """New names can clash with nothing in the folder."""
    return tuple(replace(part, id=new_id()) for part in build.manifest.parts)


def _linked_parts(build: Build, folder: Folder) -> tuple[Part, ...]:
    parts = _renamed(build)
    for old, new in zip(build.manifest.parts, parts, strict=True):
        for name, new_name in zip(old.files, new.files, strict=True):
            if not _linked(Path(build.home.path, name), folder.path / new_name):
                _append(build.store.content(old, name), folder.path / new_name)
    return parts


def _linked(source: os.PathLike[str], target: os.PathLike[str]) -> bool:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # another file system, one without links, or a file that a rebuild has just removed
        return False
    return True
