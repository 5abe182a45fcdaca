"""What flows through a call: `training`, masks and losses."""

import threading

import pytest
import torch
from layer_zoo import Activity, Chain, Dense, Masking, Probe, built
from torch import nn
from torch.utils.checkpoint import checkpoint

from emberjit import Layer, jit

X = torch.tensor([[[1.0, 2.0], [0.0, 0.0]]])
MASK = torch.tensor([[False, True]])


@pytest.mark.parametrize("mode", [False, True])
@pytest.mark.parametrize("training", [None, False, True])
def test_training_flows_down(mode, training):
    probe, norm, seen = Probe(), nn.BatchNorm1d(2), []
    model = Chain(nn.Sequential(Chain(probe), norm), nn.Dropout(1.0)).train(mode)
    probe.register_forward_hook(lambda layer, *_: seen.append(layer.training))
    expected = mode if training is None else training
    result = model(X, training=training)
    assert probe.seen.training is expected and seen == [expected]
    assert (result == 0).all() == expected and norm.num_batches_tracked == expected
    assert all(module.training is mode for module in model.modules())


def test_inner_training_ends_with_its_call():
    class Mixed(Chain):
        def call(self, x, training=False):
            self.blocks[0](x, not training)
            return self.blocks[2](self.blocks[1](x, None))

    model = Mixed(Probe(), Probe(), Probe())
    model(X, True)
    assert [probe.seen.training for probe in model.blocks] == [False, True, True]


def test_modes_of_modules_made_in_a_build_and_after_an_error():
    class Late(Layer):
        def build(self, input_shape):
            self.dropout = nn.Dropout(1.0)

        def call(self, x):
            return self.dropout(x).reshape(1, 2, 2)

    model = Chain(Late())
    assert torch.equal(model(X, training=False), X)
    with pytest.raises(RuntimeError):
        model(torch.ones(3), training=False)
    assert all(module.training for module in model.modules())


def test_modules_own_train_is_respected():
    class Pinned(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    norm = nn.BatchNorm1d(2)
    for mode in (False, True):
        model = Chain(Pinned(norm, nn.Dropout(1.0))).train(mode)
        assert not model(X, training=True).any() and norm.num_batches_tracked == 0
        assert model.blocks[0][1].training is mode and not norm.training


def test_overlapping_calls_keep_their_training_and_restore_the_modes():
    class Waiting(Layer):
        def call(self, x, training=None):
            if training:
                other.start()
                entered.wait()
            else:
                entered.set()
                finished.wait()
            seen.append(self.training)
            return x

    model, seen = Chain(Waiting(), nn.Dropout()).eval(), []
    entered, finished = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: model(X, training=False))
    model(X, training=True)
    finished.set()
    other.join()
    assert seen == [True, False] and not model.blocks[1].training


def test_explicit_mask_flows_down():
    first, second = Probe(), Probe()
    model = Chain(first, Dense(2), nn.ReLU(), Chain(second))
    model(X, mask=MASK)
    assert first.seen.mask is second.seen.mask is MASK
    model(X)
    assert first.seen.mask is second.seen.mask is None


def test_computed_mask_replaces_the_one_that_flows():
    class Consuming(Layer):
        def call(self, x):
            return x

        def compute_mask(self, inputs, previous_mask):
            return None

    first, second = Probe(), Probe()
    Chain(Masking(), first)(X, mask=MASK)
    Chain(Consuming(), second)(X, mask=MASK)
    assert first.seen.mask.tolist() == [[True, False]] and second.seen.mask is None
    assert not vars(X)


def test_mask_does_not_stay_on_an_input():
    passing, probe = Activity(), Probe()
    passing.supports_masking = True
    probe(passing(X, mask=MASK))
    assert probe.seen.mask is MASK
    probe(X)
    assert probe.seen.mask is None


def test_losses_are_reset_by_the_outermost_call():
    shared, spare = Activity(), Activity()
    model = Chain(shared, nn.Sequential(shared), Dense(1, regularizer=lambda w: w.sum()))
    model.spare = spare
    spare(X)
    for _ in range(2):
        model(X)
        assert model.losses == [1.25, 1.25, model.blocks[2].kernel.sum()]
    assert len(shared.losses) == 2 and spare.losses == []
    sum(model.losses).backward()
    assert (model.blocks[2].kernel.grad == 1).all()
    with pytest.raises(ValueError, match="loss of layer 'chain'"):
        model.add_loss(1.0)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop])
def test_constraints_follow_an_optimizers_step(kind):
    def closure():
        optimizer.zero_grad()
        loss = (model(X) + 50).square().sum()
        loss.backward()
        return loss

    model = Chain(Dense(2, constraint="non_neg"), Dense(2, constraint=lambda w: w.clamp(-1, 1)))
    other = built(Dense(2, constraint="non_neg"))
    other.kernel.assign(-torch.ones(3, 2))
    optimizer = kind(nn.Sequential(built(model, 1, 2)).parameters(), lr=5.0)
    optimizer.step(closure)
    assert model.blocks[0].kernel.min() >= 0 and model.blocks[1].kernel.abs().max() <= 1
    assert (other.kernel == -1).all()


def test_instance_with_a_call_of_its_own():
    layer = Activity()
    layer.call = lambda x, training=None: training
    assert [layer(X), layer(X, training=False), Activity()(X) is X] == [True, False, True]


class Scaling(Layer):
    def call(self, x, training=None, mask=None):
        return (x * (3 if training else 2)).sin() * (1 if mask is None else mask)


class Checkpointed(Layer):
    def __init__(self, passes):
        super().__init__()
        self.inner, self.passes = Scaling(), passes

    def call(self, x, training=None, mask=None):
        given = {"training": training, "mask": mask} if self.passes else {}
        return checkpoint(self.inner, x, use_reentrant=False, **given)


@pytest.mark.parametrize("wrap", [lambda layer: layer, jit], ids=["eager", "jitted"])
@pytest.mark.parametrize("name", ["training", "mask"])
def test_what_flows_into_a_checkpoint_is_refused_unless_it_is_passed(name, wrap):
    x = torch.ones(3, requires_grad=True)
    given = {name: False if name == "training" else torch.tensor([1.0, 0.0, 1.0])}
    expected = torch.autograd.grad(Scaling()(x, **given).sum(), x)
    flowing, passing, plain = wrap(Checkpointed(False)), wrap(Checkpointed(True)), Chain(Scaling())
    for _ in range(3):
        with pytest.raises(RuntimeError, match=f"`{name}` flows to .* from outside a checkpoint"):
            flowing(x, **given)
        for result in passing(x, **given), checkpoint(plain, x, use_reentrant=False, **given):
            torch.testing.assert_close(torch.autograd.grad(result.sum(), x), expected)
