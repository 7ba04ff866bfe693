"""Cache any iterable on disk once, then replay it in a full, seeded shuffle every epoch."""

from shufcache import sources
from shufcache.cache import Cache, cache, load, merge
from shufcache.codec.classes import register
from shufcache.errors import (
    CacheChangedError,
    CorruptCacheError,
    FormatVersionError,
    NotAdaptedError,
    NotIndexableError,
    ShufcacheError,
    UnsupportedTypeError,
)
from shufcache.exporting.shards import export
from shufcache.pipeline.factories import from_iterable, from_sequence, list_files
from shufcache.pipeline.stream import Dataset, Stream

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
