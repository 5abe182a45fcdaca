"""Pure native functions on plain data: numbers, strings, and built-in containers of them.

On constants such a call is made now, once. On run-time values it becomes a step of the segment.
"""

from __future__ import annotations

import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from types import GenericAlias, UnionType
from typing import Any

from emberjit.bytecode import primitives
from emberjit.interpreter.twins.iterators import Keys
from emberjit.ir.nodes import Operand, Slot, Step, nodes_in
from emberjit.recorder import fields
from emberjit.recorder.classes import is_constant_class
from emberjit.recorder.mappings import entries_of, new_mapping
from emberjit.recorder.reasons import LIMITS, Unmodelled
from emberjit.recorder.restless import is_restless
from emberjit.recorder.sequences import all_items, new_list, new_tuple
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, NONE, Value, new_object

# Tuple types that behave as their items say. Torch adds its Size.
TUPLES: set[type] = {tuple}
# Immutable objects that are data too, and are known by identity.
_OPAQUE_DATA = (re.Pattern, re.Match, GenericAlias, UnionType)
_MAX_DEPTH = 12


def data_of(tracer: Tracer, value: Value, depth: int = 0) -> tuple[Operand, Any]:
    """Plain data as an operand, and as a real object that the recording may use."""
    cls = value.cls
    made: Any
    if cls in ATOMS:
        return tracer.scalar(value), value.real
    if depth > _MAX_DEPTH:
        raise Unmodelled
    if cls is list or cls in TUPLES:
        pairs = [data_of(tracer, item, depth + 1) for item in all_items(tracer, value)]
        operands, reals = [operand for operand, _ in pairs], [real for _, real in pairs]
        if cls is list or cls is tuple:
            return cls(operands), cls(reals)
        return _made(tracer, cls, [tuple(operands)], cls(reals))
    if cls is slice or cls is range:
        pairs = [data_of(tracer, part, depth + 1) for part in bounds_of(tracer, value)]
        operands, made = [operand for operand, _ in pairs], cls(*(real for _, real in pairs))
        return (slice(*operands), made) if cls is slice else _made(tracer, cls, operands, made)
    if cls is dict:
        pairs = [
            data_of(tracer, part, depth + 1) for pair in few_entries(tracer, value) for part in pair
        ]
        made = primitives.build_dict(*(real for _, real in pairs))
        return _made(tracer, primitives.build_dict, [operand for operand, _ in pairs], made)
    if cls is frozenset and not value.unbuilt:
        # One that was just made is another object on every call.
        is_new = not value.fixed and isinstance(value.node, Slot)
        if (
            not is_new
            and not is_restless(tracer, value)
            and all(type(item) in ATOMS for item in value.real)
        ):
            return tracer.fix(value), value.real
    if cls is set or cls is frozenset:
        return _members_of(tracer, value)
    if cls is Keys:
        return _keys_of(tracer, fields.get(tracer, value, "mapping"))
    if cls in _OPAQUE_DATA:
        # A match that a native call has made is another object on every call.
        if value.fixed or (cls is not re.Match and not is_restless(tracer, value)):
            return tracer.fix(value), value.real
    elif cls is type and is_constant_class(value.real):
        return tracer.fix(value), value.real
    raise Unmodelled


def refuse_long(value: Value) -> None:
    """Where guards on each of a container's items would cost more than a cut."""
    is_lasting = value.cls in (list, tuple, set, frozenset, dict) and not value.unbuilt
    if is_lasting and len(value.real) > LIMITS.copied_entries:
        raise Unmodelled


def few_entries(tracer: Tracer, mapping: Value) -> list[tuple[Value, Value]]:
    refuse_long(mapping)
    return list(entries_of(tracer, mapping).all(tracer).values())


def _members_of(tracer: Tracer, value: Value) -> tuple[Operand, Any]:
    entries, cls = entries_of(tracer, value), value.cls
    if entries.mirror is not None:
        return cls(entries.mirror), entries.mirror if cls is set else cls(entries.mirror)
    return _with_atoms_on_entry(tracer, value), value.real


def _with_atoms_on_entry(tracer: Tracer, value: Value) -> Operand:
    """A set or a dict that a step may read as it is, whichever atoms its keys are."""
    if value.unbuilt or value.fixed or value.late or tracer.shadow(value).written:
        raise Unmodelled
    if not _holds_atoms(value.real):
        raise Unmodelled
    entries_of(tracer, value).inspected = True
    tracer.trace.guard(_holds_atoms, value.node)
    return value.node


def _holds_atoms(members: Any) -> bool:
    return ATOMS.issuperset(map(type, members))


