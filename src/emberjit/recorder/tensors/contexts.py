"""What a replay calls for a custom autograd function whose `forward` has already run."""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch

from emberjit.ir.torch_private import CONTEXT_CLASS, FunctionBase, set_grad_enabled
from emberjit.recorder.tensors.watchers import unwatched

# The user's class, its context and its outputs, from `attach` until torch has asked for them.
_pending = threading.local()


class _Delegating(type):
    """torch reads its options from the class that it applies."""

    def __getattr__(cls, name: str) -> Any:
        call = getattr(_pending, "call", None)
        if call is None:
            raise AttributeError(name)
        function, context, _ = call
        return (lambda: context) if name == CONTEXT_CLASS else getattr(function, name)


def _outputs(context: object, *args: object) -> Any:
    return _pending.call[2]


@functools.lru_cache(maxsize=256)
def _finished_function(name: str) -> Any:
    """A function whose `forward` only hands over the outputs. The profiler shows its name."""
    members = {"forward": _outputs, "setup_context": torch.autograd.Function.setup_context}
    return _Delegating(name, (FunctionBase,), members)


def attach(cls: type, context: Any, args: tuple[Any, ...], outputs: Any) -> Any:
    """Have torch make `context` the node between arguments and outputs, with all its checks."""
    context.needs_input_grad = None  # torch sets it again, and does not release what is there
    outer = getattr(_pending, "call", None)
    _pending.call = cls, context, outputs
    try:
        return _finished_function(cls.__name__).apply(*args)
    finally:
        _pending.call = outer


def switch_grad(enabled: bool, scopes: int) -> bool:
    """Set grad mode as native code does, which no function mode sees. Gives the old setting.

    `scopes` tells a recording whether that opens a block (1) or closes one (-1).
    """
    was_enabled = torch.is_grad_enabled()
    unwatched(set_grad_enabled, enabled)
    return was_enabled


def is_final(context: object, args: tuple[Any, ...], outputs: Any) -> bool:
    """Whether torch would return the outputs untouched. Only a recording ever says so."""
    return False
