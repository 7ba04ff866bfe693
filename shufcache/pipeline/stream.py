"""Stream and Dataset: the classes that users see. Each method checks its arguments and picks an operation."""

import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsIndex, TypeVar

import numpy as np

from shufcache import arguments as check
from shufcache.errors import NotIndexableError
from shufcache.padding import Padding
from shufcache.pipeline import (
    batching,
    buckets,
    epochs,
    interleaving,
    joining,
    mapping,
    prefetching,
    shuffling,
    slicing,
    subsets,
    windows,
)
from shufcache.pipeline.base import Pipeline
from shufcache.pipeline.epochs import Clock
from shufcache.pipeline.iterator import PassIterator, picked
from shufcache.pipeline.ops import Indexed, Op, When
from shufcache.pipeline.steps import Step, step

if TYPE_CHECKING:
    import os

    from shufcache.cache import Cache

T = TypeVar("T")


class Stream(Pipeline):
    """Elements that can be iterated any number of times. Each pass is the next epoch.

    A method that is typed to return `Self` gives a Dataset on any Dataset, a Cache too, and else a Stream.
    """

    _inputs: tuple["Stream", ...]
    _cuts: frozenset[str] = frozenset()  # which of take and skip have been called on this very object

    def _then(self, call: Step, indexed: Callable[..., Op], sequential: Callable[..., Op], *args: Any) -> Self:
        """The next step, of this one's kind. It reads by position if this one can."""
        op = (indexed if isinstance(self._op, Indexed) else sequential)(self._op, *args)
        return self._like(op, call)

    def _like(self, op: Op, call: Step, clocks: Sequence[Clock] | None = None) -> Self:
        return (Dataset if isinstance(self, Dataset) else Stream)(op, call, [self], clocks)  # type: ignore[return-value]

    def _joined(self, name: str, join: Callable[..., Op], others: Sequence["Stream"]) -> Any:
        inputs = [self, *others]
        for other in others:
            if not isinstance(other, Stream):
                raise TypeError(f"{name}() takes Streams, not {type(other).__name__}. Wrap it with from_sequence().")
        kind = Dataset if all(isinstance(each, Dataset) for each in inputs) else Stream
        return kind(join(*(each._op for each in inputs)), step(name), inputs)

    @property
    def inputs(self) -> tuple["Stream", ...]:
        """The Streams that this one was made from."""
        return self._inputs

    @property
    def cardinality(self) -> int | float | None:
        """The number of elements in a pass: an int, `math.inf`, or None if it is not known."""
        return self._op.cardinality

    def __iter__(self) -> PassIterator:
        return PassIterator(self)

    def _not_indexable(self) -> NotIndexableError:
        culprit = next(each for each in self._lineage() if not isinstance(each, Dataset))
        return NotIndexableError(
            f"This is a Stream, with no length or positions: {culprit._step.name}() has no random access. "
            "Store it with .cache(path).adapt() to get a Dataset."
        )

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        raise self._not_indexable()

    def _needs_dataset(self, *args: Any, **kwargs: Any) -> Any:
        """Only a Dataset can do this: on any other Stream it raises NotIndexableError."""
        raise self._not_indexable()

    at = split = select = where = sample = bucket_batch = _needs_dataset

    def __getitem__(self, position: SupportsIndex) -> Any:
        return self.at(position)

    def epoch(self, epoch: int) -> Self:
        """A view that is fixed at one epoch, and moves no count.

        >>> data = sc.from_sequence(range(5)).shuffle()
        >>> list(data.epoch(1)) == list(data.epoch(1))
        True
        """
        epoch = check.integer("epoch", epoch, most=None)
        fix = shuffling.FixedEpoch if isinstance(self._op, Indexed) else shuffling.FixedEpochStream
        return self._like(fix(self._op, epoch), step("epoch", epoch=epoch), [Clock(epoch, epoch, fixed=True)])  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next pass's epoch, and the one that `at` reads, for every view of the same sources.

        >>> data = sc.from_sequence(range(5)).shuffle()
        >>> data.set_epoch(3)
        >>> list(data) == list(data.epoch(3))
        True
        """
        epoch = check.integer("epoch", epoch, most=None)
        for clock in self._clocks:
            clock.set(epoch)

    def unshuffled(self) -> Self:
        """The view with every shuffle turned off. Its positions are the record numbers.

        >>> list(sc.from_sequence(range(5)).shuffle().unshuffled())
        [0, 1, 2, 3, 4]
        """
        return self._like(self._op.unshuffled(), step("unshuffled"))

    def shuffle(self, buffer_size: int | None = None, *, seed: int = 0, reshuffle_each_iteration: bool = True) -> Self:
        """Shuffle a Dataset fully, whatever `buffer_size` is, or a Stream through a buffer of that size.

        >>> sorted(sc.from_sequence(range(5)).shuffle(seed=7))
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

        >>> list(sc.from_sequence([{"y": 1}, {"y": 2}, {"y": 3}]).batch(2))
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

        >>> sc.from_sequence([[1, 2, 3], [4]]).padded_batch(2, padding_values=-1).at(0).tolist()
        [[1, 2, 3], [4, -1, -1]]
        """
        size, drop = check.integer("size", size, 1), check.flag("drop_remainder", drop_remainder)
        defaults = {"padding_values": 0, "padded_shapes": None, "drop_remainder": False}
        given = {"padding_values": padding_values, "padded_shapes": padded_shapes, "drop_remainder": drop}
        padding = Padding(padding_values, padded_shapes).checked()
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

        >>> list(sc.from_sequence([1, 2, 3]).map(lambda x: 2 * x, workers=2))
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

        >>> list(sc.from_sequence(range(5)).filter(lambda x: x % 2))
        [1, 3]
        """
        check.function("predicate", predicate)
        return Stream(mapping.Filter(self._op, predicate), step("filter", predicate=predicate), [self])

    def flat_map(self, fn: Callable[[Any], Iterable[Any]]) -> "Stream":
        """Replace each element with the items of `fn(element)`.

        >>> list(sc.from_sequence([2, 3]).flat_map(range))
        [0, 1, 0, 1, 2]
        """
        check.function("fn", fn)
        return Stream(mapping.FlatMap(self._op, fn), step("flat_map", fn=fn), [self])

    def interleave(
        self, fn: Callable[[Any], Iterable[Any]], cycle_length: int, block_length: int = 1, *, workers: int = 0
    ) -> "Stream":
        """As `flat_map`, but take `block_length` items in turn from `cycle_length` groups. Threads keep the order.

        >>> list(sc.from_sequence([0, 10]).interleave(lambda n: range(n, n + 3), 2))
        [0, 10, 1, 11, 2, 12]
        """
        check.function("fn", fn)
        cycle, block = check.integer("cycle_length", cycle_length, 1), check.integer("block_length", block_length, 1)
        workers = check.integer("workers", workers, 0, 4096)
        call = step("interleave", {"workers": 0}, fn=fn, cycle_length=cycle, block_length=block, workers=workers)
        return Stream(interleaving.Interleave(self._op, fn, cycle, block, workers), call, [self])

    def unbatch(self) -> "Stream":
        """Split each element along its first axis, field by field.

        >>> list(sc.from_sequence([{"name": ["a", "b"]}]).unbatch())
        [{'name': 'a'}, {'name': 'b'}]
        """
        return Stream(mapping.FlatMap(self._op, batching.uncollate, "unbatch()"), step("unbatch"), [self])

    def take(self, count: int) -> Self:
        """The first `count` elements of each pass.

        >>> list(sc.from_sequence(range(5)).take(2))
        [0, 1]
        """
        count = check.integer("count", count)
        return self._cut(step("take", count=count), 0, count)

    def skip(self, count: int) -> Self:
        """All but the first `count` elements of each pass.

        >>> list(sc.from_sequence(range(5)).skip(2))
        [2, 3, 4]
        """
        count = check.integer("count", count)
        return self._cut(step("skip", count=count), count, None)

    def _cut(self, call: Step, start: int, limit: int | None) -> Self:
        if self._cuts and call.name not in self._cuts and self._op.varies:
            warnings.warn(
                "take() and skip() of the same reshuffling data hold other records in each epoch, so a validation "
                "set made this way leaks into training. Use split() for parts that stay apart.",
                stacklevel=3,
            )
        self._cuts |= {call.name}
        return self._then(call, slicing.Slice, slicing.SliceStream, start, limit)

    def shard(self, num_shards: int, index: int, *, remainder: Literal["keep", "drop", "pad"] = "keep") -> Self:
        """The elements at positions `index::num_shards`. With "drop" or "pad", all shards are equally long.

        >>> list(sc.from_sequence(range(5)).shard(2, 1, remainder="pad"))
        [1, 3, 0]
        """
        shards = check.integer("num_shards", num_shards, 1)
        index = check.integer("index", index, 0, shards - 1)
        check.choice("remainder", remainder, ("keep", "drop", "pad"))
        call = step("shard", {"remainder": "keep"}, num_shards=shards, index=index, remainder=remainder)
        return self._then(call, slicing.Shard, slicing.ShardStream, shards, index, remainder)

    def repeat(self, count: int | None = None) -> Self:
        """`count` rounds in each pass, each shuffled anew. With no count: an endless Stream.

        >>> list(sc.from_sequence([1, 2]).repeat().take(5))
        [1, 2, 1, 2, 1]
        """
        count = None if count is None else check.integer("count", count)
        made = self._then(step("repeat", {"count": None}, count=count), slicing.Repeat, slicing.RepeatStream, count)
        return Stream(made._op, made._step, [self]) if count is None else made  # type: ignore[return-value]

    def concatenate(self, other: "Stream") -> Self:
        """These elements, then those of `other`. It gives a Dataset if both are.

        >>> list(sc.from_sequence([1]).concatenate(sc.from_sequence([2, 3])))
        [1, 2, 3]
        """
        joined: Self = self._joined("concatenate", joining.concatenated, [other])
        return joined

    def zip(self, *others: "Stream") -> Self:
        """Tuples of one element from each, up to the shortest. It gives a Dataset if all are.

        >>> list(sc.from_sequence([1, 2, 3]).zip(sc.from_sequence(["a", "b"])))
        [(1, 'a'), (2, 'b')]
        """
        joined: Self = self._joined("zip", joining.zipped, others)
        return joined

    def window(self, size: int, shift: int | None = None, stride: int = 1, drop_remainder: bool = False) -> Self:
        """Datasets of `size` elements, `stride` apart. A new one starts every `shift` elements (by default, `size`).

        >>> [list(window) for window in sc.from_sequence(range(5)).window(3, 2)]
        [[0, 1, 2], [2, 3, 4], [4]]
        """
        shape = windows.Shape(
            check.integer("size", size, 1),
            check.integer("shift", size if shift is None else shift, 1),
            check.integer("stride", stride, 1),
            check.flag("drop_remainder", drop_remainder),
        )
        return self._then(step("window", **shape._asdict()), windows.Window, windows.WindowStream, shape, _window)

    def prefetch(self, n: int = 2) -> Self:
        """Make up to `n` elements ahead, on a thread.

        >>> list(sc.from_sequence(range(3)).prefetch())
        [0, 1, 2]
        """
        n = check.integer("n", n, 1)
        return self._then(step("prefetch", n=n), prefetching.Prefetch, prefetching.PrefetchStream, n)

    def apply(self, fn: Callable[[Self], T]) -> T:
        """`fn(self)`, so that a chain of calls can go on through a function of your own.

        >>> sc.from_sequence(range(4)).apply(sum)
        6
        """
        check.function("fn", fn)
        return fn(self)

    def cache(self, path: "str | os.PathLike[str] | None" = None, **options: Any) -> "Cache":
        """The same as `shufcache.cache(self, path, **options)`.

        >>> len(sc.from_iterable(range(5)).cache().adapt())
        5
        """
        from shufcache.cache import cache

        return cache(self, path, **options)


