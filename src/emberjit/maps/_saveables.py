"""How a TensorMap is saved. Unlike the map's other methods, this can be recorded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from emberjit.maps import _storing
from emberjit.recorder.table import opaque
from emberjit.saving._saveables import IMMUTABLE, SaveableObject, SaveSpec


def saveable_factories(table: Any) -> dict[str, Callable[..., SaveableObject]]:
    """How the map is stored. It never changes, so its saveable's `restore` gives a new one."""
    return {"entries": functools.partial(_MapSaveable, table)}


class _MapSaveable(SaveableObject):
    def __init__(self, table: Any, name: str) -> None:
        vectors: list[torch.Tensor] = []

        def vector(number: int) -> torch.Tensor:
            if not vectors:
                vectors.extend(dump(table))
            return vectors[number]

        specs = [
            SaveSpec(functools.partial(vector, number), "", f"{name}.{part}", dtype, "cpu")
            for number, (part, dtype) in enumerate(_storing.PARTS.items())
        ]
        super().__init__(table, specs, name)

    def restore(
        self, restored_tensors: Sequence[torch.Tensor], restored_shapes: Sequence[torch.Size] | None
    ) -> Any:
        return load(*restored_tensors)


@opaque
def dump(table: Any) -> tuple[torch.Tensor, ...]:
    return tuple(_storing.to_vectors(table._ordered()))


@opaque
def load(*vectors: torch.Tensor) -> Any:
    table: Any = object.__new__(IMMUTABLE["TensorMap"])
    table._adopt(_storing.from_vectors(vectors))
    return table
