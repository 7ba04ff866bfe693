"""What every Stream holds: its operation, the call that made it, its inputs and the counts that it shares."""

from collections.abc import Iterator, Sequence
from typing import Any

from shufcache.pipeline.epochs import Clock
from shufcache.pipeline.ops import Op
from shufcache.pipeline.steps import Step

_PICKLED_DEPTH = 16


class Pipeline:
    def __init__(
        self, op: Op, call: Step, inputs: Sequence["Pipeline"] = (), clocks: Sequence[Clock] | None = None
    ) -> None:
        self._op, self._step, self._inputs = op, call, tuple(inputs)
        inherited = tuple(dict.fromkeys(clock for parent in inputs for clock in parent._clocks))
        self._clocks: tuple[Clock, ...] = tuple(clocks or inherited or [Clock()])
        self._depth: int = max((parent._depth for parent in inputs), default=0) + 1

    def __getstate__(self) -> dict[str, Any]:
        """Pickle recurses into inputs. In a long chain it is shown the earliest steps first, and so stays shallow."""
        earlier = () if self._depth % _PICKLED_DEPTH else tuple(self._lineage())[:-1]
        return {"earlier": earlier} | vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        del vars(self)["earlier"]

    def _lineage(self) -> Iterator["Pipeline"]:
        """Every step of the pipeline, each after its inputs."""
        order, pending = [], [self]
        while pending:
            order.append(pending.pop())
            pending += order[-1]._inputs
        return reversed(order)

    def _outline(self) -> str | None:
        """This step as the manifest of a cache built from it records it, if it has a say in the records."""
        if not self._inputs:
            return self._step.outline("patterns") if self._op.files and self._step.name != "list_files" else None
        return None if self._step.name == "prefetch" else self._step.outline()

    def __repr__(self) -> str:
        texts: list[str] = []
        for pipeline in self._lineage():
            first, *others = [texts.pop() for _ in pipeline._inputs][::-1] or [""]
            call = f"{pipeline._step.name}({', '.join(others)})" if others else str(pipeline._step)
            texts.append(f"{first}.{call}" if first else call)
        return texts[0]
