"""Copying an instance, and `copy.deepcopy` of a small structure such as a model's configuration.

`deepcopy` keeps its memo by address, which no segment can know. Anything large, cyclic or with
its own way of being copied is left to it.
"""

from __future__ import annotations

import copy
import copyreg
import types
from typing import Any

from emberjit.bytecode.primitives import MISSING, is_subtype, lookup, natively
from emberjit.interpreter.twins.detours import has_own
from emberjit.interpreter.twins.table import twin_of

HIDDEN_FRAMES = True
_MOST_CONTAINERS = 32
_MOST_ITEMS = 256
_new_object = vars(copyreg)["__newobj__"]

# Types whose instances are their own copies. Torch adds its dtypes.
UNCOPIED: set[type] = {types.NoneType, bool, int, float, complex, str, bytes, types.FunctionType}
_INHERITED = ("__new__", "__reduce_ex__", "__reduce__", "__getstate__")
_ABSENT = ("__deepcopy__", "__setstate__", "__getnewargs__", "__getnewargs_ex__", "__getattr__")


def _is_uncopied(value: Any) -> bool:
    return type(value) in UNCOPIED or is_subtype(type(value), type)


def _state(instance: Any) -> Any:
    return object.__getattribute__(instance, "__dict__")


def _is_plain_instance(instance: Any) -> bool:
    """The original notes a class's slots on it when it first meets it."""
    cls = type(instance)
    slots = vars(cls).get("__slotnames__")
    if type(slots) is not list or slots or cls in copyreg.dispatch_table:
        return False
    return (
        lookup(cls, "__dict__") is not MISSING
        and all([lookup(cls, name) is lookup(object, name) for name in _INHERITED])
        and all([lookup(cls, name) is MISSING for name in _ABSENT])
        and not any([name in _state(instance) for name in _INHERITED + _ABSENT])
        and getattr(instance, "__deepcopy__", None) is None
    )


@twin_of(object.__reduce_ex__)
def reduce_plainly(value: Any, protocol: Any, /) -> Any:
    """What `copy.copy` asks of an instance."""
    cls = type(value)
    if has_own(value, "__reduce__"):
        return value.__reduce__()
    is_usual = (
        type(protocol) is int
        and protocol >= 2
        and lookup(cls, "__new__") is object.__new__
        and lookup(cls, "__reduce__") is object.__reduce__
        and lookup(cls, "__getnewargs__") is lookup(cls, "__getnewargs_ex__") is MISSING
    )
    if is_usual and has_own(value, "__getstate__"):
        return _new_object, (cls,), value.__getstate__(), None, None
    if is_usual and _is_plain_instance(value):
        return _new_object, (cls,), _state(value) or None, None, None
    return natively(object.__reduce_ex__, value, protocol)


def _is_plain(value: Any, visited: list[None]) -> bool:
    if _is_uncopied(value):
        return True
    visited.append(None)
    if len(visited) > _MOST_CONTAINERS:
        return False
    if type(value) not in (list, tuple, dict):
        return _is_plain_instance(value) and _is_plain(_state(value), visited)
    if len(value) > _MOST_ITEMS:
        return False
    for key in value if type(value) is dict else ():
        if not _is_uncopied(key):
            return False
    for item in value.values() if type(value) is dict else value:
        if not _is_plain(item, visited):
            return False
    return True


def _copied(value: Any, memo: list[tuple[Any, Any]]) -> Any:
    if _is_uncopied(value):
        return value
    for original, made in memo:
        if original is value:
            return made
    if type(value) is dict:
        made = {key: _copied(item, memo) for key, item in value.items()}
    elif type(value) is list:
        made = [_copied(item, memo) for item in value]
    elif type(value) is tuple:
        made = tuple([_copied(item, memo) for item in value])
        if all([new is old for new, old in zip(made, value)]):
            return value
    else:
        made = object.__new__(type(value))
        if _state(value):
            made.__dict__.update(_copied(_state(value), memo))
    memo.append((value, made))
    return made


@twin_of(copy.deepcopy)
def deep_copy(x: Any) -> Any:
    # A call with a memo does not fit this twin: it is native, or takes a detour.
    return _copied(x, []) if _is_plain(x, []) else copy.deepcopy(x, {})
