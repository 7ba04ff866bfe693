"""A record for each file."""

import os
from dataclasses import dataclass
from typing import Any

from shufcache._api.pipelines import Dataset
from shufcache._engine.calls import call_of
from shufcache._engine.op import SourceInfo
from shufcache._engine.ops.roots import FromSequence
from shufcache._files.patterns import pattern_texts
from shufcache._native.types import MAX_RECORD_BYTES
from shufcache.sources._content import TOO_LARGE
from shufcache.sources._paths import Patterns, find


def files(patterns: Patterns) -> Dataset:
    """`{"path": str, "data": bytes}` for each file, as it is stored.

    >>> files(__file__)[0]["data"][3:11]
    b'A record'
    """
    texts = pattern_texts(patterns)
    return Dataset(WholeFiles(FileList(tuple(find(texts))), call=call_of("files", patterns=texts)))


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


class WholeFiles(FromSequence):
    @property
    def source_info(self) -> SourceInfo:
        return SourceInfo(self.source.paths, in_signature=True)
