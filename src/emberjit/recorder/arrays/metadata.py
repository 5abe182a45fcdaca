"""What an array or a NumPy scalar says about itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from emberjit.ir.arrays import NUMPY_DTYPES, TORCH_DTYPES
from emberjit.ir.nodes import Step
from emberjit.ir.sizes import Size
from emberjit.recorder.arrays.inputs import array_node
from emberjit.recorder.arrays.library import DISPATCHED
from emberjit.recorder.keys import CONSTANT_KEYS
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import new_tuple
from emberjit.recorder.table import models
from emberjit.recorder.tensors.state import asked
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import Value

Query = Callable[[Tracer, Value], Value]
_FLAGS = type(np.empty(0).flags)


def _attribute(name: str) -> Callable[[Query], Query]:
    return models(vars(np.ndarray)[name].__get__)


def _sizes(tracer: Tracer, array: Value) -> tuple[Size, ...]:
    return asked(tracer, array_node(tracer, array), "sizes").sizes


@_attribute("shape")
def shape(tracer: Tracer, array: Value) -> Value:
    return new_tuple(map(tracer.size, _sizes(tracer, array)))


@_attribute("ndim")
def rank(tracer: Tracer, array: Value) -> Value:
    return Value(len(array_node(tracer, array).sizes))


@_attribute("size")
def element_count(tracer: Tracer, array: Value) -> Value:
    return tracer.size(math.prod(_sizes(tracer, array)))


DISPATCHED.update({np.shape: shape, np.ndim: rank, np.size: element_count})


@_attribute("dtype")
def element_type(tracer: Tracer, array: Value) -> Value:
    return Value(NUMPY_DTYPES[array_node(tracer, array).dtype])


@_attribute("itemsize")
def element_bytes(tracer: Tracer, array: Value) -> Value:
    return Value(array_node(tracer, array).dtype.itemsize)


@_attribute("nbytes")
def byte_count(tracer: Tracer, array: Value) -> Value:
    node = array_node(tracer, array)
    return tracer.size(math.prod(_sizes(tracer, array)) * node.dtype.itemsize)


@models(np.ndarray.__len__)
def length(tracer: Tracer, array: Value) -> Value:
    sizes = _sizes(tracer, array)
    if not sizes:
        raise Unmodelled
    return tracer.size(sizes[0])


def _asked(tracer: Tracer, array: Value, name: str) -> Value:
    """An attribute that no guard decides, and that no segment changes."""
    node, real = array_node(tracer, array), getattr(array.real, name)
    if node.origin is not None:
        return tracer.load(real, getattr, node.origin, name)
    tracer.trace.append(step := Step(getattr, (node, name), late=True))
    return Value(real, step, typed=True)


@_attribute("strides")
def strides(tracer: Tracer, array: Value) -> Value:
    node = asked(tracer, array_node(tracer, array), "strides")
    if 1 in node.sizes:
        return _asked(tracer, array, "strides")
    return new_tuple(tracer.size(stride * node.dtype.itemsize) for stride in node.strides)


@_attribute("base")
def base(tracer: Tracer, array: Value) -> Value:
    if array_node(tracer, array).origin is None:
        raise Unmodelled
    return _asked(tracer, array, "base")


@_attribute("flags")
def flags(tracer: Tracer, array: Value) -> Value:
    return _asked(tracer, array, "flags")


def _declare_flag(query: Any) -> None:
    @models(query)
    def flag(tracer: Tracer, flags: Value, *keys: Value) -> Value:
        if any(key.cls is not str for key in keys):
            raise Unmodelled
        names = [tracer.fix(key) for key in keys]
        try:
            real = query(flags.real, *names)
        except KeyError:
            raise Unmodelled from None
        return tracer.load(real, query, flags.operand, *names)


_declare_flag(_FLAGS.__getitem__)
for _name in ("c_contiguous", "f_contiguous", "contiguous", "owndata", "aligned"):
    _declare_flag(vars(_FLAGS)[_name].__get__)


def _declare_of_dtypes(query: Any) -> None:
    @models(query)
    def answer(tracer: Tracer, dtype: Value) -> Value:
        if dtype.cls not in _DTYPE_CLASSES:
            raise Unmodelled
        return Value(query(tracer.fix(dtype)))


_DTYPE_CLASSES = frozenset(map(type, NUMPY_DTYPES.values()))
CONSTANT_KEYS.update(_DTYPE_CLASSES)
for _name in ("name", "str"):
    _declare_of_dtypes(vars(np.dtype)[_name].__get__)


def _declare_of_scalars(query: Any) -> None:
    @models(query)
    def answer(tracer: Tracer, scalar: Value) -> Value:
        if tracer.type_of(scalar) not in TORCH_DTYPES:
            raise Unmodelled
        return Value(query(scalar.real))


for _name in ("dtype", "shape", "ndim", "size", "itemsize"):
    _declare_of_scalars(vars(np.generic)[_name].__get__)
