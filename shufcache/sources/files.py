"""A record for each file."""

import os
from dataclasses import dataclass
from typing import Any

from shufcache._native.types import MAX_RECORD_BYTES
from shufcache.globs import pattern_texts
from shufcache.pipeline.roots import FromSequence
from shufcache.pipeline.steps import step
from shufcache.pipeline.stream import Dataset
from shufcache.sources.content import TOO_LARGE
from shufcache.sources.paths import Patterns, find


def files(patterns: Patterns) -> Dataset:
    """`{"path": str, "data": bytes}` for each file, as it is stored.

    >>> files(__file__)[0]["data"][3:11]
    b'A record'
    """
    texts = pattern_texts(patterns)
    return Dataset(WholeFiles(FileList(tuple(find(texts)))), step("files", patterns=texts))


@dataclass(frozen=True)
class FileList:
    paths: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: int) -> dict[str, Any]:
        return {"path": self.paths[number], "data": self.read(number)}

    def read(self, number: int) -> bytes:
        with open(self.paths[number], "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > MAX_RECORD_BYTES:
                raise ValueError(f"Cannot read {file.name!r}: it has {TOO_LARGE}. Split it, or leave it out.")
            return file.readall()


@dataclass(frozen=True, eq=False)
class WholeFiles(FromSequence):
    source: FileList

    @property
    def files(self) -> tuple[str, ...]:
        return self.source.paths
