"""Opening the build that a folder holds now."""

from contextlib import suppress
from typing import NamedTuple

from shufcache.errors import CorruptCacheError, ShufcacheError
from shufcache.folder import Folder
from shufcache.manifest import Manifest
from shufcache.stores.local import Store


class Build(NamedTuple):
    manifest: Manifest
    store: Store

    def reopened(self) -> "Build":
        """This build with its files mapped afresh, unless it was replaced. A map is unsafe once its file is cut."""
        folder = Folder(self.store.folder)
        store = Store(folder.path, self.manifest.parts)
        with suppress(ShufcacheError, ValueError):
            if store.faults and folder.read() != self.manifest:
                return self
        return Build(self.manifest, store)

    def require_whole(self) -> None:
        for name, fault in self.store.faults.items():
            raise CorruptCacheError(
                f"{str(self.store.folder / name)!r} {fault}. Restore the cache from a copy, or rebuild with "
                "adapt(force=True). load() still opens it, and verify() lists the records that are lost."
            )


def open_build(folder: Folder) -> Build | None:
    """Takes no lock. If a rebuild removes a file before it is mapped, the new build is opened instead."""
    manifest = folder.read()
    while manifest:
        store = Store(folder.path, manifest.parts)
        if not store.faults or (latest := folder.read()) == manifest:
            return Build(manifest, store)
        manifest = latest
    return None
