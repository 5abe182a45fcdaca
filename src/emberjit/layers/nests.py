"""Values in nested tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

HIDDEN_FRAMES = True


def leaves(nest: Any) -> list[Any]:
    if isinstance(nest, dict):
        nest = list(nest.values())
    if isinstance(nest, (tuple, list)):
        return [leaf for part in nest for leaf in leaves(part)]
    return [nest]


def holds_tensors(nest: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in leaves(nest))


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """The same structure over other leaves, in plain containers but for named tuples."""
    if isinstance(nest, dict):
        return {key: mapped(function, part) for key, part in nest.items()}
    if isinstance(nest, list):
        return [mapped(function, part) for part in nest]
    if isinstance(nest, tuple):
        parts = [mapped(function, part) for part in nest]
        return getattr(type(nest), "_make", tuple)(parts)
    return function(nest)


def replaced(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """With `function` applied to each tensor. What has no new tensor in it stays one object."""
    if isinstance(nest, Tensor):
        return function(nest)
    if not isinstance(nest, (tuple, list, dict)):
        return nest
    before = list(nest.values()) if isinstance(nest, dict) else nest
    after = [replaced(function, part) for part in before]
    # Tensors come first, since comparing two equal numbers by identity would fix them under jit.
    if not any(
        isinstance(old, (Tensor, tuple, list, dict)) and old is not new
        for old, new in zip(before, after)
    ):
        return nest
    if isinstance(nest, dict):
        made = nest.copy()
        for key, part in zip(nest, after):
            made[key] = part
        return made
    return after if isinstance(nest, list) else getattr(type(nest), "_make", tuple)(after)
