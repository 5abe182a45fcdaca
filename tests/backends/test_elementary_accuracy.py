import math
from math import inf, nan

import mpmath
import pytest
import torch
from lanewise import SHAPES, assert_identical, every_shape, run

ULP_BOUNDS = {
    "exp": 1.5,
    "expm1": 2.5,
    "log": 1.5,
    "log1p": 2,
    "tanh": 3,
    "erf": 2.5,
    "sin": 2.5,
    "cos": 2.5,
}
FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def arguments(dtype, count):
    """Every magnitude from denormal to huge, the ranges in daily use, and the delicate points."""
    generator = torch.Generator().manual_seed(0)
    info = torch.finfo(dtype)

    def uniform(low, high):
        return torch.rand(count, generator=generator, dtype=torch.float64) * (high - low) + low

    overflow, underflow = math.log(info.max), math.log(info.tiny * info.eps)
    parts = [
        uniform(underflow, overflow).exp(),
        uniform(-25, 22).exp(),
        uniform(0, 1),
        uniform(0, 7),
        uniform(0, -underflow + 2),
        uniform(overflow - 0.5, overflow + 0.5),
        1 + uniform(-1, 1) * uniform(-30, 0).exp(),
        uniform(0, 21).exp().round() * (math.pi / 2),
    ]
    return torch.cat([*parts, *(-part for part in parts)]).to(dtype)


def spacing(values):
    info = torch.finfo(values.dtype)
    exponent = torch.frexp(values.double().abs().clamp(info.tiny, info.max)).exponent
    return torch.exp2((exponent - 1).double()) * info.eps


def reference(name, x):
    """The exact result as a sum of two float64 tensors."""
    high = getattr(torch, name)(x.double())
    low = torch.zeros_like(high)
    if x.dtype == torch.float64:
        with mpmath.workprec(120):
            for i in high.isfinite().nonzero()[:, 0].tolist():
                # Far below zero these two have reached their limits, and mpmath would be slow.
                argument = max(x[i].item(), -800) if name in ("exp", "expm1") else x[i].item()
                low[i] = float(getattr(mpmath, name)(argument) - high[i].item())
    return high, low


def worst_error(found, high, low=0):
    expected = high.to(found.dtype)
    finite = expected.isfinite()
    assert_identical(found[~finite], expected[~finite])
    return ((found.double() - high - low).abs() / spacing(expected))[finite].max().item()


@FLOATS
@pytest.mark.parametrize("name", ULP_BOUNDS)
def test_error_in_ulp(name, dtype):
    x = arguments(dtype, 20_000 if dtype == torch.float32 else 200)
    exact = reference(name, x)
    for shape in SHAPES:
        assert worst_error(run(shape, name, x), *exact) <= ULP_BOUNDS[name], shape


@FLOATS
@every_shape
def test_special_values_are_eagers(shape, dtype):
    info = torch.finfo(dtype)
    x = torch.tensor([0.0, inf, nan, info.max, info.tiny, info.tiny / 8, 1, 1e4], dtype=dtype)
    x = torch.cat([x, -x])
    for name in ULP_BOUNDS:
        found, expected = run(shape, name, x), getattr(torch, name)(x)
        special = ~expected.isfinite() | (expected == 0) | (expected.abs() == 1)
        assert_identical(found[special], expected[special], name)
        torch.testing.assert_close(found, expected, rtol=4 * info.eps, atol=0, equal_nan=True)


@FLOATS
@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_stay_within_one(name, dtype):
    assert run(SHAPES[0], name, torch.linspace(-25, 25, 200_001, dtype=dtype)).abs().max() <= 1


@pytest.mark.parametrize("name", ULP_BOUNDS)
def test_scalar_tail_gives_the_bits_of_the_vector_body(name):
    x = arguments(torch.float32, 500)
    x = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]
    target, lanes = SHAPES[0]
    assert_identical(run((target, lanes), name, x), run((target, 1), name, x))


@FLOATS
@every_shape
def test_pow_and_atan2(shape, dtype):
    values = torch.tensor([0, 0.5, 1, 2, 3, 2.5, 1e-40, 16777215, 1e30, inf, nan], dtype=dtype)
    values = torch.cat([values, -values])
    noise = torch.randn(2000, 2, generator=torch.Generator().manual_seed(0), dtype=dtype) * 12
    a, b = torch.cat([torch.cartesian_prod(values, values), noise]).t().contiguous()
    for name in "pow", "atan2":
        found, exact = run(shape, name, a, b), getattr(torch, name)(a.double(), b.double())
        assert worst_error(found, exact) <= 2
        assert_identical(found[exact == 0], exact[exact == 0].to(dtype), name)


def test_whole_powers_are_exact():
    a, b = torch.cartesian_prod(torch.arange(-10.0, 11), torch.arange(8.0)).t().contiguous()
    assert_identical(run(SHAPES[0], "pow", a, b), (a.long() ** b.long()).float())


def test_whole_powers_are_exact_in_float64():
    pairs = [(a, b) for a in range(-60, 61) for b in range(54) if abs(a) ** b < 2**53]
    pairs += [(2, b) for b in range(-1074, 1024)] + [(a * a, 0.5) for a in range(999)]
    a, b = torch.tensor(pairs, dtype=torch.float64).t().contiguous()
    expected = torch.tensor([float(x**y) for x, y in pairs], dtype=torch.float64)
    assert_identical(run(SHAPES[0], "pow", a, b), expected)


def test_float64_powers_keep_their_digits_up_to_overflow():
    generator = torch.Generator().manual_seed(0)
    u, v = torch.rand(2, 900, generator=generator, dtype=torch.float64) * 2 - 1
    a = torch.cat([(u[:300] * 740).clamp(max=709).exp(), 1 + u[300:600] / 2, 1 + u[600:] * 1e-9])
    b = v * 750 / a.log()
    with mpmath.workprec(120):
        exact = [mpmath.power(x, y) for x, y in zip(a.tolist(), b.tolist())]
        high = torch.tensor([float(x) for x in exact], dtype=torch.float64)
        low = high.new_tensor([float(x - y) for x, y in zip(exact, high.tolist())])
    for shape in SHAPES:
        assert worst_error(run(shape, "pow", a, b), high, low) <= 1.1, shape


@FLOATS
@every_shape
def test_fmod_and_atan2_at_every_magnitude(shape, dtype):
    a, generator = arguments(dtype, 500), torch.Generator().manual_seed(1)
    wholes = torch.randint(1, 1 << 25, a.shape, generator=generator) >> torch.arange(len(a)) % 25
    b = torch.cat([a[torch.randperm(len(a), generator=generator)], a / wholes])
    a, b = (x[b.isfinite() & (b != 0) & a.isfinite().repeat(2)] for x in (a.repeat(2), b))
    pairs = list(zip(a.tolist(), b.tolist()))
    assert_identical(run(shape, "rem", a, b), a.new_tensor([math.fmod(*pair) for pair in pairs]))
    angles = torch.tensor([math.atan2(*pair) for pair in pairs], dtype=torch.float64)
    assert worst_error(run(shape, "atan2", a, b), angles) <= 2.5
