"""NumPy programs give NumPy's results, as kernels and with no cut."""

import numpy as np
import pytest
import torch
from numpy_agreement import agree, fuses, normal

import emberjit


def test_a_chain_of_ufuncs_is_one_kernel():
    def chain(a, b):
        a, b = map(np.radians, (a, b))
        return 2 * np.arcsin(np.sqrt(np.sin((a - b) / 2) ** 2 * np.cos(a) ** 2))

    assert fuses(chain, normal(1000, 1000)).kernels == 1


def test_reductions_give_arrays_and_scalars():
    def nearest(points, centres):
        squared = ((points[:, None, :] - centres[None]) ** 2).sum(-1)
        return squared.argmin(1), squared.min(1).sum(), squared.argmax(), (squared > 9).any(0)

    fuses(nearest, normal((50, 7), (6, 7)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_statistics(dtype):
    def standardise(a):
        z = (a - a.mean(axis=0)) / a.std(axis=0, ddof=1)
        return z, np.var(z), np.exp(z - z.max(1, keepdims=True)).prod(1), a / np.sum(a * a)

    fuses(standardise, normal((9, 6), dtype=dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [np.arcsin, np.arccos, np.arctan])
def test_inverse_functions_are_within_three_ulp(function, dtype):
    x = np.concatenate([np.linspace(-1, 1, 20_001), np.logspace(-30, 0, 500), [-0.0]])
    if function is np.arctan:
        x = np.concatenate([x, 1 / x[x != 0], [np.inf, -np.inf]])
    x = x.astype(dtype)
    compiled = emberjit.jit(lambda x: function(-x))
    for _ in range(3):
        actual = compiled(x)
    assert emberjit.stats(compiled).kernels == 1
    np.testing.assert_array_max_ulp(actual, function(-x.astype(np.longdouble)).astype(dtype), 3)
    assert np.array_equal(np.signbit(actual), np.signbit(function(-x)))


def test_a_stencil_updates_a_copy():
    def diffuse(u):
        u = u.copy()
        for _ in range(3):
            u[1:-1, 1:-1] += 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] - 2 * u[1:-1, 1:-1])
        return u

    fuses(diffuse, normal((12, 21)), exact=True)


def test_overlapping_updates_read_the_old_elements():
    def edit(a):
        a[1:] += a[:-1]
        a *= a[::-1]
        a[2:] = a[:-2]
        return np.add(a, 1, out=a)

    fuses(edit, normal(40), exact=True)


def test_assignment_converts_and_masks():
    def edit(a, counts):
        a[a < 0] = 0
        counts[::2] = a[:5] * 10
        counts[1] = 2.7
        counts[3::2] = a.argmax()
        return a[a.argmin()] + counts[0]

    fuses(edit, lambda rng, call: (rng.normal(size=10), np.zeros(10, np.int16)))


def test_promotion_follows_numpy():
    def mix(single, whole):
        weak = single * 0.1 + 1, whole * 0.5 + 1, whole * 3 + True
        return weak, single * np.float64(0.1) + 1, (whole + np.int64(1)) // 3, single / whole + 1

    make = lambda rng, call: (rng.random(20, np.float32), rng.integers(1, 99, 20, np.int8))  # noqa: E731
    fuses(mix, make, exact=True)


def test_results_keep_numpy_layouts_and_bases():
    def arrange(a):
        turned = a.transpose(1, 2, 0) * 2 + 1
        return turned, turned[1:, ::-1], a.T + 1, (a + 1).T.ravel(), a.reshape(-1), np.asarray(a)

    fuses(arrange, normal((3, 4, 5)))


def test_new_arrays_and_joins():
    def build(a):
        total = np.zeros(a.shape[1], dtype=a.dtype)
        total += a[0] * np.arange(a.shape[1])
        return np.stack([total, np.full_like(total, 2)], 1) * 2, np.concatenate([a, -a]).clip(0, 1)

    fuses(build, normal((3, 5)))


def test_changing_sizes_and_numbers_settle():
    def smooth(a, weight, start):
        inner = a[start:, 1:] * weight + a[start:, :-1]
        return inner.mean(1) / len(a), inner.reshape(-1)[::2] * a.size, a.T @ a

    def make(rng, call):
        return rng.normal(size=(8 + call, 5 + 2 * call)), 0.5 + call, call % 3 + 1

    assert fuses(smooth, make, calls=9).recordings <= 3


def test_metadata_does_not_cut():
    def describe(a):
        b = a.T * 2
        kinds = a.dtype, a.dtype.kind, b.dtype == np.float64, np.ndim(b), a.base is None
        return b.shape, b.strides, b.nbytes, len(b), a.flags.c_contiguous, b.flags["F"], kinds

    assert agree(describe, normal((3, 4))).cuts == 0


def test_scalars_reach_torch_without_a_cut():
    def scale(x, gain):
        flat = x.view(np.prod(x.shape)) / np.sqrt(2.0)
        return gain * flat + np.float32(1) - flat * np.sqrt(x.shape[1]), gain + 1, float(gain)

    make = lambda rng, call: (torch.arange(12.0 + 3 * call).view(3, -1), np.float32(call + 0.5))  # noqa: E731
    assert fuses(scale, make, calls=6).recordings <= 2


def test_arrays_and_tensors_share_memory():
    def edit(x, b):
        y = x * 2
        a, shared = y.numpy(), torch.from_numpy(b)
        before = y + 1
        a[::2] = 5
        y.add_(1)
        shared.mul_(y)
        b += a
        return before, y, a * 2, shared, shared.sin(), x.numpy()

    fuses(edit, lambda rng, call: (torch.tensor(rng.normal(size=9)), rng.normal(size=9)))


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[::-1], torch.from_numpy])
def test_arguments_that_come_to_overlap(view):
    def edit(a, b):
        before = b * 2 + 1
        a += 1
        return before, b * 2 + 1

    def make(rng, call):
        a = rng.normal(size=8)
        return a, view(a if call >= 3 else a.copy())

    agree(edit, make, calls=6)


