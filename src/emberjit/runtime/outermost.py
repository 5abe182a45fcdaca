"""Compiling every call of a module that is not inside another module's call."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from emberjit.bytecode.primitives import is_interpreted
from emberjit.runtime.dispatch import DISABLED, Dispatcher

HIDDEN_FRAMES = True
_INSIDE = contextvars.ContextVar("emberjit_inside_a_module", default=False)


@contextlib.contextmanager
def outermost_jitted(
    dispatcher_for: Callable[[nn.Module], Dispatcher], is_bypassed: Callable[[], bool]
) -> Iterator[None]:
    """The modules stay the objects that they were, so they save, print and compare as before."""
    call = nn.Module.__call__

    @functools.wraps(call)
    def jitted(self: nn.Module, /, *args: Any, **keywords: Any) -> Any:
        if is_interpreted() or is_bypassed() or DISABLED.get() or _INSIDE.get():
            return call(self, *args, **keywords)
        try:
            _INSIDE.set(True)
            return dispatcher_for(self).call((call, (self, *args), keywords))
        finally:
            _INSIDE.set(False)

    nn.Module.__call__ = jitted  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Module.__call__ = call  # type: ignore[method-assign]
