"""What a product's kernel takes in: siblings, pointwise work, and rounding to half precision."""

import random

import pytest
import torch
import torch.nn.functional as F
from planning import Varying, agree
from targets import runnable_targets

from emberjit.ir.products import ProductKernel

HALVES = torch.bfloat16, torch.float16


def whole_numbers(*sizes):
    return torch.randint(-4, 5, sizes).float()


@pytest.fixture
def three_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


def gated(x, gate, up, bias, residual):
    return F.linear(x, gate, bias).relu() * F.linear(x, up) + residual


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("target", runnable_targets(), ids=str)
@pytest.mark.parametrize("by_rows", [True, False])
def test_siblings_and_their_epilogue_are_one_launch_in_every_form(target, by_rows):
    for rows, columns, depth in (1, 203, 70), (3, 99, 300), (21, 150, 40), (150, 61, 35):
        gate, up = (
            whole_numbers(columns, depth) if by_rows else whole_numbers(depth, columns).t()
            for _ in range(2)
        )
        args = whole_numbers(rows, depth), gate, up, whole_numbers(columns)
        agree(gated, *args, whole_numbers(rows, columns), launches=1, exact=True, target=target)


@pytest.mark.usefixtures("three_threads")
def test_siblings_of_different_widths():
    def project(x, query, key, value):
        return F.linear(x, query) * 0.5, F.linear(x, key), F.linear(x, value).abs()

    weights = [whole_numbers(columns, 90) for columns in (200, 8, 70)]
    compiled = agree(project, whole_numbers(2, 9, 90), *weights, launches=1, symbolic=True)
    compiled.check(whole_numbers(5, 70, 90), *weights, exact=True)


def test_batches_and_run_time_numbers():
    def scores(a, b, bias, scale):
        return torch.where(bias > 0, (a @ b) * scale, bias)

    args = whole_numbers(2, 3, 9, 7), whole_numbers(2, 3, 7, 19), whole_numbers(2, 3, 1, 19)
    compiled = agree(scores, *args, Varying(0.5), launches=1, exact=True)
    compiled.check(*args, Varying(2.0), exact=True)


def test_a_convolution_takes_in_its_norm_activation_and_residual():
    def block(x, weight, mean, variance):
        return (F.batch_norm(F.conv2d(x, weight, padding=1), mean, variance) + x).relu()

    epilogues = []
    for channels, size in (16, 14), (24, 9):
        args = torch.randn(1, channels, size, size), torch.randn(channels, channels, 3, 3) / 9
        kernels = agree(block, *args, torch.randn(channels), torch.rand(channels) + 1).plan.kernels
        assert isinstance(kernels[-1].loops, ProductKernel)
        epilogues.append(kernels[-1].loops.epilogues)
    assert epilogues[0] == epilogues[1] != ()


def overwrites_its_operand(x, w):
    x += x @ w


def reads_other_elements(x, w):
    y = x @ w
    return y + y.t(), y.roll(1, 1) * 2


def reads_a_siblings_other_elements(x, w):
    return (x @ w).t() + x @ (w + 1), (x @ w[:, :20]).sum() + x @ w


def overwrites_a_siblings_operand(x, w):
    y = (x @ w[:, :30]).relu()
    z = x @ w
    w.copy_(z)
    return y, x @ w


def keeps_the_sums_too(x, w):
    y = x @ w
    z = y.relu()
    y += 1
    return y, z, z * (x @ w.t())


def accumulates(x, w):
    total = x.clone()
    for _ in range(3):
        total += (x @ w).clamp(-2, 2)
    return total


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize(
    "function",
    [
        overwrites_its_operand,
        reads_other_elements,
        reads_a_siblings_other_elements,
        overwrites_a_siblings_operand,
        keeps_the_sums_too,
        accumulates,
    ],
)
def test_what_depends_on_other_parts_waits_for_them(function):
    agree(function, whole_numbers(100, 100), whole_numbers(100, 100), exact=True)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_rounds_as_eager_does(dtype):
    """The sums are exact in float32 and too large for the dtype, so each rounding shows."""
    chance = random.Random(0)
    torch.manual_seed(0)

    def numbers(*sizes):
        return torch.randint(-30, 31, sizes).to(dtype)

    for rows, columns, depth in (1, 70, 300), (3, 33, 17), (20, 50, 270), (70, 19, 9), (40, 2, 64):
        x, bias = numbers(rows, depth), numbers(columns)
        for weight in numbers(columns, depth), numbers(depth, columns).t():
            left = chance.choice((x, x.t().contiguous().t()))
            assert not agree(F.linear, left, weight, bias, exact=True).torch_calls
    x, weight, bias = numbers(2, 3, 5, 40), numbers(24, 40), numbers(24)
    for left in x, x[0], x[0, 0, 0], x.transpose(1, 2), x[0].transpose(0, 1):
        assert not agree(F.linear, left, weight, bias, exact=True).torch_calls
    agree(lambda x: x @ x.mT + 3, x, exact=True)
    agree(lambda x, weight: torch.einsum("abcd,ed->abec", x, weight), x, weight, exact=True)
    agree(lambda x, weight: x[..., :1] @ weight[:1] + 3, x, weight, exact=True)
    agree(torch.baddbmm, numbers(5), x[0], x[1].mT, exact=True)
    agree(torch.addmv, bias, weight, x[0, 0, 0], exact=True)
