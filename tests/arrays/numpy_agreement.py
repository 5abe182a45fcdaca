"""Runs a function plainly and jitted on equal arguments, and compares all that can be seen."""

import warnings

import numpy as np
import torch

import emberjit


def flattened(value):
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in flattened(item)]
    return [value]


def observe(function, args):
    """The results followed by the arguments, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*args)
        except (ArithmeticError, TypeError, ValueError, IndexError) as error:
            result = repr(error)
    return flattened([result, args]), [(str(w.message), w.filename, w.lineno) for w in caught]


def layout(a):
    strides = [stride for size, stride in zip(a.shape, a.strides) if size > 1 and a.size]
    return a.dtype, a.shape, strides, a.flags.writeable, a.flags.owndata


def relations(leaves):
    """Which arrays and tensors are one object, view each other, or share memory."""
    held = [leaf for leaf in leaves if isinstance(leaf, np.ndarray | torch.Tensor)]
    arrays = [np.asarray(leaf) for leaf in held]
    return [
        (one is other, getattr(one, "base", None) is other, np.shares_memory(a, b))
        for one, a in zip(held, arrays)
        for other, b in zip(held, arrays)
    ]


def assert_same(expected, actual, exact):
    assert type(expected) is type(actual)
    if isinstance(expected, torch.Tensor):
        assert expected._version == actual._version
        expected, actual = expected.numpy(), actual.numpy()
    if not isinstance(expected, np.ndarray | np.generic | float):
        assert expected == actual
        return
    expected, actual = np.asarray(expected), np.asarray(actual)
    assert layout(expected) == layout(actual)
    if expected.dtype.kind == "f" and not exact:
        tolerance = 100 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


def agree(function, make, *, calls=4, exact=False):
    """`make(rng, call)` gives the arguments. Returns the statistics; the last call is a replay."""
    compiled = emberjit.jit(function, strict=True)
    for call in range(calls):
        replayed = emberjit.stats(compiled).replayed
        expected, expected_warnings = observe(function, make(np.random.default_rng(call), call))
        actual, actual_warnings = observe(compiled, make(np.random.default_rng(call), call))
        assert len(expected) == len(actual), (expected[0], actual[0])
        for one, other in zip(expected, actual):
            assert_same(one, other, exact)
        assert relations(expected) == relations(actual)
        assert expected_warnings == actual_warnings
    stats = emberjit.stats(compiled)
    assert stats.replayed > replayed or calls < 2, "the last call was not a replay"
    return stats


def fuses(function, make, **options):
    stats = agree(function, make, **options)
    assert stats.cuts == 0, "it was cut"
    assert stats.kernels, "no kernel ran"
    return stats


def normal(*shapes, dtype=np.float64):
    return lambda rng, call: [rng.normal(size=shape).astype(dtype) for shape in shapes]
