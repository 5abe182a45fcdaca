"""The functions that save and restore one attribute, and the saveable that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from emberjit.saving._saveables import SaveableObject, SaveSpec


class Pair(NamedTuple):
    save: Callable[..., Any]
    restore: Callable[..., Any]


class _Stored(SaveableObject):
    def __init__(self, owner: object, pair: Pair, name: str) -> None:
        specs = [SaveSpec(one.tensor, one.slice_spec, one.name) for one in pair.save(name)]
        super().__init__(owner, specs, name)
        self._pair = pair

    def restore(
        self, restored_tensors: Sequence[torch.Tensor], restored_shapes: Sequence[torch.Size] | None
    ) -> Any:
        return self._pair.restore(*restored_tensors)


class StoredFactory(NamedTuple):
    """The factory of an object that was loaded without its class."""

    owner: object
    pair: Pair

    def __call__(self, name: str) -> SaveableObject:
        return _Stored(self.owner, self.pair, name)
