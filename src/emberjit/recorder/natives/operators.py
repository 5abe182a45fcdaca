"""Binary operators: which special method runs, and in which order."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from emberjit.interpreter.frames import EMPTY
from emberjit.interpreter.twins import containers, iterators, protocols
from emberjit.recorder import classes
from emberjit.recorder.attributes import call_special
from emberjit.recorder.calls import is_known
from emberjit.recorder.classes import lookup
from emberjit.recorder.natives.numbers import COMPARISONS, arithmetic
from emberjit.recorder.plain_data import as_builtin, compute, refuse_long
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.restless import is_restless
from emberjit.recorder.sequences import all_items, items_of, new_list, new_tuple
from emberjit.recorder.table import FAMILIES, models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, TRUE, Value, boolean


class Operator(NamedTuple):
    function: Callable[..., Any]
    symbol: str
    method: str
    reflected: str


def _arithmetic(name: str, symbol: str) -> Operator:
    return Operator(getattr(operator, f"__{name}__"), symbol, f"__{name}__", f"__r{name}__")


_NAMES = (
    "add + sub - mul * truediv / floordiv // mod % matmul @ and & or | xor ^ lshift << rshift >>"
)
ARITHMETIC = [_arithmetic(*pair) for pair in zip(_NAMES.split()[::2], _NAMES.split()[1::2])]
ARITHMETIC.append(_arithmetic("pow", "** or pow()"))
ORDERINGS = [
    Operator(getattr(operator, name), symbol, f"__{name}__", f"__{reflected}__")
    for name, symbol, reflected in [
        ("eq", "==", "eq"),
        ("ne", "!=", "ne"),
        ("lt", "<", "gt"),
        ("le", "<=", "ge"),
        ("gt", ">", "lt"),
        ("ge", ">=", "le"),
    ]
]
_BUILTINS = (int, float, complex, str, bytes, list, tuple, dict, set, frozenset)
_NUMBERS = (int, float, complex)
# Classes whose operators never decline a number or one of their own. Torch adds its tensors.
NUMERIC: set[type] = set()
# Tests for when they may after all, given the classes of both operands.
MAY_DECLINE: list[Callable[[Tracer, type, type], bool]] = []
# Classes with a model of their own for operators, which gives None to decline: sets and arrays.
OPERANDS: dict[type, Callable[[Tracer, Operator, Value, Value, bool], Value | None]] = {}


def _family(cls: type) -> type | None:
    found = next((base for base in _BUILTINS if issubclass(cls, base)), None)
    return float if found in _NUMBERS else set if found is frozenset else found


def is_builtin(method: Value) -> bool:
    """A native subclass, such as NumPy's float64, has operators of its own."""
    if method.cls is not types.WrapperDescriptorType:
        return False
    owner = method.real.__objclass__
    return owner is object or owner in ATOMS or owner in _BUILTINS


def _is_inherited_builtin(attempt: tuple[Value, str, Value], method: Value) -> bool:
    """A class may also store a built-in's method under another name, or one of a stranger's."""
    owner, name, _ = attempt
    return (
        is_builtin(method)
        and method.real.__name__ == name
        and issubclass(owner.cls, method.real.__objclass__)
    )


def binary(tracer: Tracer, op: Operator, left: Value, right: Value, *, in_place: bool) -> Value:
    if left.cls in ATOMS and right.cls in ATOMS:
        return arithmetic(tracer, op.function, left, right)
    ours, theirs = tracer.type_of(left), tracer.type_of(right)
    model = OPERANDS.get(ours) or OPERANDS.get(theirs)
    if model is not None and (result := model(tracer, op, left, right, in_place)) is not None:
        return result
    if issubclass(ours, iterators.View) or issubclass(theirs, iterators.View):
        raise Unmodelled
    attempts = [(left, op.method, right)]
    compares = op.function in COMPARISONS
    if compares or ours is not theirs:
        attempts.append((right, op.reflected, left))
        if ours is not theirs and classes.is_subtype(tracer, theirs, ours):
            override, inherited = (lookup(tracer, cls, op.reflected) for cls in (theirs, ours))
            if compares or inherited is EMPTY or override.real is not inherited.real:
                attempts.reverse()
    if in_place:
        attempts.insert(0, (left, f"__i{op.method[2:]}", right))
    is_numeric = {ours, theirs} <= NUMERIC | {int, float, bool}
    if is_numeric and not any(test(tracer, ours, theirs) for test in MAY_DECLINE):
        for owner, name, other in attempts:
            if owner.cls in NUMERIC and lookup(tracer, owner.cls, name) is not EMPTY:
                return call_special(tracer, owner, name, other)
    methods = [lookup(tracer, owner.cls, name) for owner, name, _ in attempts]
    attempts = [attempt for attempt, method in zip(attempts, methods) if method is not EMPTY]
    methods = [method for method in methods if method is not EMPTY]
    asked = attempts
    if op.function is operator.ne:
        # The `__ne__` that classes inherit asks their `__eq__`.
        asked = [*attempts, (left, "__eq__", right), (right, "__eq__", left)]
        methods += [lookup(tracer, cls, "__eq__") for cls in (ours, theirs)]
    if all(map(_is_inherited_builtin, asked, methods)):
        for method in methods:
            tracer.fix(method)
        return _on_builtins(tracer, op, left, right, in_place=in_place)
    if not any(method.cls is types.FunctionType or is_known(method.real) for method in methods):
        raise Unmodelled
    symbol = f"{op.symbol.split()[0]}=" if in_place else op.symbol
    packed = [new_tuple([owner, Value(name), other]) for owner, name, other in attempts]
    return tracer.apply(protocols.operate, [Value(symbol), left, right, *packed])


