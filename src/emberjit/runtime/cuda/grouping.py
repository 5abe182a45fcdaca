"""Which calls of a graph make up each run.

A run is on one GPU, records nothing for autograd, and never waits for the device. Work on the CPU
that has nothing to do with it goes before it. Views belong to no run: each run, and the rest of the
graph, makes for itself those that it uses. So all that a run hands on is in new memories.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

import torch

from emberjit.compiler.selection import tensors_of
from emberjit.ir.nodes import Guard, Node, Step
from emberjit.ir.segments import is_check
from emberjit.ir.tensors import Call, Tensor
from emberjit.ops import observed
from emberjit.ops.natives import native_of
from emberjit.recorder.ordering import Footprint, footprint_of, has_effect

_LAYOUT_CHECKS = observed.has_kind, observed.has_layout, observed.shares_nothing


@dataclass(eq=False)
class Stretch:
    """The steps of a run, without its views."""

    device: torch.device
    steps: list[Step | Call] = field(default_factory=list)
    footprint: Footprint = field(default_factory=lambda: Footprint(set(), set()))
    made: dict[Tensor, None] = field(default_factory=dict)
    has_check: bool = False


def is_view(step: Step | Call | Stretch) -> bool:
    """Whether it only makes views on a GPU, and so may be made at any time, or twice."""
    if not isinstance(step, Call) or step.writes or step.fallible or _is_tracked(step):
        return False
    memories = {tensor.memory for tensor in tensors_of(step) if tensor.device.type == "cuda"}
    return bool(step.results) and all(one and one.memory in memories for one in step.results)


def made_by(step: Step | Call) -> list[Tensor]:
    if isinstance(step, Step):
        return []
    given = tensors_of(step)
    return [result for result in step.results if result is not None and result not in given]


def _gpus_of(step: Step | Call) -> set[torch.device]:
    return {t.device for t in (*tensors_of(step), *made_by(step)) if t.device.type == "cuda"}


def _is_tracked(call: Call) -> bool:
    changed = (*filter(None, call.results), *call.writes)
    has_flag = call.modes.grad and any(tensor.requires_grad for tensor in changed)
    return has_flag or bool(call.keywords.get("requires_grad"))


def _obstacle(call: Call, lowered: Container[Call]) -> str | None:
    """Why a call on a GPU can be in no run."""
    made = made_by(call)
    if _is_tracked(call):
        return "autograd records it"
    if not (call.enqueues or call in lowered):
        tensors = (*tensors_of(call), *made)
        if len({tensor.device for tensor in tensors}) > 1:
            return "it involves the CPU or another GPU"
        return "it is not known never to wait for the GPU"
    if not all(tensor.plain for tensor in (*tensors_of(call), *made)):
        return "kernels cannot read its tensors"
    return None if all(one.memory.root is one for one in made) else "it may return a view"


def group(graph: Sequence[Step | Call], lowered: Container[Call]) -> list[Step | Call | Stretch]:
    """`lowered` has the calls that kernels will compute. One that is left out gets a remark."""
    last_check = max((n for n, step in enumerate(graph) if is_check(step)), default=-1)
    order = _Order()
    for position, step in enumerate(graph):
        gpus, current = _gpus_of(step), order.current
        if not gpus:
            order.add_beside(step)
        elif is_view(step):
            order.add_view(step)
        elif isinstance(step, Step):
            if type(step) is Guard and step.function in _LAYOUT_CHECKS and current is not None:
                order.add_inside(step, current.device)
            else:
                order.add_after(step)
        elif obstacle := _obstacle(step, lowered):
            is_named = not _is_tracked(step)
            name = getattr(step.function, "__name__", "a call")
            remark = f"{name} is launched plainly, outside CUDA graphs: {obstacle}"
            order.add_after(replace(step, remark=remark) if is_named else step)
        else:
            # What is written for good must not be part of a call that a failed check retries.
            if current and current.has_check and position > last_check and has_effect(step):
                order.close()
            order.add_inside(step, gpus.pop())
    order.close()
    return order.entries


class _Order:
    def __init__(self) -> None:
        self.entries: list[Step | Call | Stretch] = []
        self.current: Stretch | None = None
        self._views: list[Step | Call | Stretch] = []  # those that must wait for the current run

    def close(self) -> None:
        if self.current is not None:
            self.entries += self.current, *self._views
        self.current, self._views = None, []

    def add_inside(self, step: Step | Call, device: torch.device) -> None:
        if self.current is None or self.current.device != device:
            self.close()
            self.current = Stretch(device)
        self.current.steps.append(step)
        self.current.footprint.add(footprint_of(step))
        self.current.made.update(dict.fromkeys(made_by(step)))
        self.current.has_check |= is_check(step)

    def add_view(self, step: Step | Call) -> None:
        made = () if self.current is None else self.current.made
        must_wait = any(tensor.memory.root in made for tensor in tensors_of(step))
        (self._views if must_wait else self.entries).append(step)

    def add_beside(self, step: Step | Call) -> None:
        """An effect never overtakes a step that can fail."""
        run = self.current
        changes = has_effect(step) or (type(step) is Step and step.required and not step.late)
        if run and (footprint_of(step).meets(run.footprint) or (run.has_check and changes)):
            self.close()
        self.entries.append(step)

    def add_after(self, step: Step | Call) -> None:
        self.close()
        self.entries.append(step)


def with_views(stretch: Stretch, makers: dict[Node, Call]) -> list[Step | Call]:
    """Its steps, each after the views that it uses. `makers` has the call that makes each view.

    An older tensor's `.data` is left to be an input, since it has a version counter of its own.
    """

    def maker_of(view: Tensor) -> Call | None:
        call = makers.get(view)
        is_data = call is not None and getattr(native_of(call.function), "name", "") == "data"
        return None if is_data and view.memory.root not in stretch.made else call

    result: list[Step | Call] = []
    made: set[Call] = set()
    waiting = stretch.steps[::-1]
    while waiting:
        needed = map(maker_of, tensors_of(waiting[-1]))
        view = next((call for call in needed if call is not None and call not in made), None)
        if view is None:
            result.append(waiting.pop())
        else:
            made.add(view)
            waiting.append(view)
    return result
