"""What every Stream holds: its last operation, and the epoch counters that it shares with its inputs."""

from collections.abc import Sequence
from typing import Any

from shufcache._engine.epochs import EpochCounter
from shufcache._engine.op import Op

_PICKLED_DEPTH = 16


class Pipeline:
    def __init__(self, op: Op, inputs: Sequence["Pipeline"] = (), counters: Sequence[EpochCounter] = ()) -> None:
        # For `Stream.inputs`; whatever a pass needs is in the operations. It comes first for `__getstate__`.
        self._inputs = tuple(inputs)
        self._op = op
        inherited = dict.fromkeys(counter for parent in inputs for counter in parent._counters)
        self._counters: tuple[EpochCounter, ...] = tuple(counters or inherited or [EpochCounter()])
        self._depth: int = max((parent._depth for parent in inputs), default=0) + 1

    def __getstate__(self) -> dict[str, Any]:
        """Pickle recurses into inputs. In a long chain it is shown the earliest steps first, and so stays shallow."""
        return {"earlier": () if self._depth % _PICKLED_DEPTH else self._ancestors()} | vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        del vars(self)["earlier"]

    def _ancestors(self) -> list["Pipeline"]:
        """The pipelines that this one was made from, each after its inputs."""
        order, pending = [], list(self._inputs)
        while pending:
            order.append(pending.pop())
            pending += order[-1]._inputs
        return order[::-1]

    def __repr__(self) -> str:
        texts: list[str] = []
        for _, call in self._op.calls():
            first, *others = [texts.pop() for _ in range(call.arity)][::-1] or [""]
            text = f"{call.name}({', '.join(others)})" if others else str(call)
            texts.append(f"{first}.{text}" if first else text)
        return texts[0]
