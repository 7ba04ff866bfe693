"""Opening the build that a folder or a bucket holds now."""

from contextlib import suppress
from typing import NamedTuple

from shufcache.bucket import Bucket
from shufcache.errors import ShufcacheError
from shufcache.folder import Folder
from shufcache.manifest import Manifest
from shufcache.stores.base import BaseStore
from shufcache.stores.local import Store
from shufcache.stores.remote import RemoteStore

Home = Folder | Bucket


class Build(NamedTuple):
    home: Home
    manifest: Manifest
    store: BaseStore

    def reopened(self) -> "Build":
        """This build with its files opened afresh, unless it was replaced. A map is unsafe once its file is cut."""
        build = _opened(self.home, self.manifest)
        with suppress(ShufcacheError, ValueError):
            if build.store.faults and self.home.read() != self.manifest:
                return self
        return build


def _opened(home: Home, manifest: Manifest) -> Build:
    store = Store(home.path, manifest.parts) if isinstance(home, Folder) else RemoteStore(home, manifest.parts)
    return Build(home, manifest, store)


def open_build(home: Home) -> Build | None:
    """Takes no lock. If a rebuild removes a file before it is mapped, the new build is opened instead."""
    manifest = home.read()
    while manifest:
        build = _opened(home, manifest)
        if not build.store.faults or (latest := home.read()) == manifest:
            return build
        manifest = latest
    return None
