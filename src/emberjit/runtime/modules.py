"""Jitted modules: a second object over the original's `__dict__`, of a subclass of its class.

The compiled entries run the original, so hooks and identity tests see the module they always saw.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from emberjit.bytecode.primitives import is_interpreted
from emberjit.recorder.keys import HASHED_AS_ANOTHER
from emberjit.runtime.dispatch import Dispatcher
from emberjit.runtime.entries import (
    Compiled,
    compiled_of,
    method_entry,
    original_method,
    register,
    stored_function_entry,
)
from emberjit.runtime.libraries import Entries, further_entries

M = TypeVar("M", bound=nn.Module)
ENTRIES = ("__call__", "forward")
HIDDEN_FRAMES = True
_SLOT = "_emberjit_compiled"

_subclasses: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def jit_module(
    module: M, dispatcher: Dispatcher, is_bypassed: Callable[[], bool], again: Callable[..., Any]
) -> M:
    """`again(module, *options)` jits a copy."""
    cls = type(original := _original_of(module))
    further = further_entries(cls)
    compiled = Compiled(original, dispatcher, rehearses=bool(further and further.rehearses))
    subclass = _subclasses.get(id(cls))
    if subclass is None:
        subclass = _subclasses[id(cls)] = _subclass_of(cls, is_bypassed, again)
    jitted: M = object.__new__(subclass)
    object.__setattr__(jitted, "__dict__", original.__dict__)
    if further:
        object.__setattr__(jitted, _SLOT, compiled)
    register(jitted, compiled, keep=not further)
    return jitted


def _original_of(module: Any) -> Any:
    found = compiled_of(module)
    return found.original if found else module


def _hash(module: Any) -> int:
    """A table that is keyed by modules, as `fully_shard` keeps one, has one entry for the two."""
    return object.__hash__(_original_of(module))


def _equals(module: Any, other: object) -> Any:
    return _original_of(module) is _original_of(other) or NotImplemented


HASHED_AS_ANOTHER[_hash] = _original_of


def _subclass_of(cls: Any, is_bypassed: Callable[[], bool], again: Callable[..., Any]) -> type:
    def reduce(self: Any, protocol: int) -> Any:
        if not (found := compiled_of(self)):
            return cls.__reduce_ex__(self, protocol)
        return again, (found.original, *found.dispatcher.options)

    def shallow_copy(self: Any) -> Any:
        if not (found := compiled_of(self)):
            twin = object.__new__(type(self))
            vars(twin).update(vars(self))
            return twin
        return again(copy.copy(found.original), *found.dispatcher.options)

    def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
        if not (found := compiled_of(self)):
            return cls.__deepcopy__(self, memo)
        return again(copy.deepcopy(found.original, memo), *found.dispatcher.options)

    def missing(self: Any, name: str) -> Any:
        # `parametrize` gives the original a new class, with properties that this one lacks.
        if is_interpreted() or not (found := compiled_of(self)):
            return cls.__getattr__(self, name)
        return getattr(found.original, name)

    def assign(self: Any, name: str, value: Any) -> None:
        cls.__setattr__(self, name, value)
        if name == "__class__" and (found := compiled_of(self)):
            found.original.__class__ = value

    further = further_entries(cls)
    namespace: dict[str, Any] = {
        name: functools.wraps(getattr(cls, name))(method_entry(cls, name, is_bypassed))
        for name in (*ENTRIES, *(further.methods if further else ()))
        if hasattr(cls, name)
    }
    namespace |= {"__reduce_ex__": reduce, "__getattr__": missing, "__setattr__": assign}
    namespace["__copy__"] = shallow_copy
    if cls.__hash__ is object.__hash__ and cls.__eq__ is object.__eq__:
        namespace |= {"__hash__": _hash, "__eq__": _equals}
    if hasattr(cls, "__deepcopy__"):
        namespace["__deepcopy__"] = deep_copy
    for name in ("__module__", "__qualname__", "__doc__"):
        namespace[name] = getattr(cls, name)
    if further:
        namespace |= _library_members(cls, further, is_bypassed)
    subclass: type = type(cls)(cls.__name__, (cls,), namespace)
    return subclass


def _library_members(cls: type, entries: Entries, is_bypassed: Callable[[], bool]) -> Any:
    """For a library whose own loops drive the module, and which saves it by looking up its class.

    Such loops store the jitted module in the shared `__dict__` (as a callback's model, say). The
    collector can free that cycle only if the way back to the original is a slot.
    """
    members: dict[str, Any] = {"__slots__": (_SLOT,)}
    members["__class__"] = property(lambda self: cls)
    members |= {name: stored_function_entry(name, is_bypassed) for name in entries.functions}
    return members | {
        name: functools.wraps(getattr(cls, name))(original_method(cls, name))
        for name in entries.of_original
        if hasattr(cls, name)
    }
