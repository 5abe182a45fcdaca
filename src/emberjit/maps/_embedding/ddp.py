"""Tables inside `DistributedDataParallel`.

Its reducer needs parameters of fixed sizes. So it is told to ignore the tables' weights, and their
gradients are averaged here, at the end of each backward.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from emberjit.ir import torch_private
from emberjit.maps._embedding import weights
from emberjit.maps._embedding.replicas import Action, Meeting, exchange
from emberjit.maps._embedding.table import OWNER, Table
from emberjit.saving._changes import changing_state

# The attribute of a DistributedDataParallel that lists the modules whose gradients are ours to
# average. It is copied and pickled along with it.
_AVERAGED = "_emberjit_averaged"
_reducers: weakref.WeakKeyDictionary[Table, _Reducer] = weakref.WeakKeyDictionary()
_stand_ins: weakref.WeakKeyDictionary[nn.Module, tuple[Callable[[], Any], nn.Parameter]]
_stand_ins = weakref.WeakKeyDictionary()


@functools.cache
def watch_wrapping() -> None:
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """The constructor takes its module after it has made the set to ignore, and before using it."""
    if isinstance(parent, DistributedDataParallel) and name == "module" and module is not None:
        _wrap(parent, module)


def _table_modules(root: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in root.named_modules():
        if isinstance(vars(module).get("_table"), Table):
            yield f"{name}.weight".lstrip("."), module


def _wrap(ddp: DistributedDataParallel, root: nn.Module) -> None:
    ignored = ddp.parameters_to_ignore
    found = {name: module for name, module in _table_modules(root) if name not in ignored}
    owned = {id(module.weight) for module in found.values()}
    for name, parameter in root.named_parameters(remove_duplicate=False):
        if id(parameter) in owned:
            # The reducer spells a parameter of the root with a leading dot.
            ignored.update((name, f".{name}"))
        elif (
            isinstance(getattr(parameter, OWNER, None), Table) and not found and name not in ignored
        ):
            raise _refusal("that is given its parameters without their modules")
    if not found:
        return
    if dist.get_world_size(ddp.process_group) != dist.get_world_size():
        raise _refusal("over a part of the ranks")
    for module in found.values():
        _copy_first_rank(module._table, module.weight)
    setattr(ddp, _AVERAGED, list(found.values()))
    _Reducer(ddp)
    if not any(one.requires_grad and name not in ignored for name, one in root.named_parameters()):
        module = next(iter(found.values()))
        _stand_ins[module] = weakref.ref(ddp), nn.Parameter(module.weight.new_zeros(1))


def stand_in_for(module: nn.Module) -> nn.Parameter | None:
    """No reducer can be made without a parameter. This is one while it is, and is never used."""
    if module not in _stand_ins:
        return None
    reference, parameter = _stand_ins[module]
    return None if reference() is None or hasattr(reference(), "reducer") else parameter


def _refusal(which: str) -> RuntimeError:
    return RuntimeError(
        f"a DynamicEmbedding cannot be trained by a DistributedDataParallel {which}"
    )


def _copy_first_rank(table: Table, weight: torch.Tensor) -> None:
    """As the constructor does for other parameters."""
    with table.lock, table.replica.meeting(table, weight, Action.DDP) as meeting:
        if meeting.is_alone:
            return
        is_first = dist.get_rank() == 0
        box: list[Any] = [(table.dump(), weight.detach().cpu()) if is_first else None]
        dist.broadcast_object_list(box, 0, meeting.group)
        if not is_first:
            table.load(weight, *box[0])
    table.replica.has_agreed = False


def before_lookup(table: Table) -> None:
    """Make sure that the gradient will be averaged if DistributedDataParallel promises it."""
    ddp, reducer = torch_private.active_ddp(), _reducers.get(table)
    if ddp is not None and (reducer is None or reducer.ddp() is not ddp):
        if any(one._table is table for one in getattr(ddp, _AVERAGED, ())):
            reducer = _Reducer(ddp)
        elif any(
            one._table is table and name not in ddp.parameters_to_ignore
            for name, one in _table_modules(ddp.module)
        ):
            raise _refusal("that was made before the table was put into its module")
    if reducer is not None:
        reducer.expect_backward()


class _Reducer:
    """Averages all of a model's tables at once, whichever of them this rank has used."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.ddp = weakref.ref(ddp)
        self._is_due = False
        self._backward = -1
        self._hooked: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        for module in getattr(ddp, _AVERAGED):
            _reducers[module._table] = self
        self._hook_weights(ddp)

    def _hook_weights(self, ddp: DistributedDataParallel) -> None:
        for module in getattr(ddp, _AVERAGED):
            if module.weight.requires_grad and id(module.weight) not in self._hooked:
                self._hooked[id(module.weight)] = module.weight
                module.weight.register_post_accumulate_grad_hook(self._on_gradient)

    def expect_backward(self) -> None:
        ddp = self.ddp()
        if ddp is None:
            return
        if torch_private.is_joining(ddp):
            raise _refusal("under `join`, where a rank that has finished stops meeting the others")
        self._hook_weights(ddp)
        self._is_due |= ddp.require_backward_grad_sync and torch.is_grad_enabled()

    def _on_gradient(self, weight: torch.Tensor) -> None:
        ddp, backward = self.ddp(), torch_private.current_backward()
        if ddp is None or backward == self._backward:
            return
        if self._is_due or ddp.require_backward_grad_sync:
            self._backward = backward
            torch_private.after_backward(functools.partial(self._average_all, ddp))

    def _average_all(self, ddp: DistributedDataParallel) -> None:
        self._is_due = False
        for module in getattr(ddp, _AVERAGED):
            table, weight = module._table, module.weight
            with table.lock, table.replica.meeting(table, weight, Action.BACKWARD) as meeting:
                if not meeting.is_alone:
                    _average(meeting, weight)


def _average(meeting: Meeting, weight: torch.Tensor) -> None:
    """The result is dense if any rank's gradient is, and None if all are."""
    gradient = weight.grad
    kinds = [gradient is not None, gradient is not None and not gradient.is_sparse]
    exists, is_dense = map(any, zip(*exchange(meeting.group, list(map(int, kinds)))))
    if not exists:
        return
    with changing_state():
        if gradient is None:
            nowhere = torch.empty((1, 0), dtype=torch.int64, device=weight.device)
            gradient = weights.sparse_rows(
                nowhere, weight.new_empty((0, weight.shape[1])), weight.shape
            )
        if is_dense:
            gradient = gradient.to_dense().div_(meeting.group.size())
            dist.all_reduce(gradient, group=meeting.group)
        else:
            indices, values = torch_private.sparse_parts(gradient.coalesce())
            rows, values = meeting.gather(indices[0]), meeting.gather(values / meeting.group.size())
            rows, values = rows.to(weight.device), values.to(weight.device)
            gradient = weights.sparse_rows(rows.unsqueeze(0), values, weight.shape)
        weight.grad = gradient
