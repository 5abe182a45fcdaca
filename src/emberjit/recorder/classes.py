"""Looking things up on classes. A class's dict is a dict like any other to the shadow heap."""

from __future__ import annotations

import ctypes
import gc
import operator
from typing import Any

from emberjit.bytecode import primitives
from emberjit.bytecode.primitives import MISSING
from emberjit.recorder.mappings import constant_entries
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import EMPTY, Value

IMMUTABLE_FLAG = 1 << 8
GETATTR_SLOT, INIT_SLOT, NEW_SLOT, SETATTR_SLOT = 58, 60, 65, 69

_mro = type.__dict__["__mro__"].__get__
_proxy = type.__dict__["__dict__"].__get__
slot_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


def is_constant_class(cls: type) -> bool:
    """Whether a class never changes: it is native and immutable, or one of our stand-ins."""
    return primitives.has_flag(cls, IMMUTABLE_FLAG) or is_ours(cls)


def is_ours(cls: type) -> bool:
    module = _proxy(cls).get("__module__")
    return type(module) is str and module.startswith(
        ("emberjit.interpreter.", "emberjit.bytecode.")
    )


def namespace_of(cls: type) -> dict[str, Any]:
    """The dict behind `cls.__dict__`. It is only ever read."""
    namespace: dict[str, Any] = gc.get_referents(_proxy(cls))[0]
    return namespace


def bases_of(tracer: Tracer, cls: type) -> tuple[type, ...]:
    order: tuple[type, ...] = _mro(cls)
    if not is_constant_class(cls):
        tracer.trace.guard(operator.is_, tracer.trace.step(_mro, (cls,)), Value(order).operand)
    return order


def is_subtype(tracer: Tracer, cls: type, base: type) -> bool:
    return cls is base or any(found is base for found in bases_of(tracer, cls))


def lookup(tracer: Tracer, cls: type, name: str) -> Value:
    """A class's attribute as it is stored, or EMPTY."""
    found = tracer.class_attributes.get((id(cls), name))
    if found is None:
        found = lookup_among(tracer, bases_of(tracer, cls), name)
        tracer.class_attributes[id(cls), name] = found
    return found


def lookup_among(tracer: Tracer, bases: tuple[type, ...], name: str) -> Value:
    for base in bases:
        if is_constant_class(base):
            real = _proxy(base).get(name, MISSING)
            found = EMPTY if real is MISSING else Value(real)
        else:
            found = constant_entries(tracer, namespace_of(base)).named(tracer, name)
        if found is not EMPTY:
            return found
    return EMPTY


def inherits(tracer: Tracer, cls: type, name: str, *expected: object) -> bool:
    """Whether the class has one of these as its attribute; MISSING stands for none."""
    found = lookup(tracer, cls, name)
    if found is EMPTY:
        return MISSING in expected
    for one in expected:
        if found.real is one:
            tracer.fix(found)
            return True
    return False
