"""Which of a segment's guards on sizes and strides its program relies on.

Most are there so that kernels know the layout of every tensor. A stored program makes torch's own
calls, so it needs them only where Python looked at a layout, and went by what it saw.
"""

from __future__ import annotations

import operator
from types import FunctionType
from typing import Any

from emberjit.ir.nodes import Guard, Node, Step, nodes_in
from emberjit.ir.segments import Segment
from emberjit.ir.sizes import Expression, hint
from emberjit.ir.tensors import Call, Tensor
from emberjit.ir.torch_private import share_storage
from emberjit.ops import observed
from emberjit.saving._export.natives import operation_of

_INEQUALITIES = (operator.lt, operator.gt)
# Their results' ranks depend on sizes.
_SQUEEZES = ("squeeze", "squeeze_", "squeeze_copy")
# Whether these give their argument itself depends on its strides.
_DENSE = ("contiguous", "ascontiguousarray")
# The number of their results never depends on sizes.
_FIXED_COUNT = ("max", "min", "sort", "topk", "lstm", "gru", "var_mean", "std_mean", "lstm_cell")


def _name(call: Call) -> str:
    return (operation_of(call.function) or "").rpartition(".")[2]


def _tensors_in(call: Call) -> list[Tensor]:
    return [n for n in nodes_in((*call.args, *call.keywords.values())) if isinstance(n, Tensor)]


class Needs:
    """`sizes` says whether the program relies on any size, and `late_sizes` on one that came from
    data. `strides` is the same for strides."""

    def __init__(self, segment: Segment, *, is_written_later: bool) -> None:
        calls = [step for step in segment.graph if isinstance(step, Call)]
        asked = segment.reliance.asked
        measured: set[Node] = {node for node, fact in asked if fact != "requires_grad"}
        written = {node.memory for call in calls for node in call.writes}
        self.strides = any(fact == "strides" for _, fact in asked)
        for call in calls:
            name = _name(call)
            if name in _SQUEEZES or (call.unpacks and name not in _FIXED_COUNT):
                measured.update(_tensors_in(call))
            elif name in _DENSE and (result := call.results[0]) and result is call.args[0]:
                self.strides |= is_written_later or result.memory in written
        self.sizes = bool(measured) or self.strides
        self._sized_by_data = _sized_by_data(segment)
        self.late_sizes = self.strides or not measured.isdisjoint(self._sized_by_data)
        self.tracking = {node.origin for node, fact in asked if fact == "requires_grad"}

    def extents(self, node: Tensor) -> tuple[int, ...]:
        """Whether each size of a result is 0, 1 or more, if the conditions that stay decide it."""
        if not self.sizes or (node in self._sized_by_data and not self.late_sizes):
            return ()
        return tuple(min(hint(size), 2) for size in node.sizes)

    def spares(self, guard: Step) -> bool:
        """Whether it is a guard that only a size rule has asked for."""
        function: Any = guard.function
        if type(guard) is not Guard:
            return False
        tested = getattr(guard.args[0], "function", None) if function is operator.not_ else function
        if function is share_storage or _is_for_kernels(tested):
            return True
        if self.late_sizes if guard.late else self.sizes:
            return False
        if function is operator.not_ and type(negated := guard.args[0]) is Step:
            return negated.function in (operator.eq, *_INEQUALITIES) and _has_size(negated)
        if function is observed.has_layout or function in _INEQUALITIES:
            return True
        return guard.late and _has_size(guard)


def _is_for_kernels(function: Any) -> bool:
    """An operation's declaration asks whether its kernel can take a number, or its result."""
    module = function.__module__ if type(function) is FunctionType else ""
    return module.startswith("emberjit.ops.") and function not in (
        observed.has_kind,
        observed.has_layout,
    )


def _has_size(step: Step) -> bool:
    return any(type(arg) is Expression for arg in step.args)


def _sized_by_data(segment: Segment) -> set[Node]:
    """The tensors whose sizes a check observes or a number from data gives, and all that follow."""
    found: set[Node] = set()
    for step in segment.graph:
        if not isinstance(step, Call):
            if step.function is observed.has_layout:
                found.add(step.args[0])
        elif any(
            node in found or (node.late and not isinstance(node, Tensor))
            for node in nodes_in((*step.args, *step.keywords.values()))
        ):
            found.update(node for node in step.results if node is not None)
    return found
