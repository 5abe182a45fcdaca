"""Batch norm in training writes its statistics, which autograd does not record."""

import copy

import pytest
import torch
import torch.nn.functional as F
from checking import assert_same
from torch import nn

import emberjit


def test_it_is_no_cut_and_a_failed_check_counts_the_batch_once():
    eager = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.BatchNorm1d(16), nn.Linear(16, 3)),
    )
    model = copy.deepcopy(eager)
    jitted = emberjit.jit(lambda x, y: F.cross_entropy(model(x), y), strict=True)
    for step in range(4):
        x, y = torch.randn(5, 2, 4, 4), torch.randint(3, (5,))
        for loss_of in jitted, lambda x, y: F.cross_entropy(eager(x), y):
            loss_of(x, y).backward()
            if step == 3:
                with pytest.raises(IndexError):
                    loss_of(x, y + 3)
        assert_same(eager.state_dict(), model.state_dict())
        assert_same(eager[5].weight.grad, model[5].weight.grad)
        assert step == 3 or emberjit.stats(jitted).cuts == 0
    assert emberjit.stats(jitted).replayed == 3


def test_two_passes_share_one_backward():
    eager = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
    model, x = copy.deepcopy(eager), torch.randn(6, 3)
    jitted = emberjit.jit(lambda x: model(model(x)), strict=True)
    for _ in range(3):
        (jitted(x) * jitted(x + 1)).sum().backward()
        (eager(eager(x)) * eager(eager(x + 1))).sum().backward()
    assert_same(eager.state_dict(), model.state_dict())
    assert_same(eager[0].weight.grad, model[0].weight.grad)
    assert emberjit.stats(jitted).replayed == 5
