"""Stencils, and other fusion that only large arrays get."""

import pytest
import torch
from planning import agree
from torch import randn

either = pytest.mark.parametrize("symbolic", [False, True])


def step(u):
    u[1:-1, 1:-1] += 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def plain_copies(compiled):
    """The launches that only move many elements."""
    return sum(
        kernel.launches
        for kernel in compiled.plan.kernels
        if kernel.loops.large and len(kernel.loops.passes[0].instructions) <= 2
    )


@either
@pytest.mark.parametrize("steps", [2, 3, 4])
def test_steps_alternate_between_an_array_and_its_twin(steps, symbolic):
    def diffuse(u):
        for _ in range(steps):
            step(u)

    compiled = agree(diffuse, randn(260, 300), exact=True, symbolic=symbolic)
    assert plain_copies(compiled) == steps % 2
    if symbolic:
        compiled.check(randn(5, 7), exact=True)


@pytest.mark.parametrize("is_input", [False, True])
def test_borders_that_change_between_steps(is_input):
    def diffuse(u):
        u, sums = u if is_input else u * 2, []
        for k in range(4):
            step(u)
            if k != 1:
                u[0], u[:, -1] = k, u[:, 1]
            sums.append(u.amax(0))
        return u, sums

    agree(diffuse, randn(260, 300), exact=True)


def test_two_arrays_with_interiors_that_differ():
    def waves(u, v):
        u, v = u * 2, v * 2
        for k in 1, 2, 2, 1:
            u[k:-1, 1:-1, 1:] = u[k - 1 : -2, 2:, :-1] - v[k:-1, 1:-1, 1:]
            v[:, :, :-1] = v[:, :, 1:] + u[:, :, 1:]
        return u, v

    assert plain_copies(agree(waves, randn(40, 41, 50), randn(40, 41, 50), exact=True)) == 0


def test_gaps_of_an_input_are_left_alone():
    def diffuse(u):
        step(u)
        step(u)

    agree(diffuse, randn(260, 310)[:, 3:303], exact=True)


@either
@pytest.mark.parametrize("start", [torch.zeros_like, torch.clone, torch.neg])
def test_only_the_border_is_filled_of_what_is_overwritten(start, symbolic):
    def laplacian(u):
        out = start(u)
        out[1:-1, 1:-1] = u[:-2, 1:-1] + u[2:, :-2]
        return out

    compiled = agree(laplacian, randn(260, 300), exact=True, symbolic=symbolic)
    assert sum(kernel.loops.large for kernel in compiled.plan.kernels) == 1


def test_a_fill_that_is_read_first_is_whole():
    def update(u):
        out = u * 2
        total = out.view(torch.int32).amax(0)
        out[1:-1, 1:-1] = u[2:, 2:]
        return out, total

    agree(update, randn(260, 300), exact=True)


def test_a_cheap_stencil_is_computed_inside_the_next():
    def blur(x):
        x = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 9
        return x[:-2] + x[1:-1] + x[2:]

    agree(blur, randn(1030, 1030), exact=True, launches=1)


@pytest.mark.parametrize("width", [5, 16])
def test_nearest_points_are_one_pass(width):
    def nearest(points, centres):
        differences = points[:, None] - centres
        return (differences * differences).sum(-1).min(1)

    points, centres = (torch.randint(-9, 9, (n, width)).double() for n in (3000, 23))
    compiled = agree(nearest, points, centres, exact=True, launches=2)
    assert "reduce add" not in str(compiled.plan.kernels[-1])


def test_strangers_share_the_kernel_that_needs_both():
    def mix(a, b):
        a, b = a.sin(), b.cos()
        return a * a + b * b

    agree(mix, randn(70_000), randn(70_000), launches=1)


def test_sums_over_the_columns_of_one_matrix_share_its_bands():
    x = torch.randint(-9, 9, (1001, 300)).float()
    compiled = agree(lambda x: ((x * x).sum(0), (x + 1).sum(0)), x, exact=True)
    assert sum("while" in str(kernel) for kernel in compiled.plan.kernels) == 1
