"""Checks replay before the writes that they do not depend on, and counters are read on the host."""

import random

import pytest
import torch
from checking import agree

from emberjit import jit, stats

TABLE = torch.arange(20.0)
LARGE = 20_000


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


STATEMENTS = [
    *("large.add_(small[0])", "large[:2].mul_(0.5)", "large[2:4] = small", "small.add_(1)"),
    *("small.copy_(large[:2])", "small.uniform_(0, 9)", "count += 1", "count.mul_(rate)"),
    *(
        "count.copy_(small[1])",
        "other += 1",
        "small.add_(value, alpha=-count)",
        "value = small * 2",
    ),
    *("value = value + large[:2]", "value = value + torch.rand(2)", "value.sub_(count)"),
    *("value = TABLE[value.long()]", "value = TABLE[small.long()]", "log.append(small.tolist())"),
    *("rate = 1 / (count.item() - 3)", "rate = 1 / (other.item() - 2)", "large.mul_(rate)"),
    *("rate = 1 / (large[1].item() - 2)", "log.append(value[value > 2])", "value = small.data"),
    *("torch._foreach_add_([count, other, large], 1)", "if other.item() > 2: value = value + 1"),
]


@pytest.mark.parametrize("seed", range(8))
def test_random_mixtures(seed):
    chance, namespace = random.Random(seed), {"torch": torch, "TABLE": TABLE}
    lines = ["def program(large, small, count, other, log):", "value, rate = TABLE[:2] + 1, 0.5"]
    exec("\n ".join([*lines, *chance.choices(STATEMENTS, k=9), "return value, rate"]), namespace)

    def make(numbers):
        large, small, *counts = map(torch.tensor, numbers)
        return large.repeat(LARGE), small.repeat(2), *counts, []

    calls = [chance.choices([0.0, 1.0, 1.0, 2.0, 2.0, 3.0, 50.0], k=4) for _ in range(4)]
    agree(namespace["program"], make, [*calls, *calls[::-1]])
