"""Undoing a failed build: its weights and sublayers go, and plain data stays as it was left."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from emberjit.layers.containers import Container
from emberjit.layers.state import LayerState

Undo = Callable[[], None]
_TABLES = ("_parameters", "_modules", "_buffers")


def rollback_for(layer: LayerState) -> Undo:
    """It covers the unbuilt layers and the plain modules inside, which a build may add to."""
    steps: list[Undo] = []
    for module in layer.modules():
        if isinstance(module, LayerState):
            if not module.built:
                steps += _of_layer(module)
        elif not isinstance(module, Container):
            tables = [vars(module), *vars(module).values()]
            steps += [_saved(table, dict) for table in tables if type(table) is dict]

    def roll_back() -> None:
        for step in steps:
            step()

    return roll_back


def _of_layer(layer: LayerState) -> Iterator[Undo]:
    state, before = vars(layer), dict(vars(layer))
    members = {name for table in _TABLES for name in state[table]}

    def restore_attributes() -> None:
        names = members | {name for table in _TABLES for name in state[table]} | {"built", *_TABLES}
        for name in names | {name for name in before if name.startswith("_layer_")}:
            state.pop(name, None)
            if name in before:
                state[name] = before[name]

    yield restore_attributes
    yield from (_saved(state[table], dict) for table in _TABLES)
    yield _saved(layer._layer_loose, list)
    for value in before.values():
        yield from _of_container(value)


def _of_container(value: Any) -> Iterator[Undo]:
    if not isinstance(value, Container):
        return
    held = value._holds_state()
    steps = [_saved(vars(value), dict)]
    steps += [] if value._base is tuple else [_saved(value, value._base)]

    def restore() -> None:
        for step in steps if held or value._holds_state() else ():
            step()

    yield restore
    for _, item in value._pairs():
        yield from _of_container(item)


def _saved(table: Any, base: Any) -> Undo:
    """Through the methods of `base`, which no subclass sees."""
    items = list(table if base is list else base.items(table))

    def restore() -> None:
        base.clear(table)
        for item in items:
            base.append(table, item) if base is list else base.__setitem__(table, *item)

    return restore
