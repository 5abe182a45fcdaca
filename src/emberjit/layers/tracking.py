"""Keeping a layer's record of its members current, and what happens to a member when it comes.

The members themselves are where torch keeps them, in `_parameters` and `_modules`, and nothing
about a sublayer is kept by its ancestors. So a change concerns one layer only.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from emberjit.layers.containers import Container, state_in, tracked
from emberjit.layers.keras_layers import is_keras_layer
from emberjit.layers.penalties import REGULARIZERS, function_for
from emberjit.layers.scopes import LABEL, open_scope
from emberjit.layers.state import (
    LayerState,
    Ordered,
    entries,
    ordered_slots,
    slots,
    unbuilt,
    weight_label,
)
from emberjit.layers.visits import new_epoch
from emberjit.layers.weights import Options, declare, equip, is_equipped, options_of

# An attribute of a plain module: the names of its parameters that a layer has frozen.
_FROZEN = "_layer_frozen"


def set_attribute(layer: LayerState, name: str, value: Any) -> None:
    """Unlike a plain module's, any attribute may replace any other."""
    state = vars(layer)
    current = layer._parameters.get(name)
    if current is not None and isinstance(value, Tensor):
        scope = open_scope()
        if value is current or (scope is not None and scope.variables.get(value) is current):
            if name in layer._layer_loose:
                layer._layer_loose.remove(name)
            return
    if isinstance(value, Tensor) and name in layer._buffers and not isinstance(value, nn.Parameter):
        # torch's own way inspects the signature of a `register_buffer` that is overridden.
        is_kept = name not in layer._non_persistent_buffers_set
        layer.register_buffer(name, value, getattr(value, "persistent", is_kept))
        return
    arrivals, value = state_in(value), tracked(value, (layer._layer_reference,))
    was_member = name in layer._parameters or name in layer._modules
    if not arrivals and not was_member and not isinstance(value, Container):
        nn.Module.__setattr__(layer, name, value)
        return
    if isinstance(getattr(type(layer), name, None), property):
        object.__setattr__(layer, name, value)
        return
    if name in layer._layer_loose:
        if value is not None and not isinstance(value, nn.Parameter):
            _move_aside(layer, name)
        layer._layer_loose.remove(name)
    if isinstance(value, Container):
        _forget(layer, name, keep_module=True)
        state[name] = value
        _list_container(layer, name, value)
    else:
        keeps_place = value is None or isinstance(value, nn.Parameter)
        if not keeps_place or isinstance(state.get(name), Container):
            _forget(layer, name, keep_module=isinstance(value, nn.Module))
        nn.Module.__setattr__(layer, name, value)
    # A parameter has been through `register_parameter`, which does this.
    if (arrivals or was_member) and not isinstance(value, nn.Parameter):
        update(layer, arrivals)


def delete_attribute(layer: LayerState, name: str) -> None:
    if isinstance(vars(layer).get(name), Container):
        _forget(layer, name)
    else:
        nn.Module.__delattr__(layer, name)
    update(layer, [])


def _forget(layer: LayerState, name: str, *, keep_module: bool = False) -> None:
    """With `keep_module`, the next module of that name takes the same place in the order."""
    for table in (vars(layer), layer._parameters, layer._buffers):
        table.pop(name, None)
    if not keep_module:
        layer._modules.pop(name, None)


def _list_container(layer: LayerState, name: str, container: Container) -> None:
    if container._holds_state():
        layer._modules[name] = container
    else:
        layer._modules.pop(name, None)


def free_name(layer: LayerState, wanted: str) -> str:
    wanted = wanted.replace(".", "_")
    name, count = wanted, 0
    while hasattr(type(layer), name) or hasattr(layer, name):
        count += 1
        name = f"{wanted}_{count}"
    return name


def _move_aside(layer: LayerState, name: str) -> None:
    """A weight that is in no attribute gives up its name to one."""
    other = free_name(layer, name)
    layer._parameters[other] = layer._parameters.pop(name)
    layer._layer_loose.append(other)
    _rename(layer, {name: other})


def _rename(layer: LayerState, paths: dict[str, str]) -> None:
    """A weight's place in the order goes with it. Its options come from the weight again."""
    members = layer._layer_members.items()
    vars(layer)["_layer_members"] = {
        paths.get(path, path): None if path in paths else options for path, options in members
    }


def update(layer: LayerState, arrivals: Iterable[Any], *, deep: bool = False) -> None:
    """After any change of members. With `deep`, a container has gained or lost all its state."""
    for name, value in vars(layer).items():
        if isinstance(value, Container):
            if deep:
                value._index(deep=True)
            _list_container(layer, name, value)
    found = dict(slots(layer))
    _drop_claimed(layer, found)
    members = {path: kept for path, kept in layer._layer_members.items() if path in found}
    for path, member in found.items():
        if isinstance(member, nn.Parameter):
            options = options_of(member)
            is_known = options is not None and options is layer._layer_members.get(path)
            if not (is_known and is_equipped(member)):
                members[path] = _declared(layer, path, member, options)
        elif isinstance(member, nn.Module) or path not in members:
            members[path] = None
    vars(layer)["_layer_members"] = members
    _list_regularizers(layer)
    sort_tables(layer)
    for arrival in arrivals:
        _receive(layer, arrival, found)


