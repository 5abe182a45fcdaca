"""Which values get a place in memory, and which are computed wherever they are used.

A backward pass finds what is needed at all, and how much: a value's `demand` is the number of
its elements that its users ask for, so it exceeds the value's size when that is shared or
broadcast, and not when its users take disjoint slices. A version is stored in its own memory if
some read of it cannot be turned into index arithmetic on the value that was written.

A forward pass then *spills* values to temporaries: reductions, what would be computed repeatedly
at some cost, and what reads memory that is overwritten before its user runs. Spilling too much
costs little, since fusion keeps in registers whatever stays inside one kernel.

A matrix product is never inlined: its operands and its result are all in memory.
"""

from __future__ import annotations

import math

from emberjit.compiler.bounds import count, product
from emberjit.compiler.dataflow import Check, Dataflow, Value, Version
from emberjit.compiler.tasks import Buffer, Place
from emberjit.compiler.windows import dense_strides, memory_order, window
from emberjit.ir import terms
from emberjit.ir.sizes import Size

UNROLLED = 4  # a reduction over at most this many elements is pointwise arithmetic
CHEAP = 3  # the cost up to which recomputing beats storing and loading
NEGLIGIBLE = 2048  # repeated work that is not worth compiling another kernel to save
UNCACHED = 1 << 22  # bytes of a temporary that leaves the caches before it is read
ROUND_TRIP = 24  # the cost of storing and loading an element of one
MAX_COST = 160
MAX_DEPTH = 60
_COSTS = dict.fromkeys(terms.APPROXIMATE, 12) | {"div": 3, "sqrt": 4, "quot": 8, "rem": 8}


def decide(flow: Dataflow) -> None:
    _find_demand(flow)
    for history in flow.versions.values():
        overwritten = math.inf
        for version in reversed(history):
            version.overwritten = overwritten
            if version.stored:
                overwritten = version.position
    for event in flow.events:
        if isinstance(event, Value):
            if event.demand:
                _weigh(event)
        elif isinstance(event, Check) or (isinstance(event, Version) and event.stored):
            assert event.value is not None
            if event.value.deadline < event.position:
                spill(event.value)


def reduced_sizes(term: terms.Reduce) -> list[Size]:
    return [term.operand.sizes[axis] for axis in term.axes]


def is_unrolled(term: terms.Reduce) -> bool:
    length = product(reduced_sizes(term))
    return isinstance(length, int) and length <= UNROLLED


def spill(value: Value) -> None:
    """Give the value a temporary, which is filled at the value's own position."""
    sizes = value.term.sizes
    strides = dense_strides(sizes, natural_order(value))
    value.place = Place(Buffer(value.term.dtype, product(sizes)), strides, 0)
    value.cost, value.depth, value.traffic, value.deadline = 0, 0, count(sizes), math.inf


def natural_order(value: Value) -> list[int]:
    """The order of axes in which the value is best visited: that of the memory behind it."""
    rank = len(value.term.sizes)
    for _ in range(MAX_DEPTH):
        term = value.term
        if len(term.sizes) != rank:
            break
        if value.layout is not None:
            return memory_order(term.sizes, value.layout)
        if isinstance(term, terms.Read):
            return memory_order(term.sizes, term.tensor.strides)
        if not isinstance(term, terms.Map | terms.Cast | terms.Reduce):
            break
        value = max(value.operands, key=lambda operand: count(operand.term.sizes))
    return list(range(rank))


def _find_demand(flow: Dataflow) -> None:
    for event in reversed(flow.events):
        if isinstance(event, Value):
            if event.demand:
                _pass_demand_on(event)
        elif isinstance(event, Check):
            event.value.demand += count(event.value.term.sizes)
        elif isinstance(event, Version) and event.value is not None:
            if event.demand and isinstance(event.value.term, terms.Contraction):
                event.stored = True
            if event.stored and event.beneath is not None:
                event.beneath.stored = True
            event.value.demand += count(event.value.term.sizes) if event.stored else event.demand


def _pass_demand_on(value: Value) -> None:
    term, version = value.term, value.version
    if isinstance(term, terms.Read) and version is not None:
        version.demand += value.demand
        if not version.stored and version.view is not None:
            value.window = window(term.tensor, version.view)
            version.stored = value.window is None
            if value.window is not None and version.value is not None:
                version.value.corners |= {value.window.corner}
    elif isinstance(term, terms.Arrange):
        value.operands[0].demand += value.demand
    elif isinstance(term, terms.Reduce | terms.Concatenate):
        for operand in value.operands:
            operand.demand += count(operand.term.sizes)
    elif isinstance(term, terms.Contraction):
        for operand in map(_unarranged, value.operands):
            operand.demand += count(operand.term.sizes)
            if operand.version is not None:
                operand.version.stored = True
    else:
        for operand in value.operands:
            operand.demand += count(term.sizes)


def _unarranged(value: Value) -> Value:
    while isinstance(value.term, terms.Arrange):
        value = value.operands[0]
    return value


def _weigh(value: Value) -> None:
    term, version, operands = value.term, value.version, value.operands
    size = count(term.sizes)
    if isinstance(term, terms.Contraction):
        for operand in map(_unarranged, operands):
            if operand.version is None and operand.place is None:
                spill(operand)
        if value.layout is None or value.demand > size:
            spill(value)
        return
    if version is not None:
        if version.stored:
            value.traffic, value.deadline = size, version.overwritten
            return
        assert version.value is not None
        operands = (version.value,)
    for operand in operands:
        if operand.deadline < value.position or operand.depth >= MAX_DEPTH:
            spill(operand)
    if not isinstance(term, terms.Concatenate):
        for operand in sorted(operands, key=lambda operand: -operand.cost):
            if sum(other.cost for other in operands) > MAX_COST:
                spill(operand)
    for operand in operands:
        value.cost += operand.cost
        value.traffic += operand.traffic
        value.depth = max(value.depth, operand.depth + 1)
        value.deadline = min(value.deadline, operand.deadline)

    if isinstance(term, terms.Read | terms.Arrange):
        value.traffic = min(value.traffic, size * max(1, value.cost + 1))
        return
    if isinstance(term, terms.Reduce):
        if not is_unrolled(term):
            spill(value)
            return
        value.cost = (value.cost + 1) * count(reduced_sizes(term))
    elif isinstance(term, terms.Map):
        value.cost += _COSTS.get(term.operation, 1)
    elif operands:
        value.cost += 1
    if value.demand > size and _is_worth_keeping(value, size):
        spill(value)


def _is_worth_keeping(value: Value, size: int) -> bool:
    if size == 1 and not value.traffic and value.cost < _COSTS["exp"]:
        return False  # arithmetic on numbers leaves the loop, where a place would tie kernels to it
    # No kernel can pass a value in registers to a stencil, which reads it at several offsets.
    if len(value.corners) > 1 and size * value.term.dtype.itemsize >= UNCACHED:
        return (value.demand - size) * (value.cost + value.traffic / size) > ROUND_TRIP * size
    if value.cost <= CHEAP:
        return value.traffic >= 2 * size and size > 1
    is_broadcast = value.demand >= 4 * size
    return not (is_broadcast and value.cost < 32 and value.demand * value.cost < NEGLIGIBLE)
