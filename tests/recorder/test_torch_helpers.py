"""Python of torch's own that has a model."""

import torch
from checking import agree, check


def test_a_check_is_a_cut_only_where_it_fails():
    def program(x):
        torch._check(len(x) < 5, lambda: f"{len(x)} rows")
        return x + 1

    check(program, torch.ones(2), cuts=0)
    assert agree(program, lambda rows: (torch.ones(rows),), [2, 3, 4, 7, 4, 9]).replayed


def test_a_lazy_property_is_cut_only_at_the_check_of_its_data():
    def entropy(x):
        return torch.distributions.Categorical(logits=x, validate_args=True).entropy()

    check(entropy, torch.randn(2, 3), cuts=1)


def test_a_changing_step_of_arange_needs_no_further_recordings():
    def program(start, end, step):
        return torch.arange(start, end, step) * 2

    rising = [(start, 40 + step, step) for start in (2, 7) for step in range(2, 9)]
    assert agree(program, tuple, rising).recordings <= 4
    others = [(9, -20, -3), (9, -21, -4), (3, 9, 0), (3, 9, -2), (3, 9, 1), (3, 9, 50), (3, 3, 2)]
    agree(program, tuple, [*rising, *others * 2])
