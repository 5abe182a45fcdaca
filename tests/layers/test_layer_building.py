"""Building, `add_weight` and the methods of weights."""

import functools
import math
import threading
import weakref

import numpy as np
import pytest
import torch
from layer_zoo import Chain, Dense, Tally, built, same
from torch import nn

from emberjit import Layer

X = torch.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    "start",
    [lambda d: d(X), lambda d: d.forward(X), lambda d: d(x=X), lambda d: d.build((None, 3))],
)
def test_builds_once(start):
    layer = Dense(4)
    assert not layer.built and layer.weights == []
    start(layer)
    weights = layer.weights
    layer(X)
    layer.build((None, 3))
    assert layer.built and same(layer.weights, weights)
    assert [tuple(weight.shape) for weight in weights] == [(3, 4), (4,)]


def test_shapes_are_matched_by_name():
    class Attention(Layer):
        def build(self, value_shape, query_shape, key_shape=None):
            self.shapes = query_shape, value_shape, key_shape

        def call(self, query, value, key=None, scale=1):
            return query

    layer = Attention()
    layer(torch.ones(1, 2), value=torch.ones(3, 4), scale=2)
    assert layer.shapes == ((1, 2), (3, 4), None)
    Attention.build = lambda self, query_shape, other: None
    with pytest.raises(ValueError, match=r"Attention.*'other'"):
        Attention()(X, X)


def test_nested_inputs_give_nested_shapes():
    class Joined(Layer):
        def build(self, input_shape):
            self.shapes = input_shape

        def call(self, inputs):
            return inputs["a"]

    layer = Joined()
    result = layer({"a": np.ones((1, 2)), "b": [X, None]})
    assert layer.shapes == {"a": (1, 2), "b": [(2, 3), None]}
    assert result.dtype is torch.float32


@pytest.mark.parametrize("by_hand", [False, True])
def test_failed_build_leaves_nothing(by_hand):
    class Picky(Layer):
        def __init__(self):
            super().__init__()
            self.inner, self.extra, self.plain = Dense(2), [], nn.ModuleList()
            self.attempts = []

        def build(self, input_shape):
            self.inner.build(input_shape)
            self.kernel = self.add_weight(input_shape[-1:])
            self.extra.append(self.add_weight())
            self.plain.append(nn.Linear(1, 1))
            self.add_weight()
            self.built = True
            self.attempts.append(input_shape)
            if input_shape[-1] != 3:
                raise KeyError("wrong")

        def call(self, x):
            return self.inner(x * self.kernel)

    layer = Picky()
    with pytest.raises(KeyError):
        layer.build((1, 5)) if by_hand else layer(torch.ones(1, 5))
    assert not layer.built and not layer.inner.built and not hasattr(layer, "kernel")
    assert layer.weights == layer.extra == [] and not layer.state_dict()
    with pytest.raises(ValueError, match="not built"):
        layer.parameters()
    assert layer(X).shape == (2, 2) and len(layer.weights) == 7 and len(layer.attempts) == 2


def test_build_of_a_base_class_and_of_a_mixin():
    class Mixin:
        def build(self, input_shape):
            super().build(input_shape)
            assert not self.built
            self.gain = self.add_weight((), "ones")

    class Gained(Mixin, Dense):
        pass

    layer = Gained(2)
    layer.build((None, 3))
    assert layer.built and list(layer.state_dict()) == ["kernel", "bias", "gain"]


def test_composite_is_built_by_hand_on_zeros():
    model = Chain(Dense(4), nn.BatchNorm1d(4), Tally())
    model.build((None, 3))
    assert model.built and len(list(model.parameters())) == 6
    assert model.blocks[1].num_batches_tracked == 0
    with pytest.raises(ValueError, match="call it on real data"):
        Chain(nn.Embedding(3, 3), Dense(1)).build((None, 3))


@pytest.mark.parametrize(
    "first_call",
    [
        lambda layer: torch.inference_mode()(layer)(X),
        lambda layer: torch.no_grad()(layer)(X),
        lambda layer: torch.vmap(layer)(X),
        lambda layer: torch.func.grad(lambda x: layer(x).sum())(X),
    ],
)
def test_weights_outlive_the_modes_of_the_first_call(first_call):
    layer = Dense(2)
    first_call(layer)
    layer(X).sum().backward()
    assert torch.equal(layer.bias.grad, torch.full((2,), 2.0))


def test_threads_build_once():
    class Slow(Dense):
        def build(self, input_shape):
            builds.append(self)
            other.start()
            other.join(0.05)
            super().build(input_shape)

    layer, builds, results = Slow(2), [], []
    other = threading.Thread(target=lambda: results.append(layer(X)))
    results.append(layer(X))
    other.join()
    assert len(builds) == 1 and torch.equal(*results)


