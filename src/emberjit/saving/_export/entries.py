"""From the dict of arguments that a stored function takes to the slots of a jitted call's entry."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from emberjit.runtime.sketches import Sketch
from emberjit.saving._export.code import Code
from emberjit.saving._export.rehearsal import Target
from emberjit.saving._export.values import Runtime
from emberjit.saving._programs.validation import is_constant

_Parameter = inspect.Parameter


def _parameters_of(target: Target) -> list[inspect.Parameter]:
    callee, skipped = target.callee, len(target.prefix)
    module = target.prefix[0] if target.prefix else None
    if isinstance(module, nn.Module) and callee is type(module).__call__:
        callee, skipped = module.forward, 0
        if _is_open(callee) and callable(getattr(module, "call", None)):
            callee = module.call  # as layers and Keras's models spell it
    try:
        return list(inspect.signature(callee).parameters.values())[skipped:]
    except (TypeError, ValueError):
        return []


def _is_open(function: Any) -> bool:
    kinds = [one.kind for one in inspect.signature(function).parameters.values()]
    return kinds[:1] == [_Parameter.VAR_POSITIONAL]


class Signature:
    """An argument means the same by position, by name, or left to a constant default."""

    def __init__(self, target: Target, sketches: Iterable[Sketch]) -> None:
        self.target = target
        parameters = _parameters_of(target)
        self.positional = tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
        self._named = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} | {*self.positional}
        given = {name for sketch in sketches for name in self._names(sketch)}
        self.defaults = {
            p.name: p.default for p in parameters if p.name in given and is_constant(p.default)
        }

    def _names(self, sketch: Sketch) -> list[str]:
        count = len(sketch.args.parts) - len(self.target.prefix)
        by_position = [*self.positional[:count], *map(str, range(len(self.positional), count))]
        return [*by_position, *(sketch.keywords.keys or ())]

    def enter(self, code: Code, arguments: Runtime, sketch: Sketch) -> tuple[Any, ...]:
        """The slots of a call that has the arguments of this sketch."""
        names = self._names(sketch)
        wanted = tuple(dict.fromkeys((*names, *self.defaults)))
        expected = f"the arguments ({', '.join(names)})"
        code.require(code.pure("has_keys", arguments, wanted), expected)
        # What goes to `**keywords` has an order, which the program may go by.
        further = tuple(name for name in sketch.keywords.keys or () if name not in self._named)
        if len(further) > 1:
            expected = f"the keywords in the order {', '.join(further)}"
            code.require(code.pure("in_order", arguments, further), expected)
        values = {name: code.pure("getitem", arguments, name) for name in wanted}
        for name, value in values.items():
            value.label = f"args[{name}]" if name.isdigit() else name
            if name not in names:
                code.require_equal(value, self.defaults[name], test="same")
        count = len(names) - len(sketch.keywords.parts)
        args = (*self.target.prefix, *(values[name] for name in names[:count]))
        return self.target.callee, args, {name: values[name] for name in names[count:]}
