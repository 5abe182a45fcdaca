"""Every operation and cast as CUDA C: against eager on the shim, and through the real NVRTC."""

import functools
import math

import hosted
import pytest
import test_lane_arithmetic as lanes
import torch
from lanewise import ARITIES, assert_identical

from emberjit.backends.cuda import arithmetic, nvrtc
from emberjit.backends.cuda.kernels import module_source
from emberjit.ir import terms
from emberjit.ir.loops import Argument, Instruction, Kernel, Literal, Pass, Position

CLOSE = {name: getattr(torch, name) for name in (*terms.APPROXIMATE, "sqrt")}
CLOSE |= {"rem": lambda a, b: a.double().fmod(b.double()).to(a.dtype), "fma": torch.addcmul}
COMPUTED = [torch.bool, *lanes.INTEGERS, *lanes.FLOATS]
CONSTANTS = [
    True,
    -1,
    300,
    2**53 + 2**29 + 1,
    -(2**63),
    0.1,
    -0.0,
    65520.0,
    1e39,
    -math.inf,
    math.nan,
]


def references(dtype):
    if dtype == torch.bool:
        return lanes.COMMON | lanes.BITS
    own = lanes.ON_FLOATS | CLOSE if dtype.is_floating_point else lanes.BITS | lanes.ON_INTEGERS
    return lanes.COMMON | lanes.NUMBERS | own


def kernel_of(sources, results, length):
    """It loads each of the `sources`, and stores each of the `results`."""
    places = [Position(Argument(slot), (1,), 0) for slot in range(len(sources) + len(results))]
    loads = [Instruction("load", dtype, (), place) for dtype, place in zip(sources, places)]
    stores = [
        Instruction("store", result.dtype, (number,), places[number])
        for number, result in enumerate(results, start=len(sources))
    ]
    return Kernel((length,), (Pass((), (*loads, *results, *stores)),), True, False)


def evaluate(kernel, *sources):
    steps = kernel.passes[0].instructions
    results = [torch.empty(kernel.rows, dtype=s.dtype) for s in steps if s.operation == "store"]
    hosted.run(kernel, *((tensor, 0) for tensor in (*sources, *results)))
    return results


def operands_of(dtype):
    """Every pair of samples, with a third operand and a condition."""
    a, b = (grid.flatten() for grid in torch.meshgrid(*[lanes.samples(dtype)] * 2, indexing="ij"))
    return a, b, b.roll(7), torch.arange(len(a)) % 3 == 0


@functools.cache
def operations_kernel(dtype):
    results = [
        Instruction(
            name,
            torch.bool if name in terms.COMPARISONS else dtype,
            (3, 0, 1) if name == "where" else tuple(range(ARITIES.get(name, 2))),
        )
        for name in references(dtype)
    ]
    return kernel_of([dtype] * 3 + [torch.bool], results, len(operands_of(dtype)[0]))


def numbers_of(dtype):
    if dtype.itemsize == 2 and dtype.is_floating_point:
        return torch.arange(0, 1 << 16, 37).to(torch.int16).view(dtype)
    ties = [
        1 + 2**-8,
        1 + 3 * 2**-8,
        1 + 2**-11,
        1 + 3 * 2**-11,
        65519.9,
        65520,
        2**-25,
        3 * 2**-25,
    ]
    more = torch.tensor(ties, dtype=torch.float64).to(dtype)
    return torch.cat([lanes.samples(dtype), more])


@functools.cache
def casts_kernel(dtype):
    results = [Instruction("cast", other, (0,)) for other in arithmetic.TYPES]
    results += [Instruction("constant", dtype, (), Literal(repr(value))) for value in CONSTANTS]
    return kernel_of([dtype], results, len(numbers_of(dtype)))


@pytest.fixture(scope="module")
def kernels():
    everything = [*map(operations_kernel, COMPUTED), *map(casts_kernel, arithmetic.TYPES)]
    hosted.Backend().prepare(everything)
    return everything


@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_operations_match_eager(kernels, dtype):
    a, b, c, condition = operands_of(dtype)
    results = evaluate(operations_kernel(dtype), a, b, c, condition)
    for (name, reference), actual in zip(references(dtype).items(), results, strict=True):
        given = (condition, a, b) if name == "where" else (a, b, c)[: ARITIES.get(name, 2)]
        if name in ("quot", "rem") and not dtype.is_floating_point:
            actual, given = actual[b != 0], [operand[b != 0] for operand in given]
        if dtype.is_floating_point and name in CLOSE:
            expected = reference(c, a, b) if name == "fma" else reference(*given)
            torch.testing.assert_close(actual, expected, equal_nan=True, msg=name)
        else:
            assert_identical(actual, reference(*given), name, name not in ("maximum", "minimum"))


@pytest.mark.parametrize("dtype", arithmetic.TYPES, ids=str)
def test_casts_and_constants_match_eager(kernels, dtype):
    x = numbers_of(dtype)
    results = evaluate(casts_kernel(dtype), x)
    for other, actual in zip(arithmetic.TYPES, results):
        # What a float out of range becomes is the processor's own affair.
        is_defined = other.is_floating_point or other == torch.bool or not x.is_floating_point()
        kept = slice(None) if is_defined else x.double().abs() < 127
        assert_identical(actual[kept], x.to(other)[kept], f"to {other}")
    for value, actual in zip(CONSTANTS, results[len(arithmetic.TYPES) :], strict=True):
        if dtype.is_floating_point or not isinstance(value, float):
            exact = torch.tensor([value], dtype=torch.float64 if type(value) is float else None)
            assert_identical(actual[:1], exact.to(dtype), repr(value))


def test_every_operation_is_covered_and_others_are_refused():
    assert {name for dtype in COMPUTED for name in references(dtype)} == set(lanes.OPERATIONS)
    with pytest.raises(ValueError, match=r"exp is not defined on torch\.int32"):
        arithmetic.apply("exp", torch.int32, ["x"])


@pytest.mark.skipif(bool(nvrtc.unavailable()), reason="NVRTC is not installed")
def test_nvrtc_takes_all_of_it(kernels):
    code, _ = nvrtc.run(module_source(kernels), [*nvrtc.OPTIONS, "--gpu-architecture=sm_80"])
    assert code.startswith(b"\x7fELF")
