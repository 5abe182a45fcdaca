"""A call's operands beside their real values, in the form that rules take them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from emberjit.ir.assumptions import Assumptions
from emberjit.ir.nodes import Constant, Node, Operand
from emberjit.ir.sizes import Expression
from emberjit.ir.tensors import Call, Tensor

_PLAIN = frozenset((int, float, bool, str, type(None), torch.dtype, torch.device))


class Operands:
    """Run-time flags and strings are fixed here, so a rule meets only run-time numbers.

    `tensors` has each tensor once, and `numbers` the run-time numbers. The call is `symbolic` if
    a size or a stride varies, and `regular` unless it has a number that no rule would expect.
    """

    __slots__ = ("_assume", "args", "keywords", "numbers", "regular", "symbolic", "tensors")

    def __init__(
        self, call: Call, args: Sequence[Any], keywords: Mapping[str, Any], assume: Assumptions
    ) -> None:
        self._assume = assume
        self.tensors: dict[Tensor, torch.Tensor] = {}
        self.numbers: list[Node | Expression] = []
        self.symbolic = False
        self.regular = True
        self.args = tuple(map(self._visit, call.args, args))
        self.keywords = {k: self._visit(v, keywords[k]) for k, v in call.keywords.items()}

    def _visit(self, operand: Operand, real: Any) -> Operand:
        kind = type(operand)
        if kind is Tensor:
            self.tensors[operand] = real
            if Expression in map(type, operand.sizes + operand.strides):
                self.symbolic = True
            return operand
        if kind in _PLAIN:
            return operand
        if kind is tuple or kind is list:
            return kind(map(self._visit, operand, real))
        if kind is slice:
            parts = (operand.start, operand.stop, operand.step), (real.start, real.stop, real.step)
            return slice(*map(self._visit, *parts))
        if kind is Expression or (isinstance(operand, Node) and kind is not Constant):
            return self._visit_varying(operand, real)
        if isinstance(real, tuple | list):
            items = [self._visit(item, item) for item in real]
            return items if isinstance(real, list) else tuple(items)
        if isinstance(real, np.integer) or (isinstance(real, int) and type(real) is not bool):
            return int(real)
        if isinstance(real, float):
            return float(real)
        if isinstance(real, np.generic | range):
            self.regular = False
        return real

    def _visit_varying(self, operand: Node | Expression, real: Any) -> Operand:
        if isinstance(real, torch.Generator):
            return operand
        if type(operand) is Expression or type(real) is float:
            self.numbers.append(operand)
            return operand
        if type(real) in (bool, str):
            return self._assume.fix(operand)
        self.numbers.append(operand)
        self.regular = False
        return operand
