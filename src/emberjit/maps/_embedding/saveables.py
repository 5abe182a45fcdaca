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
        specs = [
            SaveSpec(lambda: embedding.weight, "", name + ".weight", weight.dtype, weight.device)
        ]
        for key in KEYS:
            read = functools.partial(_dumped, embedding, key)
            specs.append(SaveSpec(read, "", name + "." + key, torch.int64, "cpu"))
        super().__init__(embedding, specs, name)

    def misfit(self, shapes: Sequence[Sequence[int]]) -> str | None:
        (_, dim), (count,) = shapes[:2]
        if dim != self.op.dim:
            return f"the saved rows have {dim} numbers, and this table's {self.op.dim}"
        if self.op.max_size is not None and count > self.op.max_size:
            return f"{count:,} ids were saved, and max_size is {self.op.max_size:,}"
        return None

    @opaque
    def restore(
        self, restored_tensors: Sequence[torch.Tensor], restored_shapes: Sequence[torch.Size] | None
    ) -> None:
        self.op._load(dict(zip(self.state_keys, restored_tensors, strict=True)), False)


@opaque
def _dumped(embedding: Any, key: str) -> torch.Tensor:
    with embedding._table.lock:
        dumped: torch.Tensor = embedding._table.dump([key])[key]
    return dumped
