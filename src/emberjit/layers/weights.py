"""What makes a tensor a weight.

A weight stays an exact `nn.Parameter` (or a plain buffer), since optimizers and the recorder take
their fast paths by exact type. So its methods are attributes of the instance. They hold it weakly,
so that its memory goes with its last reference, and they stay out of copies and pickles.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from emberjit.ir.torch_private import DISABLED_OVERRIDE
from emberjit.layers.penalties import CONSTRAINTS, Penalty, function_for
from emberjit.layers.scopes import LABEL, fitted, label_of, open_scope
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import Value

HIDDEN_FRAMES = True
_OPTIONS, _CONSTRAINT = "_layer_options", "_layer_constraint"
_hooks: list[object] = []


class Options(TypedDict):
    """What `add_weight` was told. Pickles hold these."""

    name: str | None
    trainable: bool
    regularizer: Penalty
    constraint: Penalty


def assign(weight: Tensor, value: Any) -> Tensor:
    """Give the weight a value of its shape, unseen by autograd, and return the weight."""
    value, scope = fitted(weight, value), open_scope()
    if scope is not None and (variable := scope.variable_for(weight)) is not None:
        value = value.clone()
        scope.write(variable, value if variable.requires_grad else value.detach())
    else:
        with torch.no_grad():
            weight.copy_(value)
    return weight


def _update(weight: Tensor, operation: Callable[..., Tensor], change: Any) -> Tensor:
    if not isinstance(change, (Tensor, int, float)):
        change = torch.tensor(change, dtype=weight.dtype, device=weight.device)
    if isinstance(change, Tensor) and (
        change.ndim > weight.ndim
        or any(size not in (1, own) for size, own in zip(change.shape[::-1], weight.shape[::-1]))
    ):
        raise ValueError(
            f"{label_of(weight)} has shape {tuple(weight.shape)}, "
            f"and was given a change of shape {tuple(change.shape)}"
        )
    with torch.set_grad_enabled(open_scope() is not None and torch.is_grad_enabled()):
        return assign(weight, operation(weight, change))


def assign_add(weight: Tensor, change: Any) -> Tensor:
    """Add what broadcasts to the weight's shape, and return the weight."""
    return _update(weight, torch.add, change)


def assign_sub(weight: Tensor, change: Any) -> Tensor:
    """Subtract what broadcasts to the weight's shape, and return the weight."""
    return _update(weight, torch.sub, change)


def _pickled_state(weight: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(weight).items() if name not in _ATTRIBUTES}


_METHODS: dict[str, Callable[..., Any]] = {
    "assign": assign,
    "assign_add": assign_add,
    "assign_sub": assign_sub,
    "__getstate__": _pickled_state,
}
_ATTRIBUTES = (*_METHODS, LABEL, _OPTIONS, _CONSTRAINT)


def _follow(reference: weakref.ref[Tensor]) -> Tensor | None:
    return reference()


@models(_follow)
def _follow_in_a_guard(tracer: Tracer, reference: Value) -> Value:
    """The program has just read the method from the weight, so it was alive on entry."""
    if reference.unbuilt:
        raise Unmodelled
    return tracer.load(reference.real(), operator.call, reference.operand)


class _Method:
    __slots__ = ("_function", "_weight")

    def __init__(self, function: Callable[..., Any], weight: weakref.ref[Tensor]) -> None:
        self._function, self._weight = function, weight

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        weight = _follow(self._weight)
        if weight is None:
            raise ReferenceError("this weight is gone: keep it, or its layer, in a variable")
        return self._function(weight, *args, **keywords)

    def __deepcopy__(self, memo: object) -> None:
        """A copy of a buffer must not write to the original. Its layer equips it anew."""


class Lent(Tensor):
    """A view of a tensor that stands in for a weight during a call, with a weight's methods."""

    __torch_function__ = DISABLED_OVERRIDE
    assign, assign_add, assign_sub = assign, assign_add, assign_sub


def is_equipped(tensor: Tensor) -> bool:
    return getattr(tensor, "assign", None) is not None


def equip(tensor: Tensor, label: str) -> None:
    """A lazy module's parameter is left alone until it has a shape."""
    if is_equipped(tensor) or nn.parameter.is_lazy(tensor):
        return
    reference = weakref.ref(tensor)
    vars(tensor).update({name: _Method(method, reference) for name, method in _METHODS.items()})
    vars(tensor)[LABEL] = label
    if (scope := open_scope()) is not None:
        scope.fresh[tensor] = None


def unequip(tensor: Tensor) -> None:
    """`torch.utils.swap_tensors` refuses a tensor that has a weak reference."""
    for name in _METHODS:
        vars(tensor).pop(name, None)


def options_of(weight: Tensor) -> Options | None:
    return vars(weight).get(_OPTIONS)


def declare(weight: Tensor, options: Options) -> None:
    """The options go with the weight to any other layer, and to the optimizer."""
    vars(weight)[_OPTIONS] = options
    if options["constraint"] is not None:
        vars(weight)[_CONSTRAINT] = function_for(options["constraint"], CONSTRAINTS)
        if not _hooks:
            _hooks.append(register_optimizer_step_post_hook(_constrain))


def _constrain(optimizer: torch.optim.Optimizer, args: object, keywords: object) -> None:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            constraint = getattr(weight, _CONSTRAINT, None)
            if constraint is not None and weight.requires_grad:
                with torch.no_grad():
                    assign(weight, constraint(weight))
