"""`StatelessScope` and `stateless_call`."""

import copy
import threading

import numpy as np
import pytest
import torch
from layer_zoo import Chain, Dense, Tally, built, mixed
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from emberjit import Layer, StatelessScope, jit

X = torch.linspace(-1, 2, 12).reshape(4, 3)


def variable(value=0.0):
    weight = Layer(name="owner").add_weight((2,), "zeros", trainable=False)
    return weight.assign([value] * 2)


def values_of(model):
    """Other values than the model's own, as `stateless_call` takes them."""
    lists = model.trainable_weights, model.non_trainable_weights
    return [[weight.detach() + 1 for weight in weights] for weights in lists]


@pytest.mark.parametrize("form", [list, dict, iter])
def test_reads_give_the_substitute(form):
    first, second = variable(), variable(1)
    with StatelessScope(form([(first, np.array([2, 3]))])) as scope:
        assert (first + second).tolist() == [3, 4] and first.numpy().tolist() == [2, 3]
        assert torch.stack([first, second]).sum() == 7 and torch.add(1, other=first)[0] == 3
    assert first.tolist() == [0, 0] and scope.get_current_value(second) is None


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        "w.assign([2, 1])",
        "w.assign_add(step)",
        "w.assign_sub(-step)",
        "w.add_(step)",
        "layer.w += step",
        "w[0] = 2",
        "w[:1].mul_(2)",
        "w.data.add_(step)",
        "w.data = w + step",
        "w.numpy()[0] = 2",
        "torch.add(w, step, out=w)",
        "torch._foreach_add_([w], [step])",
        "layer.set_weights([w + step])",
        "layer.load_state_dict({'w': w + step})",
    ],
)
def test_writes_are_collected(write, is_mapped):
    layer, substitute = Layer(), torch.ones(2)
    layer.w = w = variable(0 if is_mapped else 1)
    before = w.clone()
    with StatelessScope({w: substitute} if is_mapped else {}) as scope:
        exec(write, {"torch": torch, "layer": layer, "w": w, "step": torch.tensor([1.0, 0.0])})
        assert w.tolist() == scope.get_current_value(layer.w).tolist() == [2, 1]
    assert scope.get_current_value(w).tolist() == [2, 1]
    assert layer.w is w and torch.equal(w, before) and substitute.tolist() == [1, 1]


def test_buffers_of_adopted_modules_are_variables():
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(3))

        def forward(self, x):
            self.mean = self.mean + x.mean(0)
            return x

    model = Chain(Average(), nn.BatchNorm1d(3))
    before, expected = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    with StatelessScope() as scope:
        model.blocks[1](model(X))
    expected.blocks[1](expected(X))
    assert_close(list(map(scope.get_current_value, model.buffers())), list(expected.buffers()))
    assert_close(model.state_dict(), before)


def test_scopes_nest_and_survive_exceptions():
    first, second = variable(), variable()
    with StatelessScope({first: [1, 1], second: [2, 2]}) as outer:
        with pytest.raises(KeyError), StatelessScope({first: [5, 5]}) as inner:
            second.add_(first)
            first.assign_add(1)
            raise KeyError
        assert (first[0], second[0]) == (1, 2)
        with pytest.raises(RuntimeError, match="open already"), outer:
            pass
    assert [inner.get_current_value(one)[0] for one in (first, second)] == [6, 7]
    assert first.assign_add(1).tolist() == [1, 1] and second.tolist() == [0, 0]


def test_scopes_are_per_thread():
    def work(number):
        with StatelessScope({weight: [number, number]}):
            barrier.wait()
            seen[number] = weight.assign_add(1).tolist()
            barrier.wait()

    weight, barrier, seen = variable(), threading.Barrier(3), {}
    threads = [threading.Thread(target=work, args=(number,)) for number in (10, 20)]
    for thread in threads:
        thread.start()
    barrier.wait()
    seen[0] = weight.assign_add(1).tolist()
    barrier.wait()
    for thread in threads:
        thread.join()
    assert seen == {0: [1, 1], 10: [11, 11], 20: [21, 21]} and weight.tolist() == [1, 1]


def test_bad_mapping():
    with pytest.raises(ValueError, match=r"'variable' of layer 'owner'.*\(2,\).*\(3,\)"):
        StatelessScope([(variable(), torch.ones(3))])
    with pytest.raises(ValueError, match="must be variables"):
        StatelessScope({"kernel": torch.ones(3)})


def test_layer_built_inside_a_scope():
    class Late(Tally):
        def build(self, input_shape):
            self.linear = nn.Linear(3, 3)
            nn.init.ones_(self.linear.weight)
            super().build(input_shape)
            self.total.assign([1, 1, 1])

    with StatelessScope() as scope:
        model = Chain(Late(), nn.Linear(3, 3))
        nn.init.ones_(model.blocks[1].weight)
        model(X)
    late = model.blocks[0]
    assert len(list(model.parameters())) == len(model.torch_params) == 6
    assert (late.linear.weight == 1).all() and (model.blocks[1].weight == 1).all()
    assert late.total.tolist() == [1, 1, 1]
    assert_close(scope.get_current_value(late.total), X.sum(0) + 1)


