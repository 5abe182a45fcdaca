"""A layer under torch's own tools, and what is stored of it."""

import copy
import doctest
import gc
import io
import pickle
import pickletools
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from layer_zoo import Chain, Dense, Tally, built, mixed, same
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import emberjit
from emberjit import Layer

X = torch.linspace(-1, 2, 12).reshape(4, 3)


class Listed(Layer):
    """Everything is made in the build, and lies in containers."""

    def build(self, input_shape):
        self.parts = [self.add_weight(input_shape[-1:], regularizer="l1"), self.add_weight((1,))]
        self.state = {"calls": self.add_weight((), "zeros", trainable=False)}
        self.inner = {"dense": Dense(3), "norm": nn.BatchNorm1d(3)}
        self.add_weight()

    def call(self, x):
        self.state["calls"].assign_add(1)
        return self.inner["norm"](self.inner["dense"](x * torch.cat(self.parts)[1:]))


def saved_and_loaded(value, **keywords):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **keywords)


def by_assignment(model):
    twin = built(mixed())
    twin.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return twin


def converted(future):
    def convert(model):
        twin = copy.deepcopy(model)
        future(True)
        try:
            return twin.double().float()
        finally:
            future(False)

    return convert


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": lambda model: saved_and_loaded(model, weights_only=False),
    "assign": by_assignment,
    "overwrite": converted(torch.__future__.set_overwrite_module_params_on_conversion),
    "swap": converted(torch.__future__.set_swap_module_params_on_conversion),
}


@pytest.mark.parametrize("how", COPIES)
def test_copies_are_whole_and_apart(how):
    model = mixed()
    model(X)
    twin, before = COPIES[how](model), copy.deepcopy(model.state_dict())
    assert_close(twin.state_dict(), before)
    twin.blocks[1].running_mean.assign_add(1)
    twin.blocks[0].kernel.assign(-torch.ones(3, 4))
    twin(X).sum().backward()
    torch.optim.SGD(twin.parameters(), lr=0).step()
    assert not twin.blocks[0].kernel.any() and len(twin.losses) == 2
    twin.trainable = False
    twin.trainable = True
    twin.blocks.append(nn.PReLU())
    assert len(twin.trainable_weights) == len(model.trainable_weights) + 1
    assert_close(model.state_dict(), before)


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_copy_of_an_unbuilt_layer(how):
    model = mixed().double()
    twin = COPIES[how](model)
    with pytest.raises(ValueError, match="not built"):
        list(nn.Sequential(twin).parameters())
    assert twin(X.double()).dtype is torch.float64 and not model.blocks[0].built


def test_pickles_name_nothing_private():
    model = Chain(Listed(), mixed())
    model(X)
    model.plain = Layer()
    texts = [text for _, text, _ in pickletools.genops(pickle.dumps(model)) if type(text) is str]
    assert [text for text in texts if "emberjit" in text] == ["emberjit"]
    loaded = saved_and_loaded(model.state_dict(keep_vars=True), weights_only=True)
    assert_close(loaded, model.state_dict())


def test_stored_pickle_still_loads():
    model = torch.load(Path(__file__).with_name("layer.pt"), weights_only=False)
    dense, waiting = model.blocks
    assert model(torch.ones(1, 2)).tolist() == [[4.0]] and waiting.total.tolist() == [9.0]
    assert model.losses == [] and not dense.trainable
    model.trainable = True
    assert [loss.item() for loss in model.losses] == [pytest.approx(0.05)]
    assert list(model.state_dict())[:3] == ["variable", "blocks.0.kernel", "blocks.0.bias"]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("holder", [Chain, nn.Sequential])
def test_unbuilt_layer_loads(holder, assign):
    source, target = (holder(Listed(), mixed()) for _ in range(2))
    source(X)
    state = copy.deepcopy(source.state_dict())
    result = target.load_state_dict(state, assign=assign)
    assert not result.missing_keys and not result.unexpected_keys
    assert_close(dict(target.state_dict()), dict(state))
    if not assign:
        for value in state.values():
            value.zero_()
    with warnings.catch_warnings(action="error"):
        for one in (copy.deepcopy(target), target):
            assert_close(one(X), copy.deepcopy(source)(X))
    source(X)
    assert list(target.state_dict()) == list(source.state_dict())
    assert_close(target.state_dict(), source.state_dict())


def test_build_by_hand_takes_the_loaded_values():
    class Eager(Chain):
        def build(self, input_shape):
            self.blocks[0].build(input_shape)
            self.gain = self.add_weight()

    source, target = built(Eager(Dense(2))), Eager(Dense(2))
    target.load_state_dict(source.state_dict())
    target.build((None, 3))
    assert_close(target.weights, source.weights)


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize(
    ("key", "value"), [("bias", torch.ones(5)), ("bias", None), ("other", torch.ones(1))]
)
def test_state_that_does_not_fit_changes_nothing(is_built, key, value):
    good = {"kernel": torch.ones(3, 2), "bias": torch.ones(2)}
    state = {name: one for name, one in {**good, key: value}.items() if one is not None}
    layer = built(Dense(2, name="mine")) if is_built else Dense(2, name="mine")
    before = layer.get_weights()
    with pytest.raises(ValueError, match=f"'mine'.*{key}") as caught:
        layer.load_state_dict(state)
        layer(X)
    assert isinstance(caught.value, RuntimeError) and layer.built is is_built
    assert_close(layer.get_weights(), before)
    layer.load_state_dict(good)
    assert layer(torch.ones(3)).tolist() == [4, 4]


