"""Runs single operations of the CPU back end over tensors, at a chosen target and lane count."""

import ctypes

import pytest
import torch
from targets import runnable_targets

from emberjit.backends.cpu import arithmetic
from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.loader import compile_object, load
from emberjit.backends.cpu.target import Target, host_target
from emberjit.ir.terms import COMPARISONS

ARITIES = {
    **dict.fromkeys(["neg", "abs", "not", "sqrt", "floor", "ceil", "trunc", "round"], 1),
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"], 1),
    "fma": 3,
    "where": 3,
}

SHAPES = [(target, target.vector_bytes // 4) for target in runnable_targets()]
SHAPES.append((host_target(), 1))
if host_target().is_x86:
    # Without SSE4.1, rounding is a call into the C library.
    SHAPES.append((Target(host_target().triple, "x86-64", "+sse2", 16), 2))

every_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda s: f"{s[0]}x{s[1]}")


def define(module, lanes, operation, dtype):
    """Add `void(i64 count, ptr result, ptr operand...)`. An operation that is a dtype is a cast."""
    if isinstance(operation, torch.dtype):
        sources, result = [dtype], operation
    else:
        sources = [dtype] * ARITIES.get(operation, 2)
        result = torch.bool if operation in COMPARISONS else dtype
        if operation == "where":
            sources[0] = torch.bool
    pointers = [("ptr", f"%operand{i}") for i in range(len(sources))]
    f = module.function(
        f"{operation}.{dtype}", "void", [("i64", "%count"), ("ptr", "%result"), *pointers]
    )
    with f.loop(0, "%count", lanes) as loop:

        def place(pointer, dtype):
            element = arithmetic.memory_type(dtype)
            return f.emit(f"getelementptr {element}, ptr {pointer}, i64 {loop.index}")

        values = []
        for (_, pointer), source in zip(pointers, sources):
            stored = arithmetic.memory_type(source, lanes)
            value = f.emit(f"load {stored}, ptr {place(pointer, source)}, align 1")
            values.append(arithmetic.from_memory(f, source, lanes, value))
        if isinstance(operation, torch.dtype):
            value = arithmetic.cast(f, dtype, result, lanes, values[0])
        else:
            value = arithmetic.apply(f, operation, dtype, lanes, values)
        value = arithmetic.to_memory(f, result, lanes, value)
        stored = arithmetic.memory_type(result, lanes)
        f.do(f"store {stored} {value}, ptr {place('%result', result)}, align 1")
    return f.name, result


def run(shape, operation, *operands):
    target, lanes = shape
    module = Module(target)
    name, dtype = define(module, lanes, operation, operands[-1].dtype)
    library = load(compile_object(module.text(), target))
    count = len(operands[0])
    padded = [torch.cat([x, x.new_ones(lanes)]) for x in operands]
    result = torch.empty(count + lanes, dtype=dtype)
    pointers = [x.data_ptr() for x in (result, *padded)]
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(pointers))
    signature(library.address(name))(count, *pointers)
    return result[:count]


def assert_identical(found, expected, label="", signed_zeros=True):
    assert found.dtype == expected.dtype, label
    same = found == expected
    if found.is_floating_point():
        if signed_zeros:
            same &= found.signbit() == expected.signbit()
        same |= found.isnan() & expected.isnan()
    assert same.all(), (label, (~same).nonzero()[:5, 0], found[~same][:5], expected[~same][:5])