def test_stateless_call_is_the_call_on_other_values():
    model = built(mixed())
    given, before, old_losses = values_of(model), model.get_weights(), model.losses
    expected = copy.deepcopy(model)
    for weight, value in zip(
        expected.trainable_weights + expected.non_trainable_weights, given[0] + given[1]
    ):
        weight.assign(value)
    results = model.stateless_call(*given, X, return_losses=True, training=True)
    assert_close(results, (expected(X), expected.non_trainable_weights, expected.losses))
    assert len(model.stateless_call(*given, X)) == 2
    assert_close((model.get_weights(), model.losses), (before, old_losses))
    assert_close(given, values_of(model))


def test_output_that_is_a_variable():
    class Total(Tally):
        def call(self, x):
            return {"total": self.total.assign_add(x.sum(0))}

    layer = built(Total())
    outputs, (total,) = layer.stateless_call(*values_of(layer), X)
    assert_close((outputs["total"], total), (X.sum(0) + 1,) * 2)


def test_wrong_values_for_a_stateless_call():
    layer = built(Tally(name="mine"))
    with pytest.raises(ValueError, match=r"'mine'.* 1 trainable weights \('scale'\).* 0 values"):
        layer.stateless_call([], [torch.ones(3)], X)
    with pytest.raises(ValueError, match=r"'total' of layer 'mine'.*\(3,\).*\(2,\)"):
        layer.stateless_call([torch.ones(())], [torch.ones(2)], X)


def test_grad_and_vmap():
    def loss(trainable, x):
        y, state, losses = model.stateless_call(trainable, others, x, return_losses=True)
        return y.square().sum() + sum(losses), state

    model = built(mixed())
    trainable, others = values_of(model)
    batches, expected = torch.stack([X, X.flip(1) * 2]), []
    for x in batches:
        leaves = [value.clone().requires_grad_() for value in trainable]
        value, state = loss(leaves, x)
        expected.append((list(torch.autograd.grad(value, leaves)), state))
    gradient = torch.func.grad(loss, has_aux=True)
    assert_close(gradient(trainable, X), expected[0])
    stacked = [[torch.stack(pair) for pair in zip(*part)] for part in zip(*expected)]
    assert_close(torch.vmap(gradient, (None, 0))(trainable, batches), stacked, atol=1e-3, rtol=1e-3)
    ensemble = [torch.stack([value, value]) for value in trainable]
    assert_close(torch.vmap(loss, (0, None))(ensemble, X)[1][0][1], expected[0][1][0])
    assert all(weight.grad is None for weight in model.weights)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        return weight * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


def test_custom_function_gets_the_substitute_or_refuses():
    class Custom(Dense):
        def call(self, x):
            return Doubled.apply(self.bias)

    class Plain(nn.PReLU):
        def forward(self, x):
            return Doubled.apply(self.weight)

    layer, bias = built(Custom(1)), torch.ones(1, requires_grad=True)
    layer.stateless_call([layer.kernel, bias], [], X)[0].backward()
    assert bias.grad == 2 and layer.bias.grad is None
    with pytest.raises(
        RuntimeError, match=r"custom autograd function got weight 'blocks.0.weight'"
    ):
        Chain(Plain()).stateless_call([bias], [], X)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(weight)
        return x * weight

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0], None


def test_custom_function_saves_a_constant_substitute_or_refuses():
    class Custom(Dense):
        def call(self, x):
            with torch.no_grad():
                Doubled.apply(self.bias)
            return Product.apply(x, self.bias)

    class Plain(nn.PReLU):
        def forward(self, x):
            return Product.apply(x, self.weight)

    layer, bias, x = built(Custom(1)), torch.full((1,), 3.0), X.clone().requires_grad_()
    layer.stateless_call([layer.kernel, bias], [], x)[0].sum().backward()
    assert (x.grad == 3).all()
    with pytest.raises(RuntimeError, match="custom autograd function"):
        Chain(Plain()).stateless_call([bias], [], x)
    with torch.no_grad():
        assert_close(Chain(Plain()).stateless_call([bias], [], x)[0], X * 3)


@pytest.mark.parametrize("wrap", [lambda function: function, jit], ids=["eager", "jit"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpoint_is_right_around_a_scope_and_refused_in_one(reentrant, wrap):
    class Saving(Chain):
        def call(self, x):
            return checkpoint(self.blocks[0], x, use_reentrant=reentrant)

    inner, x = built(Dense(1)), X.clone().requires_grad_()
    values = [torch.full_like(weight, 2) for weight in inner.weights]
    stateless = wrap(lambda layer, x: layer.stateless_call(values, [], x)[0])
    checkpoint(stateless, inner, x, use_reentrant=reentrant).sum().backward()
    assert (x.grad == 2).all()
    with pytest.raises(RuntimeError, match=r"weight 'kernel' of.*around the whole scope"):
        stateless(Saving(inner), x)
    with torch.no_grad():
        assert_close(stateless(Saving(inner), x), stateless(inner, x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused():
    with pytest.raises(ValueError, match="TorchScript"):
        Chain(torch.jit.script(nn.PReLU())).stateless_call([torch.ones(1)], [], X)