def test_an_array_that_becomes_read_only_is_refused():
    def edit(a):
        a[:] = a * 2 + 1

    def make(rng, call):
        a = rng.normal(size=8)
        a.flags.writeable = call < 3
        return (a,)

    agree(edit, make, calls=6)


@pytest.mark.parametrize(
    "other",
    [np.ones(0), np.ones(4, ">f8"), np.ones(4, complex), np.ones(4, "q"), np.ma.ones(4)],
    ids=["empty", "swapped", "complex", "longlong", "masked"],
)
def test_other_arrays_run_in_numpy(other):
    make = lambda rng, call: (other.copy() if call >= 3 else np.ones(4),)  # noqa: E731
    agree(lambda a: np.asarray(a * 2 + 1).sum(), make, calls=6)


def test_a_growing_list_is_a_cut():
    make = lambda rng, call: (rng.random(call + 1).tolist(),)  # noqa: E731
    assert agree(lambda losses: np.mean(losses) * 2, make, calls=9).recordings <= 4


def test_identity_of_a_computed_bool_is_asked_again():
    make = lambda rng, call: (np.full(5, call % 2),)  # noqa: E731
    agree(lambda a: (a > 0).any() is np.True_, make, calls=8)


def test_a_branch_on_a_reduction_closes_the_loop():
    def settle(a):
        while abs(a).max() > 0.01:
            a = a * 0.5 - a.mean() * 0.1
        return a

    stats = agree(settle, normal(30), calls=6)
    assert stats.kernels
    assert stats.recordings <= 4


def test_pixels_at_the_limits_stay_in_the_kernel():
    make = lambda rng, call: (np.linspace(0, 1, 50, dtype=np.float32),)  # noqa: E731
    assert fuses(lambda a: (a * 255).astype(np.uint8), make).recordings == 1


def test_functions_without_a_lowering_replay():
    def mixed(a, order):
        picked = a[order] * 2 + 1
        return np.einsum("ij,kj", picked, a), np.linalg.norm(a, axis=1), np.sort(a), np.hypot(a, 1)

    fuses(mixed, lambda rng, call: (rng.normal(size=(4, 3)), rng.permutation(4)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "tan", "tanh", "arctanh", "degrees", "reciprocal"]
)
def test_elementary_functions(name, dtype):
    function = getattr(np, name)
    fuses(lambda a: function(abs(a)), lambda rng, call: [rng.uniform(0.1, 0.9, 50).astype(dtype)])


def test_powers():
    def powers(a, b):
        a = abs(a) + 1
        return a**2, a**3, a**0.5, a**-1, a**1.7, a**b, 2**b, np.power(a, 4)

    fuses(powers, normal(30, 30, dtype=np.float32))
