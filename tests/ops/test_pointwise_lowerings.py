"""Lowered elementwise operations keep eager's arithmetic on hard values."""

import itertools
import operator
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from ops.auditing import audit, check, check_lowered, duplicate
from ops.tracing import Varying, trace

FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
INTEGERS = torch.uint8, torch.int8, torch.int32, torch.int64
SPECIAL = [nan, inf, -inf, 0.0, -0.0, 1.0, -2.5, 3e38, 1e-40, 0.1, 7.0, -6.0]


def hard(dtype):
    """Sixteen values, so that all pairs of them fill eager's vector loops exactly."""
    if dtype.is_floating_point:
        return torch.tensor([*SPECIAL, *(torch.randn(4) * 9).tolist()]).to(dtype)
    if dtype is torch.bool:
        return torch.arange(16) % 2 == 0
    info = torch.iinfo(dtype)
    small = [1, 2, 3, 7, 8, 31, 32, 40, 100, -2, -7, -9, -100]
    return torch.tensor([info.min + 1, info.max, info.max // 2 + 1, *small]).to(dtype)


def pairs(left, right):
    return hard(left).repeat_interleave(16), hard(right).repeat(16)


def accepts(function, *args):
    try:
        function(*(a.value if isinstance(a, Varying) else duplicate(a) for a in args))
    except (RuntimeError, TypeError):
        return False
    return True


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


BINARY = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv")},
    **{name: getattr(operator, name) for name in ("mod", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(operator, name) for name in ("and_", "or_", "xor", "lshift", "rshift")},
    **{name: getattr(operator, name) for name in ("iadd", "isub", "imul", "itruediv", "imod")},
    **{name: getattr(torch, name) for name in ("fmod", "logical_and", "logical_xor", "rsub")},
    "mul_function": torch.mul,
    "div_function": torch.div,
    "truncated": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "where": lambda a, b: torch.where(torch.arange(256) % 3 == 0, a, b),
}
DTYPE_PAIRS = [(dtype, dtype) for dtype in (*FLOATS, *INTEGERS, torch.bool)] + [
    (torch.uint8, torch.int8),
    (torch.int64, torch.float16),
    (torch.float16, torch.bfloat16),
    (torch.float32, torch.float64),
    (torch.int32, torch.bool),
]


NUMBER_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.uint8, torch.bool


def is_undefined(name, dtype):
    """Eager's vector and scalar loops disagree on remainders whose quotient overflows."""
    return dtype.is_floating_point and name in ("mod", "imod", "fmod", "floordiv")


def tamed(x):
    return torch.where((x.abs() > 1e4) & x.isfinite() | (x.abs() < 1e-30) & (x != 0), 3, x)


@pytest.mark.parametrize("name", BINARY)
def test_two_tensors(name):
    for left, right in DTYPE_PAIRS:
        a, b = pairs(left, right)
        if is_undefined(name, right):
            a, b = tamed(a), tamed(b)
        if accepts(BINARY[name], a, b):
            check(BINARY[name], a, b, exact=True)


@pytest.mark.parametrize("name", BINARY)
def test_tensor_and_number(name):
    numbers = [0.1, -3, True, -0.0, Varying(1e-3), Varying(-7), 16777217]
    numbers += [torch.tensor(300.7, dtype=torch.float64), torch.tensor([2049]), torch.tensor(259)]
    for dtype, number in itertools.product(NUMBER_DTYPES, numbers):
        x = hard(dtype).repeat(16)
        x = tamed(x) if is_undefined(name, dtype) else x
        for args in (x, number), (number, x):
            if accepts(BINARY[name], *args):
                traced = trace(BINARY[name], *map(duplicate, args))
                assert audit(traced, *map(duplicate, args), exact=True)


EXACT = {
    **{name: getattr(torch, name) for name in ("neg", "abs", "sign", "floor", "ceil", "trunc")},
    **{name: getattr(torch, name) for name in ("round", "frac", "reciprocal", "square", "relu")},
    **{name: getattr(torch, name) for name in ("isnan", "isinf", "isfinite", "signbit")},
    **{name: getattr(torch, name) for name in ("nan_to_num", "logical_not", "bitwise_not")},
    **{f"power {n}": lambda x, n=n: x**n for n in (0, 1, 2, -1)},
    **{name: getattr(F, name) for name in ("relu6", "leaky_relu", "hardtanh")},
    "clamp": lambda x: (x.clamp(0, 1), x.clamp(max=0), x.clamp(min=0.1), x.clamp(3, 2)),
    "masked_fill": lambda x: x.masked_fill(x > 0, 2.5),
    "casts": lambda x: (x.half(), x.bfloat16(), x.double(), x.bool()),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_functions(name):
    for dtype in (*FLOATS, *INTEGERS, torch.bool):
        if accepts(EXACT[name], x := hard(dtype).repeat(8)):
            check(EXACT[name], x, exact=True)


APPROXIMATE = {
    **{name: getattr(torch, name) for name in ("exp", "expm1", "exp2", "log", "log2", "log10")},
    **{name: getattr(torch, name) for name in ("log1p", "sqrt", "rsqrt", "sin", "cos", "tan")},
    **{name: getattr(torch, name) for name in ("asin", "acos", "atan", "tanh", "atanh", "erf")},
    **{name: getattr(F, name) for name in ("silu", "mish", "softplus", "logsigmoid", "elu")},
    **{name: getattr(F, name) for name in ("selu", "celu", "hardsigmoid", "sigmoid")},
    **{f"power {n}": lambda x, n=n: x**n for n in (3, -2, 0.5, -0.5, 1.5, 5)},
    "gelu": lambda x: F.gelu(x.clamp(-1e4, 1e4)),
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "hardswish": F.hardswish,
    "base": lambda x: torch.pow(2, x),
}


@pytest.mark.parametrize("name", APPROXIMATE)
def test_approximate_functions(name):
    check_lowered(APPROXIMATE[name], hard(torch.float32).repeat(8))
    for dtype in torch.float64, torch.bfloat16, torch.float16, torch.int32:
        if accepts(APPROXIMATE[name], x := hard(dtype).repeat(8)):
            check(APPROXIMATE[name], x)


SCALED = {
    "add": lambda a, b, c, k: (a.add(b, alpha=k), a.sub(b, alpha=k), torch.rsub(a, b, alpha=k)),
    "addcmul": lambda a, b, c, k: (a.addcmul(b, c, value=k), a.addcmul(b, c)),
    "addcdiv": lambda a, b, c, k: (a.addcdiv(b, c, value=k), a.addcdiv(b, c)),
    "lerp": lambda a, b, c, k: (a.lerp(b, k), a.lerp(b, c)),
    "cube": lambda a, b, c, k: (a**3, a**-2) if a.dtype is not torch.float16 else a,
}


@pytest.mark.parametrize("name", SCALED)
def test_scaled_updates_round_as_eager_does(name):
    for dtype, scale in itertools.product(FLOATS, (0.3, Varying(-0.9))):
        check(SCALED[name], *torch.randn(3, 256).to(dtype), scale, exact=True)
    check_lowered(SCALED[name], *torch.randn(3, 256), 0.3)


def test_logarithms_are_exact_at_powers_of_their_base():
    check_lowered(torch.log2, 2.0 ** torch.arange(-60, 60), exact=True)
    check_lowered(torch.log10, 10.0 ** torch.arange(10), exact=True)


def test_integer_division_is_a_check():
    a, b = torch.arange(8), torch.arange(8) + 1
    traced = trace(operator.mod, a, b)
    assert traced.calls[0].fallible and traced.calls[0].lowering is not None
    assert not audit(traced, a, b - 1)
    assert not trace(lambda x: x % 3, a).calls[0].fallible
    assert not audit(trace(operator.mod, a, Varying(3)), a, Varying(0))


def test_a_number_that_would_overflow_is_turned_away():
    x = torch.ones(4, dtype=torch.float16)
    traced = trace(lambda x, value: x.masked_fill(x > 0, value), x, Varying(2.5))
    assert audit(traced, x, Varying(-inf))
    assert not audit(traced, x, Varying(1e9))


@pytest.mark.parametrize("name", BINARY)
def test_a_huge_operand_is_computed_or_turned_away(name):
    for dtype in torch.float16, torch.float32, torch.int8:
        x = torch.arange(1, 257).to(dtype)
        for order in 1, -1:
            if accepts(BINARY[name], *(x, 2.5)[::order]):
                traced = trace(BINARY[name], *(x.clone(), Varying(2.5))[::order])
                audit(traced, *(x.clone(), Varying(1e300))[::order])


def test_a_float_operand_needs_no_condition():
    traced = trace(lambda x, scale: x * scale - scale, torch.ones(4), Varying(0.5))
    assert traced.assumptions.conditions == []


def test_a_changing_exponent_is_fixed_only_where_eager_has_a_special_kernel():
    x = torch.rand(32)
    general, square = (trace(torch.pow, x, Varying(power)) for power in (1.5, 2.0))
    assert audit(general, x, Varying(2.5)) and not audit(general, x, Varying(2.0))
    assert not audit(square, x, Varying(2.5))
