"""Layers under `jit`: the same results, and no cut or recording for any of their conveniences."""

import copy
import pickle
import threading

import pytest
import torch
from layer_zoo import Activity, Chain, Dense, Masking, Tally, built, mixed
from torch import nn
from torch.testing import assert_close

import emberjit
from emberjit import Layer, StatelessScope

X = torch.linspace(-1, 2, 12).reshape(4, 3)


class Pooling(Layer):
    def call(self, x, mask=None, training=None):
        self.last = [x.detach(), training]
        return x if mask is None else x * mask.unsqueeze(-1)


def everything():
    return Chain(mixed(), nn.Dropout(0.25), Masking(), Pooling())


def agree(use, make=everything, *, cuts=0, calls=4):
    """`use(model)` gives a function of an input. It must agree with eager, and end up replayed."""
    models, functions = [], []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(built(make()))
        functions.append(use(models[-1]))
    jitted = emberjit.jit(functions[1], strict=True)
    for step in range(calls):
        before, results = emberjit.stats(jitted), []
        for function in (functions[0], jitted):
            torch.manual_seed(step)
            results.append(function(X + step))
        assert_close(*results, atol=1e-4, rtol=1e-4)
    assert_close(*(model.state_dict() for model in models), atol=1e-4, rtol=1e-4)
    after = emberjit.stats(jitted)
    assert after.replayed == before.replayed + 1, emberjit.explain(jitted)
    assert cuts is None or after.cuts == cuts, emberjit.explain(jitted)
    return jitted


@pytest.mark.parametrize("keywords", [{}, {"training": False}, {"mask": X[:, 0] > 0}])
@torch.no_grad()
def test_calls(keywords):
    agree(lambda model: lambda x: (model(x, **keywords), model.losses))


def test_tracked_lists_as_arguments():
    class Stacked(Layer):
        def build(self, input_shape):
            self.order, self.rows = [1, 0], [self.add_weight((3,)), self.add_weight((3,))]

        def call(self, x):
            return x @ torch.stack(self.rows).permute(self.order)

    def use(model):
        values = [weight + 1 for weight in model.weights]
        return lambda x: (model(x), model.stateless_call(values, [], x))

    agree(use, Stacked, calls=3)


def test_weights_in_lists_filled_in_turns():
    class Turns(Layer):
        def build(self, input_shape):
            self.gains, self.shifts = [], []
            for part in (self.gains, self.shifts) * 2:
                part.append(self.add_weight())
            self.last = self.add_weight(regularizer="l2")

        def call(self, x):
            return x * self.gains[1] + self.shifts[0] - self.last

    def use(model):
        return lambda x: (model(x), model.losses, [weight + 1 for weight in model.parameters()])

    agree(use, Turns, calls=2)


def test_other_models_cause_no_recording():
    jitted = emberjit.jit(built(Chain(Dense(2))), strict=True)
    for _ in range(3):
        jitted(X)
        Chain(Activity())(X)
    assert emberjit.stats(jitted).recordings == 1


def test_listings():
    def use(model):
        return lambda x: [
            *(weight + x.sum() for weight in (*model.weights, *model.parameters())),
            *(weight * 2 for weight in nn.Module.parameters(holder)),
            model.count_params(),
        ]

    holder = nn.Sequential(built(mixed()))
    agree(use)


def test_stateless_call():
    def use(model):
        trainable = [(weight.detach() + 1).requires_grad_() for weight in model.trainable_weights]
        others = [weight + 1 for weight in model.non_trainable_weights]
        return lambda x: model.stateless_call(trainable, others, x, return_losses=True)

    agree(use)


def test_gradient_of_a_stateless_call():
    def use(model):
        def loss(trainable, x):
            return model.stateless_call(trainable, model.non_trainable_weights, x)[0].square().sum()

        return lambda x: torch.func.grad(loss)(model.trainable_weights, x)

    agree(use, cuts=None, calls=3)


