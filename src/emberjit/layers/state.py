"""What a layer stores, and the walks over it."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from emberjit.layers.containers import Container
from emberjit.layers.keras_layers import is_keras_layer
from emberjit.layers.weights import Options

HIDDEN_FRAMES = True


class LayerState(nn.Module):
    """The names are prefixed because they share a namespace with every subclass's."""

    name: str
    dtype: torch.dtype
    device: torch.device
    built: bool
    supports_masking: bool = False

    # Pickles hold these, so their names and meanings are fixed.
    _layer_trainable: bool
    # The path of each weight and sublayer, in the order in which they came, with a weight's
    # options. Those stay with the path while `functional_call` has another tensor there.
    _layer_members: dict[str, Options | None]
    # The names under which `add_weight` has put weights that no attribute holds.
    _layer_loose: list[str]
    # What was loaded before the build: "state", and the "strict" and "assign" that it came with.
    _layer_waiting: dict[str, Any] | None

    # These are made anew for each copy.
    _layer_key: object
    _layer_reference: weakref.ref[Any]
    _layer_lock: threading.RLock
    _layer_building: bool
    # Whether it was given one, which the layer that takes it in must leave alone.
    _layer_has_dtype: bool
    # Whether calls have nothing left to do about building.
    _layer_ready: bool
    _layer_losses: list[Tensor]
    # What `visits` last found below it.
    _layer_findings: tuple[object, bool, bool]
    _layer_regularizers: list[tuple[str, Any]]


def _transient(layer: nn.Module) -> dict[str, Any]:
    return {
        "_layer_key": object(),
        "_layer_reference": weakref.ref(layer),
        "_layer_lock": threading.RLock(),
        "_layer_building": False,
        "_layer_has_dtype": False,
        "_layer_ready": False,
        "_layer_losses": [],
        "_layer_findings": (None, False, False),
        "_layer_regularizers": [],
    }


TRANSIENT = frozenset({*_transient(nn.Module()), "_layer_signature"})


def renew(layer: LayerState) -> None:
    vars(layer).update(_transient(layer))


def describe(layer: Any) -> str:
    return f"layer {layer.name!r} ({type(layer).__name__})"


class Listing(dict[str, Any]):
    """A layer's `_parameters`, where it has something to say to whoever collects parameters.

    A plain module around the layer collects them from `items`, and asks the layer nothing.
    """

    # Whether it is just a dict for now.
    is_quiet = False


class Ordered(Listing):
    """For a layer whose weights came in an order that a walk over its attributes does not give.

    It lists all that are below the layer at once, and the walk skips them when it meets them again.
    """

    def __init__(self, weights: Any, layer: LayerState) -> None:
        super().__init__(weights)
        self._layer = layer._layer_reference

    def items(self) -> Any:
        layer = None if self.is_quiet else self._layer()
        if layer is None:
            return super().items()
        return [(path, weight) for path, weight, is_buffer in entries(layer) if not is_buffer]


class Unbuilt(Listing):
    """For a layer whose `build` has yet to run."""

    def __init__(self, weights: Any, label: str) -> None:
        super().__init__(weights)
        self.label = label
        # Whether a call of a layer around it has gone by without using it.
        self.was_skipped = False

    def items(self) -> Any:
        if not self.is_quiet:
            complain(self.label, self.was_skipped)
        return super().items()


def complain(label: str, was_skipped: bool) -> None:
    if not was_skipped:
        raise ValueError(
            f"{label} is not built, so its weights do not exist yet: "
            "call the model on some data first, or call the layer's `build`"
        )
    warnings.warn(
        f"{label} is not built, since no call has used it, so its weights are not among these "
        "parameters",
        stacklevel=3,
    )


def unbuilt(module: nn.Module) -> Unbuilt | None:
    weights = vars(module).get("_parameters")
    return weights if type(weights) is Unbuilt else None


def _own_parameters(module: nn.Module) -> Any:
    weights = module._parameters
    return dict.items(weights) if isinstance(weights, Listing) else weights.items()


