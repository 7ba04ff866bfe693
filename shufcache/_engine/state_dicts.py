"""An iterator's state as a small JSON-safe dict, and the way back from it, with the same sizes or others."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from shufcache._engine.epochs import IteratorState
from shufcache._engine.op import Op

_VERSION = 1


class _Sharding(NamedTuple):
    """How a resizable pipeline ends: one element takes `shards * batch` indices, over all ranks."""

    shards: int
    batch: int
    ops: tuple[Op, ...]  # the shard and the batching, which a state need not match


def _sharding(op: Op) -> _Sharding | None:
    batch, batching_op = 1, None
    while op.indexed:
        traits = op.traits
        if traits.shards:
            return _Sharding(traits.shards, batch, (op, batching_op or op))
        if traits.batching and traits.batching.size and not batching_op:
            batch, batching_op = traits.batching.size, op
        elif not (traits.elementwise and traits.one_to_one):
            break
        op = op.parent
    return None


def _signature(op: Op, sharding: _Sharding | None) -> list[str]:
    """What decides which element is at which index. One rank's state serves all, so a shard's index is left out."""
    calls = [
        call.signature("path", "patterns", "source", "index")
        for each, call in op.calls()
        if each.traits.in_signature and not (sharding and each in sharding.ops)
    ]
    return calls + [f"{each.length} records" for each in op.walk() if each.indexed and not each.inputs]


def saved(op: Op, state: IteratorState, epoch: int) -> dict[str, Any]:
    sharding = _sharding(op)
    sizes = {"offset": state.offset, "shards": sharding.shards, "batch": sharding.batch} if sharding else {}
    return {"version": _VERSION, "epoch": epoch, "taken": state.taken, "steps": _signature(op, sharding)} | sizes


def restored(op: Op, given: Mapping[str, Any]) -> IteratorState:
    if not isinstance(given, Mapping):
        raise TypeError(f"A state is the dict that state_dict() returned, not {type(given).__name__}.")
    if _count(given, "version") != _VERSION:
        raise ValueError("This state was saved by a later release of shufcache. Upgrade shufcache.")
    if not isinstance(steps := given.get("steps"), list | tuple):
        raise _not_a_state("steps")
    sharding = _sharding(op)
    if (sharding is not None) != ("shards" in given):
        raise _mismatch("shard()" if "shards" in given else "no resizable shard", "shard()" if sharding else "none")
    for theirs, ours in zip_longest(steps, _signature(op, sharding), fillvalue="nothing"):
        if theirs != ours:
            raise _mismatch(theirs, ours)
    state = IteratorState(_count(given, "epoch"), _count(given, "taken"))
    if sharding:
        state.offset, shards, batch = _count(given, "offset"), _count(given, "shards", 1), _count(given, "batch", 1)
        if (shards, batch) != (sharding.shards, sharding.batch):
            state.offset, state.taken = state.offset + state.taken * shards * batch, 0
    return state


def with_offset(op: Any, offset: int) -> Op:
    """A resizable pipeline that shards only the indices from `offset` on."""
    if offset:
        op = replace(op, offset=offset) if op.traits.shards else op.on(with_offset(op.parent, offset))
    return op  # type: ignore[no-any-return]


def _count(given: Mapping[str, Any], name: str, least: int = 0) -> int:
    value = given.get(name)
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
