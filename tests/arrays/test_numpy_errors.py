"""Floating-point errors are reported as NumPy reports them, once, from the user's line."""

import numpy as np
import pytest
from numpy_agreement import agree, fuses

import emberjit


def with_an_element(value, size=40):
    """Ordinary data, but for one element on calls 3, 4 and 6."""

    def make(rng, call):
        a = rng.random(size) + 1
        a[size // 2] = value if call in (3, 4, 6) else 1
        return (a,)

    return make


PROGRAMS = {
    "at the end": (lambda a: np.log(a) * 2 + 1, 0),
    "hidden by a divisor": (lambda a: 1 / (1 / a), 0),
    "hidden by a comparison": (lambda a: np.sqrt(a) > 1, -1),
    "hidden by where": (lambda a: np.where(a > 0, np.log(a), 0), -1),
    "hidden by exp": (lambda a: np.exp(-(a * a)), 1e200),
    "hidden by a slice": (lambda a: (1 / a)[:3] + 1, 0),
    "hidden by a minimum": (lambda a: (a * a).min(), 1e200),
    "never used": (lambda a: [1 / a, a * 2 + 1][1], 0),
    "in a sum": (lambda a: np.stack([a, a]).sum(), 1e308),
    "in a narrowing": (lambda a: (a + 1).astype(np.float32), 1e200),
    "in an integer cast": (lambda a: (a + 1).astype(np.int32), np.nan),
    "on scalars": (lambda a: 1 / (a * 2).min(), 0),
    "no error for a NaN": (lambda a: np.sqrt(a * 2 + 1).sum(), np.nan),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_error_warns_where_it_arises(name):
    function, value = PROGRAMS[name]
    stats = agree(function, with_an_element(value), calls=8)
    assert stats.kernels
    assert stats.recordings <= 4


def test_an_error_in_an_element_that_is_overwritten():
    def edit(a):
        b = 1 / a
        b[20] = 0
        return b + 1

    agree(edit, with_an_element(0), calls=8)


@pytest.mark.parametrize("size", [40, 40_000])
@pytest.mark.parametrize("action", ["warn", "raise"])
def test_writes_around_an_error_happen_once(size, action):
    def edit(a):
        a -= 5
        a /= a
        a += 1

    with np.errstate(invalid=action):
        agree(edit, with_an_element(5, size), calls=8)


def test_ignored_errors_stay_in_the_kernel():
    with np.errstate(all="ignore"):
        assert fuses(lambda a: np.log(a) / a, with_an_element(0), calls=8).recordings == 1


def test_the_error_state_may_change_between_calls():
    compiled, tiny = emberjit.jit(lambda a: a * a + 1), np.full(9, 1e-200)
    for _ in range(3):
        compiled(tiny)
    with np.errstate(under="raise"):
        for _ in range(3):
            compiled(np.ones(9))
        with pytest.raises(FloatingPointError, match="underflow encountered in multiply"):
            compiled(tiny)


def test_errstate_inside_the_function():
    def quiet(a):
        with np.errstate(divide="ignore"):
            inverse = 1 / a * 2
        return inverse, 2 / a

    agree(quiet, with_an_element(0), calls=8)


def test_a_number_that_outgrows_the_dtype():
    make = lambda rng, call: (np.arange(9, dtype=np.int8), 40 * call)  # noqa: E731
    agree(lambda a, n: (a + n) * 2, make, calls=7)
    agree(lambda a, n: (a < n) & (a > 2), make, calls=7)
