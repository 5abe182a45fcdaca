"""The two functions that save and restore an attribute. They are written to be recorded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from emberjit.recorder.table import opaque
from emberjit.saving._saveables import (
    IMMUTABLE,
    SaveableObject,
    SaveSpec,
    factories_of,
    restore_saveable,
    saveables_of,
)

if TYPE_CHECKING:
    from emberjit.saving._programs.pairs import Pair

HIDDEN_FRAMES = True


class SavedTensor(NamedTuple):
    name: str
    tensor: torch.Tensor | None
    slice_spec: str


class Wanted(NamedTuple):
    """What `restore` takes for one spec. Only a slice has a `shape`, since a whole may grow."""

    name: str
    dtype: torch.dtype | None
    rank: int | None
    shape: tuple[int, ...] | None


class _Copied(SaveableObject):
    def __init__(self, tensor: torch.Tensor, name: str) -> None:
        super().__init__(tensor, [SaveSpec(tensor, "", name)], name)

    def restore(
        self, restored_tensors: Sequence[torch.Tensor], restored_shapes: Sequence[torch.Size] | None
    ) -> None:
        if restored_tensors[0].shape != self.op.shape:
            raise ValueError(f"{self.name!r} cannot change its shape")
        self.op.copy_(restored_tensors[0])


class Attribute:
    """Without a `factory`, the owner is asked for its own each time. `wanted` is set once known."""

    def __init__(self, owner: object, name: str, factory: Any, *, with_tensors: bool) -> None:
        self.owner, self.name, self.factory, self.with_tensors = owner, name, factory, with_tensors
        self.label = f"{type(owner).__name__}.{name}"
        self.is_immutable = type(owner) in IMMUTABLE.values()
        self.wanted: tuple[Wanted, ...] = ()

    def _saveables(self, key: str) -> list[SaveableObject]:
        factory = factories_of(self.owner)[self.name] if self.factory is None else self.factory
        found = []
        for made in saveables_of(factory, key):
            if not isinstance(made, torch.Tensor):
                found.append(made)
            elif self.with_tensors:
                found.append(_Copied(made, key))
        return found

    def save(self, checkpoint_key: str) -> list[SavedTensor]:
        if not isinstance(checkpoint_key, str):
            raise TypeError(f"a checkpoint key is a str, not a {type(checkpoint_key).__name__}")
        saved = []
        with torch.no_grad():
            for saveable in self._saveables(checkpoint_key):
                for spec in saveable.specs:
                    saved.append(SavedTensor(spec.name, spec.tensor, spec.slice_spec))
        return list(saved)  # a rehearsal undoes what it has added to a list after a cut

    def restore(self, *tensors: Any) -> Any:
        with torch.no_grad():
            saveables, start, result = self._saveables(self.name), 0, None
            self._check(tensors, sum([len(saveable.specs) for saveable in saveables]))
            for saveable in saveables:
                own = list(tensors[start : start + len(saveable.specs)])
                result = restore_saveable(saveable, own)
                start += len(own)
        return result if self.is_immutable else None

    def _check(self, tensors: Sequence[Any], count: int) -> None:
        if count != len(self.wanted):
            raise RuntimeError(
                f"{self.label} had {len(self.wanted)} specs when traced, not {count}"
            )
        if len(tensors) != count:
            raise ValueError(f"{self.label} is restored from {count} tensors, not {len(tensors)}")
        for tensor, (name, dtype, rank, shape) in zip(tensors, self.wanted):
            if tensor is None and dtype is None:
                continue
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"{name!r} must be a tensor, not a {type(tensor).__name__}")
            if dtype is not None and tensor.dtype is not dtype:
                raise TypeError(f"{name!r} must have dtype {dtype}, not {tensor.dtype}")
            if rank is not None and tensor.dim() != rank:
                raise ValueError(f"{name!r} must have rank {rank}, not {tensor.dim()}")
            if shape is not None and tensor.shape != shape:
                raise ValueError(f"{name!r} must have shape {shape}, not {tuple(tensor.shape)}")


@opaque
def trace_save_restore_function_map(
    obj: object, factory_data_list: Iterable[Any] | None = None
) -> dict[str, Pair]:
    """For each attribute that an object saves, a jitted `(save, restore)` pair. Nothing changes.

    `save(checkpoint_key)` gives records with `name`, `tensor` and `slice_spec`, and
    `restore(*tensors)` takes those tensors back. `factory_data_list` has records with `name` and
    `factory`, in place of the object's own. State that a saved program could not hold raises a
    `ValueError` that names the attribute.

    >>> import emberjit, torch
    >>> table = emberjit.DynamicEmbedding(2)
    >>> save, restore = trace_save_restore_function_map(table)["table"]
    >>> saved = save("users")
    >>> saved[0].name
    'users.weight'
    >>> _ = table(torch.tensor([7, 8]))
    >>> restore(*(record.tensor for record in saved))
    >>> len(table)
    0
    """
    from emberjit.saving._export.saveables import traced_pairs

    factories: dict[str, Any] | None = None
    if factory_data_list is not None:
        factories = {}
        for record in factory_data_list:
            if not (isinstance(getattr(record, "name", None), str) and hasattr(record, "factory")):
                raise TypeError(
                    "factory_data_list must have records with a `name` and a `factory`, not a"
                    f" {type(record).__name__}"
                )
            if record.name in factories:
                raise ValueError(f"factory_data_list has the name {record.name!r} twice")
            factories[record.name] = () if record.factory is None else record.factory
    return traced_pairs(obj, factories)
