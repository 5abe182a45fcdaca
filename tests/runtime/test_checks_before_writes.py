"""Checks replay before the writes that they do not depend on, and counters are read on the host."""

import pytest
import torch
from checking import assert_same, observe

from emberjit import jit, stats

TABLE = torch.arange(20.0)
LARGE = 20_000


def agree(function, make, calls):
    jitted = jit(function, strict=True)
    for call in calls:
        assert_same(*(observe(f, make(call), lambda: None) for f in (function, jitted)))
    return stats(jitted)


def unrelated(large, small):
    large.add_(torch.rand(LARGE))
    small += 1
    return TABLE[small.long()] + large[0]


def reads_the_write(large, small):
    large.add_(small)
    return TABLE[large[:2].long()]


def overwrites_what_was_read(large, small):
    large.add_(small)
    small += 1
    return TABLE[small.long()]


def draws_later(large, small):
    large.uniform_()
    return TABLE[(small + torch.rand(1)).long()]


@pytest.mark.parametrize(
    "function", [unrelated, reads_the_write, overwrites_what_was_read, draws_later]
)
def test_only_a_check_that_depends_on_a_large_write_is_cut(function):
    calls = [1.0, 2.0, 3.0, 99.0, 4.0]
    assert agree(function, lambda n: (torch.ones(LARGE), torch.tensor([n])), calls).replayed >= 3
    counts = agree(function, lambda n: (torch.ones(LARGE), torch.tensor([n])), calls[:2])
    assert counts.cuts == (function is not unrelated)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_counter_rounds_as_its_tensor_does(dtype):
    def advance(one, other, rate):
        one += 1
        other.mul_(rate).sub_(0.1).div_(one)
        return repr((one.item(), other.neg_().item()))

    pairs = [(1.0, 1.0), (2.0**24, 2.0**24), (0.0, -0.0), (-1.0, 3.0), (-1.0, 1 / 3), (0.0, 3e38)]
    pairs += [(float("nan"), float("inf"))]
    jitted = jit(advance, strict=True)
    for number, pair in enumerate(pairs * 2):
        mine, theirs = ([torch.tensor(v, dtype=dtype) for v in pair] for _ in range(2))
        assert jitted(*mine, 0.3 + number) == advance(*theirs, 0.3 + number)
        torch.testing.assert_close(mine, theirs, rtol=0, atol=0, equal_nan=True)
    assert stats(jitted).recordings <= 3


def test_a_counter_that_is_written_in_another_way_is_read_from_its_tensor():
    def advance(count, x):
        count += 1
        first = count.item()
        count.view(1).mul_(x.sum())
        return first, count.item()

    assert agree(advance, lambda n: (torch.tensor(n), torch.ones(3)), [1.0, 2.0, 3.0]).replayed == 2