def test_conversion_before_the_build():
    class Late(Layer):
        def build(self, input_shape):
            self.inner, self.linear = Dense(3), nn.Linear(3, 3)
            self.raw = nn.Parameter(torch.ones(1, device=self.device))
            self.steps = self.add_weight(dtype="int64", trainable=False)
            self.small = self.add_weight(dtype=torch.float16)

        def call(self, x):
            return self.linear(self.inner(x))

    for layer in (Late(dtype="float64"), Late().double(), nn.Sequential(Late()).to(torch.float64)):
        assert layer(X.double()).dtype is torch.float64
        dtypes = [weight.dtype for weight in layer.state_dict().values()]
        assert dtypes == [torch.float64, torch.float16, torch.int64] + [torch.float64] * 4
    for layer in (Late(device="meta"), Late().to("meta")):
        layer(X.to("meta"))
        assert all(weight.is_meta for weight in layer.weights)


def test_defaults_of_a_weight():
    layer = Layer()
    scalar, count = layer.add_weight(), layer.add_weight((2,), None, "int32", trainable=False)
    assert type(scalar) is type(count) is nn.Parameter
    assert scalar.shape == () and scalar.dtype is torch.float32 and scalar.requires_grad
    assert count.tolist() == [0, 0] and not count.requires_grad


@pytest.mark.parametrize(
    ("name", "deviation", "bound"),
    [
        (None, math.sqrt(2 / 1200), math.sqrt(6 / 1200)),
        ("glorot_normal", math.sqrt(2 / 1200), 2.28 * math.sqrt(2 / 1200)),
        ("he_uniform", math.sqrt(2 / 200), math.sqrt(6 / 200)),
        ("HeNormal", math.sqrt(2 / 200), 2.28 * math.sqrt(2 / 200)),
        ("lecun_uniform", math.sqrt(1 / 200), math.sqrt(3 / 200)),
        ("lecun_normal", math.sqrt(1 / 200), 2.28 * math.sqrt(1 / 200)),
        ("random_normal", 0.05, 0.3),
        ("uniform", 0.05 / math.sqrt(3), 0.05),
        ("truncated_normal", 0.044, 0.1),
    ],
)
def test_random_initializers(name, deviation, bound):
    torch.manual_seed(0)
    weight = Layer().add_weight((4, 50, 250), name).detach()
    assert weight.std() == pytest.approx(deviation, rel=0.02)
    assert weight.abs().max() <= bound * 1.0001


def test_other_initializers():
    add = Layer().add_weight
    assert torch.equal(add((2, 3), "identity"), torch.eye(2, 3))
    matrix = add((2, 3, 4), "orthogonal").reshape(6, 4)
    torch.testing.assert_close(matrix.T @ matrix, torch.eye(4))
    for initializer in (
        "ones",
        torch.ones,
        nn.init.ones_,
        functools.partial(nn.init.constant_, val=1),
        lambda shape, dtype=None: torch.ones(shape, dtype=dtype),
        lambda sizes, kind: torch.ones(sizes, dtype=kind),
        lambda shape: np.ones(shape),
    ):
        assert torch.equal(add((2, 3), initializer), torch.ones(2, 3))


@pytest.mark.parametrize(
    "keywords",
    [
        {"shape": (None, 2)},
        {"shape": (-1,)},
        {"shape": "kernel"},
        {"initializer": "nonsense"},
        {"initializer": lambda shape, dtype: torch.ones(7)},
        {"initializer": "orthogonal"},
        {"initializer": "normal", "dtype": "int32", "trainable": False},
        {"dtype": "int32"},
        {"regularizer": "l3"},
        {"constraint": 3},
    ],
)
def test_bad_weight_is_refused(keywords):
    layer = Layer(name="mine")
    with pytest.raises(ValueError, match="'odd' of layer 'mine'"):
        layer.add_weight(name="odd", **keywords)
    assert layer.weights == []


def test_assignments():
    layer = built(Chain(Dense(3), nn.BatchNorm1d(3)))
    for weight in layer.weights:
        assert weight.assign(np.full(weight.shape, 2)) is weight
        weight.assign_add(3).assign_sub(torch.ones(weight.shape, requires_grad=True))
        assert weight.is_leaf and (weight == 4).all()
    kernel = layer.blocks[0].kernel
    for method in (kernel.assign, kernel.assign_add):
        with pytest.raises(ValueError, match=r"'kernel' of layer 'dense'.*\(3, 3\).*\(2,\)"):
            method([1, 2])
    assert (kernel == 4).all()


def test_memory_goes_with_the_last_reference():
    layer = built(Chain(Dense(3), nn.BatchNorm1d(3)))
    references = [weakref.ref(weight) for weight in layer.weights]
    del layer
    assert not any(reference() is not None for reference in references)


def test_forgotten_init_and_call():
    class Forgetful(Layer):
        def __init__(self):
            self.kernel = self.add_weight()

    with pytest.raises(RuntimeError, match=r"super\(\).__init__"):
        Forgetful()
    with pytest.raises(NotImplementedError, match="no `call`"):
        Layer()(X)