class Dataset(Stream):
    """A Stream with a length, and reads by position."""

    _op: Indexed
    _getter: tuple[Any, int, int, Any] = None, 0, 0, None  # the latest op, epoch, length and way to read of at()

    def __bool__(self) -> bool:
        return len(self) > 0

    def __len__(self) -> int:
        length: int = self._op.length
        return length

    def at(self, position: SupportsIndex) -> Any:
        """The element at a position of epoch 0, or of the fixed or set epoch. `data[position]` is the same.

        >>> sc.from_sequence(["a", "b", "c"]).at(-1)
        'c'
        """
        try:
            index = operator.index(position)
        except TypeError:
            raise TypeError(
                f"A position is an integer, not {type(position).__name__}. For several, use take(), skip() or select()."
            ) from None
        op, epoch, length, get = self._getter
        if op is not self._op or epoch != epochs.indexed_epoch(self._clocks):
            op, epoch = self._op, epochs.indexed_epoch(self._clocks)
            self._getter = op, epoch, (length := op.length), (get := op.getter(When(epoch)))
        if not -length <= index < length:
            raise _out_of_range(index, length)
        return get(index % length)

    def __getitems__(self, positions: Iterable[SupportsIndex]) -> list[Any]:
        """`[self[i] for i in positions]` in one read. A torch DataLoader calls this for each batch.

        >>> sc.from_sequence(["a", "b", "c"]).__getitems__([2, 0, -1])
        ['c', 'a', 'c']
        """
        indices, length = list(map(operator.index, positions)), len(self)
        if not indices:
            return []
        for index in (min(indices), max(indices)):
            if not -length <= index < length:
                raise _out_of_range(index, length)
        elements: list[Any] = picked(self, np.array(indices, np.int64) % length, epochs.indexed_epoch(self._clocks))
        return elements

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_getter"}

    def split(self, fractions: Iterable[float], *, seed: int = 0) -> tuple["Dataset", ...]:
        """Random parts that share no record and never change. Each is shuffled as this one is, and counts on its own.

        >>> [len(part) for part in sc.from_sequence(range(10)).split([0.8, 0.2])]
        [8, 2]
        """
        shares, seed = subsets.checked_fractions(fractions), check.seed(seed)
        base, shuffles = self._op.beneath()
        return tuple(
            self._like(
                shuffling.reshuffled(part, shuffles),
                step("split", fractions=shares, seed=seed, part=number),
                epochs.apart(self._clocks),
            )
            for number, part in enumerate(subsets.split(base, shares, seed))
        )

    def select(self, numbers: Iterable[int]) -> "Dataset":
        """The records with these numbers, which are positions of `unshuffled()`, shuffled as this Dataset is.

        >>> list(sc.from_sequence(["a", "b", "c"]).select([2, 0]))
        ['c', 'a']
        """
        base, shuffles = self._op.beneath()
        members = subsets.checked_members(numbers, base.length)
        return self._like(
            shuffling.reshuffled(subsets.Select(base, members), shuffles), step("select", numbers=members)
        )

    def where(self, predicate: Callable[[Any], object]) -> "Dataset":
        """As `filter`, but it reads every record once, now, and so keeps a length and random access.

        >>> len(sc.from_sequence(range(10)).where(lambda n: n % 3 == 0))
        4
        """
        check.function("predicate", predicate)
        base, shuffles = self._op.beneath()
        members = subsets.matching(base, predicate)
        call = step("where", predicate=predicate, found=members)
        return self._like(shuffling.reshuffled(subsets.Select(base, members), shuffles), call)

    def sample(self, weights: Iterable[float], count: int | None = None, *, seed: int = 0) -> "Dataset":
        """`count` draws with replacement (by default `len(self)`), new each epoch, by a weight for each record number.

        >>> list(sc.from_sequence(["a", "b"]).sample([0, 1], 3))
        ['b', 'b', 'b']
        """
        base, _ = self._op.beneath()
        count, seed = base.length if count is None else check.integer("count", count, 1), check.seed(seed)
        bounds = subsets.checked_bounds(weights, base.length)
        return self._like(
            subsets.Sample(base, bounds, count, seed), step("sample", weights=bounds, count=count, seed=seed)
        )

    def bucket_batch(
        self, length_fn: Callable[[Any], int], size: int | None = None, *, max_tokens: int | None = None, seed: int = 0
    ) -> "Dataset":
        """Padded batches of like length, in shuffled order: at most `size` records, and `max_tokens` with padding.

        >>> sorted(batch.tolist() for batch in sc.from_sequence([[1], [2, 2], [3], [4, 4]]).bucket_batch(len, 2))
        [[[1], [3]], [[2, 2], [4, 4]]]
        """
        check.function("length_fn", length_fn)
        size = None if size is None else check.integer("size", size, 1)
        tokens = None if max_tokens is None else check.integer("max_tokens", max_tokens, 1)
        if size is None and tokens is None:
            raise ValueError("bucket_batch() needs size, max_tokens or both.")
        seed = check.seed(seed)
        op = buckets.bucketed(self._op.beneath()[0], length_fn, size, tokens, seed)
        call = step("bucket_batch", length_fn=length_fn, size=size, max_tokens=tokens, seed=seed, found=op.members)
        return self._like(shuffling.Shuffle(op, seed, reshuffle=True), call)


def _out_of_range(index: int, length: int) -> IndexError:
    return IndexError(f"Position {index} is out of range for {length} elements.")


def _window(op: Indexed) -> Dataset:
    return Dataset(op, step("window"))
