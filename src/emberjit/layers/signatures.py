"""What a layer's `call` takes, and the shapes that its `build` is given."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from emberjit.layers.nests import holds_tensors, mapped
from emberjit.layers.state import LayerState, describe
from emberjit.recorder.table import opaque

_STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Signature:
    """It is worked out once for each class, so that a call only reads a few of its fields."""

    __slots__ = ("function", "names", "positions", "takes_any", "takes_masks", "takes_training")

    def __init__(self, function: object, parameters: Sequence[inspect.Parameter]) -> None:
        self.function = function
        self.names = tuple(one.name for one in parameters if one.kind not in _STARRED)
        self.positions = tuple(one.name for one in parameters if one.kind < one.VAR_POSITIONAL)
        self.takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self.takes_training = "training" in self.names
        self.takes_masks = any(
            name == "mask" or (name.endswith("_mask") and name[:-5] in self.names)
            for name in self.names
        )

    def named(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments in the order of the parameters; extra positional ones are `*`."""
        given = dict(zip(self.positions, args))
        if len(args) > len(self.positions):
            extra = args[len(self.positions) :]
            given["*"] = extra[0] if len(extra) == 1 else tuple(extra)
        for name in (*self.names, *keywords):
            if name in keywords:
                given[name] = keywords[name]
        return given


@opaque
def signature_of(call: Callable[..., Any], *, is_bound: bool) -> Signature:
    parameters = list(inspect.signature(call).parameters.values())
    if not is_bound and parameters and parameters[0].kind not in _STARRED:
        del parameters[0]
    return Signature(call, parameters)


def is_mask(name: str, given: Mapping[str, Any]) -> bool:
    return name == "mask" or (name.endswith("_mask") and name[:-5] in given)


def shapes_for(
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
    named = [one for one in parameters if one.kind not in _STARRED]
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
