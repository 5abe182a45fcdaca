"""Stateless scopes.

A scope is a mode of torch's, so it sees every call that has a variable among its arguments, however
the program got hold of the variable, and only in its own thread. The stack of modes is also the
only record of which scope is open.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from emberjit.ir.torch_private import (
    current_checkpoint,
    function_mode_at,
    function_mode_count,
    is_in_custom_forward,
    is_transformed,
)
from emberjit.layers.accesses import Access, access_of
from emberjit.layers.nests import leaves, replaced
from emberjit.recorder.natives.library import reads_state
from emberjit.recorder.tensors.functions import NOTICING_FORWARD

HIDDEN_FRAMES = True
# An attribute of every tensor that a layer tracks: what errors call it.
LABEL = "_layer_label"
_hooks: list[object] = []
# Entering a checkpoint and leaving it are native calls.
reads_state(current_checkpoint)


def label_of(variable: Tensor) -> str:
    label: str = getattr(variable, LABEL, "a variable")
    return label


def fitted(variable: Tensor, value: Any, label: str | None = None) -> Tensor:
    """`value` as a tensor of the variable's dtype, if it has the variable's shape."""
    if not isinstance(value, Tensor):
        try:
            value = torch.tensor(value, dtype=variable.dtype, device=variable.device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{label or label_of(variable)} needs a tensor, an array or numbers: {error}"
            ) from None
    if value.shape != variable.shape:
        raise ValueError(
            f"{label or label_of(variable)} has shape {tuple(variable.shape)}, "
            f"and was given a value of shape {tuple(value.shape)}"
        )
    tensor: Tensor = value if value.dtype is variable.dtype else value.to(variable.dtype)
    return tensor


class StatelessScope:
    """A block in which variables read as their substitutes, and writes to them are collected.

    `state_mapping` is a dict, or pairs, from variables to values of their shapes. Neither the
    variables nor the values are ever changed. A scope belongs to the thread that enters it, and
    one inside another starts from the other's values.

    >>> import emberjit, torch
    >>> total = emberjit.Layer().add_weight((), "zeros", trainable=False)
    >>> with emberjit.StatelessScope({total: torch.tensor(5.0)}) as scope:
    ...     _ = total.assign_add(1)
    >>> scope.get_current_value(total), total.item()
    (tensor(6.), 0.0)
    """

    __module__ = "emberjit"

    def __init__(
        self, state_mapping: Mapping[Any, Any] | Iterable[tuple[Tensor, Any]] | None = None
    ) -> None:
        self._substitution = substitution = Substitution()
        outer = open_scope()
        pairs = state_mapping.items() if isinstance(state_mapping, Mapping) else state_mapping
        for key, value in () if pairs is None else pairs:
            if not isinstance(key, Tensor):
                raise ValueError(f"a StatelessScope's keys must be variables, not {key!r}")
            variable = key if outer is None else outer.variables.get(key, key)
            substitution.variables[variable] = variable
            substitution.values[variable] = fitted(variable, value)

    def __enter__(self) -> StatelessScope:
        substitution = self._substitution
        if substitution.is_open:
            raise RuntimeError("this StatelessScope is open already: make one for each block")
        watch_buffers()
        substitution.outer = outer = open_scope()
        if outer is not None:
            substitution.variables.update(outer.variables)
        substitution.is_open = True
        substitution.checkpoint = current_checkpoint()
        substitution.has_gradients = torch.is_grad_enabled()
        substitution.__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *details: object) -> None:
        self._substitution.is_open = False
        self._substitution.__exit__(*details)  # type: ignore[no-untyped-call]

    def get_current_value(self, variable: Tensor) -> Tensor | None:
        """What was last written, or else the substitute. None if the scope has neither."""
        substitution = self._substitution
        return substitution.values.get(substitution.variables.get(variable, variable))


class Substitution(TorchFunctionMode):
    def __init__(self) -> None:
        self.is_open = False
        self.outer: Substitution | None = None
        # As they were on entry. A checkpoint around the scope enters it again when it recomputes.
        self.checkpoint: object = None
        self.has_gradients = False
        # The variable that each tensor stands for, which is mostly itself. A tensor with a label
        # is a variable without being listed, unless it is `fresh`: made in the scope, and still
        # being initialized.
        self.variables: dict[Tensor, Tensor] = {}
        self.fresh: dict[Tensor, None] = {}
        self.builds = 0
        self.values: dict[Tensor, Tensor] = {}
        # The variables whose values are the scope's own to write.
        self.copied: dict[Tensor, None] = {}
        # By each layer's `_layer_key`.
        self.losses: dict[object, list[Tensor]] = {}

    def variable_for(self, tensor: Tensor) -> Tensor | None:
        variable = self.variables.get(tensor)
        if variable is None and hasattr(tensor, LABEL) and not self.is_fresh(tensor):
            return tensor
        return variable

    def is_fresh(self, tensor: Tensor) -> bool:
        return tensor in self.fresh or (self.outer is not None and self.outer.is_fresh(tensor))

    def seal(self) -> None:
        """From now on, writes to what the scope has made are collected like any others."""
        if not self.builds:
            self.fresh = {}
            if self.outer is not None:
                self.outer.seal()

    def read(self, tensor: Tensor) -> Tensor:
        variable = self.variables.get(tensor)
        return tensor if variable is None else self.values.get(variable, variable)

    def resolve(self, tensor: Tensor) -> Tensor:
        """What a call would get for a tensor, after the scopes around this one have seen it."""
        tensor = self.read(tensor)
        return tensor if self.outer is None else self.outer.resolve(tensor)

    def write(self, variable: Tensor, value: Tensor) -> None:
        """`value` must be nobody else's."""
        self.variables[variable] = variable
        self.values[variable] = value
        self.copied[variable] = None

    def _writable(self, tensor: Tensor, operands: list[Any]) -> Tensor:
        variable = self.variable_for(tensor)
        if variable is None:
            return tensor
        if variable not in self.copied:
            value = self.read(variable)
            # Later reads get the copy, and need gradients even if this call does not.
            with torch.enable_grad():
                is_mapped = operands and is_transformed()
                self.write(variable, _batched_like(value, operands) if is_mapped else value.clone())
        return self.values[variable]

    def _check_custom_forward(self, args: Any) -> None:
        """No mode sees a custom function's `apply`, nor what it saves for the backward pass."""
        for tensor in leaves(args):
            if not isinstance(tensor, Tensor) or self.variables.get(tensor) is not tensor:
                continue
            value = self.read(tensor)
            if value is not tensor and (value.requires_grad or self.has_gradients):
                raise RuntimeError(
                    f"a custom autograd function got {label_of(tensor)} and not its substitute, "
                    "so gradients would be wrong: pass it `weight.clone()`, or enter the scope "
                    "under `torch.no_grad()`. If it is a checkpoint, put it around the whole scope"
                )

    def _check_checkpoint(self, args: Any) -> None:
        for tensor in leaves(args):
            if isinstance(tensor, Tensor) and (variable := self.variable_for(tensor)) is not None:
                raise RuntimeError(
                    f"a checkpoint in a StatelessScope uses {label_of(variable)}, and would "
                    "recompute outside the scope: put the checkpoint around the whole scope, or "
                    "around `stateless_call`"
                )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        access = access_of(func, args, kwargs)
        if access is Access.ITSELF:
            return func(*args, **kwargs)
        if not torch.is_grad_enabled() and is_in_custom_forward():
            self._check_custom_forward((args, kwargs))
        checkpoint = current_checkpoint()
        if checkpoint is not None and checkpoint is not self.checkpoint and not self.builds:
            self._check_checkpoint((args, kwargs))
        if access is Access.READS:
            return func(*replaced(self.read, args), **replaced(self.read, kwargs))
        if access is Access.REPLACES:
            variable = self.variable_for(args[0])
            if variable is None:
                return func(args[0], self.read(args[1]))
            return self.write(variable, self.read(args[1]).detach().clone())
        operands = []
        if access is not Access.UNKNOWN:
            operands = leaves(replaced(self.read, (args, kwargs)))

        def writable(tensor: Tensor) -> Tensor:
            return self._writable(tensor, operands)

        if access is not Access.WRITES_FIRST:
            return func(*replaced(writable, args), **replaced(writable, kwargs))
        first = replaced(writable, args[0])
        result = func(first, *replaced(self.read, args[1:]), **replaced(self.read, kwargs))
        # `layer.total += 1` assigns the result to the layer.
        return args[0] if result is first else result


