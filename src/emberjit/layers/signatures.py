"""What a layer's `call` takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from emberjit.bytecode.primitives import natively
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import Value

HIDDEN_FRAMES = True
STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Signature(NamedTuple):
    function: object
    # Of the parameters without stars, and of those among them that can be given by position.
    names: tuple[str, ...]
    positions: tuple[str, ...]
    takes_any: bool
    takes_training: bool
    takes_masks: bool


def read_signature(call: Callable[..., Any], *, is_bound: bool) -> Signature:
    parameters = list(inspect.signature(call).parameters.values())
    if not is_bound and parameters and parameters[0].kind not in STARRED:
        del parameters[0]
    names = tuple(one.name for one in parameters if one.kind not in STARRED)
    return Signature(
        call,
        names,
        positions=tuple(one.name for one in parameters if one.kind < one.VAR_POSITIONAL),
        takes_any=any(one.kind is one.VAR_KEYWORD for one in parameters),
        takes_training="training" in names,
        takes_masks=any(is_mask(name, names) for name in names),
    )


def _constant(signature: Signature) -> Signature:
    return signature


@models(_constant)
def _fixed(tracer: Tracer, signature: Value) -> Value:
    """One guard on its identity stands for all of its fields."""
    return Value(tracer.fix(signature))


def signature_of(layer: Any, call: Any) -> Signature:
    """A class has its own worked out, and so has an instance whose `call` is another."""
    signature: Signature = _constant(type(layer)._layer_signature)
    if getattr(call, "__func__", None) is signature.function:
        return signature
    if call != layer._layer_signature.function:
        vars(layer)["_layer_signature"] = natively(read_signature, call, is_bound=True)
    own: Signature = layer._layer_signature
    return own


def by_name(
    signature: Signature, args: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's arguments in the order of the parameters; extra positional ones are `*`."""
    given = dict(zip(signature.positions, args))
    if extra := args[len(signature.positions) :]:
        given["*"] = extra[0] if len(extra) == 1 else tuple(extra)
    for name in (*signature.names, *keywords):
        if name in keywords:
            given[name] = keywords[name]
    return given


def is_mask(name: str, others: Any) -> bool:
    return name == "mask" or (name.endswith("_mask") and name[:-5] in others)
