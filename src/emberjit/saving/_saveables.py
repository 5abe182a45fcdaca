"""The protocol by which an object with unusual state says how it is saved."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from emberjit.saving._slices import parse_slice


class SaveSpec:
    """One tensor to save, under the key `name`.

    `tensor` may be a callable, which is called at each save. `slice_spec` is empty for a whole
    tensor. For a part of one it is the full shape, then `start,length` or `-` for each dimension.

    >>> import torch
    >>> rows = torch.zeros(3, 4)
    >>> spec = SaveSpec(lambda: rows + 1, "6 4 2,3:-", "table", dtype=torch.float32)
    >>> spec.tensor.sum()
    tensor(12.)
    """

    __module__ = "emberjit.saving"

    def __init__(
        self,
        tensor: torch.Tensor | Callable[[], torch.Tensor | None],
        slice_spec: str,
        name: str,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if isinstance(tensor, torch.Tensor):
            dtype = tensor.dtype if dtype is None else dtype
            device = tensor.device if device is None else device
        elif not callable(tensor):
            raise TypeError(
                f"the SaveSpec {name!r} needs a tensor or a callable that returns one, "
                f"not a {type(tensor).__name__}"
            )
        if slice_spec != "":
            parse_slice(slice_spec)
        self._tensor = tensor
        self.slice_spec = slice_spec
        self.name = name
        self.dtype = dtype
        self.device = device

    @property
    def tensor(self) -> torch.Tensor | None:
        """The value as it is now. A callable may return None, and then nothing is saved."""
        return self._tensor if isinstance(self._tensor, torch.Tensor) else self._tensor()

    def __repr__(self) -> str:
        return f"SaveSpec(name={self.name!r}, slice_spec={self.slice_spec!r}, dtype={self.dtype})"


class SaveableObject:
    """Tensors that are saved and restored together. A subclass defines `restore`.

    `op` is the object that they belong to, and `specs` lists them.

    >>> import torch
    >>> class Halved(SaveableObject):
    ...     def __init__(self, owner, name):
    ...         super().__init__(owner, [SaveSpec(lambda: owner.half(), "", name)], name)
    ...     def restore(self, restored_tensors, restored_shapes):
    ...         self.op.copy_(restored_tensors[0])
    >>> Halved(torch.ones(2), "weight").specs[0].tensor
    tensor([1., 1.], dtype=torch.float16)
    """

    __module__ = "emberjit.saving"

    def __init__(self, op: Any, specs: Sequence[SaveSpec], name: str) -> None:
        self.op = op
        self.specs = specs
        self.name = name

    def restore(
        self, restored_tensors: Sequence[torch.Tensor], restored_shapes: Sequence[torch.Size] | None
    ) -> Any:
        """Take back one tensor for each spec, in order. The shapes may be None."""
        raise NotImplementedError(f"{type(self).__name__} does not define restore")


class StateSaveable(SaveableObject):
    """A saveable of one of our own modules, whose specs are also entries of its `state_dict`."""

    state_keys: tuple[str, ...]

    def misfit(self, shapes: Sequence[Sequence[int]]) -> str | None:
        """Why tensors of these shapes, which have the right ranks, cannot be restored."""
        raise NotImplementedError


# Our classes whose instances never change, by their stored names. Each has one saveable, and its
# `restore` returns a new instance.
IMMUTABLE: dict[str, Any] = {}
# The attributes that mark a parameter whose number of rows changes.
GROWTH_MARKS: set[str] = set()


def is_declared(name: str, table: Mapping[str, object]) -> bool:
    """Of a table that `emberjit.maps` fills. Only a file that needs the package pays for it."""
    if name not in table:
        importlib.import_module("emberjit.maps")
    return name in table


def factories_of(owner: object) -> Mapping[str, Any]:
    """An object's `saveable_factories()`, or nothing if it has no such method."""
    method = getattr(owner, "saveable_factories", None)
    if method is None:
        return {}
    factories = method()
    if not isinstance(factories, Mapping):
        raise TypeError(
            f"{type(owner).__name__}.saveable_factories() must return a mapping from attribute "
            f"names to factories, not a {type(factories).__name__}"
        )
    return factories


def restore_saveable(saveable: Any, tensors: list[Any]) -> Any:
    return saveable.restore(tensors, [None if one is None else one.shape for one in tensors])


def saveables_of(factory: Callable[..., Any], key: str) -> list[Any]:
    """What a factory makes for a checkpoint key: saveables and plain tensors, perhaps none."""
    made = factory(name=key) if callable(factory) else factory
    if made is None:
        return []
    several = isinstance(made, Iterable) and not isinstance(made, SaveableObject | torch.Tensor)
    saveables = list(made) if several else [made]
    for one in saveables:
        if not isinstance(one, SaveableObject | torch.Tensor):
            raise TypeError(
                f"the factory for {key!r} made a {type(one).__name__}, and not a SaveableObject"
            )
    return saveables