NOTICING_FORWARD.add(Substitution)


def _batched_like(value: Tensor, operands: list[Any]) -> Tensor:
    """A copy that `vmap` maps wherever it maps an operand, since a write cannot add a dimension."""
    seed = value.new_zeros(())
    for operand in operands:
        if isinstance(operand, Tensor):
            seed = seed + operand.new_zeros((), dtype=value.dtype, device=value.device)
    return seed.new_empty(value.shape).copy_(value)


def open_scope() -> Substitution | None:
    """This thread's innermost one."""
    index = function_mode_count()
    while index:
        index -= 1
        mode = function_mode_at(index)
        if type(mode) is Substitution:
            return mode
    return None


def watch_buffers() -> None:
    """Layers do this when they are made, so that a first scope under jit has no cut."""
    if not _hooks:
        _hooks.append(nn.modules.module.register_module_buffer_registration_hook(_keep_buffer))


def _keep_buffer(module: nn.Module, name: str, value: Tensor | None) -> Any:
    """`self.mean = ...` on a buffer is a write too."""
    scope = open_scope()
    if scope is None or value is None or (buffer := module._buffers.get(name)) is None:
        return None
    if scope.variable_for(buffer) is not None and value is not buffer:
        scope.write(buffer, value.clone())
        return buffer
    return None
