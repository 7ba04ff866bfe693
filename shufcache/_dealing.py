"""What a loader does apart from its framework: deal a pipeline to ranks and workers, and keep its place."""

import copy
import io
import pickle
import sys
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import count
from types import FunctionType
from typing import Any, Literal, NamedTuple

import cloudpickle
import numpy as np

from shufcache import arguments as check
from shufcache.pipeline import epochs, state
from shufcache.pipeline.epochs import Clock, Place
from shufcache.pipeline.iterator import warn_if_out_of_step
from shufcache.pipeline.ops import Block, Blocks, Indexed, Length, Running, When
from shufcache.pipeline.roots import FromIterable, Mark
from shufcache.pipeline.shuffling import BufferShuffle, Shuffle
from shufcache.pipeline.stream import Dataset, Stream

Remainder = Literal["keep", "drop", "pad"]

_BLOCK = 64
_KEEP_ORDER = ("map", "filter", "prefetch", "batch", "padded_batch", "shard", "repeat")


class Rank(NamedTuple):
    shards: int
    number: int


class Job(NamedTuple):
    """One rank's pass, as a worker needs to know it."""

    rank: Rank
    epoch: int
    offset: int
    start: int
    stop: Length | None


class End:
    """What a worker gives for a position past the end of a pass whose length was not known."""


def ordered(data: Stream, shuffle: bool | None) -> Stream:
    """The data as a `shuffle` argument asks for it. What is already reshuffled in each epoch keeps its order."""
    if shuffle is None:
        return data
    if not check.flag("shuffle", shuffle):
        return data.unshuffled()
    beneath = data
    while beneath._step.name in _KEEP_ORDER:
        (beneath,) = beneath.inputs
    if isinstance(beneath._op, Shuffle | BufferShuffle) and beneath._op.reshuffle:
        return data
    if not isinstance(data, Dataset):
        raise ValueError(
            "shuffle=True cannot shuffle a Stream. Leave it out to keep the Stream's own order, call "
            "shuffle(buffer_size) on the Stream, or store it with .cache(path).adapt() for a full shuffle."
        )
    return data.shuffle()


@dataclass
class Plan:
    """What a loader reads. It is the same in every rank and worker."""

    data: Stream
    batch_size: int | None
    drop_last: bool
    collate: Callable[[Any], Any] | None
    remainder: Remainder

    def __post_init__(self) -> None:
        [own] = epochs.apart(self.data._clocks)
        # Passes over a fixed view are counted too, so that a state can tell one of them from the next.
        self.fixed_epoch = own.indexed if own.fixed else None
        self.data = copy.copy(self.data)  # which also keeps its build, as any view does
        self.data._clocks = (Clock(0 if own.fixed else own.upcoming, own.indexed),)
        steps = (each._step for each in self.data._lineage())
        self.own_shards = max((step.arguments["num_shards"] for step in steps if step.name == "shard"), default=0)
        self._marks: list[Mark] = []

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        _Pickler(file).dump({**vars(self), "_marks": []})
        return _unpickled, (file.getvalue(), self._marks)  # only the outer pickler can send shared memory

    def epoch(self, counted: int) -> int:
        return counted if self.fixed_epoch is None else self.fixed_epoch

    def share(self, rank: Rank, data: Stream | None = None) -> Stream:
        """One rank's part of the data, or of anything as long. A pipeline that shards itself is left as it is."""
        data = self.data if data is None else data
        return data if self.own_shards else data.shard(*rank, remainder=self.remainder)

    def pipeline(self, rank: Rank) -> Stream:
        if self.batch_size is None:
            return self.share(rank)
        return self.share(rank).batch(self.batch_size, drop_remainder=self.drop_last, collate=self.collate)

    @property
    def one_shot_sources(self) -> list[FromIterable]:
        roots = (each._op for each in self.data._lineage() if not each._inputs)
        return [op for op in roots if isinstance(op, FromIterable) and isinstance(op.source, Iterator)]

    def share_marks(self, marks: list[Mark]) -> None:
        """Take shared memory for each one-shot source, so that a pass in any process is known to all the others."""
        self._marks = [source.share(mark) for source, mark in zip(self.one_shot_sources, marks, strict=True)]

    def elements(self, job: Job, start: int, stride: int = 1) -> Generator[Any, None, None]:
        op = state.resumed_op(self.pipeline(job.rank), Place(offset=job.offset))
        return strided(op, self.epoch(job.epoch), start, stride)


def strided(op: Any, epoch: int, start: int, stride: int, run: int = 1) -> Generator[Any, None, None]:
    """`run` elements from `start` on, and again every `stride`. The store is told of them all, and plans its reads."""

    def blocks() -> Blocks:
        pattern = (np.arange(_BLOCK, dtype=np.int64)[:, None] * stride + np.arange(run)).ravel()
        for first in count(start, _BLOCK * stride):
            if first >= op.length:
                return
            yield Block((pattern + first)[pattern < op.length - first], 0)

    running = Running()
    when = When(epoch, 0, running)
    try:
        yield from op.after(start, when) if stride == run else op.records(blocks(), when)
    finally:
        running.close()


