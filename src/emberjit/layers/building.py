"""Building: once, in one thread, natively under jit, and wholly or not at all."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from emberjit.ir.torch_private import DisableTransforms
from emberjit.layers.keras_layers import is_keras_layer, lacks_weights
from emberjit.layers.loading import delivering
from emberjit.layers.nests import holds_tensors, mapped
from emberjit.layers.rollback import rollback_for
from emberjit.layers.scopes import StatelessScope, open_scope
from emberjit.layers.signatures import STARRED, Signature
from emberjit.layers.state import LayerState, Unbuilt, complain, describe, modules_in, unbuilt
from emberjit.layers.tracking import excuse_unbuilt, sort_tables, update
from emberjit.recorder.table import opaque

_MANAGED = "_layer_managed"


def is_managed(build: object) -> bool:
    return getattr(build, _MANAGED, None) is build


def managed(build: Callable[..., Any]) -> Callable[..., Any]:
    """A class's `build`, so that it does the same when it is called by hand."""

    @functools.wraps(build)
    @opaque
    def build_once(self: LayerState, /, *args: Any, **keywords: Any) -> Any:
        with self._layer_lock:
            if self._layer_building:
                return build(self, *args, **keywords)
            if self.built:
                return None
            with _transaction(self):
                return build(self, *args, **keywords)

    setattr(build_once, _MANAGED, build_once)
    return build_once


def build_for(layer: Any, signature: Signature, given: Mapping[str, Any]) -> None:
    with layer._layer_lock:
        if not layer.built and not layer._layer_building:
            args, keywords = _shapes_for(layer, layer.build, signature, given)
            with _transaction(layer):
                layer.build(*args, **keywords)


def build_on_zeros(layer: LayerState, shape: Any) -> None:
    """For a layer with no `build` of its own, whose sublayers only a call can reach."""
    if all(unbuilt(inner) is None for _, inner in modules_in(layer)):
        return
    try:
        with StatelessScope():
            layer.forward(_zeros(layer, shape), training=False)
    except Exception as error:
        raise ValueError(
            f"{describe(layer)} cannot be built by a call on zeros of shape {shape!r}: "
            "call it on real data, or write its `build`"
        ) from error
    excuse_unbuilt(layer)


def _zeros(layer: LayerState, shape: Any) -> Any:
    if isinstance(shape, dict):
        return {key: _zeros(layer, part) for key, part in shape.items()}
    if any(isinstance(part, list | tuple | dict) for part in shape):
        return [_zeros(layer, part) for part in shape]
    sizes = [2 if size is None else size for size in shape]
    return torch.zeros(sizes, dtype=layer.dtype, device=layer.device)


def _shapes_for(
    layer: LayerState, build: Callable[..., Any], signature: Signature, given: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of `build`: the first input's shape, or several that are matched by name."""
    shapes = {
        f"{name}_shape": mapped(_shape, value)
        for name, value in given.items()
        if name != "mask" and holds_tensors(value)
    }
    first = next(iter(shapes.values()), None)
    parameters = list(inspect.signature(build).parameters.values())
    named = [one for one in parameters if one.kind not in STARRED]
    inputs = {f"{name}_shape" for name in signature.names} | set(shapes)
    if not parameters:
        return [], {}
    if not named:
        return ([], shapes) if parameters[0].kind is parameters[0].VAR_KEYWORD else ([first], {})
    if named[0].name not in inputs and all(one.default is not one.empty for one in named[1:]):
        by_name = {one.name: shapes[one.name] for one in named if one.name in shapes}
        if named[0].kind is named[0].KEYWORD_ONLY:
            return [], {named[0].name: first, **by_name}
        return [first], by_name
    chosen = {}
    for one in named:
        if one.name in shapes or (one.name in inputs and one.default is one.empty):
            chosen[one.name] = shapes.get(one.name)
        elif one.default is one.empty:
            raise ValueError(
                f"the `build` of {describe(layer)} has several parameters, so each must be one of "
                f"`call`'s with `_shape` after it, which {one.name!r} is not"
            )
    return [chosen.pop(one.name) for one in named if one.kind is one.POSITIONAL_ONLY], chosen


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) else None


def set_built(layer: LayerState, built: bool, *, has_build: bool) -> None:
    state = vars(layer)
    state["built"] = built
    if not built:
        state["_layer_ready"] = False
    if built == (unbuilt(layer) is not None) and (built or has_build):
        weights = dict(dict.items(layer._parameters))
        state["_parameters"] = weights if built else Unbuilt(weights, describe(layer))
        sort_tables(layer)


@contextlib.contextmanager
def _transaction(layer: LayerState) -> Iterator[None]:
    """Weights are made for good, so they belong to none of the modes of the first call."""
    state, scope = vars(layer), open_scope()
    roll_back = rollback_for(layer)
    if scope is not None:
        scope.builds += 1
    try:
        with torch.inference_mode(False), torch.no_grad(), DisableTransforms():
            state["_layer_building"] = True
            state["_parameters"] = dict(dict.items(layer._parameters))
            with delivering(layer):
                yield
                update(layer, [])
        state.update(built=True, _layer_building=False)
        state["_layer_ready"] = all(unbuilt(one) is None for _, one in modules_in(layer))
    except BaseException:
        roll_back()
        raise
    finally:
        if scope is not None:
            scope.builds -= 1
            scope.seal()


def require_built(layer: nn.Module, *, warn: bool = False) -> None:
    """A part that calls have passed over is let through, with `warn` under a warning."""
    called = isinstance(layer, LayerState) and layer._layer_ready
    for prefix, module in modules_in(layer):
        weights = unbuilt(module)
        if weights is not None:
            was_skipped = weights.was_skipped and (warn or bool(prefix))
        elif is_keras_layer(module) and lacks_weights(module):
            was_skipped = called
        else:
            continue
        if warn or not was_skipped:
            place = f", at {prefix[:-1]!r} in {describe(layer)}," if prefix else ""
            complain(describe(module) + place, was_skipped)


def warn_if_unbuilt(layer: nn.Module) -> None:
    """For the listings that Keras lets be incomplete, but that optimizers are made from."""
    for _, module in modules_in(layer):
        weights = unbuilt(module)
        if weights is not None and not weights.was_skipped:
            message = f"{weights.label} is not built, so its weights are not listed yet"
            warnings.warn(message, stacklevel=3)
            return
