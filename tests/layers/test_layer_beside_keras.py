"""The same definitions on Keras's layer and on ours, and each inside the other."""

import os

import numpy as np
import pytest
import torch
from layer_zoo import Chain, Dense, Masking, Probe, built, define, ours
from torch.testing import assert_close

import emberjit

os.environ["KERAS_BACKEND"] = "torch"
import keras

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation|.* not listed yet")
theirs = define(keras.layers.Layer)
X = torch.linspace(-1, 2, 24).reshape(2, 4, 3) * torch.tensor([1, 1, 1, 0]).reshape(4, 1)


def compare(observe):
    """`observe` gets the layers of one library, and the library."""
    assert_close(observe(ours, emberjit), observe(theirs, keras))


def filled(model):
    model(X)
    random = np.random.default_rng(0)
    model.set_weights([random.normal(size=np.shape(old)) for old in model.get_weights()])
    return model


def tensors(weights):
    return [
        torch.as_tensor(getattr(weight, "value", weight)).detach().clone() for weight in weights
    ]


def listings(model):
    names = ("weights", "trainable_weights", "non_trainable_weights")
    names += tuple(name.replace("weights", "variables") for name in names)
    return [tensors(getattr(model, name)) for name in names] + [model.built, model.trainable]


def stack(zoo):
    inner = zoo.Chain(zoo.Tally(), zoo.Activity(), zoo.Dense(3, regularizer="l1"))
    shared = zoo.Dense(3, regularizer="l2")
    return zoo.Chain(shared, zoo.Activity(), inner, shared)


def test_tracking():
    def observe(zoo, library):
        class Woven(library.Layer):
            def __init__(self):
                super().__init__()
                self.kernels, self.biases, self.first, self.second = [], [], [], {}
                self.head = stack(zoo)
                self.count = self.add_weight((), "zeros", trainable=False)

            def build(self, input_shape):
                for size in (4, 5):
                    self.kernels.append(self.add_weight((3, size)))
                    self.biases.append(self.add_weight((size,)))
                    self.first.append(zoo.Dense(size))
                    self.second[str(size)] = (zoo.Dense(size + 2),)
                self.add_weight((7,))
                self.spare = self.add_weight((8,))

            def call(self, x):
                parts = [*self.first, *(part for (part,) in self.second.values()), self.head]
                return torch.cat([part(x) for part in parts], -1)

        model = Woven()
        seen = [listings(model), listings(filled(model)), model.count_params(), model(X)]
        del model.spare
        model.kernels.pop()
        return [*seen, listings(model)]

    compare(observe)


def test_freezing():
    def observe(zoo, library):
        model, seen = filled(stack(zoo)), []
        inner = model.blocks[2]
        for layer, flag in ((inner, False), (model, False), (inner, True), (model, True)):
            layer.trainable = flag
            model(X)
            seen += [listings(model), listings(inner), model.losses]
        return [*seen, listings(filled(zoo.Tally(trainable=False)))]

    compare(observe)


def test_losses():
    def observe(zoo, library):
        model, seen = filled(stack(zoo)), []
        inner = model.blocks[2]
        for layer in (model, model, inner, model):
            layer(X * len(seen))
            seen += [model.losses, inner.losses]
        model.add_loss([torch.tensor(1.0), torch.tensor(2.0)])
        return [*seen, model.losses]

    compare(observe)


def test_stateless_calls():
    def observe(zoo, library):
        model = filled(stack(zoo))
        trainable = [(value * 2).requires_grad_() for value in tensors(model.trainable_variables)]
        others = [value + 1 for value in tensors(model.non_trainable_variables)]
        y, state, losses = model.stateless_call(trainable, others, X, return_losses=True)
        gradients = torch.autograd.grad(y.sum() + sum(losses), trainable)
        total = model.non_trainable_weights[0]
        with library.StatelessScope([(total, torch.ones(3))]) as scope:
            total.assign_sub(total * 3)
        return y, state, losses, gradients, scope.get_current_value(total), listings(model)

    compare(observe)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("training", [False, True])
def test_training_and_masks(training):
    def observe(zoo, library):
        class Attention(library.Layer):
            def call(self, query, value, query_mask=None, value_mask=None):
                return query_mask, value_mask is None

        probe, passing = zoo.Probe(), zoo.Dense(2)
        passing.supports_masking = True
        zoo.Chain(zoo.Masking(), zoo.Chain(passing), probe)(X, training=training)
        return probe.seen.training, probe.seen.mask, Attention()(zoo.Masking()(X), X)

    compare(observe)


