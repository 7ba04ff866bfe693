"""Facts about a build."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shufcache._cache.source import Reader
from shufcache._native import NATIVE
from shufcache._storage.manifest import dumps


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


def describe(reader: Reader) -> CacheInfo:
    manifest = reader.build.manifest
    backends = {part.backend for part in manifest.parts} or {manifest.backend}
    compressions = {part.compression for part in manifest.parts} or {manifest.compression}
    return CacheInfo(
        path=reader.build.location.path,
        count=manifest.count,
        nbytes=sum(manifest.files.values()) + len(dumps(manifest)),
        parts=len(manifest.parts),
        backend=backends.pop() if len(backends) == 1 else "mixed",
        compression=compressions.pop() if len(compressions) == 1 else "mixed",
        key=json.loads(manifest.origin.key or "null"),
        fields=reader.decoder.fields(),
        native=NATIVE,
    )
