"""`__torch_function__`: a native call that a mode or an argument takes over goes to a twin.

The overrides are then interpreted like any other Python. The calls that they make in the end, with
overrides disabled, join the graph, which replays with overrides disabled too.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from emberjit.bytecode import primitives
from emberjit.bytecode.primitives import MISSING
from emberjit.ir.torch_private import DISABLED_OVERRIDE, DisableOverrides
from emberjit.recorder import classes
from emberjit.recorder.mappings import new_dict
from emberjit.recorder.natives.objects import native_constructor
from emberjit.recorder.plain_data import TUPLES, as_builtin, bounds_of
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import all_items, new_tuple
from emberjit.recorder.table import MODELS, M, Model, models
from emberjit.recorder.tensors import probes, twins
from emberjit.recorder.tensors.state import PLAIN_TYPES, node_of, state_of
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, EMPTY, Value

OVERRIDE = "__torch_function__"
# The classes whose instances torch cannot tell from lists.
LISTS: set[type] = {list}
_ASSIGNMENTS = ("__setitem__", "__set__")


def overrides(tracer: Tracer, value: Value) -> bool:
    """Whether an argument takes calls over, as long as subclasses are asked."""
    cls = tracer.type_of(value)
    if cls in PLAIN_TYPES or cls in ATOMS:
        return False
    return not classes.inherits(tracer, cls, OVERRIDE, MISSING, DISABLED_OVERRIDE)


def _is_sequence(cls: type) -> bool:
    return cls in LISTS or issubclass(cls, tuple)


def _candidates(tracer: Tracer, values: Iterable[Value]) -> Iterator[Value]:
    """The arguments that may override. Any other is guarded by the model that takes it."""
    for value in values:
        cls = value.cls
        if cls in PLAIN_TYPES or cls in ATOMS:
            continue
        if primitives.lookup(cls, OVERRIDE) is not MISSING:
            yield value
        elif _is_sequence(cls):
            tracer.type_of(value)
            yield from _candidates(tracer, all_items(tracer, value))


class _StandIns:
    """Harmless arguments that fit the same signatures, and the first value of each class."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.values: dict[type, list[Value]] = {}

    def of(self, value: Value) -> Any:
        tracer = self.tracer
        cls: Any = tracer.type_of(value)
        if cls in ATOMS:
            return value.real
        self.values.setdefault(cls, []).append(value)
        if issubclass(cls, torch.Tensor):
            node_of(tracer, value)
            return probes.tensor_like(value.real, cls)
        if overrides(tracer, value):
            getter = classes.lookup(tracer, cls, "__getattribute__")
            if getter.cls is not types.WrapperDescriptorType or any(
                classes.lookup(tracer, cls, name).cls is types.FunctionType
                for name in ("__index__", "__int__", "__del__")
                if classes.lookup(tracer, cls, name) is not EMPTY
            ):
                raise Unmodelled
            return native_constructor(cls)(cls) if value.unbuilt else value.real
        if _is_sequence(cls):
            kind = list if cls in LISTS else cls if cls in TUPLES else tuple
            return kind(map(self.of, all_items(tracer, value)))
        if cls is slice or cls is range:
            return cls(*map(self.of, bounds_of(tracer, value)))
        if issubclass(cls, int | float | str) and cls.__module__ != "numpy":
            return self.of(as_builtin(tracer, value))
        if value.unbuilt or not classes.is_constant_class(cls):
            raise Unmodelled
        return torch.Generator() if cls is torch.Generator else value.real


def _passes_keywords(tracer: Tracer, native: object, keywords: Mapping[str, Value]) -> bool:
    """`function(*args, **{})` hands an override an empty dict, where a plain call hands it none."""
    frame = tracer.frames[-1]
    if keywords or frame.hidden or type(native) is types.MethodDescriptorType:
        return bool(keywords)
    return frame.current.name == "CALL_UNPACKED"


def _taken_over(
    tracer: Tracer, native: Any, args: Sequence[Value], keywords: Mapping[str, Value]
) -> Value | None:
    watchers = state_of(tracer).watchers
    if watchers.intercepted:
        raise Unmodelled
    if watchers.has_mode:
        mode_class = tracer.type_of(watchers.stack[-1])
        method = classes.lookup(tracer, mode_class, OVERRIDE)
        if method is EMPTY or tracer.type_of(method) is not types.FunctionType:
            raise Unmodelled
    elif not watchers.asks_subclasses or not any(
        overrides(tracer, value) for value in _candidates(tracer, (*args, *keywords.values()))
    ):
        return None
    stand_ins = _StandIns(tracer)
    positional = list(map(stand_ins.of, args))
    named = {name: stand_ins.of(value) for name, value in keywords.items()}
    route = probes.route_of(
        native,
        positional,
        named if _passes_keywords(tracer, native, keywords) else None,
        watchers.level,
    )
    if route is None:
        raise Unmodelled
    overriders = [_first_of(tracer, stand_ins.values.get(cls, []), keywords) for cls in route.types]
    if not watchers.has_mode and not (overriders and overrides(tracer, overriders[0])):
        raise Unmodelled  # the overriding argument is in a place where torch does not look
    if type(native) in (types.MethodDescriptorType, types.WrapperDescriptorType):
        # torch finds a method anew by its name, so that a patched one is handed on.
        classes.inherits(tracer, torch.Tensor, route.function.__name__, route.function)
    given = [new_tuple(args), *([new_dict(keywords)] if route.has_keywords else [])]
    parts = [Value(native), Value(route.function), new_tuple(map(Value, route.types))]
    twin: Callable[..., Any] = twins.hand_on_operator if route.declines else twins.hand_on
    if getattr(native, "__name__", None) in _ASSIGNMENTS:
        twin = twins.hand_on_assignment
    return tracer.apply(twin, [*parts, new_tuple(overriders), new_tuple(given)])


def _first_of(tracer: Tracer, values: list[Value], keywords: Mapping[str, Value]) -> Value:
    """The instance whose override is called: the first in the order of the signature."""
    if not values:
        raise Unmodelled
    if len(keywords) > 1 and any(values[0] is value for value in keywords.values()):
        is_shared = classes.lookup(tracer, values[0].cls, OVERRIDE).cls is not types.FunctionType
        if not is_shared and len(values) > 1:
            raise Unmodelled
    return values[0]


def unless_overridden(
    tracer: Tracer,
    native: Any,
    args: Sequence[Value],
    keywords: Mapping[str, Value],
    model: Callable[[], Value | None],
) -> Value | None:
    """Run a model of a native that can be overridden. No override sees what the model does."""
    state_of(tracer)
    with DisableOverrides():
        result = _taken_over(tracer, native, args, keywords)
        return model() if result is None else result


def overridable(*natives: object) -> Callable[[M], M]:
    """Like `models`, for natives that modes and subclasses can take over."""

    def register(model: M) -> M:
        models(*natives)(model)
        for native in natives:
            MODELS[native] = MODELS[native]._replace(model=_watched(native, model))
        return model

    return register


def _watched(native: object, model: Model) -> Model:
    def watched(tracer: Tracer, /, *args: Value, **keywords: Value) -> Value | None:
        return unless_overridden(
            tracer, native, args, keywords, lambda: model(tracer, *args, **keywords)
        )

    return watched
