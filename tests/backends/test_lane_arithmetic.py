import ctypes
import operator
from math import inf, nan

import pytest
import torch
from lanewise import ARITIES, SHAPES, assert_identical, define, every_shape, run
from targets import FOREIGN_TARGETS

from emberjit.backends.cpu import arithmetic
from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.loader import assembly, compile_object, load
from emberjit.backends.cpu.registers import ELEMENTS, HALVES
from emberjit.backends.cpu.target import host_target
from emberjit.ir import terms

OPERATIONS = terms.ARITHMETIC + terms.BITWISE + terms.COMPARISONS + terms.EXACT + terms.APPROXIMATE
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float32, torch.float64]


def exactly(function):
    """Python's unbounded integers as the reference, where eager itself may trap."""

    def apply(a, b):
        results = [function(x, y) for x, y in zip(a.tolist(), b.tolist())]
        return torch.tensor([(r + 2**63) % 2**64 - 2**63 for r in results]).to(a.dtype)

    return apply


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


COMMON = {
    **{name: getattr(torch, name) for name in ("add", "mul", "maximum", "minimum")},
    **{name: getattr(torch, name) for name in terms.COMPARISONS},
    "where": torch.where,
}
BITS = {name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")}
NUMBERS = {
    name: getattr(torch, name) for name in ("sub", "neg", "abs", "floor", "ceil", "trunc", "round")
}
ON_INTEGERS = {
    "quot": exactly(quotient),
    "rem": exactly(lambda a, b: a - quotient(a, b) * b),
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "pow": torch.pow,
    "fma": lambda a, b, c: a * b + c,
}
ON_FLOATS = {
    "div": torch.div,
    "quot": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "copysign": torch.copysign,
}


def samples(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        values = [0.0, 0.5, 1, 1.5, 2.5, 0.49999997, 7.3, 300.7, 1e-40, 2.0**23 + 1, 3e38, inf, nan]
        return torch.tensor(values + [-v for v in values], dtype=torch.float64).to(dtype)
    info = torch.iinfo(dtype)
    values = [info.min, info.max, info.max // 2 + 1, -9, -2, -1, 0, 1, 2, 3, 100]
    return torch.tensor([*values, info.bits - 1, info.bits, 2**24 + 1, 2**53 + 1]).to(dtype)


def combinations(operation, dtype):
    columns = [samples(dtype)] * ARITIES.get(operation, 2)
    grids = [grid.flatten() for grid in torch.meshgrid(*columns, indexing="ij")]
    if operation == "where":
        grids[0] = grids[0].bool()
    if operation in ("quot", "rem") and not dtype.is_floating_point:
        grids = [grid[grids[1] != 0] for grid in grids]
    return grids


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, *FLOATS], ids=str)
@pytest.mark.parametrize("shape", [SHAPES[0], *SHAPES[-2:]], ids=lambda s: f"{s[0]}x{s[1]}")
def test_exact_operations_match_eager(shape, dtype):
    if dtype == torch.bool:
        references = COMMON | BITS
    else:
        references = COMMON | NUMBERS | (ON_FLOATS if dtype in FLOATS else BITS | ON_INTEGERS)
    for operation, reference in references.items():
        operands = combinations(operation, dtype)
        # Eager's own vector body and scalar tail disagree on the larger of 0.0 and -0.0.
        signed = operation not in ("maximum", "minimum")
        assert_identical(run(shape, operation, *operands), reference(*operands), operation, signed)


@every_shape
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_sqrt_rem_and_fma(shape, dtype):
    x = samples(dtype)
    torch.testing.assert_close(run(shape, "sqrt", x), x.sqrt(), equal_nan=True)
    a, b = combinations("rem", dtype)
    assert_identical(run(shape, "rem", a, b), torch.fmod(a.double(), b.double()).to(dtype))
    eps = torch.finfo(dtype).eps
    a, b, c = torch.tensor([[1 + eps], [1 - eps], [-1]], dtype=dtype)
    assert run(shape, "fma", a, b, c).item() == (-eps * eps if shape[0].has_fma else 0)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_division_by_zero_leaves_other_lanes_right(dtype):
    a, b = torch.tensor([[7, 7, 9, 9], [0, 2, 0, 4]], dtype=dtype)
    assert run(SHAPES[0], "quot", a, b)[1::2].tolist() == [3, 2]
    assert run(SHAPES[0], "rem", a, b)[1::2].tolist() == [1, 1]


@every_shape
def test_casts_match_eager(shape):
    for source in ELEMENTS:
        x = samples(source)
        for dtype in ELEMENTS:
            assert_identical(run(shape, dtype, x), x.to(dtype), (source, dtype))


@every_shape
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_precision_value_and_tie(shape, dtype):
    every = torch.arange(2**16).to(torch.int16).view(dtype)
    assert_identical(run(shape, torch.float32, every), every.float())
    ties = ((every[:-1].double() + every[1:].double()) / 2).float()
    ties = torch.cat([ties, torch.tensor([65520.0, -65520.0])])
    neighbours = [ties.nextafter(torch.tensor(side)) for side in (inf, -inf)]
    x = torch.cat([every.float(), ties, *neighbours])
    assert_identical(run(shape, dtype, x), x.to(dtype))


@pytest.mark.parametrize("dtype", ELEMENTS, ids=str)
def test_constants_convert_like_tensors(dtype):
    values = [True, -1, 300, 2**62 + 2**38 + 1, 2.75]
    if dtype.is_floating_point:
        values += [0.1, -0.0, 1e-7, 1e-40, 65520.0, 1e39, -1e300, -inf, nan]
    module = Module(host_target())
    f = module.function("fill", "void", [("ptr", "%result")])
    stored = arithmetic.memory_type(dtype, 4)
    for i, value in enumerate(values):
        register = arithmetic.to_memory(f, dtype, 4, arithmetic.constant(value, dtype, 4))
        place = f.emit(f"getelementptr {stored}, ptr %result, i64 {i}")
        f.do(f"store {stored} {register}, ptr {place}, align 1")
    library = load(compile_object(module.text(), host_target()))
    found = torch.empty(len(values), 4, dtype=dtype)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("fill"))(found.data_ptr())
    wide = [torch.tensor([v], dtype=torch.float64 if type(v) is float else None) for v in values]
    assert_identical(found[:, 3], torch.cat([x.to(dtype) for x in wide]))


