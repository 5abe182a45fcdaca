"""Who watches torch's calls: the function modes that a segment tracks, and all it cannot track."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from emberjit.ir import torch_private
from emberjit.ir.torch_private import ALL_DISABLED, ALL_ENABLED, DisableOverrides
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import Value

Effect = tuple[Callable[..., Any], Sequence[Value]]
_INTERCEPTED = -1


def function_modes(checkpointing: bool = False) -> int:
    """How many there are; negative if something else must see every operation really made."""
    namespace, level = torch_private.FORWARD_AD_LEVEL
    if (
        torch_private.dispatch_mode_count()
        or torch_private.is_transformed()
        or namespace[level] >= 0
        or (torch_private.saved_tensor_hooks(True) and not checkpointing)
        or torch.is_anomaly_enabled()
    ):
        return _INTERCEPTED
    return torch_private.function_mode_count()


def unwatched(function: Callable[..., Any], *args: Any) -> Any:
    """A call of ours, which the program's overrides must not see."""
    with DisableOverrides():
        return function(*args)


class Watchers:
    """The stack of function modes and the level of disabling, as the program has left them.

    The real ones stay as they were on entry until the segment's effects. The guard on torch's
    global state covers the level.
    """

    def __init__(self, tracer: Tracer) -> None:
        count = tracer.fix(tracer.load(function_modes(), function_modes))
        # That hook only counts what autograd saves, so it cannot tell a replay from eager.
        self.checkpointing = count == _INTERCEPTED and tracer.fix(
            tracer.load(torch_private.is_checkpointing(), torch_private.is_checkpointing)
        )
        if self.checkpointing:
            count = tracer.fix(tracer.load(function_modes(True), function_modes, True))
        self.intercepted = count == _INTERCEPTED
        self.level = self._entry_level = torch_private.override_level()
        at = torch_private.function_mode_at
        self._entry = [tracer.load(at(index), at, index) for index in range(count)]
        self.stack = list(self._entry)
        self.on_entry = self.has_mode or self.intercepted

    @property
    def has_mode(self) -> bool:
        return bool(self.stack) and self.level != ALL_DISABLED

    @property
    def asks_subclasses(self) -> bool:
        return self.level == ALL_ENABLED

    def final_effects(self) -> list[Effect]:
        kept = 0
        for before, after in zip(self._entry, self.stack):
            if before is not after:
                break
            kept += 1
        effects: list[Effect] = [(torch_private.pop_function_mode, ())] * (len(self._entry) - kept)
        effects += [(torch_private.push_function_mode, (mode,)) for mode in self.stack[kept:]]
        if self.level != self._entry_level:
            effects.append((torch_private.set_override_level, (Value(self.level),)))
        return effects
