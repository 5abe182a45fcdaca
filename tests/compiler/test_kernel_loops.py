"""The emitted loops: every width and remainder, long sums, threads and other machines."""

import math

import pytest
import torch
import torch.nn.functional as F
from planning import Compiled, agree
from targets import FOREIGN_TARGETS, runnable_targets
from torch import randn

from emberjit.backends.cpu.cache import module_text
from emberjit.backends.cpu.loader import compile_object

each_width = pytest.mark.parametrize("target", runnable_targets(), ids=str)


def everything(x, ids):
    """Reductions along and across rows, and adjacent, strided, reversed and gathered loads."""
    y = x.float() * 2
    along = y.sum(1), y.amax(1), y.argmin(1), (y > 5).any(1), y - y.amin(1, keepdim=True)
    moved = y.t().contiguous() + 1, (x.flip(1) > 0) | (x == 1), x.gather(1, ids) + x
    return along, moved, y.sum(0), y.amin(0), y.sum()


def whole_numbers(rows, length, dtype=torch.float32):
    return torch.randint(-3, 4, (rows, length)).to(dtype), torch.randint(length, (rows, length))


@each_width
def test_every_remainder_of_a_varying_length(target):
    compiled = agree(everything, *whole_numbers(5, 9), symbolic=True, target=target, exact=True)
    for length in [*range(2, 36), 63, 64, 65, 1023, 2049]:
        compiled.check(*whole_numbers(2 + length % 19, length), exact=True)


@each_width
@pytest.mark.parametrize("shape", [(2, 5), (7, 16), (33, 43), (300, 531), (3, 70001), (70001, 5)])
def test_fixed_lengths(target, shape):
    agree(everything, *whole_numbers(*shape), target=target, exact=True)


@each_width
@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64], ids=str
)
def test_dtypes(target, dtype):
    agree(everything, *whole_numbers(6, 37, dtype), target=target, exact=True)


def test_kernels_planned_for_large_sizes_also_run_small_ones():
    compiled = agree(everything, *whole_numbers(3, 70001), symbolic=True, exact=True)
    for shape in (2, 3), (5, 16385), (700, 131):
        compiled.check(*whole_numbers(*shape), exact=True)


@each_width
def test_masked_lanes_do_not_reach_reductions(target):
    def extremes(x):
        return (-x).amax(1), x.log().sum(1), (x * 1).prod(1), (x > 0).all(1)

    agree(extremes, torch.rand(3, 11) + 0.5, target=target)


def errors_in_ulp(sums, terms, axis):
    if terms.dtype == torch.float32:
        errors = sums - terms.double().sum(axis)
    else:
        rows = torch.cat([terms, -sums.unsqueeze(axis)], axis).movedim(axis, -1)
        errors = sums.new_tensor(
            [math.fsum(row) for row in rows.reshape(-1, rows.shape[-1]).tolist()]
        )
    return errors.abs() / (torch.nextafter(sums, sums * 2) - sums)


@pytest.mark.parametrize("shape, axis", [((4_000_003,), 0), ((9, 200_003), 1), ((200_003, 9), 0)])
def test_long_sums_are_within_one_rounding(shape, axis):
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 0.01 + 1
    ours = agree(lambda x: (x * 0.1).sum(axis), x)(x)
    assert errors_in_ulp(ours, x * 0.1, axis).max() <= 0.75


@each_width
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "shape, axis", [((400, 500), 1), ((64, 5000), 1), ((500, 100), 0), ((1100, 300), 0)]
)
def test_sums_are_no_less_accurate_than_eagers(target, dtype, shape, axis):
    x = torch.rand(shape, dtype=dtype, generator=torch.Generator().manual_seed(0)) + 1
    ours = agree(lambda x: (x * 0.1).sum(axis), x, target=target)(x)
    mine, eagers = (errors_in_ulp(sums, x * 0.1, axis) for sums in (ours, (x * 0.1).sum(axis)))
    assert mine.mean() <= eagers.mean()


def test_long_sums_keep_infinities_and_nans():
    x = torch.ones(4, 3000, dtype=torch.float64)
    x[0, 5], x[1, 7], x[2, :2], x[3, 9] = math.inf, math.nan, 1.7e308, -math.inf
    agree(lambda x: ((x * 1).sum(1), (x.t().contiguous() * 1).sum(0)), x, exact=True)


def test_results_do_not_depend_on_the_number_of_threads():
    def totals(x):
        return x.exp().sum(), (x * x).sum(0), (x * 2).softmax(1)

    x, before = randn(700, 1001), torch.get_num_threads()
    compiled, results = Compiled(totals, x), []
    try:
        for threads in 1, 2, 3:
            torch.set_num_threads(threads)
            results.append(compiled(x))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other))


@pytest.mark.parametrize("symbolic", [False, True])
def test_large_transposes_in_tiles(symbolic):
    def mix(x, y):
        return (x + y.transpose(1, 2)) * 2

    agree(mix, randn(3, 131, 205), randn(3, 205, 131), launches=1, exact=True, symbolic=symbolic)


@each_width
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.float64], ids=str)
def test_every_edge_of_a_transposed_block(target, dtype):
    def mix(x, y):
        return (x + y.t()) * 2

    def inputs(rows, columns):
        return (torch.randint(99, shape).to(dtype) for shape in ((rows, columns), (columns, rows)))

    compiled = agree(mix, *inputs(257, 300), exact=True, symbolic=True, target=target)
    for sizes in (2, 3), (17, 15), (32, 64), (33, 65), (47, 130):
        compiled.check(*inputs(*sizes), exact=True)


def test_strided_operand_of_an_outer_product_is_packed():
    def distances(a, b):
        return (a[:, None] - b).abs().sum(2)

    compiled = agree(distances, randn(300, 3), randn(301, 3))
    assert "3*i1" not in str(compiled.plan.kernels[-1])


@pytest.mark.parametrize("target", FOREIGN_TARGETS, ids=str)
def test_kernels_compile_for_other_machines(target):
    def block(x):
        return F.layer_norm(F.gelu(x) + x.sin(), x.shape[-1:]).softmax(-1)

    plans = [
        Compiled(everything, *whole_numbers(5, 9), symbolic=True).plan,
        Compiled(everything, *whole_numbers(300, 531, torch.float16)).plan,
        Compiled(block, randn(300, 531)).plan,
    ]
    kernels = [kernel.loops for plan in plans for kernel in plan.kernels]
    assert compile_object(module_text(kernels, target, with_runner=True), target)