def _on_builtins(
    tracer: Tracer, op: Operator, left: Value, right: Value, *, in_place: bool
) -> Value:
    """An operator whose operands have only the methods of `object` and the built-in types."""
    function, ours, theirs = op.function, _family(left.cls), _family(right.cls)
    if (function is operator.eq or function is operator.ne) and (
        ours is None or ours is not theirs
    ):
        return boolean(tracer.identical(left, right) is (function is operator.eq))
    if ours is list and in_place:
        if function is not operator.add:
            raise Unmodelled
        return tracer.apply(containers.extended, [left, right])
    if ours in (list, tuple):
        sequence = _on_sequences(tracer, function, left, right)
        if sequence is not None:
            return sequence
    if left.cls is dict and function is operator.or_ and (in_place or right.cls is dict):
        return tracer.apply(containers.updated if in_place else containers.merged, [left, right])
    if in_place and left.cls is set and function is operator.or_ and right.cls in (set, frozenset):
        return tracer.apply(containers.united, [left, right])
    if in_place and ours in (set, dict):
        raise Unmodelled
    if function is not operator.mod:
        right = as_builtin(tracer, right)
    left = as_builtin(tracer, left)
    if left.cls in ATOMS and right.cls in ATOMS:
        return arithmetic(tracer, function, left, right)
    if left.cls is int and function is operator.mul and right.cls in (list, tuple):
        return _on_builtins(tracer, op, right, left, in_place=False)
    return compute(tracer, function, [left, right])


def _on_sequences(tracer: Tracer, function: Any, left: Value, right: Value) -> Value | None:
    is_list = issubclass(left.cls, list)
    if function is operator.mul and right.cls is int:
        if left.cls is tuple and right.real == 1 and tracer.fix(right):
            return left
        items = all_items(tracer, left)
        if len(items) * right.real > 100_000 or is_restless(tracer, right):
            raise Unmodelled
        items = items * tracer.fix(right)
    elif _family(right.cls) is not _family(left.cls):
        return None
    elif function is operator.add:
        if any(items_of(tracer, side).is_restless(tracer) for side in (left, right)):
            raise Unmodelled
        items = all_items(tracer, left) + all_items(tracer, right)
    elif function in COMPARISONS:
        refuse_long(left)
        refuse_long(right)
        sides = [new_tuple(all_items(tracer, side)) for side in (left, right)]
        if all(item.cls in ATOMS for side in sides for item in all_items(tracer, side)):
            is_equality = function in (operator.eq, operator.ne)
            if is_equality and len({len(all_items(tracer, side)) for side in sides}) > 1:
                for item in (*all_items(tracer, left), *all_items(tracer, right)):
                    tracer.type_of(item)  # another kind of item could have an `__eq__`
                return boolean(function is operator.ne)
            return compute(tracer, function, sides, total=is_equality)
        return tracer.apply(containers.compare_sequences, [Value(function), left, right])
    else:
        return None
    return new_list(items) if is_list else new_tuple(items)


def _declare(op: Operator, function: Callable[..., Any], *, in_place: bool) -> None:
    @models(function)
    def operate(tracer: Tracer, left: Value, right: Value) -> Value:
        return binary(tracer, op, left, right, in_place=in_place)


_BY_METHOD: dict[str, tuple[Operator, bool, bool]] = {}
for _op in ARITHMETIC + ORDERINGS:
    _declare(_op, _op.function, in_place=False)
    _BY_METHOD[_op.method] = _op, False, False
for _op in ARITHMETIC:
    _declare(_op, getattr(operator, f"__i{_op.method[2:]}"), in_place=True)
    _BY_METHOD[_op.reflected] = _op, True, False
    _BY_METHOD[f"__i{_op.method[2:]}"] = _op, False, True


_declare(Operator(divmod, "divmod()", "__divmod__", "__rdivmod__"), divmod, in_place=False)


def _is_builtin_operator(native: Any) -> bool:
    return is_builtin(Value(native)) and native.__name__ in _BY_METHOD


def _builtin_operator(
    tracer: Tracer, method: Any, args: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    """One of a built-in's own operator methods, which declines what is not of its family."""
    if len(args) != 2 or keywords:
        raise Unmodelled
    op, reflected, in_place = _BY_METHOD[method.__name__]
    ours, theirs = _family(method.__objclass__), _family(tracer.type_of(args[1]))
    if ours is None:
        same = op.function is operator.eq and tracer.identical(*args)
        return TRUE if same else Value(NotImplemented)
    if ours is not theirs and not in_place and not (ours is str and op.function is operator.mod):
        if op.function is operator.mul and ours in (list, tuple, str, bytes):
            raise Unmodelled
        return Value(NotImplemented)
    if ours is float:
        return compute(tracer, method, [as_builtin(tracer, arg) for arg in args])
    left, right = args[::-1] if reflected else args
    return _on_builtins(tracer, op, left, right, in_place=in_place)


FAMILIES.append((_is_builtin_operator, _builtin_operator))


def _compares_natives(method: Any) -> None:
    """Native functions are equal when they have one definition and one `__self__`."""

    @models(method)
    def compare(tracer: Tracer, left: Value, right: Value) -> Value:
        if tracer.type_of(right) is not left.cls:
            if issubclass(right.cls, method.__objclass__):
                raise Unmodelled
            return Value(NotImplemented)
        if left.unbuilt or right.unbuilt:
            raise Unmodelled
        result = method(left.real, right.real)
        if left.fixed and right.fixed:
            return boolean(result)
        return tracer.load(result, method, left.operand, right.operand)


for _cls in (types.BuiltinFunctionType, types.MethodWrapperType):
    _compares_natives(vars(_cls)["__eq__"])
    _compares_natives(vars(_cls)["__ne__"])
