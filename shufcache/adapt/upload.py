"""Copying a build to object storage. Its parts keep their names, so a second try sees which have arrived."""

from collections.abc import Callable, Iterator
from functools import partial

from shufcache import manifest
from shufcache.adapt import log
from shufcache.adapt.progress import progress_bar
from shufcache.bucket import Bucket
from shufcache.build import Build
from shufcache.errors import CorruptCacheError, FormatVersionError
from shufcache.folder import MANIFEST, foreign_names, not_a_cache
from shufcache.manifest import PART_FILE, Manifest, Part
from shufcache.stores.remote import RemoteStore


def upload(build: Build, bucket: Bucket) -> Build:
    """The manifest goes last, once every record has been read back and checked."""
    if not bucket.url.service.writable:
        raise ValueError(f"{bucket} can only be read. Copy the cache to a folder that the server serves.")
    build = build.reopened()
    build.store.require_whole()
    sizes = bucket.sizes()
    before = _existing(bucket, sizes)
    if before and before != build.manifest:
        log.warning("Replacing %s: it is not a copy of this build.", bucket)
    wanted = build.manifest.files
    missing = {name for name, size in wanted.items() if sizes.get(name) != size}
    _send(build, bucket, missing)
    if damaged := _damaged_parts(bucket, build.manifest):
        for number in build.store.damaged():
            raise build.store.damage(number, "its checksum does not match")
        _send(build, bucket, {name for part in damaged for name in part.files})
        for number in (store := RemoteStore(bucket, build.manifest.parts)).damaged():
            raise store.damage(number, "it does not read back as it was sent")
    if before != build.manifest:
        bucket.put(MANIFEST, lambda: [manifest.dumps(build.manifest)])
    # Other part files may be those of an upload that is under way, since there is no lock here.
    bucket.remove(*(name for name in (before.files if before else ()) if name not in wanted))
    return Build(bucket, build.manifest, RemoteStore(bucket, build.manifest.parts))


def _existing(bucket: Bucket, sizes: dict[str, int]) -> Manifest | None:
    if MANIFEST not in sizes:
        if foreign := foreign_names(sorted(sizes)):
            raise not_a_cache(bucket, foreign)
        return None
    try:
        return bucket.read()
    except FormatVersionError:
        raise
    except CorruptCacheError:
        if not any(map(PART_FILE.fullmatch, sizes)):
            raise not_a_cache(bucket, [MANIFEST]) from None
        return None


def _damaged_parts(bucket: Bucket, content: Manifest) -> list[Part]:
    found = []
    with progress_bar(None, "check", "B", sum(part.size for part in content.parts)) as show:
        done = 0
        for part in content.parts:
            if not RemoteStore(bucket, [part]).is_intact():
                found.append(part)
            show(done := done + part.size)
    return found


def _send(build: Build, bucket: Bucket, names: set[str]) -> None:
    sizes = build.manifest.files
    done = sum(size for name, size in sizes.items() if name not in names)
    with progress_bar(None, "upload", "B", sum(sizes.values()), done) as show:
        for part in build.manifest.parts:
            for name in names.intersection(part.files):
                bucket.put(name, partial(_pieces, build, part, name, done, show))
                done += sizes[name]


def _pieces(build: Build, part: Part, name: str, done: int, show: Callable[[int], object]) -> Iterator[memoryview]:
    for piece in build.store.content(part, name):
        yield piece
        show(done := done + len(piece))
