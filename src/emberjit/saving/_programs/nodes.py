"""What each kind of instruction does. These are written to be recorded by the JIT.

A *node* is a copy of one of these functions with globals of its own, which hold one instruction's
data. It takes the dict of live values and returns the next node. That has two uses. The recorder
takes the globals of hidden frames for constants, so the program's data leaves no guards. And a site
is known by its frames' globals, so each instruction is a place of its own at which segments can
start, as each line of the original was.

An *input* is a pair: True and the name of a value, or False and a constant.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from emberjit.interpreter.twins import StandIn
from emberjit.ir.torch_private import set_grad_enabled
from emberjit.recorder.reasons import Cut, CutBefore
from emberjit.recorder.table import models, opaque
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import NONE, Value

HIDDEN_FRAMES = True

Values: TypeAlias = dict[str, Any]
Node: TypeAlias = Callable[[Values], Any]

# Where the dict of values has the loaded module, its device, and the result.
ROOT, DEVICE, RESULT = "root", "device", "result"
LASTING = ("", ROOT, DEVICE)

# A node's data. `OTHERWISE` is where a test goes if it is false or raises.
FUNCTION: Any = None
INPUTS: Any = ()
KEYWORDS: Any = ()
TARGET: Any = None
DEAD: Any = ()
THEN: Any = None
OTHERWISE: Any = None


class _Unbuilt(StandIn):
    """What holds one of these is not built at a cut, so dead values never escape through it."""

    __slots__ = ()
    stands_for = object

    def __init__(self) -> None:
        pass

    def native(self) -> None:
        return None


def start(root: Any, arguments: dict[str, Any]) -> Any:
    return _run(THEN, {"": _Unbuilt(), ROOT: root, DEVICE: root._device, "0": arguments})


def _run(node: Node | None, values: Values) -> Any:
    while node is not None:
        try:
            node = node(values)
        except Exception as error:
            node = _after_error(node, error)
            if node is None:
                raise
    return values[RESULT]


@opaque
def _after_error(node: Any, error: Exception) -> Any:
    data = node.__globals__
    if "OTHERWISE" not in data and "WHERE" in data:
        error.add_note(data["WHERE"])
    return data.get("OTHERWISE")


def call(values: Values) -> Any:
    args = []
    for is_named, source in INPUTS:
        args.append(values[source] if is_named else source)
    if KEYWORDS:
        keywords = {}
        for name, is_named, source in KEYWORDS:
            keywords[name] = values[source] if is_named else source
        values[TARGET] = FUNCTION(*args, **keywords)
    else:
        values[TARGET] = FUNCTION(*args)
    for name in DEAD:
        del values[name]
    return THEN


def test(values: Values) -> Any:
    if not values[TARGET]:
        return OTHERWISE
    for name in DEAD:
        del values[name]
    return THEN


def keep(values: Values) -> Any:
    """Let go of all values but those that `INPUTS` names."""
    for name in list(values):
        if name not in INPUTS:
            del values[name]
    return THEN


def jump(values: Values) -> Any:
    args = []
    for is_named, source in INPUTS:
        args.append(values[source] if is_named else source)
    for name in list(values):
        if name not in LASTING:
            del values[name]
    for name, value in zip(TARGET, args):
        values[name] = value
    return THEN


def loop(values: Values) -> Any:
    _end_segment()
    return THEN


def _end_segment() -> None:
    pass


@models(_end_segment)
def _cut(tracer: Tracer) -> Value:
    """The segment that starts here passes on."""
    if tracer.instructions > 1:
        raise CutBefore(Cut.LOOP)
    return NONE


def refuse(values: Values) -> Any:
    raise FUNCTION(TARGET, values)


def itself(value: Any) -> Any:
    return value


def raise_error(cls: type[Exception], *args: Any) -> None:
    raise cls(*args)


def read(root: Any, path: tuple[str, ...], table: str | None, name: str) -> Any:
    """`table` names the dict of a module that has the entry, if it is no attribute."""
    for part in path:
        root = root._modules[part]
    return getattr(root, name) if table is None else getattr(root, table)[name]


def write(root: Any, path: tuple[str, ...], table: str | None, name: str, value: Any) -> None:
    for part in path:
        root = root._modules[part]
    if table is None:
        setattr(root, name, value)
    else:
        getattr(root, table)[name] = value


def with_grad(enabled: bool, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    previous = torch.is_grad_enabled()
    set_grad_enabled(enabled)
    try:
        return function(*args, **keywords)
    finally:
        set_grad_enabled(previous)


def with_autocast(
    device: str,
    dtype: torch.dtype | None,
    function: Callable[..., Any],
    /,
    *args: Any,
    **named: Any,
) -> Any:
    """Nothing would clear the cache of casts, so it is off."""
    enabled, previous = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    caches = torch.is_autocast_cache_enabled()
    _set_autocast(device, dtype is not None, previous if dtype is None else dtype, False)
    try:
        return function(*args, **named)
    finally:
        _set_autocast(device, enabled, previous, caches)


def _set_autocast(device: str, enabled: bool, dtype: torch.dtype, caches: bool) -> None:
    torch.set_autocast_enabled(device, enabled)
    torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(caches)
