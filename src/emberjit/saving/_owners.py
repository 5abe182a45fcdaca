"""The saveables of an object or of a whole module, and the keys that their tensors get."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from emberjit.ir import torch_private
from emberjit.saving._saveables import (
    IMMUTABLE,
    StateSaveable,
    factories_of,
    restore_saveable,
    saveables_of,
)
from emberjit.saving._slices import Slice, parse_slice

# Tests of whether a module makes its weights later, and keeps what is loaded until then.
WAITING: list[Callable[[nn.Module], bool]] = []


class Owned(NamedTuple):
    """A saveable and a name for each spec, or a plain tensor and its one name."""

    saveable: Any
    names: list[str]


class Held(NamedTuple):
    """An attribute of a module that has to be replaced to be restored, such as a TensorMap."""

    module: nn.Module
    attribute: str


def saveables_in(owner: object, key: str, prefix: str = "") -> Iterator[Owned]:
    """Names are relative to `key`, so that they are like a `state_dict`'s."""
    for attribute, factory in factories_of(owner).items():
        name = f"{prefix}{attribute}"
        for saveable in saveables_of(factory, f"{key}/{name}"):
            if isinstance(saveable, torch.Tensor):
                yield Owned(saveable, [name])
            elif isinstance(saveable, StateSaveable) and saveable.op is owner:
                yield Owned(saveable, [prefix + one for one in saveable.state_keys])
            else:
                yield Owned(
                    saveable, [spec.name.removeprefix(f"{key}/") for spec in saveable.specs]
                )


def unwrapped(module: nn.Module) -> nn.Module:
    """The model itself, so that its keys do not depend on how it is run."""
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif (inner := torch_private.compiled_original(module)) is not None:
            module = inner
        else:
            return module


def submodules(module: nn.Module) -> dict[str, nn.Module]:
    """Itself and all below it, by the prefix of their keys."""
    found = module.named_modules(remove_duplicate=False)
    return {f"{name}." if name else "": one for name, one in found}


def extras_of(module: nn.Module, key: str) -> tuple[list[Owned], dict[str, Held]]:
    """What the modules in a model, and their attributes, have besides a `state_dict`."""
    owned: list[Owned] = []
    held: dict[str, Held] = {}
    for prefix, one in submodules(module).items():
        if hasattr(type(one), "saveable_factories") or "saveable_factories" in vars(one):
            owned += saveables_in(one, key, prefix)
        for attribute, value in vars(one).items():
            if type(value) in IMMUTABLE.values():
                held[prefix + attribute] = Held(one, attribute)
            elif hasattr(type(value), "saveable_factories") and not isinstance(value, nn.Module):
                owned += saveables_in(value, key, f"{prefix}{attribute}.")
    return owned, held


def deliver(module: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Give saveables what a checkpoint had for them before they were built, and return the rest."""
    owned, held = extras_of(module, "")
    used = set(held) & set(state)
    for name in used:
        setattr(*held[name], state[name])
    for saveable, names in owned:
        if isinstance(saveable, StateSaveable) or not all(name in state for name in names):
            continue
        used.update(names)
        with torch.no_grad():
            if isinstance(saveable, torch.Tensor):
                saveable.copy_(_part_of(state[names[0]], Slice.whole(saveable.shape), names[0]))
                continue
            boxes = [parse_slice(spec.slice_spec) for spec in saveable.specs]
            restore_saveable(saveable, [_part_of(state[n], box, n) for n, box in zip(names, boxes)])
    return {name: value for name, value in state.items() if name not in used}


def _part_of(tensor: torch.Tensor, box: Slice | None, name: str) -> torch.Tensor:
    if box is None:
        return tensor
    if tensor.shape != box.full_shape:
        raise ValueError(
            f"{name!r} was saved with the shape {tuple(tensor.shape)}, not {box.full_shape}"
        )
    return tensor[box.index_in(Slice.whole(box.full_shape))].clone()
