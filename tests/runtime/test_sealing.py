"""After `seal`, nothing is recorded or compiled, and every call is still right."""

import pytest
import torch
from checking import assert_same
from torch import nn

from emberjit import explain, jit, reset, seal, stats

X = torch.linspace(-1, 1, 40)


@jit
def inner(x):
    return x.cos() * 2 + 1


def branching(x, log):
    log.append("before")
    y = x.sin() * 2 + x
    y = y - 1 if y.sum() > 0 else inner(y)
    log.append("after")
    return y * y + 1


def test_what_was_recorded_is_compiled_and_the_rest_is_counted():
    sealed = jit(branching, strict=True)
    sealed(X + 1, [])
    assert seal(sealed) is sealed
    before, inner_before = stats(sealed), stats(inner)
    assert before.kernels == 2
    # A fit; the other branch, which is missed in mid-call; another shape, missed at the entry.
    for x, misses in ((X + 2, 0), (X - 1, 1), (X[:5] - 1, 2), (X + 1, 2)):
        log = []
        found = sealed(x, log)
        assert (stats(sealed).misses, log, stats(inner)) == (
            misses,
            ["before", "after"],
            inner_before,
        )
        assert_same(branching(x, []), found)
        inner_before = stats(inner)
    after = stats(sealed)
    assert (after.recordings, after.compile_seconds) == (before.recordings, before.compile_seconds)
    assert after.replayed == 2 and "2 missed since it was sealed" in str(explain(sealed))


def test_a_failed_check_gives_eagers_error():
    sealed = jit(lambda x, index: x[index] * 2 + 1)
    sealed(X, torch.tensor([1, 2]))
    with pytest.raises(IndexError, match="out of bounds"):
        seal(sealed)(X, torch.tensor([1, 99]))
    assert (stats(sealed).misses, stats(sealed).recordings) == (1, 1)


def test_a_backward_that_was_not_compiled_stays_so():
    model = nn.Sequential(nn.Linear(40, 900), nn.GELU(), nn.Linear(900, 4), nn.Tanh())
    sealed, x = jit(model), X.expand(30, 40).contiguous()
    sealed(x)
    before = stats(seal(sealed))
    grads = [torch.autograd.grad(f(x).sum(), [*model.parameters()]) for f in (model, sealed)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
    after = stats(sealed)
    assert (after.replayed, after.compile_seconds) == (1, before.compile_seconds)


def test_reset_opens_it_again():
    sealed = seal(jit(lambda x: x + 1))
    sealed(X)
    assert (stats(sealed).misses, stats(sealed).recordings) == (1, 0)
    reset()
    sealed(X)
    assert (stats(sealed).misses, stats(sealed).recordings) == (0, 1)


def test_only_what_is_jitted_can_be_sealed():
    with pytest.raises(TypeError, match="branching is not jitted"):
        seal(branching)
