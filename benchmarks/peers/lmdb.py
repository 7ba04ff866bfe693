"""LMDB with one pickled record to a key."""

import struct
from collections.abc import Iterable

import lmdb

from benchmarks.peers.base import Store, chunks, dumps, loads
from benchmarks.workloads import Record

# Big-endian keys sort as their numbers do, which appending needs.
key = struct.Struct(">Q").pack


class LmdbPickle(Store):
    def write(self) -> None:
        # A huge map costs nothing and never needs to grow. The caller's one sync replaces one per commit.
        with lmdb.open(str(self.folder), map_size=1 << 40, sync=False) as env:
            for chunk in chunks(enumerate(self.source)):
                with env.begin(write=True) as txn:
                    # Appending skips the search for each key, and fills the pages.
                    txn.cursor().putmulti(((key(i), dumps(record)) for i, record in chunk), append=True)

    def open(self) -> None:
        # Nothing writes any more, so no lock is needed, and one transaction serves every read.
        self.env = lmdb.open(str(self.folder), readonly=True, lock=False, readahead=not self.cold)
        # With buffers, pickle reads straight from the map.
        self.txn = self.env.begin(buffers=True)
        self.cursor = self.txn.cursor()

    def at(self, index: int) -> Record:
        return loads(self.txn.get(key(index)))

    def take(self, indices: list[int]) -> Iterable[Record]:
        if self.cold:
            with self.env.begin(buffers=True) as txn:
                return [loads(txn.get(key(index))) for index in indices]
        return (loads(value) for _, value in self.cursor.getmulti(list(map(key, indices))))