def test_scope():
    def use(model):
        def function(x):
            with StatelessScope({total: x[0, :1].expand(4)}) as scope:
                return model(x), scope.get_current_value(total)

        total = model.blocks[0].blocks[3].total
        return function

    agree(use)


def test_training_step():
    def use(model):
        def step(x):
            optimizer.zero_grad()
            loss = (model(x, training=True) - 1).square().mean() + sum(model.losses)
            loss.backward()
            optimizer.step()
            return loss, model.weights[0].min() >= 0

        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        return step

    def make():
        return Chain(Dense(4, "l2", "non_neg"), Activity(), Tally(), nn.Dropout(0.25))

    def plain_step(x):
        optimizer.zero_grad()
        linear(x).sum().backward()
        optimizer.step()

    def cuts(jitted):
        return {line for line in str(emberjit.explain(jitted)).splitlines() if "cut:" in line}

    linear, plain = nn.Linear(3, 1), emberjit.jit(plain_step)
    optimizer = torch.optim.SGD(linear.parameters(), momentum=0.5)
    for _ in range(3):
        plain(X)
    jitted = agree(use, make, cuts=None)
    assert jitted(X)[1] and cuts(jitted) <= cuts(plain)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
def test_build_inside_jit(wrap):
    torch.manual_seed(0)
    eager = mixed()
    expected = [eager(X) for _ in range(4)]
    torch.manual_seed(0)
    model = mixed()
    jitted = emberjit.jit(wrap(model), strict=True)
    assert_close([jitted(X) for _ in range(4)], expected)
    assert model.built and emberjit.stats(jitted).replayed == 2
    assert_close(model.state_dict(), eager.state_dict())


def test_failed_build_inside_jit():
    model = Chain(Dense(2))
    jitted = emberjit.jit(model, strict=True)
    with pytest.raises(IndexError):
        jitted(torch.ones(()))
    assert not model.blocks[0].built and model.weights == []
    assert jitted(X).shape == (4, 2)


def test_jitted_layer_is_the_layer():
    layer = Chain(Dense(3), Activity())
    jitted = emberjit.jit(layer, strict=True)
    jitted.build((None, 3))
    jitted.extra = []
    del jitted
    layer.extra.append(layer.add_weight())
    jitted = emberjit.jit(layer, strict=True)
    assert list(jitted.state_dict()) == ["extra.0", "blocks.0.kernel", "blocks.0.bias"]
    values = [weight.detach() + 1 for weight in layer.weights]
    expected = layer.stateless_call(values, [], X, return_losses=True)
    for _ in range(4):
        assert_close(jitted.stateless_call(values, [], X, return_losses=True), expected)
    assert emberjit.stats(jitted).replayed >= 2 and emberjit.stats(jitted).cuts == 0
    for twin in (copy.deepcopy(jitted), pickle.loads(pickle.dumps(jitted))):
        assert_close((twin(X), twin.losses), (jitted(X), layer.losses))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.eval(),
        lambda model: model.blocks.append(nn.Tanh()),
        lambda model: model.blocks[0].blocks.pop(2),
        lambda model: setattr(model, "trainable", False),
        lambda model: setattr(model.blocks[0].blocks[0], "kernel", nn.Parameter(torch.ones(3, 4))),
        lambda model: model.weights[0].assign_add(1),
    ],
)
def test_changes_are_seen(change):
    models = [built(everything())]
    models.append(copy.deepcopy(models[0]))
    jitted = emberjit.jit(lambda x: (models[1](x), models[1].losses), strict=True)
    results = []
    for model, function in zip(models, (lambda x: (models[0](x), models[0].losses), jitted)):
        torch.manual_seed(0)
        function(X)
        change(model)
        torch.manual_seed(0)
        results.append(function(X))
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_threads_with_scopes_of_their_own():
    def work(number):
        for _ in range(20):
            with StatelessScope({layer.bias: [number, number]} if number else {}):
                results.append(bool((jitted(X * 0) == number).all()))

    layer, results = built(Dense(2)), []
    jitted = emberjit.jit(layer, strict=True)
    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 60 and emberjit.stats(jitted).replayed > 40
