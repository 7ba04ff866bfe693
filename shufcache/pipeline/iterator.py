"""One pass over a pipeline, and one read of several positions."""

import warnings
from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any, Self

from shufcache._native.types import Ints
from shufcache.pipeline import epochs, state
from shufcache.pipeline.base import Pipeline
from shufcache.pipeline.epochs import Place
from shufcache.pipeline.mapping import Map
from shufcache.pipeline.ops import Block, Op, Running, When


class PassIterator:
    """What `iter()` gives. Dropping it, or `close()`, ends the threads and processes of its pass."""

    __slots__ = ("_elements", "_pipeline", "_place")

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._place = pipeline, Place()
        self._elements = _run(pipeline, self._place)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        element = next(self._elements)
        self._place.taken += 1
        return element

    def close(self) -> None:
        self._elements.close()

    def state_dict(self) -> dict[str, Any]:
        """The place after the elements that the caller has received, as a small JSON-safe dict.

        >>> data = sc.from_sequence(range(5))
        >>> first, second = iter(data), iter(data)
        >>> next(first), next(first)
        (0, 1)
        >>> second.load_state_dict(first.state_dict())
        >>> list(second)
        [2, 3, 4]
        """
        epoch = epochs.upcoming_epoch(self._pipeline._clocks) if self._place.epoch is None else self._place.epoch
        return state.saved(self._pipeline, self._place, epoch)

    def load_state_dict(self, state_dict: Mapping[str, Any], /) -> None:
        """Go on from a saved place. The pipeline's next pass is then the epoch after the saved one."""
        place = state.restored(self._pipeline, state_dict)
        self.close()
        epochs.begin(self._pipeline._clocks, place)
        self._place, self._elements = place, _run(self._pipeline, place)


def _run(pipeline: Pipeline, place: Place) -> Generator[Any, None, None]:
    """Holds no reference to its iterator, so that it ends as soon as that is dropped."""
    op = state.resumed_op(pipeline, place)
    place.total = op.cardinality  # this opens the caches, so a pass that cannot start takes no epoch
    if place.epoch is None:
        warn_if_out_of_step(pipeline)
    epoch = epochs.begin(pipeline._clocks, place) if place.epoch is None else place.epoch
    running = Running()
    try:
        yield from op.after(place.taken, When(epoch, 0, running))
        place.ended = True
    finally:
        running.close()


def warn_if_out_of_step(pipeline: Pipeline) -> None:
    unsure = [clock for clock in pipeline._clocks if clock.last and clock.last.left_early and not clock.warned]
    sharded = (each._step.arguments["num_shards"] > 1 for each in pipeline._lineage() if each._step.name == "shard")
    if unsure and any(sharded) and pipeline._op.random:
        for clock in unsure:
            clock.warned = True
        warnings.warn(
            "This sharded pipeline takes its epoch by counting passes, and the last pass was left early. If that "
            "happened on only some ranks, they now shuffle differently, and will repeat and miss records. "
            "Call set_epoch(e) before each pass, or iterate epoch(e).",
            stacklevel=4,
        )


def picked(pipeline: Pipeline, positions: Ints, epoch: int, collated: bool = False) -> Any:
    """The elements of a Dataset at these positions, as a list or as one batch. No count moves."""
    starts_processes = any(each._step.arguments.get("processes") for each in pipeline._lineage())
    op: Any = _in_this_process(pipeline._op) if starts_processes else pipeline._op
    running = Running()
    blocks, when = iter([Block(positions, 0)]), When(epoch, 0, running)
    try:
        return next(op.batches(blocks, when, None)) if collated else list(op.records(blocks, when))
    finally:
        running.close()


def _in_this_process(op: Op) -> Op:
    """Starting processes for one read would take far longer than the read."""
    op = op.rewired(*map(_in_this_process, op.inputs))
    if isinstance(op, Map) and op.mapper.processes:
        return replace(op, mapper=replace(op.mapper, workers=0, processes=False))
    return op
