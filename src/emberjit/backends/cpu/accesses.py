"""Loads and stores of a vector's lanes: adjacent, strided or scattered, and perhaps masked."""

from __future__ import annotations

from typing import NamedTuple

import torch

from emberjit.backends.cpu.builder import Function
from emberjit.backends.cpu.registers import (
    Register,
    from_memory,
    memory_type,
    splat,
    to_memory,
    vector_type,
)


class Lanes(NamedTuple):
    """Lanes whose bit of the `mask` is clear touch no memory, and their values mean nothing."""

    width: int
    mask: str | None = None


SCALAR = Lanes(1)


class Spot(NamedTuple):
    """Lane `k` is `k * stride` elements past `pointer`, and further by lane `k` of `offsets`."""

    pointer: str
    stride: int | str = 0
    offsets: str | None = None


def first_lanes(f: Function, count: int, active: int | str) -> Lanes:
    """`active` is a positive i64 that fits 32 bits."""
    if isinstance(active, int):
        bits = ", ".join(f"i1 {int(lane < active)}" for lane in range(count))
        return Lanes(count, f"<{bits}>")
    limit = splat(f, torch.int32, count, f.emit(f"trunc i64 {active} to i32"))
    return Lanes(
        count, f.emit(f"icmp slt <{count} x i32> {_numbers('i32', range(count))}, {limit}")
    )


def ramp(f: Function, count: int, stride: int | str) -> str:
    """0, stride, 2 * stride and so on, as i64."""
    if isinstance(stride, int):
        return _numbers("i64", [lane * stride for lane in range(count)])
    steps = splat(f, torch.int64, count, stride)
    return f.emit(f"mul <{count} x i64> {steps}, {_numbers('i64', range(count))}")


def pick(x: Register, lanes: range) -> Register:
    """Some lanes of a register."""
    f = x.function
    if len(lanes) == 1:
        return Register(f, x.dtype, 1, f.emit(f"extractelement {x.typed}, i64 {lanes[0]}"))
    order = f"<{len(lanes)} x i32> {_numbers('i32', lanes)}"
    name = f.emit(f"shufflevector {x.typed}, {x.type} poison, {order}")
    return Register(f, x.dtype, len(lanes), name)


def shuffled(first: Register, second: Register, lanes: list[int]) -> Register:
    """Lanes of two vectors, numbered through both."""
    f, order = first.function, f"<{len(lanes)} x i32> {_numbers('i32', lanes)}"
    name = f.emit(f"shufflevector {first.typed}, {second.typed}, {order}")
    return Register(f, first.dtype, len(lanes), name)


def load(f: Function, dtype: torch.dtype, lanes: Lanes, spot: Spot) -> Register:
    count, type_, align = lanes.width, memory_type(dtype, lanes.width), dtype.itemsize
    is_adjacent = count == 1 or (spot.stride == 1 and spot.offsets is None)
    if lanes.mask is not None:
        kind, where = _masked(f, dtype, count, spot, "load" if is_adjacent else "gather")
        rest = [("i32", str(align)), (f"<{count} x i1>", lanes.mask), (type_, "zeroinitializer")]
        value = f.call(type_, kind, [where, *rest])
    elif is_adjacent:
        value = f.emit(f"load {type_}, ptr {spot.pointer}, align {align}")
    elif spot.stride == -1 and spot.offsets is None:
        lowest = f.emit(f"getelementptr {memory_type(dtype)}, ptr {spot.pointer}, i64 {1 - count}")
        return pick(load(f, dtype, lanes, Spot(lowest, 1)), range(count)[::-1])
    else:
        value, element = "poison", memory_type(dtype)
        for lane in range(count):
            item = f.emit(
                f"load {element}, ptr {_lane(f, dtype, count, spot, lane)}, align {align}"
            )
            value = f.emit(f"insertelement {type_} {value}, {element} {item}, i64 {lane}")
    return Register(f, dtype, count, from_memory(f, dtype, count, value))


def store(x: Register, lanes: Lanes, spot: Spot) -> None:
    f, dtype, count = x.function, x.dtype, lanes.width
    type_, align = memory_type(dtype, count), dtype.itemsize
    value = to_memory(f, dtype, count, x.name)
    is_adjacent = count == 1 or spot.stride == 1
    if lanes.mask is not None:
        kind, where = _masked(f, dtype, count, spot, "store" if is_adjacent else "scatter")
        rest = [("i32", str(align)), (f"<{count} x i1>", lanes.mask)]
        f.call("void", kind, [(type_, value), where, *rest])
    elif is_adjacent:
        f.do(f"store {type_} {value}, ptr {spot.pointer}, align {align}")
    else:
        for lane in range(count):
            item = f.emit(f"extractelement {type_} {value}, i64 {lane}")
            pointer = _lane(f, dtype, count, spot, lane)
            f.do(f"store {memory_type(dtype)} {item}, ptr {pointer}, align {align}")


def _masked(
    f: Function, dtype: torch.dtype, count: int, spot: Spot, kind: str
) -> tuple[str, tuple[str, str]]:
    """The name of a masked intrinsic, and its argument that says where."""
    suffix = Register(f, torch.uint8 if dtype == torch.bool else dtype, count, "").suffix
    if kind in ("load", "store"):
        return f"llvm.masked.{kind}.{suffix}.p0", ("ptr", spot.pointer)
    wide, offsets = vector_type("i64", count), ramp(f, count, spot.stride)
    if spot.offsets is not None:
        offsets = f.emit(f"add {wide} {spot.offsets}, {offsets}")
    pointers = f.emit(f"getelementptr {memory_type(dtype)}, ptr {spot.pointer}, {wide} {offsets}")
    return f"llvm.masked.{kind}.{suffix}.v{count}p0", (vector_type("ptr", count), pointers)


def _lane(f: Function, dtype: torch.dtype, count: int, spot: Spot, lane: int) -> str:
    stride = spot.stride
    offset = lane * stride if isinstance(stride, int) else f.emit(f"mul i64 {stride}, {lane}")
    if spot.offsets is not None:
        further = f.emit(f"extractelement <{count} x i64> {spot.offsets}, i64 {lane}")
        offset = f.emit(f"add i64 {further}, {offset}")
    return f.emit(f"getelementptr {memory_type(dtype)}, ptr {spot.pointer}, i64 {offset}")


def _numbers(type_: str, numbers: range | list[int]) -> str:
    return "<" + ", ".join(f"{type_} {number}" for number in numbers) + ">"
