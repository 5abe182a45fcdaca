"""The arguments of a NumPy call: as operands of a step, as a rule takes them, and as they are."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from emberjit.ir.arrays import NUMPY_DTYPES, TORCH_DTYPES
from emberjit.ir.nodes import Node, Operand
from emberjit.ir.tensors import Tensor
from emberjit.ops.arrays.declarations import Element
from emberjit.ops.arrays.description import Given
from emberjit.recorder.arrays.inputs import array_node
from emberjit.recorder.history import origin_key
from emberjit.recorder.plain_data import TUPLES, bounds_of
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import all_items, new_tuple
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import Value, new_object

_PLAIN = (int, float, bool, str, type(None), type(...))
_MAX_DEPTH = 8
_MAX_ITEMS = 256


class _Argument(NamedTuple):
    operand: Operand
    for_rule: Operand
    real: Any


class Arguments:
    """Only exact built-in and NumPy types are taken, so the call runs none of the user's code."""

    def __init__(
        self, tracer: Tracer, args: Sequence[Value], keywords: Mapping[str, Value]
    ) -> None:
        self.tracer = tracer
        self.arrays: dict[Tensor, Value] = {}
        self.operands, for_rule, self.reals = self._sequence(args, 0)
        self.keyword_operands, keywords_for_rule, self.keyword_reals = (
            dict(zip(keywords, part)) for part in self._sequence(list(keywords.values()), 0)
        )
        reals = {node: value.real for node, value in self.arrays.items()}
        self.given = Given(for_rule, keywords_for_rule, reals)

    def _sequence(self, values: Sequence[Value], depth: int) -> list[tuple[Any, ...]]:
        if depth > _MAX_DEPTH or len(values) > _MAX_ITEMS:
            raise Unmodelled
        converted = [self._convert(value, depth) for value in values]
        return [tuple(one[part] for one in converted) for part in range(3)]

    def _convert(self, value: Value, depth: int) -> _Argument:
        tracer, cls, real = self.tracer, value.cls, value.real
        if cls in _PLAIN:
            operand = tracer.scalar(value)
            return _Argument(operand, operand, real)
        if cls is np.ndarray:
            node = array_node(tracer, value)
            self.arrays[node] = value
            return _Argument(node, node, real)
        if cls in TORCH_DTYPES:
            operand = scalar_operand(tracer, value)
            return _Argument(operand, Element(real.dtype, operand), real)
        if cls is list or cls in TUPLES:
            if _changes_length(tracer, value):
                raise Unmodelled
            make = list if cls is list else tuple
            return _Argument(*map(make, self._sequence(all_items(tracer, value), depth + 1)))
        if cls is slice:
            bounds = self._sequence(bounds_of(tracer, value), depth + 1)
            return _Argument(*(slice(*part) for part in bounds))
        if names_dtype(value):
            return _Argument(*[tracer.fix(value)] * 3)
        tracer.type_of(value)
        raise Unmodelled


def _changes_length(tracer: Tracer, sequence: Value) -> bool:
    """Taking a growing list apart would need a recording for each length."""
    if sequence.node is None:
        return False
    key = origin_key(sequence.node), len
    return tracer.history.observe(key, len(sequence.real)) is not None


def names_dtype(value: Value) -> bool:
    """Whether this is a dtype or a scalar type that is the same object on every call."""
    if value.cls is type:
        return value.real in TORCH_DTYPES or value.real in (bool, int, float)
    return any(value.real is dtype for dtype in NUMPY_DTYPES.values())


def scalar_operand(tracer: Tracer, value: Value) -> Operand:
    """A NumPy scalar. The hint of its node is a Python number, which is what kernels go by."""
    if value.fixed:
        return value.real
    tracer.type_of(value)
    assert isinstance(value.node, Node)
    if value.node.hint is not None:
        return value.node
    return tracer.trace.step(itself, (value.node,), hint=value.real.item())


def itself(value: object) -> object:
    return value


def python_number(tracer: Tracer, value: Value) -> Value:
    """The int or float that a NumPy scalar of one of those kinds is."""
    convert: Any = float if issubclass(tracer.type_of(value), np.floating) else operator.index
    if value.fixed:
        return Value(convert(value.real))
    number = tracer.load(convert(value.real), convert, value.node)
    number.typed, number.loaded = True, value.loaded
    return number


def with_python_integers(tracer: Tracer, key: Value) -> Value:
    """An index whose NumPy integers are Python's, which may be sizes that vary."""
    if key.cls in TORCH_DTYPES and issubclass(key.cls, np.integer):
        return python_number(tracer, key)
    if key.cls is slice:
        start, stop, step = (with_python_integers(tracer, part) for part in bounds_of(tracer, key))
        return new_object(slice, start=start, stop=stop, step=step)
    if key.cls is tuple:
        items = all_items(tracer, key)
        if all(item.cls is not tuple for item in items):
            return new_tuple([with_python_integers(tracer, item) for item in items])
    return key