def slots(holder: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A layer's own weights and its sublayers, those in containers included, with their paths."""
    for name, weight in _own_parameters(holder):
        if weight is not None:
            yield prefix + name, weight
    for name, module in holder._modules.items():
        if module is None:
            continue
        if isinstance(module, Container) or type(module) in (nn.ParameterList, nn.ParameterDict):
            yield from slots(module, f"{prefix}{name}.")
        else:
            yield prefix + name, module


def ordered_slots(module: nn.Module) -> list[tuple[str, Any]]:
    """For a layer in Keras's order: as they came, with what was declared not trainable last."""
    found = dict(slots(module))
    if not isinstance(module, LayerState):
        return list(found.items())
    first: list[tuple[str, Any]] = []
    last: list[tuple[str, Any]] = []
    for path, options in module._layer_members.items():
        if path in found:
            is_fixed = options is not None and not options["trainable"]
            (last if is_fixed else first).append((path, found.pop(path)))
    return first + last + list(found.items())


def modules_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Itself and all below it but containers, each with the prefix of its weights' paths."""
    yield prefix, module
    for path, member in ordered_slots(module):
        if isinstance(member, nn.Module):
            yield from modules_in(member, f"{prefix}{path}.")


def sort_modules(
    module: Any, layers: list[LayerState], plain: list[nn.Module], keras: list[Any]
) -> None:
    """Add a module and all below it to the list for its kind, reading as little as can be.

    One of Keras's layers speaks for the others inside it.
    """
    if isinstance(module, Container):
        for key in module._module_keys.values():
            sort_modules(module._base.__getitem__(module, key), layers, plain, keras)
        return
    if isinstance(module, LayerState):
        layers.append(module)
    elif is_keras_layer(module):
        keras.append(module)
        keras = []
    else:
        plain.append(module)
    if children := module._modules:
        for child in children.values():
            if child is not None:
                sort_modules(child, layers, plain, keras)


class Entry(NamedTuple):
    path: str
    tensor: Tensor
    is_buffer: bool


def entries(module: nn.Module, prefix: str = "") -> Iterator[Entry]:
    """All the weights, a shared one under each of its paths."""
    if isinstance(module, LayerState):
        members = ordered_slots(module)
    else:
        members = [*module._parameters.items(), *module._modules.items()]
    for path, member in members:
        if isinstance(member, Tensor):
            yield Entry(prefix + path, member, False)
    for name, buffer in module._buffers.items():
        if buffer is not None:
            yield Entry(prefix + name, buffer, True)
    for path, member in members:
        if isinstance(member, nn.Module):
            yield from entries(member, f"{prefix}{path}.")


def distinct_entries(module: nn.Module) -> list[Entry]:
    found: dict[Tensor, Entry] = {}
    for entry in entries(module):
        if entry.tensor not in found:
            found[entry.tensor] = entry
    return list(found.values())


def parameters_of(module: nn.Module, *, remove_duplicate: bool = True) -> dict[str, Any]:
    """In the order in which a plain module around it lists them, since the two get zipped."""
    found: dict[str, Any] = {}
    seen: dict[Tensor, None] = {}
    for prefix, inner in module.named_modules(remove_duplicate=remove_duplicate):
        listed = inner._parameters.items() if unbuilt(inner) is None else _own_parameters(inner)
        for name, weight in listed:
            if weight is not None and not (remove_duplicate and weight in seen):
                found[f"{prefix}.{name}" if prefix else name], seen[weight] = weight, None
    return found


def is_trainable(layer: LayerState, entry: Entry) -> bool:
    return layer._layer_trainable and not entry.is_buffer and entry.tensor.requires_grad


def weight_label(layer: LayerState, path: str, name: str | None = None) -> str:
    known_as = "" if name is None or name == path else f" (named {name!r})"
    return f"weight {path!r}{known_as} of {describe(layer)}"
