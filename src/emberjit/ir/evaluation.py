"""Running host steps without generating code, for the few times that would not pay for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from emberjit.ir.nodes import LEAVES, Constant, Guard, Node, Operand, Slot, Step
from emberjit.ir.sizes import Expression, Size, Symbol
from emberjit.ir.tensors import Tensor


class Evaluator:
    """`values` has what is known of the nodes. A symbol that is not among them is as recorded."""

    def __init__(self, values: dict[Node, Any], state: Sequence[Any] = ()) -> None:
        self.values = values
        self.state = state

    def value(self, operand: Operand) -> Any:
        if isinstance(operand, Node):
            if operand in self.values:
                return self.values[operand]
            if type(operand) is Slot:
                return self.state[operand.index]
            if type(operand) is Tensor:
                return self.value(operand.origin)
            assert type(operand) is Constant
            return operand.hint
        kind = type(operand)
        if kind is tuple or kind is list:
            return kind(map(self.value, operand))
        if kind is slice:
            return slice(*self.value((operand.start, operand.stop, operand.step)))
        return self._size(operand) if kind is Expression else operand

    def _size(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        return sum(k * math.prod(map(self._factor, atoms)) for atoms, k in size.terms)

    def _factor(self, atom: Any) -> Any:
        if not isinstance(atom, Symbol):
            return self._size(atom.top) // self._size(atom.bottom)
        is_known = atom.node in self.values or (self.state and type(atom.node) is Slot)
        return self.value(atom.node) if is_known else atom.hint

    def perform(self, step: Step) -> Any:
        function: Any = step.function
        values, args = self.values, []
        for operand in step.args:
            kind = type(operand)
            if kind is Step:
                args.append(values[operand])
            else:
                args.append(operand if id(kind) in LEAVES else self.value(operand))
        keywords = step.keywords and {name: self.value(one) for name, one in step.keywords.items()}
        result = values[step] = function(*args, **keywords)
        return result

    def first_failure(self, guards: Sequence[Step]) -> int | None:
        """The number of the first step that raises or, being a guard, is false."""
        for number, step in enumerate(guards):
            try:
                if type(step) is not Guard:
                    self.perform(step)
                elif not self.perform(step):
                    return number
            except Exception:
                return number
        return None
