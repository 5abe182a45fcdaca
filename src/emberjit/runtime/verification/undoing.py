"""Putting back what a trial run of a graph has changed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from emberjit.recorder.tensors import transactions


class Saved:
    """The present state of tensors, arrays and generators."""

    def __init__(self, owners: Iterable[Any]) -> None:
        self.owners = list(owners)
        self._states = list(map(_state_of, self.owners))

    def restore(self) -> None:
        for owner, state in zip(self.owners, self._states):
            if isinstance(owner, torch.Generator):
                owner.set_state(state)
            elif isinstance(owner, np.ndarray):
                np.copyto(owner, state)
            else:
                transactions.restore(_unexpanded(owner), state)


def _state_of(owner: Any) -> Any:
    if isinstance(owner, torch.Generator):
        return owner.get_state()
    return owner.copy() if isinstance(owner, np.ndarray) else transactions.save(_unexpanded(owner))


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """torch refuses to copy into a tensor that has a stride of 0."""
    return tensor.detach()[tuple(slice(None if step else 1) for step in tensor.stride())]
