"""A quick, seeded sample of each tensor suite."""

import functools
import random

import pytest
import torch
from suites import modules, opinfo, tensor_programs
from suites.tensor_comparison import Mismatch, Tally, compare

import emberjit


def sample_of(entries, run, count):
    tally = Tally()
    for name in random.Random(0).sample(sorted(entries), count):
        run(name, entries[name], 1, 0, tally)
    assert not tally.wrong
    assert tally["replayed"] >= count and not tally["right but not replayed"]


def test_operations_of_opinfo():
    sample_of(opinfo.operations(), opinfo.run_operation, 60)


def test_operations_of_opinfo_with_overrides():
    sample_of(opinfo.operations(), functools.partial(opinfo.run_operation, overridden=True), 20)


def test_modules_of_module_db():
    sample_of(modules.modules(), modules.run_module, 20)


def test_generated_tensor_programs():
    tally = tensor_programs.run_programs(60, seed=0, shrink=False)
    assert tally["replayed"] and not tally["right but not replayed"]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x + 0.01,
        lambda x: x.double(),
        lambda x: x.t().contiguous().t(),
        lambda x: x[:],
        lambda x: x.add_(0).clone(),
        lambda x: x + 0 * torch.rand(()),
    ],
)
def test_comparison_notices_a_difference(wrong):
    with pytest.raises(Mismatch):
        compare(torch.clone, emberjit.jit(wrong), [torch.ones(2, 3)])