def test_an_operation_on_the_wrong_dtype_is_refused():
    with pytest.raises(ValueError, match=r"exp is not defined on torch\.int32"):
        define(Module(host_target()), 4, "exp", torch.int32)


@pytest.mark.parametrize("target", FOREIGN_TARGETS, ids=str)
def test_everything_compiles_for_foreign_targets_without_compiler_helpers(target):
    module = Module(target)
    lanes = target.vector_bytes // 4
    for operation in OPERATIONS:
        dtypes = [
            d for d in (torch.uint8, torch.int64, *FLOATS) if arithmetic.supports(operation, d)
        ]
        assert dtypes, operation
        for dtype in dtypes:
            define(module, lanes, operation, dtype)
    for source in torch.int64, torch.float64, *HALVES:
        for dtype in ELEMENTS:
            define(module, lanes, dtype, source)
    code = compile_object(module.text(), target)
    assert b"exp.torch.float32" in code
    assert not any(helper in code for helper in (b"__trunc", b"__extend", b"__gnu_", b"__fix"))


def test_avx512_uses_its_whole_registers():
    (target,) = (target for target in FOREIGN_TARGETS if target.vector_bytes == 64)
    module = Module(target)
    define(module, 16, "exp", torch.float32)
    text = assembly(module.text(), target)
    assert "zmm" in text and "ymm" not in text
