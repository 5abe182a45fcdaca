"""What an object stores outside a dict: slots, cells, and the attributes of native types."""

from __future__ import annotations

import collections
import functools
import sys
import types
from typing import Any

from emberjit.bytecode import primitives
from emberjit.recorder.classes import is_constant_class, is_ours
from emberjit.recorder.mappings import new_dict
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, EMPTY, TRUE, Value

DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
# Whether reading `__annotations__` may run the program's code.
LAZY_ANNOTATIONS = sys.version_info >= (3, 14)

# Native types whose computed attributes only read the object.
READABLE: set[type] = {
    type,
    BaseException,
    functools.partial,
    types.BuiltinFunctionType,
    types.CellType,
    types.CodeType,
    types.FunctionType,
    types.GeneratorType,
    types.GetSetDescriptorType,
    types.MethodDescriptorType,
    types.MethodType,
    types.MethodWrapperType,
    types.TracebackType,
    types.UnionType,
    types.WrapperDescriptorType,
}
# Native attributes that only store what they are given, if it is of the right type.
WRITABLE: dict[tuple[type, str], Any] = {
    (types.FunctionType, "__name__"): str,
    (types.FunctionType, "__qualname__"): str,
    (types.FunctionType, "__doc__"): object,
    (types.FunctionType, "__module__"): object,
    (types.FunctionType, "__annotations__"): dict,
    (types.FunctionType, "__annotate__"): types.FunctionType | None,
    (types.FunctionType, "__type_params__"): tuple,
    (types.FunctionType, "__defaults__"): tuple,
    (types.FunctionType, "__kwdefaults__"): dict,
    (types.CellType, "cell_contents"): object,
    (BaseException, "__cause__"): BaseException | None,
    (BaseException, "__context__"): BaseException | None,
    (BaseException, "__traceback__"): types.TracebackType | None,
    (BaseException, "__suppress_context__"): bool,
    (StopIteration, "value"): object,
    (NameError, "name"): object,
    (AttributeError, "name"): object,
    (AttributeError, "obj"): object,
    (collections.defaultdict, "default_factory"): object,
}
# These give the same object for as long as their owner lives.
_UNCHANGING = (types.CodeType, types.BuiltinFunctionType, types.UnionType, range, slice)


def is_slot(descriptor: Any) -> bool:
    """Whether a descriptor comes from `__slots__`."""
    if type(descriptor) is not types.MemberDescriptorType:
        return False
    owner = descriptor.__objclass__
    return "__slots__" in vars(owner) and (is_ours(owner) or not is_constant_class(owner))


def is_readable(descriptor: Any) -> bool:
    if LAZY_ANNOTATIONS and descriptor.__name__ == "__annotations__":
        return is_slot(descriptor)
    return (
        type(descriptor) is types.MemberDescriptorType
        or descriptor.__objclass__ in READABLE
        or descriptor.__objclass__ in ATOMS
        or descriptor.__name__ == "__dict__"
    )


def field_key(descriptor: Any) -> Any:
    """A slot is filed under its descriptor, since a subclass may have another of its name."""
    is_theirs = is_slot(descriptor) and not is_ours(descriptor.__objclass__)
    return descriptor if is_theirs else descriptor.__name__


def read(tracer: Tracer, owner: Value, descriptor: Any) -> Value:
    """A field's value, or EMPTY for an empty slot or cell."""
    if owner.cls in ATOMS or (owner.fixed and owner.cls in _UNCHANGING):
        if owner.cls in ATOMS and not owner.fixed and tracer.scalar(owner) is not owner.real:
            return tracer.load(descriptor.__get__(owner.real), descriptor.__get__, owner.node)
        return Value(descriptor.__get__(owner.real))
    shadow, key = tracer.shadow(owner), field_key(descriptor)
    value = shadow.fields.get(key)
    if value is not None:
        return value
    source = shadow.source
    if source is None:
        if key == "__dict__":
            value = new_dict({})
        elif is_slot(descriptor):
            return EMPTY
        else:
            raise Unmodelled
    elif source.late:
        if key != "__dict__":
            raise Unmodelled
        # What the graph makes has no attributes yet.
        tracer.effects.append((descriptor.__set__, (source, value := new_dict({}))))
    else:
        value = _load(tracer, source, descriptor)
    shadow.fields[key] = value
    return value


def _load(tracer: Tracer, source: Value, descriptor: Any) -> Value:
    name = descriptor.__name__
    if is_empty(descriptor, source.real):
        tracer.trace.guard(is_empty, descriptor, source.operand)
        return EMPTY
    real = descriptor.__get__(source.real)
    can_be_empty = type(descriptor) is types.MemberDescriptorType or name == "cell_contents"
    if is_constant_class(source.cls) and source.cls is not type:
        return tracer.load(real, getattr, source.operand, name, required=can_be_empty)
    return tracer.load(real, descriptor.__get__, source.operand, required=can_be_empty)


def is_empty(descriptor: Any, owner: object) -> bool:
    try:
        descriptor.__get__(owner)
    except (AttributeError, ValueError):
        return True
    return False


def write(tracer: Tracer, owner: Value, descriptor: Any, value: Value) -> None:
    """Set a field, or empty it for EMPTY."""
    name, cls = descriptor.__name__, descriptor.__objclass__
    if value is EMPTY:
        can_be_empty = is_slot(descriptor) or cls is types.CellType
        if not can_be_empty or read(tracer, owner, descriptor) is EMPTY:
            raise Unmodelled
    elif name == "__dict__" and (cls is object or not is_constant_class(cls)):
        # From Python 3.15 on, all classes that Python defines share one descriptor, `object`'s.
        is_native = issubclass(owner.cls, (type, types.ModuleType))
        if is_native or owner.late or not issubclass(tracer.type_of(value), dict):
            raise Unmodelled
    elif not is_slot(descriptor):
        accepted = WRITABLE.get((cls, name))
        if accepted is None or not (
            accepted is object or issubclass(tracer.type_of(value), accepted)
        ):
            raise Unmodelled
    shadow = tracer.shadow(owner)
    shadow.fields[field_key(descriptor)] = value
    if value is EMPTY:
        tracer.effect(shadow, descriptor.__delete__)
    else:
        tracer.effect(shadow, descriptor.__set__, value)
    if cls is BaseException and name == "__cause__":
        shadow.fields["__suppress_context__"] = TRUE


def get(tracer: Tracer, owner: Value, name: str, cls: type | None = None) -> Value:
    """A field of a native type or of one of ours, by name; `cls` is where it is declared."""
    shadow = owner.shadow
    if shadow is not None and (value := shadow.fields.get(name)) is not None:
        return value
    return read(tracer, owner, primitives.lookup(cls or owner.cls, name))


def put(tracer: Tracer, owner: Value, name: str, value: Value, cls: type | None = None) -> None:
    write(tracer, owner, primitives.lookup(cls or owner.cls, name), value)
