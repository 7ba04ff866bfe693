"""Cache any iterable on disk once, then replay it in a full, seeded shuffle every epoch."""

from shufcache import sources
from shufcache._api.factories import from_iterable, from_sequence, list_files, load, merge
from shufcache._api.pipelines import Cache, Dataset, Stream, cache
from shufcache._export.shards import export
from shufcache._records.codec.classes import register
from shufcache.errors import (
    CacheChangedError,
    CorruptCacheError,
    FormatVersionError,
    NotAdaptedError,
    NotIndexableError,
    ShufcacheError,
    UnsupportedTypeError,
)

__all__ = [
    "Cache",
    "CacheChangedError",
    "CorruptCacheError",
    "Dataset",
    "FormatVersionError",
    "NotAdaptedError",
    "NotIndexableError",
    "ShufcacheError",
    "Stream",
    "UnsupportedTypeError",
    "cache",
    "export",
    "from_iterable",
    "from_sequence",
    "list_files",
    "load",
    "merge",
    "register",
    "sources",
]
