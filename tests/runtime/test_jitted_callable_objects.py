"""A jitted bound method or callable object is copied and looked up as its target would be."""

import copy
import pickle

import torch
from torch import nn

import emberjit


def test_copy_of_a_module_with_a_jitted_forward_uses_its_own_weights():
    layer, x = nn.Linear(2, 1, bias=False), torch.ones(2)
    layer.forward = emberjit.jit(layer.forward)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        twin.weight.data.fill_(3)
        assert twin(x).item() == 6
        assert emberjit.stats(twin.forward).calls == 1


def test_jitted_callable_object_does_not_bind():
    class Holder:
        magnitude = emberjit.jit(abs)

    assert Holder().magnitude(-2) == 2
