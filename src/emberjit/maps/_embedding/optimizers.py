"""Keeps optimizers' state in line with the tables that they train.

torch tells nobody when an optimizer is made or loaded, so the state is brought up to date just
before each step. It carries a note of the table's generation and length at the last one, which is
saved and copied along with it: the order of making, loading and growing does not matter.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from emberjit.ir import torch_private
from emberjit.maps._embedding import weights
from emberjit.maps._embedding.index import Index
from emberjit.maps._embedding.stretching import stretch
from emberjit.maps._embedding.table import OWNER, Table
from emberjit.recorder.table import opaque
from emberjit.saving._changes import changing_state

# Stored in optimizers' state dicts.
_GENERATION, _LENGTH = "table_generation", "table_rows"

Group = dict[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _trains_a_table(optimizer: Optimizer) -> bool:
    """This is inlined by `jit`, so other optimizers' steps get no cut."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if hasattr(parameter, OWNER):
                return True
    return False


def _before_step(optimizer: Optimizer, args: Any, keywords: Any) -> Arguments | None:
    if not _trains_a_table(optimizer):
        return None
    _catch_up(optimizer)
    if len(args) > 1 and callable(args[1]):
        return (args[0], _followed_by_catching_up(args[1], optimizer), *args[2:]), keywords
    if callable(keywords.get("closure")):
        closure = _followed_by_catching_up(keywords["closure"], optimizer)
        return args, {**keywords, "closure": closure}
    return None


def _followed_by_catching_up(closure: Callable[..., Any], optimizer: Optimizer) -> Any:
    def evaluate(*args: Any, **keywords: Any) -> Any:
        loss = closure(*args, **keywords)
        _catch_up(optimizer)
        return loss

    return evaluate


def _after_step(optimizer: Optimizer, args: Any, keywords: Any) -> None:
    if _trains_a_table(optimizer):
        _end_step(optimizer)


def _tables_of(optimizer: Optimizer) -> Iterator[tuple[Table, torch.Tensor, Group]]:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            table = getattr(weight, OWNER, None)
            # A weight that its module has replaced by another no longer follows the table.
            if isinstance(table, Table) and len(weight) == table.index.length:
                with table.lock:
                    yield table, weight, group


@opaque
def _end_step(optimizer: Optimizer) -> None:
    for table, weight, _ in _tables_of(optimizer):
        table.step.end()
        # An empty state must stay so, since that is how an optimizer knows to fill it.
        if isinstance(optimizer, LBFGS) or optimizer.state.get(weight):
            optimizer.state[weight].setdefault(_GENERATION, table.index.generation)
            optimizer.state[weight].setdefault(_LENGTH, table.index.length)


@opaque
def _catch_up(optimizer: Optimizer) -> None:
    for table, weight, group in _tables_of(optimizer):
        state, index = optimizer.state.get(weight), table.index
        note = {_GENERATION: index.generation, _LENGTH: index.length}
        if not state or all(state.get(key) == value for key, value in note.items()):
            continue
        with changing_state():
            change = _Change(index, state)
            if isinstance(optimizer, LBFGS):
                _update_history(optimizer, weight, change)
            else:
                _update_state(optimizer, group, weight, change)
            state.update(note)


class _Change:
    """What has become of the rows since a state's note. One that has none is as it was made."""

    def __init__(self, index: Index, state: dict[str, Any]) -> None:
        self.index = index
        self.generation: int = state.get(_GENERATION, index.generation)
        self.length: int | None = state.get(_LENGTH)
        # The table has been loaded from an earlier time, and the optimizer has not.
        if self.generation > index.generation or (self.length or 0) > index.length:
            self.generation = -1
        self.renewed = torch.empty(0, dtype=torch.int64, device="cpu")
        if self.generation != index.generation:
            self.renewed = index.renewed_since(self.generation)

    def applied(self, tensor: torch.Tensor, fresh: float | torch.Tensor) -> torch.Tensor:
        """`fresh` is a number, or has a row for each of the table's."""
        length = self.index.length
        if tensor.is_sparse:
            if len(tensor) > length:
                return weights.lengthened(tensor.narrow_copy(0, 0, 0), length)
            kept = weights.filtered(
                tensor, lambda rows: self.index.are_unchanged(rows, self.generation)
            )
            return weights.lengthened(kept, length)
        old_length, renewed = len(tensor), self.renewed.to(tensor.device)
        if old_length > length:
            tensor = tensor[:length].clone()
        stretch(tensor, length)
        for rows in (slice(old_length, length), renewed):
            tensor[rows] = fresh[rows] if isinstance(fresh, torch.Tensor) else fresh
        return tensor


def _update_state(
    optimizer: Optimizer, group: Group, weight: torch.Tensor, change: _Change
) -> None:
    state = optimizer.state[weight]
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or not value.dim():
            continue
        if change.length is None:
            is_by_row = value.shape[1:] == weight.shape[1:]
        else:
            is_by_row = len(value) == change.length
        # Adafactor's statistics of columns have such a size only by chance.
        if is_by_row and "col" not in str(name).split("_"):
            state[name] = change.applied(value, _fresh_value(optimizer, group, weight, name))


def _fresh_value(
    optimizer: Optimizer, group: Group, weight: torch.Tensor, name: str
) -> float | torch.Tensor:
    if isinstance(optimizer, torch.optim.Adagrad) and name == "sum":
        return float(optimizer.defaults["initial_accumulator_value"])
    if isinstance(optimizer, torch.optim.Rprop) and name == "step_size":
        return float(group["lr"])
    if isinstance(optimizer, torch.optim.ASGD) and name == "ax":
        return weight
    return 0.0


def _update_history(optimizer: LBFGS, weight: torch.Tensor, change: _Change) -> None:
    """Its vectors span all parameters. The tables before this one are already up to date."""
    parameters = optimizer.param_groups[0]["params"]
    earlier = parameters[: [id(one) for one in parameters].index(id(weight))]
    start = sum(one.numel() * (1 + one.is_complex()) for one in earlier)
    stop = start + (change.length or 0) * weight.shape[1]

    def updated(vector: torch.Tensor) -> torch.Tensor:
        rows = change.applied(vector[start:stop].view(-1, weight.shape[1]).clone(), 0.0)
        return torch.cat([vector[:start], rows.view(-1), vector[stop:]])

    state = optimizer.state[parameters[0]]
    for name in ("d", "prev_flat_grad"):
        if state.get(name) is not None:
            state[name] = updated(state[name])
    for name in ("old_dirs", "old_stps"):
        if state.get(name):
            state[name] = [updated(vector) for vector in state[name]]
    setattr(optimizer, torch_private.LBFGS_SIZE, None)
