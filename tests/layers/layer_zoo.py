"""Layers that are written once, for any base class: ours, or Keras's."""

from types import SimpleNamespace

import torch
from torch import nn

import emberjit


def define(base):
    class Dense(base):
        def __init__(self, units, regularizer=None, constraint=None, **keywords):
            super().__init__(**keywords)
            self.units, self.regularizer, self.constraint = units, regularizer, constraint

        def build(self, input_shape):
            self.kernel = self.add_weight(
                (input_shape[-1], self.units),
                regularizer=self.regularizer,
                constraint=self.constraint,
                name="kernel",
            )
            self.bias = self.add_weight((self.units,), "zeros", name="bias")

        def call(self, x):
            return torch.matmul(x, self.kernel) + self.bias

    class Tally(base):
        """Its weight that is not trainable comes first, and is listed last."""

        def build(self, input_shape):
            self.total = self.add_weight((input_shape[-1],), "zeros", trainable=False)
            self.scale = self.add_weight((), "ones")

        def call(self, x):
            self.total.assign_add(x.reshape(-1, x.shape[-1]).sum(0))
            return x * self.scale

    class Activity(base):
        def call(self, x):
            self.add_loss(x.square().mean())
            return x

    class Chain(base):
        def __init__(self, *blocks, **keywords):
            super().__init__(**keywords)
            self.blocks = list(blocks)

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    class Probe(base):
        def call(self, x, training=None, mask=None):
            self.note(training, mask)
            return x + 0

        def note(self, training, mask):
            vars(self)["seen"] = SimpleNamespace(training=training, mask=mask)

    class Masking(base):
        def call(self, x):
            return x + 0

        def compute_mask(self, inputs, previous_mask):
            return (inputs != 0).any(-1)

    return SimpleNamespace(**{name: cls for name, cls in locals().items() if name != "base"})


# Under their own names, so that they pickle.
for _name, _cls in vars(ours := define(emberjit.Layer)).items():
    _cls.__qualname__ = _name
Dense, Tally, Activity = ours.Dense, ours.Tally, ours.Activity
Chain, Probe, Masking = ours.Chain, ours.Probe, ours.Masking


def built(layer, *shape):
    """Called once in evaluation, so that only a `Tally` changes, and by nothing."""
    layer(torch.zeros(shape or (2, 3)), training=False)
    return layer


def mixed():
    """Something of every kind: state, losses, a constraint and adopted buffers."""
    first = Dense(4, regularizer="l2", constraint="non_neg")
    return Chain(first, nn.BatchNorm1d(4), Activity(), Tally(), Dense(2))


def same(left, right):
    left, right = list(left), list(right)
    return len(left) == len(right) and all(one is other for one, other in zip(left, right))
