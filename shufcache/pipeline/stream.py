"""Stream and Dataset: the classes that users see. Each method checks its arguments and picks an operation."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsIndex

from shufcache import arguments as check
from shufcache.errors import NotIndexableError
from shufcache.padding import Padding
from shufcache.pipeline import batching, epochs, mapping, roots, shuffling
from shufcache.pipeline.epochs import Clock
from shufcache.pipeline.ops import Indexed, Op, Pipeline, Running, When
from shufcache.pipeline.steps import Step, step

if TYPE_CHECKING:
    import os

    from shufcache.cache import Cache


class Stream(Pipeline):
    """Elements that can be iterated any number of times. Each pass is the next epoch.

    A method that is typed to return `Self` gives a Dataset on any Dataset, a Cache too, and else a Stream.
    """

    def __init__(
        self, op: Op, call: Step, inputs: Sequence["Stream"] = (), clocks: Sequence[Clock] | None = None
    ) -> None:
        self._op, self._step, self._inputs = op, call, tuple(inputs)
        inherited = tuple(dict.fromkeys(clock for parent in inputs for clock in parent._clocks))
        self._clocks: tuple[Clock, ...] = tuple(clocks or inherited or [Clock()])

    def _then(self, call: Step, indexed: Callable[..., Op], sequential: Callable[..., Op], *args: Any) -> Self:
        """The next step, of this one's kind. It reads by position if this one can."""
        op = (indexed if isinstance(self._op, Indexed) else sequential)(self._op, *args)
        return self._like(op, call)

    def _like(self, op: Op, call: Step, clocks: Sequence[Clock] | None = None) -> Self:
        return (Dataset if isinstance(self, Dataset) else Stream)(op, call, [self], clocks)  # type: ignore[return-value]

    def _lineage(self) -> Iterator["Stream"]:
        """Every step of the pipeline, sources first."""
        for parent in self._inputs:
            yield from parent._lineage()
        yield self

    def _outline(self) -> str | None:
        """This step as the manifest of a cache built from it records it. A user's own source says nothing."""
        return self._step.outline() if self._inputs else None

    def __repr__(self) -> str:
        return f"{self._inputs[0]!r}.{self._step}" if self._inputs else str(self._step)

    def __iter__(self) -> Iterator[Any]:
        running = Running()
        try:
            yield from self._op.elements(When(epochs.begin(self._clocks), 0, running))
        finally:
            running.close()

    def _not_indexable(self) -> NotIndexableError:
        culprit = next(stream for stream in self._lineage() if not isinstance(stream, Dataset))
        return NotIndexableError(
            f"This is a Stream, with no length or positions: {culprit._step.name}() has no random access. "
            "Store it with .cache(path).adapt() to get a Dataset."
        )

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        raise self._not_indexable()

    def at(self, position: SupportsIndex) -> Any:
        """Only a Dataset has positions: this raises NotIndexableError."""
        raise self._not_indexable()

    def __getitem__(self, position: SupportsIndex) -> Any:
        return self.at(position)

    def epoch(self, epoch: int) -> Self:
        """A view that is fixed at one epoch, and moves no count.

        >>> data = from_sequence(range(5)).shuffle()
        >>> list(data.epoch(1)) == list(data.epoch(1))
        True
        """
        epoch = check.integer("epoch", epoch, most=None)
        fix = shuffling.FixedEpoch if isinstance(self._op, Indexed) else shuffling.FixedEpochStream
        return self._like(fix(self._op, epoch), step("epoch", epoch=epoch), [Clock(epoch, epoch, fixed=True)])  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next pass's epoch, and the one that `at` reads, for every view of the same sources.

        >>> data = from_sequence(range(5)).shuffle()
        >>> data.set_epoch(3)
        >>> list(data) == list(data.epoch(3))
        True
        """
        epoch = check.integer("epoch", epoch, most=None)
        for clock in self._clocks:
            clock.set(epoch)

    def unshuffled(self) -> Self:
        """The view with every shuffle turned off. Its positions are the record numbers.

        >>> list(from_sequence(range(5)).shuffle().unshuffled())
        [0, 1, 2, 3, 4]
        """
        return self._like(self._op.unshuffled(), step("unshuffled"))

    def shuffle(self, buffer_size: int | None = None, *, seed: int = 0, reshuffle_each_iteration: bool = True) -> Self:
        """Shuffle a Dataset fully, whatever `buffer_size` is, or a Stream through a buffer of that size.

        >>> sorted(from_sequence(range(5)).shuffle(seed=7))
        [0, 1, 2, 3, 4]
        """
        seed, reshuffle = check.seed(seed), check.flag("reshuffle_each_iteration", reshuffle_each_iteration)
        size = None if buffer_size is None else check.integer("buffer_size", buffer_size, 1)
        op: Op
        if isinstance(self, Dataset):
            op, size = shuffling.Shuffle(self._op, seed, reshuffle), None
        elif size is None:
            raise ValueError(
                "A Stream can only be shuffled through a buffer. Pass buffer_size, or store it with "
                ".cache(path).adapt() for a full shuffle."
            )
        else:
            op = shuffling.BufferShuffle(self._op, size, seed, reshuffle)
        defaults = {"buffer_size": None, "reshuffle_each_iteration": True}
        return self._like(
            op, step("shuffle", defaults, buffer_size=size, seed=seed, reshuffle_each_iteration=reshuffle)
        )

    def batch(self, size: int, *, drop_remainder: bool = False, collate: batching.Collate | None = None) -> Self:
        """Group elements, stacking arrays and numbers field by field, or passing each list to `collate`.

        >>> list(from_sequence([{"y": 1}, {"y": 2}, {"y": 3}]).batch(2))
        [{'y': array([1, 2])}, {'y': array([3])}]
        """
        size, drop = check.integer("size", size, 1), check.flag("drop_remainder", drop_remainder)
        if collate is not None:
            check.function("collate", collate)
        call = step(
            "batch",
            {"drop_remainder": False, "collate": None},
            size=size,
            drop_remainder=drop,
            collate=collate,
        )
        return self._then(call, batching.Batch, batching.BatchStream, size, drop, None, collate)

    def padded_batch(
        self,
        size: int,
        *,
        padding_values: Any = 0,
        padded_shapes: Any = None,
        drop_remainder: bool = False,
    ) -> Self:
        """As `batch`, but pad each array to the longest in its batch, or to `padded_shapes`.

        >>> from_sequence([[1, 2, 3], [4]]).padded_batch(2, padding_values=-1).at(0).tolist()
        [[1, 2, 3], [4, -1, -1]]
        """
        size, drop = check.integer("size", size, 1), check.flag("drop_remainder", drop_remainder)
        defaults = {"padding_values": 0, "padded_shapes": None, "drop_remainder": False}
        given = {"padding_values": padding_values, "padded_shapes": padded_shapes, "drop_remainder": drop}
        padding = Padding(padding_values, padded_shapes)
        call = step("padded_batch", defaults, size=size, **given)
        return self._then(call, batching.Batch, batching.BatchStream, size, drop, padding, None)

    def map(
        self,
        fn: Callable[..., Any],
        *,
        workers: int = 0,
        processes: bool = False,
        seed: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> Self:
        """Apply `fn` to each element, in order, on `workers` threads or processes if any.

        With a `seed`, `fn(record, rng)` also gets a NumPy generator, new for each record and epoch.
        With `on_error="skip"`, records for which `fn` raises are reported and left out, which gives a Stream.

        >>> list(from_sequence([1, 2, 3]).map(lambda x: 2 * x, workers=2))
        [2, 4, 6]
        """
        check.function("fn", fn)
        workers, processes = check.integer("workers", workers, 0, 4096), check.flag("processes", processes)
        if processes and not workers:
            raise ValueError("processes=True needs workers=1 or more.")
        seed = None if seed is None else check.seed(seed)
        skip = check.choice("on_error", on_error, ("raise", "skip")) == "skip"
        defaults = {"workers": 0, "processes": False, "seed": None, "on_error": "raise"}
        call = step("map", defaults, fn=fn, workers=workers, processes=processes, seed=seed, on_error=on_error)
        mapper = mapping.Mapper(fn, seed, workers, processes)
        if skip or not isinstance(self._op, Indexed):
            return Stream(mapping.MapStream(self._op, mapper, skip), call, [self])  # type: ignore[return-value]
        return self._like(mapping.Map(self._op, mapper), call)

    def filter(self, predicate: Callable[[Any], object]) -> "Stream":
        """Keep the elements for which `predicate` is true.

        >>> list(from_sequence(range(5)).filter(lambda x: x % 2))
        [1, 3]
        """
        check.function("predicate", predicate)
        return Stream(mapping.Filter(self._op, predicate), step("filter", predicate=predicate), [self])

    def flat_map(self, fn: Callable[[Any], Iterable[Any]]) -> "Stream":
        """Replace each element with the items of `fn(element)`.

        >>> list(from_sequence([2, 3]).flat_map(range))
        [0, 1, 0, 1, 2]
        """
        check.function("fn", fn)
        return Stream(mapping.FlatMap(self._op, fn), step("flat_map", fn=fn), [self])

    def cache(self, path: "str | os.PathLike[str] | None" = None, **options: Any) -> "Cache":
        """The same as `shufcache.cache(self, path, **options)`.

        >>> len(from_iterable(range(5)).cache().adapt())
        5
        """
        from shufcache.cache import cache

        return cache(self, path, **options)


class Dataset(Stream):
    """A Stream with a length, and reads by position."""

    _op: Indexed

    def __bool__(self) -> bool:
        return len(self) > 0

    def __len__(self) -> int:
        length: int = self._op.length
        return length

    def at(self, position: SupportsIndex) -> Any:
        """The element at a position of epoch 0, or of the fixed or set epoch. `data[position]` is the same.

        >>> from_sequence(["a", "b", "c"]).at(-1)
        'c'
        """
        try:
            index = operator.index(position)
        except TypeError:
            raise TypeError(
                f"A position is an integer, not {type(position).__name__}. For several, use take(), skip() or select()."
            ) from None
        length = self._op.length
        if not -length <= index < length:
            raise IndexError(f"Position {index} is out of range for {length} elements.")
        return self._op.at(index % length, 0, When(epochs.indexed_epoch(self._clocks)))


def from_iterable(source: Iterable[Any] | Callable[[], Iterable[Any]], /) -> Stream:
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
    return Dataset(roots.FromSequence(sequence), step("from_sequence", source=sequence))
