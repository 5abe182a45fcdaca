"""Arrays as nodes: those that a segment takes from the heap, with their guards, and its own."""

from __future__ import annotations

import operator
from typing import NamedTuple

import numpy as np

from emberjit.ir.arrays import CPU, Array, DType, torch_dtype
from emberjit.ir.nodes import Constant, Node
from emberjit.ir.sizes import Size, hint, symbolic
from emberjit.ir.tensors import Tensor
from emberjit.recorder.history import origin_key
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.tensors.state import state_of
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import Shadow, Value

# Of `flags.num`. Contiguity follows from the strides, and no operation asks who owns the memory.
_UNGUARDED, _ALIGNED, _WRITEABLE = 0x1 | 0x2 | 0x4, 0x100, 0x400


class _Held(NamedTuple):
    """An array's shadow content. It is no bare node, which torch's models would take."""

    node: Tensor


def array_node(tracer: Tracer, value: Value) -> Tensor:
    if tracer.type_of(value) is not np.ndarray:
        raise Unmodelled
    shadow = tracer.shadow(value)
    if shadow.content is None:
        assert shadow.source is not None
        shadow.content = _Held(_bind(tracer, shadow.source))
    held: _Held = shadow.content
    return held.node


def array_value(real: Array, node: Tensor) -> Value:
    value = Value(real, node, typed=True)
    value.shadow = Shadow(np.ndarray, Value(real, node, typed=True))
    value.shadow.content = _Held(node)
    return value


def is_ordinary(array: Array) -> bool:
    """Whether a segment can hold an array. All that is done to the others is a cut."""
    return (
        torch_dtype(array.dtype) is not None
        and array.size > 0
        and array.flags.num & ~(_UNGUARDED | _WRITEABLE) == _ALIGNED
        and not any(stride % array.itemsize for stride in array.strides)
    )


def has_kind(array: Array, dtype: DType, rank: int, flags: int) -> bool:
    own = array.dtype
    return (
        (own is dtype or (own.type is dtype.type and torch_dtype(own) is not None))
        and array.ndim == rank
        and array.flags.num & ~_UNGUARDED == flags
    )


def _bind(tracer: Tracer, source: Value) -> Tensor:
    real: Array = source.real
    if source.late:
        raise Unmodelled
    origin = Constant(real) if source.node is None else source.node
    assert isinstance(origin, Node)
    trace, state = tracer.trace, state_of(tracer)
    if not is_ordinary(real):
        # Without this guard, the segment with the cut would serve every later array.
        trace.guard(operator.not_, trace.step(is_ordinary, (origin,)))
        raise Unmodelled
    dtype = torch_dtype(real.dtype)
    assert dtype is not None
    trace.guard(has_kind, origin, real.dtype, real.ndim, real.flags.num & ~_UNGUARDED)
    key = origin_key(origin)
    sizes = tuple(
        state.input_size(tracer, origin, (key, real.ndim, axis), axis, size, array=True)
        for axis, size in enumerate(real.shape)
    )
    trace.guard(operator.eq, trace.step(getattr, (origin, "shape")), sizes)
    strides = _strides(tracer, origin, key, sizes, real)
    node = Tensor(dtype, CPU, sizes, strides, origin=origin, array=True)
    state.add_input(node, real)
    return node


def _strides(
    tracer: Tracer, origin: Node, key: int, sizes: tuple[Size, ...], real: Array
) -> tuple[Size, ...]:
    """In elements. Each is the extent of the axes inside it where that fits, as it mostly does."""
    trace, width = tracer.trace, real.itemsize
    listed = trace.step(getattr, (origin, "strides"))
    strides: list[Size] = [0] * real.ndim
    extent: Size = 1
    axes = [axis for axis, size in enumerate(real.shape) if size > 1]
    for axis in sorted(axes, key=lambda axis: abs(real.strides[axis])):
        sign, step = (-1 if real.strides[axis] < 0 else 1), abs(real.strides[axis]) // width
        changes = tracer.history.observe((key, real.ndim, ~axis), real.strides[axis])
        length: Size = extent if hint(extent) == step else step
        if changes and step > 1 and hint(extent) != step:
            in_bytes = trace.step(operator.getitem, (listed, axis))
            found = trace.step(operator.floordiv, (in_bytes, sign * width), hint=step)
            trace.guard(operator.gt, found, 1)
            length = symbolic(found, step, 2)
        strides[axis] = length * sign
        if step:
            extent = length * sizes[axis]
    if len(axes) == real.ndim:
        trace.guard(operator.eq, listed, tuple(stride * width for stride in strides))
    else:
        for axis in axes:
            in_bytes = trace.step(operator.getitem, (listed, axis))
            trace.guard(operator.eq, in_bytes, strides[axis] * width)
    return tuple(strides)
