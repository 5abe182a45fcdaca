"""Tables and maps inside saved programs: their operations, and their state by way of saveables."""

from __future__ import annotations

from typing import Any

import torch

from emberjit.maps import _functions, _saveables
from emberjit.maps._embedding import DynamicEmbedding, saveables
from emberjit.maps._tensor_map import TensorMap
from emberjit.saving._programs import objects
from emberjit.saving._saveables import SaveableObject

_SETTINGS = ("dim", "max_size", "sparse", "padding_id")


def _saveable(cls: Any, owner: object) -> SaveableObject:
    """The class's own, whatever a subclass has made of it."""
    (factory,) = cls.saveable_factories(owner).values()
    saveable: SaveableObject = factory(name="")
    return saveable


def _tensors(saveable: SaveableObject) -> dict[str, Any]:
    return {spec.name.lstrip("."): spec.tensor for spec in saveable.specs}


def _restore(saveable: SaveableObject, parts: dict[str, Any]) -> Any:
    tensors = [parts[spec.name.lstrip(".")] for spec in saveable.specs]
    if not all(isinstance(one, torch.Tensor) and one.is_contiguous() for one in tensors):
        raise ValueError("a table or a map is stored as contiguous tensors")
    return saveable.restore(tensors, None)


def _dump_table(table: DynamicEmbedding) -> dict[str, Any]:
    from emberjit.saving._programs.fillers import stored_filler

    weight, initializer = table.weight, table.initializer
    if initializer is not None:
        blank = torch.zeros((2, table.dim), dtype=weight.dtype, device="cpu")
        initializer = stored_filler(initializer, blank, "the initializer of a DynamicEmbedding")
    settings = {name: getattr(table, name) for name in _SETTINGS}
    state = _tensors(_saveable(DynamicEmbedding, table))
    state["weight"] = weight if weight.is_contiguous() else weight.contiguous()
    return settings | state | {"training": table.training, "initializer": initializer}


def _build_table(parts: dict[str, Any]) -> DynamicEmbedding:
    from emberjit.saving._programs.fillers import loaded_filler

    weight, initializer = parts["weight"], parts["initializer"]
    if not isinstance(weight, torch.Tensor):
        raise ValueError("a table's weight is a tensor")
    with torch.random.fork_rng(devices=()):
        table = DynamicEmbedding(
            **{name: parts[name] for name in _SETTINGS},
            initializer=None if initializer is None else loaded_filler(initializer),
            dtype=weight.dtype,
            device=weight.device,
        )
    _restore(_saveable(DynamicEmbedding, table), parts)
    return table.requires_grad_(weight.requires_grad).train(parts["training"])


objects.declare(
    "DynamicEmbedding",
    objects.Kind(DynamicEmbedding, _dump_table, _build_table),
    "forward bag insert erase contains keys __len__",
    dump=saveables.dump,
    load=saveables.load,
)
objects.declare(
    "TensorMap",
    objects.Kind(
        TensorMap,
        lambda entries: _tensors(_saveable(TensorMap, entries)),
        lambda parts: _restore(_saveable(TensorMap, TensorMap()), parts),
    ),
    "insert erase lookup has_key size stack_keys __contains__ __len__ __eq__",
    dump=_saveables.dump,
)
objects.OPERATIONS["TensorMap.load"] = _saveables.load
objects.OPERATIONS["TensorMap"] = TensorMap
objects.OPERATIONS.update(
    (name, function)
    for name, function in vars(_functions).items()
    if "tensor_map" in name and callable(function)
)