def can_stride(data: Stream) -> bool:
    """Whether workers can share the data without each making all of it. An endless repeat can, though a Stream."""
    return isinstance(data._op, Indexed)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends lambdas and local functions by value. Whatever has a name goes by it, since workers import the script."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            module = sys.modules.get(value.__module__)
            if reduce(lambda owner, name: getattr(owner, name, None), value.__qualname__.split("."), module) is value:
                return NotImplemented
        return super().reducer_override(value)


def _unpickled(fields: bytes, marks: list[Mark]) -> Plan:
    plan = object.__new__(Plan)
    vars(plan).update(pickle.loads(fields))
    plan.share_marks(marks)
    return plan


class Progress:
    """Which pass comes next, and how much of the latest one the caller has received."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.loaded: dict[str, Any] | None = None  # a state that no pass has taken up yet
        self._latest: tuple[Rank, Place] | None = None
        self._lead = 0  # how far the epochs are ahead of a framework's count

    @property
    def upcoming(self) -> int:
        return epochs.upcoming_epoch(self.plan.data._clocks)

    def set_epoch(self, epoch: int) -> None:
        [clock] = self.plan.data._clocks
        clock.upcoming, clock.last, self._latest = check.integer("epoch", epoch, most=None), None, None
        if self.loaded and self.loaded["epoch"] != epoch:
            self.loaded = None

    def follow(self, counted: int) -> None:
        """Take the epoch from a framework. Some count from 0 again in a resumed run, which must not undo the resume."""
        counted = check.integer("epoch", counted, most=None)
        if self.loaded:
            self._lead = max(0, self.loaded["epoch"] - counted)
        epoch, place = counted + self._lead, self._latest[1] if self._latest else Place()
        if place.offset and isinstance(place.total, int) and place.left_early and epoch != place.epoch:
            warnings.warn(
                f"Epoch {place.epoch} was resumed with another batch size or number of ranks, and then left with "
                f"{place.total - place.taken} of its {place.total} remaining batches unread. A trainer that "
                "counts steps itself, as Lightning's does, ends such an epoch early: change the sizes between epochs.",
                stacklevel=3,
            )
        self.set_epoch(epoch)

    def saved(self, rank: Rank) -> dict[str, Any]:
        if self.loaded:
            return copy.deepcopy(self.loaded)
        rank, place = self._latest or (rank, Place(self.upcoming))
        epoch = place.epoch or 0
        # Once a loop over the pass has ended, a resumed run goes on with the next epoch, not with an empty rest.
        return state.saved(self.plan.pipeline(rank), *((Place(), epoch + 1) if place.ended else (place, epoch)))

    def load(self, rank: Rank, saved: Mapping[str, Any]) -> None:
        self.set_epoch(state.restored(self.plan.pipeline(rank), saved).epoch or 0)
        self.loaded = copy.deepcopy(dict(saved))

    def run(self, rank: Rank, read: Callable[[Job], Generator[Any, None, None]]) -> Generator[Any, None, None]:
        """The next pass, which counts the elements that `read` gives for it."""
        pipeline = self.plan.pipeline(rank)
        place = state.restored(pipeline, self.loaded) if self.loaded else Place()
        place.total = state.resumed_op(pipeline, place).cardinality
        if self.plan.fixed_epoch is None:
            warn_if_out_of_step(pipeline)
        epoch = epochs.begin(pipeline._clocks, place)
        self.loaded, self._latest = None, (latest := (rank, place))
        elements = read(Job(rank, epoch, place.offset, place.taken, place.total))
        try:
            for element in elements:
                place.taken, self._latest = place.taken + 1, latest
                yield element
            place.ended = True
        finally:
            elements.close()


class Tickets:
    """What workers are asked for. Each ticket names its pass, which is how persistent workers learn of a new one."""

    job: Job

    def __iter__(self) -> Iterator[tuple[Job, int]]:
        job = self.job
        positions = range(job.start, job.stop) if isinstance(job.stop, int) else count(job.start)
        return ((job, position) for position in positions)


class Worker:
    """Serves tickets. They are dealt in turn, so it knows all its later ones from its first, and reads ahead."""

    def __init__(self, plan: Plan, workers: int) -> None:
        self._plan, self._stride = plan, max(workers, 1)
        self._expected: tuple[Job, int] | None = None

    def __getitem__(self, ticket: tuple[Job, int]) -> Any:
        job, position = ticket
        if ticket != self._expected:
            self._elements = self._plan.elements(job, position, self._stride)
        self._expected = None  # in case of an error, which ends the generator
        element = next(self._elements, End)
        if job.stop is not None and position + self._stride >= job.stop:
            self._elements.close()
        else:
            self._expected = job, position + self._stride
        return element
