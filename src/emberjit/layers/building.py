"""Building: once, in one thread, natively under jit, and wholly or not at all."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from emberjit.ir.torch_private import DisableTransforms
from emberjit.layers.containers import Container
from emberjit.layers.keras_layers import is_keras_layer, lacks_weights
from emberjit.layers.loading import delivering
from emberjit.layers.scopes import open_scope
from emberjit.layers.signatures import Signature, shapes_for
from emberjit.layers.state import LayerState, Unbuilt, complain, describe, modules_in, unbuilt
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


@opaque
def build_for(layer: Any, signature: Signature, given: Mapping[str, Any]) -> None:
    with layer._layer_lock:
        if not layer.built and not layer._layer_building:
            args, keywords = shapes_for(layer, layer.build, signature, given)
            with _transaction(layer):
                layer.build(*args, **keywords)


def set_built(layer: LayerState, built: bool, *, has_build: bool) -> None:
    state = vars(layer)
    state["built"] = built
    if not built:
        state["_layer_ready"] = False
    if built == (unbuilt(layer) is not None) and (built or has_build):
        weights = dict(dict.items(layer._parameters))
        state["_parameters"] = weights if built else Unbuilt(weights, describe(layer))


@contextlib.contextmanager
def _transaction(layer: LayerState) -> Iterator[None]:
    """Weights are made for good, so they belong to none of the modes of the first call."""
    state, scope = vars(layer), open_scope()
    saved = _save(layer)
    if scope is not None:
        scope.builds += 1
    try:
        with torch.inference_mode(False), torch.no_grad(), DisableTransforms():
            state["_layer_building"] = True
            state["_parameters"] = dict(dict.items(layer._parameters))
            with delivering(layer):
                yield
        state.update(built=True, _layer_building=False)
        state["_layer_ready"] = all(unbuilt(one) is None for _, one in modules_in(layer))
    except BaseException:
        for restore in saved:
            restore()
        raise
    finally:
        if scope is not None:
            scope.builds -= 1
            scope.seal()


def _save(layer: LayerState) -> list[Callable[[], None]]:
    """What puts back all that a build may add to: the layer, and the unbuilt layers in it."""
    tables: list[Any] = []
    for _, module in modules_in(layer):
        if isinstance(module, LayerState) and module.built:
            continue
        tables += [vars(module), module._parameters, module._modules, module._buffers]
        tables += [module._layer_loose] if isinstance(module, LayerState) else []
        for value in vars(module).values():
            tables += _tables_in(value)
    return [_saved(table) for table in tables if isinstance(table, list | dict)]


def _tables_in(value: Any) -> Iterator[Any]:
    if isinstance(value, Container):
        yield from (value, vars(value))
        for _, item in value._pairs():
            yield from _tables_in(item)


def _saved(table: Any) -> Callable[[], None]:
    base: Any = (
        table._base if isinstance(table, Container) else list if type(table) is list else dict
    )
    items = list(enumerate(table) if base is list else base.items(table))

    def restore() -> None:
        base.clear(table)
        for key, item in items:
            base.insert(table, key, item) if base is list else base.__setitem__(table, key, item)

    return restore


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
