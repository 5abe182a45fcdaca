"""The forward pass under `torch.utils.checkpoint` is a segment that saves what eager saves."""

import pytest
import torch
import torch.nn.functional as F
from checking import assert_same
from torch.utils.checkpoint import checkpoint

import emberjit

TABLE = torch.arange(4.0)


def with_an_unused_result(x, index):
    x.exp().sin()
    mask = (x.detach() * 2 + 1 > 0).float()
    return (F.dropout(x.cos() * x, 0.5) * mask).tanh().softmax(-1).square()


def with_an_index_that_fails(x, index):
    hidden = (x.cos() * x).tanh()
    try:
        return (hidden * TABLE[index]).sin()
    except IndexError:
        return hidden.sin()


def with_a_number_that_fails(x, index):
    number = (9 - index).item()
    hidden = (x.cos() * x).tanh()
    try:
        return (hidden * (1 / number)).sin()
    except ZeroDivisionError:
        return hidden.sin()


def inside(block, jit):
    jitted = jit(lambda *args: checkpoint(block, *args, use_reentrant=False))
    return jitted, jitted


def around(block, jit):
    jitted = jit(block)
    return jitted, lambda *args: checkpoint(jitted, *args, use_reentrant=False)


def gradients(function):
    torch.manual_seed(0)
    for index in (1, 2, 3, 1, 9, 2, 9, 1):
        x = torch.randn(3, 5, requires_grad=True)
        yield torch.autograd.grad(function(x, torch.tensor(index)).sum(), x)


@pytest.mark.parametrize("place", [inside, around])
@pytest.mark.parametrize(
    "block", [with_an_unused_result, with_an_index_that_fails, with_a_number_that_fails]
)
def test_gradients_are_eagers(place, block):
    jitted, function = place(block, emberjit.jit(strict=True))
    assert_same(list(gradients(place(block, lambda f: f)[1])), list(gradients(function)))
    assert emberjit.stats(jitted).replayed >= 4


def test_more_operations_make_no_more_cuts():
    counts = []
    list(gradients(inside(with_an_unused_result, lambda f: f)[1]))  # torch's lazy imports
    for block in (lambda x, index: x.sin(), with_an_unused_result):
        jitted, _ = inside(block, emberjit.jit(strict=True))
        list(gradients(jitted))
        counts.append(emberjit.stats(jitted).cuts)
    assert counts[0] == counts[1]