def _keys_of(tracer: Tracer, mapping: Value) -> tuple[Operand, Any]:
    if tracer.type_of(mapping) not in (dict, OrderedDict):
        raise Unmodelled
    if not mapping.unbuilt:
        operand = _with_atoms_on_entry(tracer, mapping)
        return tracer.trace.step(vars(mapping.cls)["keys"], (operand,)), mapping.real.keys()
    keys = [key for key, _ in few_entries(tracer, mapping)]
    if not all(key.fixed and key.cls in ATOMS for key in keys):
        raise Unmodelled
    view = vars(mapping.cls)["keys"](mapping.cls((key.real, None) for key in keys))
    return view, view


def is_laid_out_like(operand: Operand, real: Any) -> bool:
    """False for the copy of a set that would give other sets another order than the set would."""
    return type(operand) is not set or (
        sys.getsizeof(operand) == sys.getsizeof(real) and list(operand) == list(real)
    )


def fresh(tracer: Tracer, real: Any, make: Callable[..., Any], *args: Operand) -> Value:
    """An object that the guards make anew on each call, and that then counts as there on entry."""
    if any(node.late for node in nodes_in(args)):
        raise Unmodelled
    tracer.trace.append(step := Step(make, args, required=True))
    return Value(real, step, typed=True)


def _made(
    tracer: Tracer, make: Callable[..., Any], operands: list[Operand], real: Any
) -> tuple[Operand, Any]:
    if next(nodes_in(operands), None) is None:
        return real, real
    return tracer.trace.step(make, tuple(operands)), real


def bounds_of(tracer: Tracer, value: Value) -> list[Value]:
    """The start, stop and step of a slice or a range."""
    return [fields.get(tracer, value, name) for name in ("start", "stop", "step")]


def compute(
    tracer: Tracer,
    function: Callable[..., Any],
    args: Sequence[Value],
    keywords: Mapping[str, Value] = {},
    *,
    total: bool = False,
) -> Value:
    """Call a pure function. A `total` one cannot fail, and its result's type never changes."""
    constants = [arg.real for arg in args if arg.fixed and arg.cls in ATOMS]
    if len(constants) == len(args) and not keywords:
        return constant_data(tracer, _attempt(function, constants, {}))
    pairs = [data_of(tracer, arg) for arg in args]
    named = {name: data_of(tracer, value) for name, value in keywords.items()}
    result = _attempt(function, [real for _, real in pairs], {n: p[1] for n, p in named.items()})
    operands = tuple(operand for operand, _ in pairs)
    named_operands = {name: operand for name, (operand, _) in named.items()}
    if next(nodes_in((*operands, *named_operands.values())), None) is None:
        return constant_data(tracer, result)
    if type(result) in (set, frozenset) and not named:
        if not all(is_laid_out_like(*pair) for pair in pairs):
            raise Unmodelled
        return fresh(tracer, result, function, *operands)
    if type(result) not in ATOMS and type(result) not in (tuple, list):
        raise Unmodelled
    step = tracer.trace.step(
        function,
        operands,
        named_operands,
        hint=result if type(result) in ATOMS else None,
        required=not total,
    )
    if type(result) is list:
        # Each call makes a list of its own, though the step is made once.
        return new_list(all_items(tracer, Value(result, step)))
    return Value(result, step, typed=total)


def _attempt(function: Callable[..., Any], args: list[Any], keywords: dict[str, Any]) -> Any:
    try:
        return function(*args, **keywords)
    except Exception:
        raise Unmodelled from None


def constant_data(tracer: Tracer, real: Any) -> Value:
    """A pure function's result, with new objects for its mutable parts."""
    cls = type(real)
    if cls in ATOMS or cls in _OPAQUE_DATA or cls is range or cls is frozenset or cls is type:
        return Value(real)
    if cls is list:
        return new_list(constant_data(tracer, item) for item in real)
    if cls in TUPLES:
        return new_tuple((constant_data(tracer, item) for item in real), cls)
    if cls is slice:
        parts = {name: constant_data(tracer, getattr(real, name)) for name in _BOUNDS}
        return new_object(slice, **parts)
    if cls is dict or cls is set:
        made = new_mapping(cls)
        entries = entries_of(tracer, made)
        for key in real:
            value = NONE if cls is set else constant_data(tracer, real[key])
            entries.put(tracer, constant_data(tracer, key), value)
        if entries.mirror is not None:
            entries.mirror, entries.moves = real, None
        return made
    raise Unmodelled


_BOUNDS = ("start", "stop", "step")


def as_builtin(tracer: Tracer, value: Value) -> Value:
    """The number or string that an instance of a subclass of one is; other values as they are."""
    if value.cls not in ATOMS and not value.unbuilt:
        for base, convert in _CONVERSIONS:
            if issubclass(value.cls, base):
                tracer.type_of(value)
                if value.fixed:
                    return Value(convert(value.real))
                return tracer.load(convert(value.real), convert, value.node)
    return value


_CONVERSIONS: tuple[tuple[type, Callable[[Any], Any]], ...] = (
    (int, int.__index__),
    (float, float.__float__),
    (str, str.__str__),
)
