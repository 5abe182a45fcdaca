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
from emberjit.runtime.dispatch import Dispatcher
from emberjit.runtime.entries import method_entry

M = TypeVar("M", bound=nn.Module)
ENTRIES = ("__call__", "forward")
HIDDEN_FRAMES = True

# By the identity of each jitted module: its original, and its dispatcher. They cannot be among its
# attributes, which are the original's too.
COMPILED: dict[int, tuple[Any, Dispatcher]] = {}
_subclasses: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def jit_module(
    module: M, dispatcher: Dispatcher, is_bypassed: Callable[[], bool], again: Callable[..., Any]
) -> M:
    """`again(module, strict)` jits a copy."""
    original = COMPILED[id(module)][0] if id(module) in COMPILED else module
    cls = type(original)
    subclass = _subclasses.get(id(cls))
    if subclass is None:
        subclass = _subclasses[id(cls)] = _subclass_of(cls, is_bypassed, again)
    jitted: M = object.__new__(subclass)
    object.__setattr__(jitted, "__dict__", original.__dict__)
    COMPILED[id(jitted)] = original, dispatcher
    weakref.finalize(jitted, COMPILED.pop, id(jitted), None).atexit = False
    return jitted


def _subclass_of(cls: Any, is_bypassed: Callable[[], bool], again: Callable[..., Any]) -> type:
    def reduce(self: Any, protocol: int) -> Any:
        if id(self) not in COMPILED:
            return cls.__reduce_ex__(self, protocol)
        original, dispatcher = COMPILED[id(self)]
        return again, (original, dispatcher.strict)

    def shallow_copy(self: Any) -> Any:
        if id(self) not in COMPILED:
            twin = object.__new__(type(self))
            vars(twin).update(vars(self))
            return twin
        original, dispatcher = COMPILED[id(self)]
        return again(copy.copy(original), dispatcher.strict)

    def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
        if id(self) not in COMPILED:
            return cls.__deepcopy__(self, memo)
        original, dispatcher = COMPILED[id(self)]
        return again(copy.deepcopy(original, memo), dispatcher.strict)

    def missing(self: Any, name: str) -> Any:
        # `parametrize` gives the original a new class, with properties that this one lacks.
        if is_interpreted() or id(self) not in COMPILED:
            return cls.__getattr__(self, name)
        return getattr(COMPILED[id(self)][0], name)

    def assign(self: Any, name: str, value: Any) -> None:
        cls.__setattr__(self, name, value)
        if name == "__class__" and id(self) in COMPILED:
            COMPILED[id(self)][0].__class__ = value

    namespace: dict[str, Any] = {
        name: functools.wraps(getattr(cls, name))(method_entry(cls, name, COMPILED, is_bypassed))
        for name in ENTRIES
    }
    namespace |= {"__reduce_ex__": reduce, "__getattr__": missing, "__setattr__": assign}
    namespace["__copy__"] = shallow_copy
    if hasattr(cls, "__deepcopy__"):
        namespace["__deepcopy__"] = deep_copy
    for name in ("__module__", "__qualname__", "__doc__"):
        namespace[name] = getattr(cls, name)
    subclass: type = type(cls)(cls.__name__, (cls,), namespace)
    return subclass
