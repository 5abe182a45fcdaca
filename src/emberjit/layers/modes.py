"""Plain modules' modes during a call with an explicit `training`.

A layer's mode is read from the call's context. A plain module reads its own flag, so that is set.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.nn import Module

HIDDEN_FRAMES = True
# An attribute of a plain module while a call has switched it.
_SWITCHED = "_layer_switched"


def call_in_mode(modules: list[Module], training: bool, call: Callable[[], Any]) -> Any:
    """Each module comes after the one that holds it.

    When calls overlap, the modes end as the first found them, whichever of the calls ends last.
    """
    before = [(module, module.training) for module in modules]
    changed = [module for module, mode in before if mode != training]
    if not changed:
        return call()
    # A `train` of the class's own may keep some part out of training.
    special = [pair for pair in before[::-1] if type(pair[0]).train is not Module.train]
    first = [module for module in changed if _SWITCHED not in vars(module)]
    try:
        for module in first:
            vars(module)[_SWITCHED] = True
        for module in changed:
            _set_mode(module, training)
        for module, _ in special:
            module.train(training)
        return call()
    finally:
        for module, mode in special:
            module.train(mode)
        for module, mode in before if special else ():
            _set_mode(module, mode)
        for module in changed:
            if _SWITCHED in vars(module):
                _set_mode(module, not training)
        for module in first:
            vars(module).pop(_SWITCHED, None)


def _set_mode(module: Module, training: bool) -> None:
    if "training" in vars(module):
        vars(module)["training"] = training
    else:  # TorchScript keeps it elsewhere
        module.training = training
