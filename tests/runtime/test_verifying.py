"""`verify=True` passes right code untouched, and names the line of a planted fault."""

import copy
import pickle

import numpy as np
import pytest
import torch
from checking import assert_same, observe
from torch import nn

import emberjit.compiler.planner
from emberjit import jit, stats
from emberjit.compiler.selection import ordered
from emberjit.ir import terms
from emberjit.runtime.api import dispatcher_of

X = torch.linspace(-1, 1, 240).view(6, 40)


@pytest.fixture
def plant(monkeypatch):
    """Makes the compiler compute one operation as another."""

    def plant_fault(right, wrong):
        select = emberjit.compiler.planner.select

        def faulty(graph, *rest):
            chosen = select(graph, *rest)
            for call in chosen:
                for term in ordered(term for _, term in call.lowering.assignments):
                    if isinstance(term, terms.Map) and term.operation == right:
                        object.__setattr__(term, "operation", wrong)
            return chosen

        monkeypatch.setattr(emberjit.compiler.planner, "select", faulty)

    return plant_fault


def with_effects(x, log, generator):
    x.mul_(2).add_(torch.rand(40) + torch.rand(40, generator=generator))
    log.append(x.sum().item())
    print(end="")
    cache = torch.empty(3, 40)
    cache[0] = nn.functional.dropout(x.exp().mean(0) + 1)
    print(end="")
    return cache[0], x[1:].tanh() * 3


def cancelling(x, *_):
    centred = x * 1e4 - (x * 1e4).mean()
    return centred.sum(), (x.exp().log() - x > 0) * 0, (centred.sum() > 0) * 0


def with_arrays(x, *_):
    a = x.numpy()
    a[1:] = np.sin(a[:-1]) + 1
    return (a * a).sum(axis=0), np.exp(a).max()


@pytest.mark.parametrize("program", [with_effects, cancelling, with_arrays])
def test_right_code_passes_and_nothing_happens_twice(program):
    def outcome(function):
        x, log, generator = X.clone(), [], torch.Generator().manual_seed(1)
        results = observe(lambda: function(x, log, generator), (), lambda: (x, log))
        return results, x._version, torch.rand(1, generator=generator)

    checked, unchecked = jit(program, strict=True, verify=True), jit(program, strict=True)
    for _ in range(3):
        assert_same(outcome(unchecked), outcome(checked))
    assert stats(checked).replayed == 2 and stats(checked).kernels


def test_amplified_rounding_is_no_fault():
    @jit(strict=True, verify=True)
    def rounding_errors(x):
        return x.exp().log() - x > 0

    x = torch.rand(4000)
    eager, ours = rounding_errors(x), rounding_errors(x)
    assert not torch.equal(eager, ours)


def test_a_training_step_passes_and_its_hooks_run_once():
    def run(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(40, 900), nn.GELU(), nn.BatchNorm1d(900), nn.Dropout())
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []

        @wrap
        def step(x):
            optimizer.zero_grad()
            hidden = model(x)
            hidden.register_hook(lambda grad: seen.append(grad.shape))
            (hidden.sin() * hidden).mean().backward()
            optimizer.step()

        for _ in range(4):
            step(X)
        return step, model.state_dict(), seen

    _, expected, expected_hooks = run(lambda f: f)
    step, state, hooks = run(jit(strict=True, verify=True))
    torch.testing.assert_close(state, expected, rtol=1e-3, atol=1e-4)
    assert hooks == expected_hooks and stats(step).replayed


def planted(x, total):
    y = x * 2
    y = y.sin()
    total.add_(y * 3 + 1)
    return total.sum()


@pytest.mark.parametrize("by_environment", [False, True])
def test_a_fault_is_named_by_its_line_and_changes_nothing(plant, monkeypatch, by_environment):
    monkeypatch.setenv("EMBERJIT_VERIFY", "1" if by_environment else "")
    checked, total = jit(planted, verify=not by_environment), torch.zeros_like(X)
    checked(X, total)
    plant("sin", "cos")
    before, line = total.clone(), planted.__code__.co_firstlineno + 2
    with pytest.raises(RuntimeError, match=f"test_verifying.py:{line} in planted: in sin, 2"):
        checked(X, total)
    assert torch.equal(total, before)


def test_the_program_cannot_swallow_a_fault(plant):
    @jit(verify=True)
    def careful(x):
        try:
            print(end="")
            return x.sin() + 1
        except RuntimeError:
            return None

    careful(X)
    plant("sin", "cos")
    with pytest.raises(RuntimeError, match="differs from eager"):
        careful(X)


def test_a_fault_in_a_backward_is_found(plant):
    checked = jit(lambda x: (x.sin() * x + 1).tanh().sum(), verify=True)
    x = torch.rand(200, 200, requires_grad=True)
    checked(x)
    plant("cos", "sin")
    loss = checked(x)
    with pytest.raises(RuntimeError, match=r"differs from eager at .*test_verifying"):
        loss.backward()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_verify_too(duplicate):
    assert dispatcher_of(duplicate(jit(nn.GELU(), verify=True))).verifies
    assert not dispatcher_of(duplicate(jit(nn.GELU()))).verifies


def test_verify_must_be_a_bool():
    with pytest.raises(TypeError, match="verify must be True or False"):
        jit(abs, verify="no")
