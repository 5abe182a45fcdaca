"""A jitted module is the original, seen through another object."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from emberjit import jit, stats

X = torch.linspace(-1, 1, 32).view(8, 4)


class Network(nn.Module):
    """A small network."""

    def __init__(self):
        super().__init__()
        self.layer, self.dropout, self.gain = nn.Linear(4, 3), nn.Dropout(0.5), 2.0

    def forward(self, x, shift: float = 0.0):
        return self.dropout(self.layer(x).tanh() * self.gain) + shift

    def generate(self, x):
        return self(x) + self.forward(x)


@pytest.fixture
def pair():
    original = Network().eval()
    with torch.no_grad():
        yield original, jit(original, strict=True)


def agree(original, jitted, x=X):
    for _ in range(3):
        before = stats(jitted).replayed
        torch.manual_seed(0)
        expected = original(x)
        torch.manual_seed(0)
        torch.testing.assert_close(jitted(x), expected)
    assert stats(jitted).replayed > before


def test_it_looks_like_the_original(pair):
    original, jitted = pair
    assert isinstance(jitted, Network) and type(original) is Network
    assert (str(type(jitted)), repr(jitted)) == (str(Network), repr(original))
    assert list(jitted.state_dict()) == list(original.state_dict())
    assert inspect.signature(jitted.forward) == inspect.signature(original.forward)
    assert jitted.__doc__ == original.__doc__


def test_state_is_shared_both_ways(pair):
    original, jitted = pair
    agree(original, jitted)
    jitted.gain = 5.0
    assert original.gain == 5.0
    agree(original, jitted)
    original.train()
    assert jitted.training
    agree(original, jitted)
    jitted.to(torch.float64)
    assert original.layer.weight.dtype is torch.float64
    agree(original, jitted, X.double())


def test_hooks_run_once_and_see_the_original(pair):
    original, jitted = pair
    agree(original, jitted)
    seen = []
    handle = jitted.register_forward_hook(lambda module, args, y: seen.append(module))
    agree(original, jitted)
    assert seen == [original] * 6
    handle.remove()
    agree(original, jitted)
    assert len(seen) == 6


def test_it_is_the_same_key_as_the_original(pair, check):
    original, jitted = pair
    names = {module: name for name, module in jitted.named_modules(prefix="net")}
    assert names[original] == "net" and weakref.WeakKeyDictionary(names)[original] == "net"
    assert jitted == original == jit(original) and jitted != Network() != jit(Network())

    def look_up():
        return names[original], len({original, jitted}), len(list(jitted.parameters()))

    check(look_up, cuts=0)
    check(lambda: (jitted == original, jitted != original.layer))


def test_methods_reach_the_compiled_forward_and_the_original_stays_eager(pair):
    original, jitted = pair
    for _ in range(3):
        torch.testing.assert_close(jitted.generate(X), original.generate(X))
    counts = stats(jitted)
    assert (counts.calls, counts.replayed) == (6, 4) and counts.kernels


def test_an_instances_own_forward_is_inlined(pair):
    original, jitted = pair
    wrapped = jitted.forward
    jitted.forward = lambda x: wrapped(x) * 10
    agree(original, jitted)
    assert stats(jitted).cuts == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_jitted_and_independent(pair, duplicate):
    original, jitted = pair
    agree(original, jitted)
    twin = duplicate(jitted)
    agree(original, twin)
    twin.layer.weight.zero_()
    assert original.layer.weight.any()


def test_shallow_copy_has_attributes_of_its_own(pair):
    original, jitted = pair
    twin = copy.copy(jitted)
    twin.gain = 7.0
    assert original.gain == 2.0 and twin.layer is original.layer


def test_inside_another_module_and_another_jitted_function(check):
    outer = nn.Sequential(jit(Network().eval()), nn.ReLU())
    check(lambda x: outer(x), X, cuts=0)
    torch.testing.assert_close(copy.deepcopy(outer)(X), outer(X))


@pytest.mark.parametrize("side", [0, 1])
def test_parametrizing_either_object_reaches_both(side):
    original = nn.Linear(4, 4)
    jitted = jit(original, strict=True)
    agree(original, jitted)
    parametrize.register_parametrization((original, jitted)[side], "weight", nn.Tanh())
    agree(original, jitted)
    assert torch.equal(jitted.weight, original.parametrizations.weight.original.tanh())
    parametrize.remove_parametrizations((original, jitted)[side], "weight")
    agree(original, jitted)


def test_gradients_reach_the_shared_parameters():
    original = Network().eval()
    jitted = jit(original, strict=True)
    (expected,) = torch.autograd.grad(original(X).sum(), original.layer.weight)
    for _ in range(3):
        jitted.zero_grad()
        jitted(X).sum().backward()
        torch.testing.assert_close(original.layer.weight.grad, expected)
    assert stats(jitted).replayed == 2


def test_deleting_it_frees_the_weights():
    jitted = jit(Network().eval())
    with torch.no_grad():
        for _ in range(3):
            jitted(X)
    weight = weakref.ref(jitted.layer.weight)
    del jitted
    gc.collect()
    assert weight() is None
