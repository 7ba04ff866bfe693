"""Cache, the Dataset of stored records, and the functions that make one."""

import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from shufcache import arguments as check
from shufcache._native import NATIVE
from shufcache.adapt import staleness, transfer
from shufcache.adapt.upload import upload
from shufcache.bucket import Bucket
from shufcache.build import Build, Home, open_build
from shufcache.errors import CacheChangedError, CorruptCacheError, NotAdaptedError
from shufcache.folder import MANIFEST, Folder
from shufcache.globs import StrPath
from shufcache.manifest import BACKENDS, COMPRESSIONS, dumps
from shufcache.pipeline.ops import Indexed
from shufcache.pipeline.shuffling import Shuffle
from shufcache.pipeline.steps import step
from shufcache.pipeline.stream import Dataset
from shufcache.reader import Stored
from shufcache.recipe import Recipe, as_stream
from shufcache.stores import budget
from shufcache.url import is_url


@dataclass(frozen=True)
class CacheInfo:
    """What `Cache.info()` returns."""

    path: Path | str  # a URL is a str, without its credentials
    count: int
    nbytes: int  # on disk
    parts: int
    backend: str  # "mixed" after a merge of both, and so for compression
    compression: str | None
    key: Any
    fields: dict[str, str]  # each leaf's dotted path, and its types
    native: bool  # whether the C kernel is running


class _Order(NamedTuple):
    return_shuffled: bool
    seed: int
    reshuffle_each_iteration: bool


def _order(return_shuffled: bool, seed: int, reshuffle: bool) -> _Order:
    shuffled = check.flag("return_shuffled", return_shuffled)
    return _Order(shuffled, check.seed(seed), check.flag("reshuffle_each_iteration", reshuffle))


class Cache(Dataset):
    """A Dataset of records on disk. `cache`, `load` and `merge` make one."""

    def __init__(self, stored: Stored, order: _Order, recipe: Recipe | None = None) -> None:
        self._order, self._recipe = order, recipe
        self._all_stored: weakref.WeakSet[Stored] = weakref.WeakSet()
        defaults = {"return_shuffled": True, "reshuffle_each_iteration": True}
        super().__init__(self._use(stored), step("cache", defaults, path=stored.home.path, **order._asdict()))

    def _use(self, stored: Stored) -> Indexed:
        self._stored = stored
        self._all_stored.add(stored)
        shuffled, seed, reshuffle = self._order
        return Shuffle(stored, seed, reshuffle) if shuffled else stored

    def _outline(self) -> str:
        return self._step.outline("path")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_recipe": None, "_all_stored": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_all_stored": weakref.WeakSet([state["_stored"]])})

    def adapt(self, *, force: bool = False, progress: bool | None = None) -> Self:
        """Store the source, unless a complete and current cache is there, or `force` asks for a new one.

        `progress=None` shows a bar on a terminal or in a notebook.

        >>> data = cache(range(1000)).adapt()
        >>> data.adapted, len(data)
        (True, 1000)
        """
        force = check.flag("force", force)
        progress = None if progress is None else check.flag("progress", progress)
        stored = self._stored
        stored.require_open()
        if self._recipe is None:
            if force:
                raise ValueError("This cache was loaded, merged or unpickled, so it has no source. Use cache().")
            stored.reader.build.store.require_whole()
            return self
        build = self._recipe.adapt(force, progress)
        if stored.is_bound and stored.reader.build.manifest != build.manifest:
            # Views and iterators made before now keep the build that they have: builds never mix.
            self._op = self._use(Stored(stored.home, self._recipe.find, stored.budget))
        self._stored.bind(build)
        return self

    @property
    def adapted(self) -> bool:
        """Whether the cache can be read without calling `adapt()`.

        >>> cache(range(3)).adapted
        False
        """
        try:
            return not self._stored.reader.store.faults
        except (NotAdaptedError, CorruptCacheError, CacheChangedError):
            return False

    def info(self) -> CacheInfo:
        """Facts about the cache. This reads no record, and needs none of their classes.

        >>> cache([{"text": "a", "label": 1}]).adapt().info().fields
        {'text': 'str', 'label': 'int'}
        """
        reader = self._stored.reader
        manifest, path = reader.build.manifest, self._stored.home.path
        backends = {part.backend for part in manifest.parts} or {manifest.backend}
        compressions = {part.compression for part in manifest.parts} or {manifest.compression}
        return CacheInfo(
            path=path,
            count=manifest.count,
            nbytes=sum(manifest.files.values()) + len(dumps(manifest)),
            parts=len(manifest.parts),
            backend=backends.pop() if len(backends) == 1 else "mixed",
            compression=compressions.pop() if len(compressions) == 1 else "mixed",
            key=json.loads(manifest.origin.key or "null"),
            fields=reader.decoder.fields(),
            native=NATIVE,
        )

    def verify(self) -> list[int]:
        """Check every record against its checksum, and return the numbers of the damaged ones.

        >>> cache(range(1000)).adapt().verify()
        []
        """
        return list(self._stored.reader.build.reopened().store.damaged(self._stored.budget))

    def copy_to(self, path_or_url: StrPath, *, storage_options: Mapping[str, Any] | None = None) -> "Cache":
        """Copy the cache to a folder or a URL, check every record of the copy, and open it in the same order.

        A copy that was interrupted goes on. `storage_options` are those of the destination.

        >>> with tempfile.TemporaryDirectory() as folder:
        ...     len(cache(range(3)).adapt().copy_to(folder))
        3
        """
        home, build = home_of(path_or_url, storage_options), self._stored.reader.build
        copy = transfer.copy(build, home) if isinstance(home, Folder) else upload(build, home)
        return _opened(copy, self._order, self._stored.budget)

    def close(self) -> None:
        """Release the files, and remove a temporary cache. Records that were read stay valid."""
        for stored in self._all_stored:
            stored.close()
        if remove := _temporary.get(self._stored.home):
            remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


