"""What the sources that read many records from each file share: the pass over the files, and its marks."""

import logging
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import chain, count, repeat
from typing import Any, BinaryIO, cast

from shufcache.globs import pattern_texts
from shufcache.pipeline.factories import from_iterable
from shufcache.pipeline.ops import Op, When
from shufcache.pipeline.steps import step
from shufcache.pipeline.stream import Stream
from shufcache.sources.content import Content
from shufcache.sources.paths import Patterns, find
from shufcache.tracking import NOTHING, Mark, Tracked

log = logging.getLogger("shufcache")

# A format: one file's records, in runs of bounded size. Runs spare the pass any Python code between two records.
Read = Callable[[Content], Iterator[list[Any]]]


def streamed(name: str, format: str, patterns: Patterns | BinaryIO, read: Read, **options: Any) -> Stream:
    if hasattr(patterns, "read") and isinstance(patterns.read(0), str):  # not all text files are an io.TextIOBase
        raise TypeError(f"{name}() takes paths, or a file that is open in binary mode. Open this one with 'rb'.")
    if hasattr(patterns, "read"):  # not seekable, and not a file that the cache could depend on
        # In brackets, since a gzip.GzipFile, say, has a name that claims a compression.
        content = Content(cast(BinaryIO, patterns), f"<{str(getattr(patterns, 'name', 'file')).strip('<>')}>")
        return from_iterable(chain.from_iterable(read(content)))
    texts = pattern_texts(patterns)
    return Stream(FileRecords(tuple(find(texts, format)), read), step(name, patterns=texts, **options))


@dataclass(frozen=True, eq=False)
class FileRecords(Op):
    """A mark is ((bytes done, file at hand, number of its first record), number of the next record)."""

    paths: tuple[str, ...]
    read: Read

    @property
    def files(self) -> tuple[str, ...]:
        return self.paths

    @property
    def seekable(self) -> bool:
        return True

    @property
    def source_length(self) -> int:
        return sum(map(os.path.getsize, self.paths))

    @property
    def source_unit(self) -> str:
        return "B"

    def elements(self, when: When) -> Iterator[Any]:
        return chain.from_iterable(run for _, _, run in when.own(self._runs(0, 0)))

    def tracked(self, when: When, mark: Mark = None) -> Tracked:
        (_, start, first), wanted = mark or ((0, 0, 0), 0)

        def items(place: tuple[int, int, int], number: int, run: list[Any]) -> Tracked:
            if number < wanted:  # the file that was interrupted is read again from its start
                number, run = wanted, run[wanted - number :]
            if not run:
                return iter([((place, number), number, NOTHING)])
            return zip(zip(repeat(place), count(number + 1)), count(number), run)

        return chain.from_iterable(items(*each) for each in when.own(self._runs(start, first)))

    def _runs(self, start: int, number: int) -> Generator[tuple[tuple[int, int, int], int, list[Any]], None, None]:
        """Each run with its place and its first record's number, and an empty one after each file."""
        done, empty = sum(map(os.path.getsize, self.paths[:start])), []
        for index, path in enumerate(self.paths[start:], start):
            with open(path, "rb", buffering=0) as file:
                content, first, size = Content(file, path), number, os.fstat(file.fileno()).st_size
                for run in self.read(content):
                    yield (done + min(content.done, size), index, first), number, run
                    number += len(run)
            done += size
            if number == first:
                empty.append(path)
            yield (done, index + 1, number), number, []
        if empty:  # as a failed download or export leaves them
            log.warning("Files that hold no records: %d, such as %r.", len(empty), empty[0])
