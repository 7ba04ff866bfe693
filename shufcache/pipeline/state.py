"""A pass's place as a small JSON-safe dict, and the way back from it, into the same shape or another."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from shufcache.pipeline.base import Pipeline
from shufcache.pipeline.epochs import Place
from shufcache.pipeline.ops import Indexed, Op
from shufcache.pipeline.slicing import Shard

_VERSION = 1
_BATCHING = ("batch", "padded_batch")
_NEUTRAL = ("map", "prefetch", "epoch")  # these leave the dealing of positions to ranks as it is


class _Dealing(NamedTuple):
    """How a resizable pipeline deals positions out: one element takes `shards * batch` of them, over all ranks."""

    shard: Shard
    batch: int
    steps: tuple[Pipeline, ...]  # the shard and the batching, which a state need not match


def _dealing(pipeline: Pipeline) -> _Dealing | None:
    batching: list[Pipeline] = []
    while isinstance(pipeline._op, Indexed):
        name = pipeline._step.name
        if name == "shard" and isinstance(pipeline._op, Shard):
            return _Dealing(pipeline._op, batching[0]._step.arguments["size"] if batching else 1, (pipeline, *batching))
        if name in _BATCHING and not batching:
            batching.append(pipeline)
        elif name not in _NEUTRAL:
            break
        (pipeline,) = pipeline._inputs
    return None


def _signature(pipeline: Pipeline, dealing: _Dealing | None) -> list[str]:
    """What decides which element is at which position. One rank's state serves all, so a shard's index is left out."""
    steps = [
        each._step.outline("path", "patterns", "source", "index")
        for each in pipeline._lineage()
        if each._step.name != "prefetch" and not (dealing and each in dealing.steps)
    ]
    return steps + [f"{length} records" for length in _source_lengths(pipeline._op)]


def _source_lengths(op: Op) -> Iterator[int]:
    """Asks the operations, not the Caches: a view keeps its build when the Cache that it came from is rebuilt."""
    if isinstance(op, Indexed) and not op.inputs:
        yield op.length
    for parent in op.inputs:
        yield from _source_lengths(parent)


def saved(pipeline: Pipeline, place: Place, epoch: int) -> dict[str, Any]:
    dealing = _dealing(pipeline)
    state = {"version": _VERSION, "epoch": epoch, "taken": place.taken, "steps": _signature(pipeline, dealing)}
    return state | ({"offset": place.offset, "shards": dealing.shard.shards, "batch": dealing.batch} if dealing else {})


def restored(pipeline: Pipeline, state: Mapping[str, Any]) -> Place:
    if not isinstance(state, Mapping):
        raise TypeError(f"A state is the dict that state_dict() returned, not {type(state).__name__}.")
    if _count(state, "version") != _VERSION:
        raise ValueError("This state was saved by a later release of shufcache. Upgrade shufcache.")
    if not isinstance(steps := state.get("steps"), list | tuple):
        raise _not_a_state("steps")
    dealing = _dealing(pipeline)
    if (dealing is not None) != ("shards" in state):
        raise _mismatch("shard()" if "shards" in state else "no resizable shard", "shard()" if dealing else "none")
    for theirs, ours in zip_longest(steps, _signature(pipeline, dealing), fillvalue="nothing"):
        if theirs != ours:
            raise _mismatch(theirs, ours)
    place = Place(_count(state, "epoch"), _count(state, "taken"))
    if dealing:
        place.offset, shards, batch = _count(state, "offset"), _count(state, "shards", 1), _count(state, "batch", 1)
        if (shards, batch) != (dealing.shard.shards, dealing.batch):
            place.offset, place.taken = place.offset + place.taken * shards * batch, 0
    return place


def resumed_op(pipeline: Pipeline, place: Place) -> Op:
    """The pipeline's operation, dealing out only the positions beyond the place's offset."""

    def rebuilt(op: Op) -> Op:
        return replace(op, offset=place.offset) if isinstance(op, Shard) else op.rewired(rebuilt(op.inputs[0]))

    return rebuilt(pipeline._op) if place.offset else pipeline._op


def _count(state: Mapping[str, Any], name: str, least: int = 0) -> int:
    value = state.get(name)
    if type(value) is not int or value < least:
        raise _not_a_state(name)
    return value


def _not_a_state(name: str) -> ValueError:
    return ValueError(f"This is not a state that state_dict() returned: its {name!r} is missing or wrong.")


def _mismatch(theirs: object, ours: str) -> ValueError:
    return ValueError(
        f"This state is from another pipeline: it had {theirs!r} where this one has {ours!r}. Use the same data, seeds "
        "and operations. The number of shards and the batch size may change only in dataset.shard(...) followed by "
        "map, one batching and prefetch; a single process can use shard(1, 0)."
    )