# By the Folder object, which a cache and its views share, and which a pickled copy does not.
_temporary: weakref.WeakKeyDictionary[Home, Callable[[], object]] = weakref.WeakKeyDictionary()


def _temporary_folder() -> Folder:
    folder = Folder(tempfile.mkdtemp(prefix="shufcache-"))
    _temporary[folder] = weakref.finalize(folder, _remove_temporary, folder.path, os.getpid())
    return folder


def _remove_temporary(path: Path, maker: int) -> None:
    if os.getpid() == maker:
        shutil.rmtree(path, ignore_errors=True)


def home_of(path_or_url: StrPath, storage_options: Mapping[str, Any] | None) -> Home:
    if is_url(path_or_url):
        return Bucket(str(path_or_url), storage_options)
    return Folder(path_or_url)


class _UnfinishedError(NotAdaptedError, FileNotFoundError):
    """To `load`, a cache that was begun but not finished is also one that is not there."""


def _find(folder: Home) -> Build:
    if build := open_build(folder):
        if isinstance(folder, Bucket):
            folder.get(MANIFEST, 1, 1)  # better to learn now that Range is ignored than after fetching a whole part
        return build
    if isinstance(folder, Bucket):
        raise FileNotFoundError(f"There is no finished cache at {folder}. Upload one with copy_to().")
    if folder.is_begun():
        raise _UnfinishedError(f"The cache {folder} was begun but has not been finished. Call adapt() on it.")
    raise FileNotFoundError(f"There is no cache at {folder}. Make one with cache(source, path).adapt().")


def _opened(build: Build, order: _Order, memory_budget: int | None) -> Cache:
    stored = Stored(build.home, partial(_find, build.home), memory_budget)
    stored.bind(build)
    return Cache(stored, order)


def cache(
    source: Any,
    path: StrPath | None = None,
    *,
    return_shuffled: bool = True,
    seed: int = 0,
    reshuffle_each_iteration: bool = True,
    backend: Literal["flat", "lmdb"] = "flat",
    compression: Literal["zstd"] | None = None,
    key: Any = None,
    depends_on: StrPath | Iterable[StrPath] = (),
    memory_budget: int | str | None = None,
) -> Cache:
    """A cache of `source` in the folder `path`, or in a temporary one. Call `adapt()` on it before reading.

    `source` is an iterable, or a function of no arguments that returns one. The cache is rebuilt when `key`,
    any JSON value, or a file in `depends_on` differs from what it was built with. `memory_budget`, in bytes or as
    text such as "2GB", bounds what a pass reads ahead when the cache is not in the page cache.

    >>> with cache(({"y": n} for n in range(6)), seed=0).adapt() as data:
    ...     [batch["y"].tolist() for batch in data.batch(3)]
    [[3, 1, 0], [4, 2, 5]]
    """
    as_stream(source)
    order = _order(return_shuffled, seed, reshuffle_each_iteration)
    storage = (
        check.choice("backend", backend, BACKENDS),
        check.choice("compression", compression, COMPRESSIONS),
    )
    demand = staleness.Demand(staleness.canonical_key(key), staleness.dependency_paths(depends_on))
    read_ahead = budget.parse(memory_budget)
    folder = _temporary_folder() if path is None else Folder(path)
    recipe = Recipe(source, folder, *storage, demand)
    return Cache(Stored(folder, recipe.find, read_ahead), order, recipe)


def load(
    path_or_url: StrPath,
    *,
    return_shuffled: bool = True,
    seed: int = 0,
    reshuffle_each_iteration: bool = True,
    memory_budget: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Cache:
    """Open a finished cache, whatever it was built from, in a folder or at a URL such as "s3://bucket/train".

    `storage_options` go to the fsspec client of that URL. A folder needs none, and ignores them.

    >>> made = cache(range(5)).adapt()
    >>> list(load(made.info().path, return_shuffled=False))
    [0, 1, 2, 3, 4]
    """
    order = _order(return_shuffled, seed, reshuffle_each_iteration)
    read_ahead = budget.parse(memory_budget)
    return _opened(_find(home_of(path_or_url, storage_options)), order, read_ahead)


def merge(paths: Iterable[StrPath], path: StrPath, *, force: bool = False) -> Cache:
    """Join caches, in the order given, into one at `path`. If `path` is among them, it grows in place.

    >>> first, second = cache([1, 2]).adapt(), cache([3]).adapt()
    >>> list(merge([first.info().path, second.info().path], first.info().path).unshuffled())
    [1, 2, 3]
    """
    if isinstance(paths, str | bytes | os.PathLike | Dataset) or not isinstance(paths, Iterable):
        raise TypeError(f"merge() takes a list of paths, not {type(paths).__name__}.")
    force, folder, folders = check.flag("force", force), Folder(path), [Folder(each) for each in paths]
    if not folders:
        raise ValueError("merge() needs at least one cache.")
    builds = [_find(each) for each in folders]
    is_own = [folder.path.exists() and each.path.samefile(folder.path) for each in folders]
    if sum(is_own) > 1:
        raise ValueError(f"{folder} is listed twice among the caches that are to be merged into it.")
    inputs = [None if own else build for own, build in zip(is_own, builds, strict=True)]
    return _opened(transfer.merge(inputs, folder, force), _Order(True, 0, True), None)