@pytest.mark.parametrize("name", ["non_neg", "unit_norm", "max_norm", "min_max_norm"])
def test_named_constraints(name):
    weight = emberjit.Layer().add_weight((4, 3), lambda shape: X[0], constraint=name)
    torch.optim.SGD([weight]).step()
    assert_close(weight.detach(), keras.constraints.get(name)(X[0]))


def test_keras_objects_as_options():
    layer = emberjit.Layer()
    weight = layer.add_weight(
        (2, 3),
        keras.initializers.Constant(-2.0),
        regularizer=keras.regularizers.L1(0.5),
        constraint=keras.constraints.NonNeg(),
    )
    assert layer.losses == [6]
    torch.optim.SGD([weight]).step()
    assert not weight.any()


@pytest.mark.parametrize("is_subclassed", [False, True])
def test_layer_inside_a_keras_model(is_subclassed):
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.ours, self.head = layer, keras.layers.Dense(1)

        def call(self, x, training=None):
            return self.head(self.ours(x))

    keras.utils.set_random_seed(0)
    probe, x = Probe(), X.reshape(8, 3).numpy()
    layer = Chain(Dense(4), probe)
    with pytest.raises(ValueError, match="not built"):
        Subclassed()
    layer.build((None, 3))
    parts = [keras.Input((3,)), keras.layers.TorchModuleWrapper(layer), keras.layers.Dense(1)]
    model = Subclassed() if is_subclassed else keras.Sequential(parts)
    model.compile("sgd", "mse")
    before = layer.get_weights()
    losses = model.fit(x, x.sum(1), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0] and probe.seen.training is True
    assert len(model.trainable_weights) == 4 and (layer.get_weights()[0] != before[0]).all()
    assert model.predict(x, verbose=0).shape == (8, 1) and probe.seen.training is False


@pytest.mark.parametrize("wrap", [lambda model: model, emberjit.jit], ids=["eager", "jit"])
def test_keras_model_has_the_losses_of_a_layer_inside(wrap):
    def evaluate(inner):
        model = keras.Model(inputs := keras.Input((3,)), inner(inner(inputs)))
        model = wrap(model)
        model.compile("sgd", "mse")
        loss = model.evaluate(x, x, batch_size=2, verbose=0)
        return loss, len(model.losses)

    x = X.reshape(8, 3).numpy()
    twin = filled(theirs.Chain(theirs.Dense(3, "l2"), theirs.Activity()))
    layer = filled(Chain(Dense(3, "l2"), ours.Activity()))
    wrapper = keras.layers.TorchModuleWrapper(layer, output_shape=(None, 3))
    assert evaluate(wrapper) == pytest.approx(evaluate(twin))
    outer = Chain(wrapper)
    outer(X)
    assert len(outer.losses) == 2


def test_keras_layers_inside_a_layer():
    dense = keras.layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1")
    norm = keras.layers.BatchNormalization()
    model = Chain(dense, Dense(3), dense, theirs.Chain(norm))
    model.blocks[1].build((None, 3))
    with pytest.raises(ValueError, match=r"'blocks.0'.* is not built"):
        model.parameters()
    with pytest.raises(ValueError, match="is not built"):
        Chain(model.blocks[3]).parameters()
    built(model, 2, 4, 3)
    assert (len(model.trainable_weights), len(model.non_trainable_weights)) == (6, 2)
    model.eval()(X)
    _, state = model.stateless_call(
        model.trainable_weights, model.non_trainable_weights, X, training=True
    )
    assert not norm.moving_mean.value.any()
    model.train()(X)
    assert norm.moving_mean.value.all() and len(model.losses) == 3
    assert_close(state, tensors(model.non_trainable_weights))
    model.trainable = False
    assert not norm.trainable and not any(weight.requires_grad for weight in model.weights)
    model.trainable = True
    assert len(model.trainable_weights) == 6


def test_masks_cross_between_the_libraries():
    probe = Probe()
    Chain(keras.layers.Masking(), probe)(X)
    assert probe.seen.mask.tolist() == [[True, True, True, False]] * 2
    assert_close(Chain(Masking(), keras.layers.GlobalAveragePooling1D())(X), X[:, :3].mean(1))
