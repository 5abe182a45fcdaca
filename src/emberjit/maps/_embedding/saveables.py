"""How a DynamicEmbedding is saved: its weight and its table's dump, of any number of rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from emberjit.maps._embedding.table import KEYS, OWNER
from emberjit.recorder.table import opaque
from emberjit.saving._saveables import GROWTH_MARKS, SaveSpec, StateSaveable

GROWTH_MARKS.add(OWNER)


class TableSaveable(StateSaveable):
    state_keys = ("weight", *KEYS)

    def __init__(self, embedding: Any, name: str) -> None:
        weight = embedding.weight
        specs = []
        for key in self.state_keys:
            kind = (weight.dtype, weight.device) if key == "weight" else (torch.int64, "cpu")
            read = functools.partial(dump, embedding, key)
            specs.append(SaveSpec(read, "", name + "." + key, *kind))
        super().__init__(embedding, specs, name)

    def misfit(self, shapes: Sequence[Sequence[int]]) -> str | None:
        (_, dim), (count,) = shapes[:2]
        if dim != self.op.dim:
            return f"the saved rows have {dim} numbers, and this table's {self.op.dim}"
        if self.op.max_size is not None and count > self.op.max_size:
            return f"{count:,} ids were saved, and max_size is {self.op.max_size:,}"
        return None

    def restore(
        self, restored_tensors: Sequence[torch.Tensor], restored_shapes: Sequence[torch.Size] | None
    ) -> None:
        load(self.op, *restored_tensors)


@opaque
def dump(embedding: Any, key: str) -> torch.Tensor:
    """The weight itself, or a copy of another part."""
    with embedding._table.lock:
        part: torch.Tensor = (
            embedding.weight if key == "weight" else embedding._table.dump([key])[key]
        )
    return part


@opaque
def load(embedding: Any, *tensors: torch.Tensor) -> None:
    embedding._load(dict(zip(TableSaveable.state_keys, tensors, strict=True)), False)