def test_partial_state_for_an_unbuilt_layer():
    layer = Dense(2)
    layer.load_state_dict({"bias": torch.ones(2), "other": 1}, strict=False)
    assert built(layer).bias.tolist() == [1, 1]
    plain = nn.Sequential(Dense(2))
    plain.load_state_dict({"0.bias": torch.ones(2)})
    with pytest.warns(UserWarning, match="Missing.*kernel"):
        plain(X)


def test_functional_call():
    class WithLosses(nn.Sequential):
        def forward(self, x):
            return self[0](x).square().sum() + sum(self[0].losses)

    model, source = (WithLosses(built(Chain(Listed(), mixed()))) for _ in range(2))
    before, weights = copy.deepcopy(model.state_dict()), model[0].weights
    values = copy.deepcopy(source.state_dict())
    trained = {key: values[key] for key, one in model.named_parameters() if one.requires_grad}
    for value in trained.values():
        value.requires_grad_()
    loss, expected = functional_call(model, values, X), source(X)
    assert_close(loss, expected)
    assert_close(values, source.state_dict())
    loss.backward()
    expected.backward()
    assert_close(
        [one.grad for one in trained.values()], [source.get_parameter(key).grad for key in trained]
    )
    assert_close(model.state_dict(), before)
    assert same(model[0].weights, weights)


def test_hooks():
    layer, seen = Dense(2), []
    layer.register_forward_pre_hook(lambda _, args: torch.cat([args[0], args[0]], 1))
    layer.register_forward_hook(lambda _, args, output: seen.append(output.shape))
    layer.register_full_backward_hook(lambda _, inputs, outputs: seen.append(inputs[0].shape))
    layer(X.clone().requires_grad_(), training=True).sum().backward()
    assert seen == [(4, 2), (4, 6)]


def test_parametrization():
    layer = built(Dense(3))
    nn.utils.parametrizations.orthogonal(layer, "kernel")
    assert_close(layer(X).norm(dim=1), X.norm(dim=1))
    assert len(layer.trainable_weights) == 2


def test_distributed_data_parallel(tmp_path, monkeypatch):
    def trained(layer, wrap):
        caller = wrap(layer)
        optimizer = torch.optim.SGD(caller.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            (caller(X, training=True).square().sum() + sum(layer.losses)).backward()
            optimizer.step()
        return layer.state_dict()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    # A wrapper must never be the group's last owner: it would join gloo's threads holding the GIL.
    group = dist.group.WORLD
    try:
        with pytest.raises(ValueError, match="not built"):
            nn.parallel.DistributedDataParallel(mixed())
        model = built(mixed())
        expected = trained(copy.deepcopy(model), lambda layer: layer)
        assert_close(trained(model, nn.parallel.DistributedDataParallel), expected)
    finally:
        gc.collect()
        dist.destroy_process_group(group)


@pytest.mark.parametrize("cls", [Layer, emberjit.StatelessScope])
def test_docstring_examples(cls):
    (test,) = doctest.DocTestFinder(recurse=False).find(cls)
    assert test.examples and not doctest.DocTestRunner().run(test).failed


def test_state_keys_are_paths():
    assert list(built(Chain(Tally(), Listed())).state_dict()) == [
        *("blocks.0.scale", "blocks.0.total", "blocks.1.variable"),
        *(f"blocks.1.{path}" for path in ("parts.0", "parts.1", "state.calls")),
        *(f"blocks.1.inner.dense.{name}" for name in ("kernel", "bias")),
        *(f"blocks.1.inner.norm.{name}" for name in nn.BatchNorm1d(1).state_dict()),
    ]


def test_state_of_an_unbuilt_sublayer_outlasts_its_parents_build():
    class Tied(Chain):
        def build(self, input_shape):
            self.gain = self.same = self.add_weight()

    source, target = built(Tied(Dense(2))), Tied(Dense(2))
    target.load_state_dict(source.state_dict())
    assert_close(target.double()(X.double()), source(X).double())


def test_averaged_model_pairs_the_right_weights():
    model = built(Chain(Listed(), mixed()))
    average = torch.optim.swa_utils.AveragedModel(built(Chain(Listed(), mixed())))
    average.update_parameters(model)
    assert_close(average.module.state_dict(), model.state_dict())


def test_layer_on_the_meta_device_takes_a_state():
    with torch.device("meta"):
        model = mixed()
    source = built(mixed())
    model.load_state_dict(copy.deepcopy(source.state_dict()), assign=True)
    assert_close(model(X), source(X))
    assert Dense(2, device="meta").to("cpu")(X).shape == (4, 2)


def test_children_are_replaced_in_place():
    model = built(mixed())
    model.norm = nn.BatchNorm1d(1)
    nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model.norm) is type(model.blocks[1]) is nn.SyncBatchNorm
