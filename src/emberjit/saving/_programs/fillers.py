"""A function that fills rows, such as a table's initializer, as a program of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from emberjit.saving._programs.data import Bundle
from emberjit.saving._programs.module import LoadedModule


def stored_filler(
    function: Callable[[torch.Tensor], object], blank: torch.Tensor, role: str
) -> Any:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, LoadedModule):
        return owner._bundle()
    from emberjit.saving._export.bundles import bundle_of

    return bundle_of(function, role, (blank,))


def loaded_filler(stored: object) -> Callable[[torch.Tensor], object]:
    """A method, since a module would become a part of whatever holds it."""
    if type(stored) is not Bundle:
        raise ValueError("an initializer is stored as a program")
    return LoadedModule(stored).forward
