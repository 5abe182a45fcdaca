"""The keys of dicts and sets.

Entries are filed under a *key*: the object itself for an atom or a class, its shadow for an object
that is compared by identity, `Changing` for a run-time number or string, and a tuple of keys for a
tuple. Anything whose hash or equality runs Python is left to native calls.
"""

from __future__ import annotations

import enum
import operator
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from emberjit.bytecode.primitives import MISSING, has_flag, lookup
from emberjit.ir.nodes import Node, Operand, hint_of
from emberjit.ir.sizes import Expression
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import all_items
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, Shadow, Value

# `__hash__` methods, beside `object`'s, under which an object equals only itself.
HASHED_BY_IDENTITY: set[object] = set()
# Those under which an object stands for another, with the function that gives the other, which is
# hashed by identity.
HASHED_AS_ANOTHER: dict[object, Callable[[Any], Any]] = {}
# Native classes of immutable objects, of which a program has few. NumPy adds its dtypes.
CONSTANT_KEYS: set[type] = {type(len)}
_HASHED_AS_ATOMS = [(base.__hash__, base.__eq__) for base in (str, int)]


@dataclass(frozen=True)
class Changing:
    """Two that are each an `address`, from `id`, differ: guards keep their objects distinct."""

    operand: Node | Expression
    address: bool = False


def key_of(tracer: Tracer, value: Value) -> Hashable:
    cls = value.cls
    if cls is str and value.fixed:
        return value.real  # type: ignore[no-any-return]
    if cls in ATOMS:
        if value.real != value.real:
            raise Unmodelled
        operand = tracer.scalar(value)
        if not isinstance(operand, Node | Expression):
            return operand  # type: ignore[no-any-return]
        addressed = tracer.addresses.get(operand)
        if addressed is not None:
            addressed.keyed = True
        return Changing(operand, addressed is not None)
    hashing, equality = lookup(cls, "__hash__"), lookup(cls, "__eq__")
    if hashing is tuple.__hash__ and equality is tuple.__eq__:
        return tuple(_constant_key(tracer, item) for item in all_items(tracer, value))
    other = None if value.unbuilt else HASHED_AS_ANOTHER.get(hashing)
    is_plain = hashing is object.__hash__ and equality is object.__eq__
    if is_plain or hashing in HASHED_BY_IDENTITY or other is not None:
        if not has_flag(cls, 1 << 8):
            from emberjit.recorder.classes import inherits  # it reads classes' dicts by their keys

            for name, method in (("__hash__", hashing), ("__eq__", equality)):
                if not inherits(tracer, cls, name, method):
                    raise Unmodelled
        if issubclass(cls, type | int | str) and not value.unbuilt:
            return tracer.fix(value)  # type: ignore[no-any-return]
        if other is not None:
            value = tracer.load(other(value.real), other, value.operand)
        shadow = tracer.shadow(value)
        shadow.keyed = True
        return shadow
    if issubclass(cls, enum.Enum) and (hashing, equality) in _HASHED_AS_ATOMS:
        return tracer.fix(value)  # type: ignore[no-any-return]
    if not value.unbuilt and cls is types.MethodWrapperType:
        if not value.fixed:
            # It is a new object at each access.
            tracer.type_of(value)
            tracer.trace.guard(operator.eq, value.node, value.real)
        return value.real  # type: ignore[no-any-return]
    if not value.unbuilt and cls in CONSTANT_KEYS:
        return tracer.fix(value)  # type: ignore[no-any-return]
    raise Unmodelled


def _constant_key(tracer: Tracer, value: Value) -> Hashable:
    key = key_of(tracer, value)
    if isinstance(key, Changing):
        raise Unmodelled
    return key


def spell_key(key: Any) -> tuple[Operand, Any]:
    """A key as an operand and as it really is; MISSING if it has an object of the segment's."""
    if isinstance(key, Changing):
        return key.operand, hint_of(key.operand)
    if isinstance(key, Shadow):
        source = key.source
        return (
            (MISSING, MISSING) if source is None or source.late else (source.operand, source.real)
        )
    if type(key) is tuple:
        parts = [spell_key(part) for part in key]
        if any(real is MISSING for _, real in parts):
            return MISSING, MISSING
        return tuple(operand for operand, _ in parts), tuple(real for _, real in parts)
    return key, key


def is_constant_key(key: object) -> bool:
    return all(map(is_constant_key, key)) if type(key) is tuple else type(key) in ATOMS