def sort_tables(layer: LayerState) -> None:
    """Give torch's listings the order of `weights`, since users zip them with each other."""
    members = ordered_slots(layer)
    paths = [path for path, member in members if not isinstance(member, nn.Module)]
    paths += [path for path, member in members if isinstance(member, nn.Module)]
    ranks: dict[str, int] = {}
    for rank, path in enumerate(paths):
        ranks.setdefault(path.partition(".")[0], rank)
    tables: tuple[Any, ...] = layer._parameters, layer._modules
    for table in tables:
        names = [name for name in table if name in ranks]
        # Tools replace children while they iterate over them, which a table in order must survive.
        if (wanted := sorted(names, key=ranks.__getitem__)) != names:
            for name in wanted:
                table[name] = table.pop(name)
    is_in_order = paths == [path for path, _ in slots(layer)]
    if unbuilt(layer) is None and is_in_order == (type(layer._parameters) is Ordered):
        weights = dict(dict.items(layer._parameters))
        vars(layer)["_parameters"] = weights if is_in_order else Ordered(weights, layer)


def _drop_claimed(layer: LayerState, found: dict[str, Any]) -> None:
    """A weight loses the name that `add_weight` gave it once it has a path of the user's."""
    if not layer._layer_loose:
        return
    loose = dict.fromkeys(name for name in layer._layer_loose if name in found)
    paths = {id(member): path for path, member in reversed(found.items()) if path not in loose}
    claimed = {name: paths[id(found[name])] for name in loose if id(found[name]) in paths}
    for name in claimed:
        del layer._parameters[name], found[name]
    vars(layer)["_layer_loose"] = [name for name in loose if name not in claimed]
    _rename(layer, claimed)


def _declared(layer: LayerState, path: str, weight: Tensor, options: Options | None) -> Options:
    if options is None:
        # No tensor can change to or from the meta device in place.
        if not layer.built and layer.device.type != "meta" and not nn.parameter.is_lazy(weight):
            weight.data = placed(layer, weight.data)
        trainable = weight.requires_grad
        options = Options(name=None, trainable=trainable, regularizer=None, constraint=None)
    declare(weight, options)
    label = weight_label(layer, path, options["name"])
    equip(weight, label)
    if is_equipped(weight):
        vars(weight)[LABEL] = label
    return options


def _list_regularizers(layer: LayerState) -> None:
    vars(layer)["_layer_regularizers"] = [
        (path, function_for(options["regularizer"], REGULARIZERS))
        for path, options in layer._layer_members.items()
        if options is not None and options["regularizer"] is not None and options["trainable"]
    ]


def restore_options(layer: LayerState) -> None:
    """After torch has put other tensors at the same paths: in a copy, or in a conversion."""
    for path, member in slots(layer):
        if isinstance(member, nn.Parameter):
            _declared(layer, path, member, layer._layer_members.get(path))
    _list_regularizers(layer)


def equip_all(layer: LayerState) -> None:
    for path, tensor, _ in entries(layer):
        if not is_equipped(tensor):
            equip(tensor, weight_label(layer, path))


def _receive(layer: LayerState, member: Any, found: dict[str, Any]) -> None:
    if isinstance(member, Tensor):
        if not layer._layer_trainable:
            member.requires_grad_(False)
        return
    new_epoch()
    if not layer.built or unbuilt(member) is not None:
        _place(layer, member)
    if not layer._layer_trainable:
        set_trainable(member, False)
    if layer._layer_ready:
        excuse_unbuilt(member)
    path = next((path for path, other in found.items() if other is member), "")
    for inner, tensor, _ in entries(member, f"{path}."):
        equip(tensor, weight_label(layer, inner))


def converted_sample(layer: LayerState, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """Every conversion is a function of tensors, so an empty one shows what it is to."""
    try:
        return convert(torch.empty(0, dtype=layer.dtype, device=layer.device))
    except NotImplementedError:  # nothing can be copied from the meta device
        return convert(torch.empty(0, dtype=layer.dtype, device="cpu"))


def placed(layer: LayerState, tensor: Tensor, *, keep_dtype: bool = False) -> Tensor:
    """What has torch's default dtype or device takes the layer's, as if it had been there."""
    if tensor.dtype is torch.get_default_dtype() and layer.dtype.is_floating_point:
        tensor = tensor if keep_dtype else tensor.to(layer.dtype)
    return tensor.to(layer.device) if tensor.device == torch.get_default_device() else tensor


def _place(layer: LayerState, module: nn.Module) -> None:
    keep_dtype = isinstance(module, LayerState) and module._layer_has_dtype
    if (layer.dtype, layer.device) != (torch.get_default_dtype(), torch.get_default_device()):
        module._apply(functools.partial(placed, layer, keep_dtype=keep_dtype))  # type: ignore[no-untyped-call]


def excuse_unbuilt(module: nn.Module) -> None:
    """A model may have parts that it never uses. They must not keep the rest from training."""
    if (weights := unbuilt(module)) is not None:
        weights.was_skipped = True
    for child in module._modules.values():
        if child is not None:
            excuse_unbuilt(child)


def set_trainable(module: Any, trainable: bool) -> None:
    """Thawing never makes trainable what was not so before the layer froze it."""
    if isinstance(module, LayerState) or is_keras_layer(module):
        module.trainable = trainable
        return
    frozen = vars(module).pop(_FROZEN, [])
    for name, member in slots(module):
        if isinstance(member, nn.Module):
            set_trainable(member, trainable)
        elif trainable and name in frozen:
            member.requires_grad = True
        elif not trainable and member.requires_grad:
            member.requires_grad = False
            frozen.append(name)
    if frozen and not trainable:
        vars(module)[_FROZEN] = frozen


def set_own_trainable(layer: LayerState, trainable: bool) -> None:
    vars(layer)["_layer_trainable"] = trainable
    for path, member in slots(layer):
        if isinstance(member, nn.Module):
            set_trainable(member, trainable)
        else:
            options = layer._layer_members.get(path)
            member.requires_grad = trainable and (options is None or options["trainable"])
