"""Jitted models and training steps with a DynamicEmbedding."""

import copy
import functools

import pytest
import recommend_from_stream
import torch
from embedding_reference import ids
from torch import nn, optim

import emberjit

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


class Ranker(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.items, self.head = emberjit.DynamicEmbedding(4, **options), nn.Linear(4, 1)

    def forward(self, history, target):
        return self.head((self.items.bag(history) * self.items(target)).tanh())


def training_step(model, optimizers, history, target):
    """A dense weight is also used directly, both before and after it grows."""
    weight = torch.ones(2) if model.items.sparse else model.items.weight
    loss = (weight * 2).sin().sum() + model(history, target).square().mean() + weight.square().sum()
    model.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.detach(), len(model.items)


@pytest.mark.parametrize(
    "whole, name, max_size",
    [(False, "SGD", None), (True, "Adagrad", 100), (True, "SparseAdam", None), (True, "Adam", 100)],
)
def test_training_agrees_and_settles(whole, name, max_size):
    torch.manual_seed(0)
    eager = Ranker(sparse=name != "Adam", max_size=max_size)
    other, steps = copy.deepcopy(eager), []
    jitted = emberjit.jit(training_step if whole else other, strict=True)
    ways = (training_step, eager), ((jitted, other) if whole else (training_step, jitted))
    for step, model in ways:
        optimizers = getattr(optim, name)([model.items.weight]), optim.SGD(model.head.parameters())
        steps.append(functools.partial(step, model, optimizers))
    for number in range(20):
        if number == 8:
            settled = emberjit.stats(jitted)
        given = torch.randint(30 * (number + 1), (4, 4))
        torch.testing.assert_close(*(step(given[:, 1:], given[:, 0]) for step in steps))
    torch.testing.assert_close(other.state_dict(), eager.state_dict())
    assert emberjit.stats(jitted).replayed == settled.replayed + 12, emberjit.explain(jitted)


def test_a_partial_pass_reaches_a_segment_from_before_growth():
    def gradient(table, given):
        loss = (table.weight * 2 + 1).sum() + (table(given) * 3).sum() + table(given + 1).sum()
        return torch.autograd.grad(loss, table.weight)[0]

    table, jitted = emberjit.DynamicEmbedding(4), emberjit.jit(gradient, strict=True)
    for number in range(8):
        assert jitted(table, ids(2 * number))[:, 0].tolist() == [2] * 2 * number + [3, 1]
    assert emberjit.stats(jitted).replayed


def test_a_table_can_be_jitted_itself():
    table = emberjit.DynamicEmbedding(4)
    jitted = emberjit.jit(table, strict=True)
    for number in range(4):
        assert torch.equal(jitted(ids(number)), table(ids(number))) and len(jitted) == number + 1
    assert emberjit.stats(jitted).replayed == 3
    assert torch.equal(copy.deepcopy(jitted).keys(), table.keys())


def test_a_failed_check_neither_repeats_nor_loses_a_change():
    def program(table, given, before, after):
        rows = table(given + torch.zeros(2, dtype=torch.int64)[before])
        table.insert(given + 100, table(given + 100) + 1)
        table.erase(given - 1)
        return (rows * 2)[after], table.contains(given - 2)

    eager = emberjit.DynamicEmbedding(4, max_size=5).requires_grad_(False)
    other, jitted = copy.deepcopy(eager), emberjit.jit(program, strict=True)
    for number, positions in enumerate([(0, 0)] * 3 + [(9, 0), (0, 9), (0, 0), (0, 9)]):
        outcomes = []
        for function, table in (program, eager), (jitted, other):
            try:
                result = function(table, ids(number), *map(ids, positions))
            except IndexError:
                result = None
            outcomes.append((result, table.state_dict()))
        torch.testing.assert_close(*outcomes)
    assert emberjit.stats(jitted).replayed >= 3


def test_torch_compile_breaks_its_graph():
    eager = Ranker()
    other = torch.compile(copy.deepcopy(eager), backend="eager")
    for given in torch.arange(24).view(2, 3, 4):
        torch.testing.assert_close(other(given, given[:, 0]), eager(given, given[:, 0]))


def test_other_optimizers_get_no_cut():
    emberjit.DynamicEmbedding(4)
    weight = nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    optimizer = optim.SGD([weight], lr=1)
    optimizer.step()  # The first step of a process fills caches of torch's, at cuts.
    step = emberjit.jit(optimizer.step, strict=True)
    for _ in range(3):
        step()
    assert weight.tolist() == [-3] * 3 and emberjit.stats(step).cuts == 0


def test_the_example_learns_as_ids_arrive():
    assert recommend_from_stream.main(steps=40) > 0.9
