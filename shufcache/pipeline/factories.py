"""The functions that start a pipeline."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from shufcache import kinds
from shufcache.globs import StrPath, distinct, matched, pattern_texts
from shufcache.pipeline import roots
from shufcache.pipeline.steps import step
from shufcache.pipeline.stream import Dataset, Stream


def from_iterable(source: Iterable[Any] | Callable[[], Iterable[Any]]) -> Stream:
    """A Stream over an iterable, or over what a function of no arguments returns on each pass.

    >>> list(from_iterable(lambda: (n * n for n in range(4))))
    [0, 1, 4, 9]
    """
    roots.refuse_misleading(source)
    if not (roots.can_iterate(source) or callable(source)):
        raise TypeError(f"A source is an iterable or a function that returns one, not {type(source).__name__}.")
    if isinstance(source, Stream):
        return Stream(source._op, step("from_iterable"), [source])
    return Stream(roots.FromIterable(source), step("from_iterable", source=source))


def from_sequence(sequence: Any) -> Dataset:
    """A Dataset over anything that has `len()` and takes an integer in `[]`.

    >>> len(from_sequence(range(10**12)).shuffle())
    1000000000000
    """
    roots.refuse_misleading(sequence)
    if isinstance(sequence, Dataset):
        return sequence
    if not roots.can_index(sequence) or isinstance(sequence, Stream):
        raise TypeError(
            f"from_sequence() needs len() and [], which {type(sequence).__name__} lacks. Use from_iterable()."
        )
    # A Series would take the positions for labels.
    by_position = sequence.array if kinds.is_loaded_subclass(type(sequence), "pandas", "Series") else sequence
    return Dataset(roots.FromSequence(by_position), step("from_sequence", source=sequence))


def list_files(patterns: StrPath | Iterable[StrPath]) -> Dataset:
    """A Dataset of the paths of the files that match any of the patterns, sorted. `**` matches any depth.

    >>> import os
    >>> [os.path.basename(path) for path in list_files(os.path.dirname(__file__) + "/fact*.py")]
    ['factories.py']
    """
    texts = pattern_texts(patterns)
    paths = distinct(path for text in texts for path in matched(text)[0])
    return Dataset(_Paths(tuple(paths)), step("list_files", patterns=texts))


@dataclass(frozen=True, eq=False)
class _Paths(roots.FromSequence):
    source: tuple[str, ...]

    @property
    def files(self) -> tuple[str, ...]:
        return self.source
