"""Saying in the user's terms why a segment did not fit a call."""

from __future__ import annotations

import contextvars
import operator
import reprlib
import types
from collections.abc import Sequence
from typing import Any

from emberjit.ir import predicates
from emberjit.ir.assumptions import same_value
from emberjit.ir.evaluation import Evaluator
from emberjit.ir.nodes import Constant, Guard, Operand, Slot, Step, nodes_in
from emberjit.ir.sizes import Expression
from emberjit.ir.tensors import Tensor
from emberjit.recorder.values import ATOMS
from emberjit.runtime.rendering import is_name, spell_call
from emberjit.runtime.sites import Site

_COMPARED = (operator.is_, operator.eq, same_value, predicates.has_type)
# By name, what the steps that pass by a subclass's overrides are usually written as.
_PLAINER: dict[str, Any] = {
    "get": operator.getitem,
    "__getitem__": operator.getitem,
    "__contains__": operator.contains,
    "__len__": len,
    "same_value": operator.eq,
}


def describe(operand: Operand, room: float = 64) -> str:
    """An operand as an expression over the program's variables, of about `room` steps at most."""
    if isinstance(operand, Slot):
        return operand.name
    if isinstance(operand, Tensor):
        return describe(operand.origin, room) if operand.origin else "a computed tensor"
    if isinstance(operand, Step):
        return operand.name or (_describe_step(operand, room) if room >= 1 else "...")
    if isinstance(operand, Expression):
        return operand.spell(lambda node: describe(node, room / 2))
    return _describe_object(operand.hint if isinstance(operand, Constant) else operand)


def _describe_step(step: Step, room: float) -> str:
    def part(operand: Operand) -> str:
        return describe(operand, (room - 1) / max(1, len(list(nodes_in(step.args)))))

    function: Any = step.function
    field = getattr(function, "__self__", None)
    if isinstance(field, types.GetSetDescriptorType | types.MemberDescriptorType):
        return f"{part(step.args[0])}.{field.__name__}"
    if function in (operator.getitem, dict.get) and is_name(step.args[1]):
        owner = part(step.args[0])
        if owner.endswith(".__dict__"):
            return f"{owner.removesuffix('.__dict__')}.{step.args[1]}"
        return f"{owner}[{step.args[1]!r}]"
    if function is not contextvars.ContextVar.get:
        function = _PLAINER.get(getattr(function, "__name__", ""), function)
    return spell_call(function, step.args, step.keywords, part)


def _describe_object(value: Any) -> str:
    """Without running any of the user's code."""
    if type(value) in ATOMS:
        return reprlib.repr(value)
    if type(value) in (tuple, list):
        # A list may hold itself.
        shown = [
            "(...)" if type(item) in (tuple, list) else describe(item, 4) for item in value[:6]
        ]
        shown += ["..."] * (len(value) > 6)
        return f"({', '.join(shown)})"
    if type(value) is dict and type(name := value.get("__name__")) is str:
        return f"{name}.__dict__"
    if type(value) is dict and type(name := value.get("__module__")) is str:
        return f"<a class of {name}>.__dict__"
    if issubclass(type(value), type):
        return str(vars(type)["__qualname__"].__get__(value))
    if type(value) is types.CodeType:
        return f"<the code of {value.co_qualname}>"
    if type(value) in (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType):
        return str(value.__name__)
    return f"<a {type(value).__name__}>"


def _describe_miss(step: Step, evaluator: Evaluator) -> str:
    """For a step that failed, all those before it having passed."""
    function: Any = step.function
    if hasattr(function, "difference"):
        index, text = function.difference(*evaluator.value(step.args))
        text = text if index is None else f"{describe(step.args[index])} {text}"
    elif not step.args and type(step) is Guard:
        text = "grad mode, autocast, the default dtype or another of torch's settings changed"
    elif type(step) is not Guard:
        text = f"{describe(step)} is gone, or raises an error"
    else:
        text = f"{describe(step)} no longer holds"
        if function in _COMPARED:
            found = evaluator.value(step.args[0])
            found = type(found) if function is predicates.has_type else found
            text += f": it is now {_describe_object(found)}"
    is_about_one_line = step.location is not None and not hasattr(function, "difference")
    return text if not is_about_one_line else f"{text} (read at {step.location})"


def cause_of_miss(site: Site, state: Sequence[Any]) -> tuple[str | None, bool]:
    """What the nearest segment objects to, and whether that was a check and not a guard."""
    nearest: tuple[float, list[Step]] | None = None
    for replay in site.replays:
        guards = replay.segment.guards
        failed = replay.check(state) if replay.check else Evaluator({}, state).first_failure(guards)
        if type(failed) is not int:
            return "a check on the tensors' values, or on sizes computed from them, failed", True
        if guards and (nearest is None or failed / len(guards) > nearest[0]):
            nearest = failed / len(guards), guards
    if nearest is None:
        return None, False
    evaluator = Evaluator({}, state)
    first = evaluator.first_failure(nearest[1])
    return None if first is None else _describe_miss(nearest[1][first], evaluator), False
