"""The steps of a segment while it is recorded."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from emberjit.ir.nodes import (
    LEAVES,
    NO_KEYWORDS,
    Constant,
    Guard,
    Location,
    Node,
    Operand,
    Step,
    nodes_in,
)
from emberjit.ir.sizes import Expression
from emberjit.ir.tensors import Call, Tensor
from emberjit.recorder.ordering import Consequences
from emberjit.recorder.reasons import Cut, CutBefore


class Trace:
    """Steps that need no tensor's data go among the guards, the others into the graph."""

    def __init__(self, locate: Callable[[], Location | None]) -> None:
        self.guards: list[Step] = []
        self.graph: list[Step | Call] = []
        self.locate = locate
        self._final: Consequences | None = None
        # Set by a call that cannot be undone, and that no check may be moved before.
        self.is_sealed = False
        self._steps: dict[Hashable, Step] = {}

    def commit(self, call: Call) -> None:
        """Say, before it is appended, that a call cannot be undone."""
        self._final = self._final or Consequences(self.graph)
        self._final.start_at(call)

    @property
    def committed(self) -> bool:
        return self._final is not None

    def may_fail(self, step: Step | Call) -> bool:
        """Whether a step could replay before all that cannot be undone."""
        return self._final is None or not (self.is_sealed or self._final.include(step))

    def step(
        self,
        function: Callable[..., Any],
        args: tuple[Operand, ...],
        keywords: Mapping[str, Operand] = NO_KEYWORDS,
        *,
        hint: Any = None,
        required: bool = False,
        kind: type[Step] = Step,
    ) -> Step:
        """A pure step, made once. It is `required` if its failure would matter."""
        key = _key_of(kind, function, args, keywords)
        step = self._steps.get(key)
        if step is None:
            late = _any_late((*args, *keywords.values()) if keywords else args)
            step = kind(function, args, keywords, hint=hint, late=late, required=required)
            self.append(step)
            self._steps[key] = step
        elif required and not step.required:
            if step.late and not self.may_fail(step):
                raise CutBefore(Cut.CHECK)
            step.required = True
        return step

    def guard(self, function: Callable[..., Any], *args: Operand) -> None:
        self.step(function, args, required=True, kind=Guard)

    def has_guard(self, function: Callable[..., Any], *args: Operand) -> bool:
        return _key_of(Guard, function, args, NO_KEYWORDS) in self._steps

    def append(self, step: Step) -> None:
        if step.required:
            if step.late and not self.may_fail(step):
                raise CutBefore(Cut.CHECK)
            step.location = self.locate()
        (self.graph if step.late else self.guards).append(step)


def _key_of(
    kind: type, function: object, args: tuple[Operand, ...], keywords: Mapping[str, Operand]
) -> Hashable:
    if keywords:
        args = (args, tuple(keywords.items()))
    key = [kind, function]
    for operand in args:
        key.append(operand if type(operand) is Step or type(operand) is str else _key(operand))
    return tuple(key)


def _any_late(operands: Iterable[Operand]) -> bool:
    for operand in operands:
        kind = type(operand)
        if kind is Step:
            if operand.late:
                return True
        elif id(kind) not in LEAVES and any(node.late for node in nodes_in((operand,))):
            return True
    return False


def _key(operand: Operand) -> Any:
    kind = type(operand)
    if kind is Step or kind is str or kind is int or kind is Expression:
        return operand
    if kind is tuple or kind is list:
        return (kind, *map(_key, operand))
    if kind is slice:
        return kind, _key((operand.start, operand.stop, operand.step))
    if kind is float:
        return kind, repr(operand)
    # The step that has this key keeps the object, so its address is not reused.
    return None, id(operand.hint if kind is Constant else operand)


def prune(steps: list[Any], used: set[Node]) -> list[Any]:
    """The steps and calls that matter, given the nodes used after them; adds what they use."""
    kept = []
    for step in reversed(steps):
        if isinstance(step, Call):
            made = [node for node in step.results if node is not None]
            if step.fallible or step.writes or step.random or not used.isdisjoint(made):
                # An argument's layout may be read by steps that follow the call that made it.
                for tensor in nodes_in((made, step.args, *step.keywords.values())):
                    if isinstance(tensor, Tensor):
                        use((tensor.sizes, tensor.strides, tensor.offset), used)
            else:
                continue
        elif not step.required and step not in used:
            continue
        kept.append(step)
        use(step.args, used)
        if step.keywords:
            use(step.keywords.values(), used)
    kept.reverse()
    return kept


def use(operands: Iterable[Operand], used: set[Node]) -> None:
    for operand in operands:
        kind = type(operand)
        if kind is Step:
            used.add(operand)
        elif id(kind) not in LEAVES:
            for node in nodes_in((operand,)):
                used.add(node)
                if origin := getattr(node, "origin", None):
                    used.add(origin)
