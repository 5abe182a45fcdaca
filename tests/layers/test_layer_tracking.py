"""Tracking, freezing, and the ways to list and set weights."""

import collections
import copy
import json

import numpy as np
import pytest
import torch
from layer_zoo import Chain, Dense, Tally, built, mixed, same
from torch import nn

from emberjit import Layer

Pair = collections.namedtuple("Pair", ["left", "right"])


def paths(layer):
    """The keys of the weights, on which every listing must agree."""
    named = dict(layer.named_parameters())
    assert same(named.values(), layer.parameters()) and same(layer.variables, layer.weights)
    assert same(layer.torch_params.values(), layer.parameters())
    assert same(nn.Sequential(layer).parameters(), layer.parameters())
    assert list(layer.torch_params) == list(named)
    assert set(layer.parameters()) == set(layer.weights)
    assert all(layer.get_parameter(path) is weight for path, weight in named.items())
    return list(layer.state_dict())


def test_containers_at_any_depth():
    layer = Layer()
    layer.sizes, layer.nest = [1, 2], {"a": [], 3: (built(Dense(1)), [None]), "x.y": {}}
    layer.pair, layer.both = Pair(nn.PReLU(), 1), (layer.add_weight(), 2)
    layer.nest["a"].append(layer.add_weight(name="first"))
    layer.nest[3][1][0] = nn.Parameter(torch.ones(1))
    layer.nest["x.y"].setdefault("k", layer.add_weight())
    expected = ["nest.a.0", "nest.3.0.kernel", "nest.3.0.bias", "nest.3.1.0", "nest.x%2Ey.k"]
    assert paths(layer) == ["both.0", *expected, "pair.0.weight"]
    assert paths(twin := copy.deepcopy(layer)) == paths(layer)
    assert twin.pair.left is twin.pair[0]
    assert [name for name, _ in layer.named_children()] == ["both", "nest", "pair"]
    assert json.dumps(layer.sizes) == repr(layer.sizes) == "[1, 2]"


@pytest.mark.parametrize(
    "change",
    [
        "items.append(new)",
        "items.insert(0, new)",
        "items.extend(iter([new, 1]))",
        "items += [new]",
        "items[0] = new",
        "items[1:] = [new]",
        "del items[0]",
        "items.pop()",
        "items.remove(items[1])",
        "items.reverse()",
        "items.clear()",
        "items *= 0",
    ],
)
def test_changes_of_a_list(change):
    inner = Layer()
    outer = Chain(inner)
    inner.items = items = [nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(3))]
    items = inner.items
    exec(change, {"items": items, "new": inner.add_weight() if "new" in change else None})
    kept = {f"blocks.0.items.{i}": item for i, item in enumerate(items) if torch.is_tensor(item)}
    assert paths(outer) == list(kept) and set(outer.weights) == set(kept.values())


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.defaultdict])
@pytest.mark.parametrize(
    "change",
    [
        "items['c'] = new",
        "items['a'] = new",
        "items.update(c=new)",
        "items |= {'c': new}",
        "items['a'] = 0",
        "del items['a']",
        "items.pop('b')",
        "items.popitem()",
        "items.clear()",
    ],
)
def test_changes_of_a_dict(kind, change):
    layer = Layer()
    layer.items = kind()
    layer.items.update(a=nn.PReLU(), b=nn.PReLU())
    exec(change, {"items": layer.items, "new": nn.PReLU()})
    assert paths(layer) == [f"items.{key}.weight" for key, item in layer.items.items() if item]
    assert isinstance(layer.items, kind) and type(layer.items.copy()) is kind


def test_default_dict_tracks_what_it_makes():
    layer = Layer()
    layer.groups = collections.defaultdict(list)
    layer.groups["a"].append(layer.add_weight())
    assert paths(layer) == ["groups.a.0"]


def test_what_has_no_stable_path_is_refused():
    layer = Layer()
    layer.table = {1: nn.PReLU(), object(): "data"}
    with pytest.raises(TypeError, match="key"):
        layer.table[object()] = nn.PReLU()
    with pytest.raises(ValueError, match="same path"):
        layer.table["1"] = nn.PReLU()
    with pytest.raises(TypeError, match="set"):
        layer.table = {nn.PReLU()}
    assert paths(layer) == ["table.1.weight"] and len(layer.table) == 2


MEMBERS = {
    "weight": lambda layer: layer.add_weight(regularizer="l1"),
    "layer": lambda layer: built(Dense(1)),
    "module": lambda layer: nn.PReLU(),
    "list": lambda layer: [layer.add_weight()],
    "none": lambda layer: None,
    "tensor": lambda layer: torch.ones(1),
    "data": lambda layer: {"a": 1},
}


@pytest.mark.parametrize("old", MEMBERS)
@pytest.mark.parametrize("new", MEMBERS)
def test_replacing_and_deleting_reach_every_ancestor(old, new):
    inner, expected = Layer(), Layer()
    outer = built(Chain(Chain()))
    outer.blocks[0].inner, view = inner, outer.torch_params
    inner.member = MEMBERS[old](inner)
    inner.member, expected.member = MEMBERS[new](inner), MEMBERS[new](expected)
    assert paths(outer) == list(view) == [f"blocks.0.inner.{path}" for path in paths(expected)]
    assert type(inner.member) is type(expected.member)
    assert len(outer.losses) == (new == "weight")
    del inner.member
    assert paths(outer) == list(view) == outer.losses == [] and not hasattr(inner, "member")


def test_weights_in_no_attribute():
    layer = Layer()
    weights = [layer.add_weight(name=name) for name in (None, None, "gain", "a.b", "train")]
    assert paths(layer) == ["variable", "variable_1", "gain", "a_b", "train_1"]
    layer.gain, layer.kept = 2.0, weights[0]
    assert set(paths(layer)) == {"kept", "variable_1", "gain_1", "a_b", "train_1"}
    assert same(layer.weights, weights)


def test_shared_weights_are_listed_once():
    dense = built(Dense(3, regularizer="l2"))
    model = Chain(dense, dense)
    model.tied = dense.kernel
    assert paths(model)[:2] == ["tied", "blocks.0.kernel"]
    assert len(model.weights) == 2 and model.count_params() == 12 and len(model.losses) == 1


def test_adopted_buffers_stay_buffers():
    norm = nn.BatchNorm1d(3)
    model = Chain(norm)
    assert same(model.trainable_weights, norm.parameters())
    assert same(model.non_trainable_weights, norm.buffers())
    assert same(model.buffers(), norm.buffers()) and same(model.parameters(), norm.parameters())
    assert isinstance(model.torch_params, nn.ParameterDict) and len(model.torch_params) == 2
    assert list(model.state_dict()) == [f"blocks.0.{key}" for key in norm.state_dict()]
    with pytest.raises(TypeError, match="view"):
        model.torch_params["other"] = norm.weight


def test_freezing_and_thawing():
    model = built(mixed())
    model.fixed = nn.Embedding.from_pretrained(torch.ones(2, 2))
    before = [weight.requires_grad for weight in model.weights]
    for _ in range(2):
        model.trainable = False
    model.blocks.append(built(Dense(2)))
    model.late = nn.Linear(1, 1)
    assert not any(weight.requires_grad for weight in model.weights)
    assert model.trainable_weights == [] and same(model.non_trainable_weights, model.weights)
    for one in (copy.deepcopy(model), model):
        one.trainable = True
        assert [weight.requires_grad for weight in one.weights] == before + [True] * 4
    model.requires_grad_(False).requires_grad_(True)
    assert not model.blocks[3].total.requires_grad and model.blocks[3].scale.requires_grad


def test_frozen_before_the_build():
    model = built(Chain(Dense(2), Tally(), trainable=False))
    assert not any(weight.requires_grad for weight in model.weights)
    model.trainable = True
    assert [weight.requires_grad for weight in model.weights] == [True, True, True, False]


def test_get_and_set_weights():
    source, target = built(mixed()), built(mixed())
    arrays = source.get_weights()
    target.set_weights(arrays)
    torch.testing.assert_close(target.weights, source.weights)
    arrays[0][:] = 9
    assert not (source.weights[0] == 9).any()
    with pytest.raises(ValueError, match=r"'chain'.* 11 weights .*'blocks.0.kernel'.* 10 values"):
        target.set_weights(arrays[:-1])
    with pytest.raises(ValueError, match=r"'blocks.4.bias' of layer 'chain'.*\(2,\).*\(3,\)"):
        target.set_weights([*arrays[:-1], np.ones(3)])
    torch.testing.assert_close(target.weights, source.weights)
    assert built(Dense(1)).bfloat16().get_weights()[0].dtype == np.float32


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.count_params(),
        lambda model: model.summary(),
        lambda model: model.set_weights([]),
        lambda model: model.stateless_call([], [], torch.ones(1, 3)),
        lambda model: model.parameters(),
        lambda model: list(model.torch_params.parameters()),
        lambda model: torch.optim.SGD(nn.Sequential(nn.PReLU(), model).parameters()),
    ],
)
def test_uses_that_need_a_built_layer(use):
    layer = Dense(2, name="mine")
    for model in (layer, Chain(nn.PReLU(), layer)):
        with pytest.raises(ValueError, match=r"'mine'.* is not built"):
            use(model)
    assert not layer.built


def test_unused_part_only_warns():
    model = Chain(Dense(2))
    model.spare = Dense(2, name="spare")
    for holder in (built(model), nn.Sequential(model)):
        with pytest.warns(UserWarning, match="'spare'.* is not built"):
            assert len(list(holder.parameters())) == 2
    assert model.count_params() == 8


def test_summary(capsys):
    table = built(Chain(Dense(1000), Tally(name="sums"))).summary()
    assert capsys.readouterr().out == table + "\n"
    assert table.splitlines() == [
        "Layer 'chain' (Chain)",
        "Path             Type           Shape      Params  Trainable",
        "------------------------------------------------------------",
        "blocks.0         dense (Dense)              4,000",
        "blocks.0.kernel  float32        (3, 1000)   3,000  yes",
        "blocks.0.bias    float32        (1000,)     1,000  yes",
        "blocks.1         sums (Tally)               1,001",
        "blocks.1.scale   float32        ()              1  yes",
        "blocks.1.total   float32        (1000,)     1,000  no",
        "------------------------------------------------------------",
        "Total params: 5,001",
        "Trainable params: 4,001",
        "Non-trainable params: 1,000",
    ]


def test_listings_for_optimizers_warn_before_the_build():
    model = Chain(nn.PReLU(), Dense(2))
    model.zero_grad()
    for listing in (lambda: model.trainable_weights, model.torch_params.values):
        with pytest.warns(UserWarning, match="not built"):
            assert len(listing()) == 1


def test_torchs_containers_give_weights_their_paths():
    layer = Layer()
    layer.parts = nn.ParameterList([layer.add_weight(regularizer="l2")])
    assert paths(layer) == ["parts.0"] and len(copy.deepcopy(layer).losses) == 1


def test_parameters_are_in_the_order_of_weights():
    model = built(Chain(Tally(), Dense(2)))
    model.gains = [model.add_weight()]
    assert same(model.parameters(), model.weights)


@pytest.mark.parametrize("of_layers", [False, True])
def test_containers_filled_in_turns_keep_one_order_everywhere(of_layers):
    class Turns(Layer):
        def build(self, input_shape):
            self.left, self.right = [], []
            for part in (self.left, self.right) * 2:
                part.append(built(Dense(1)) if of_layers else self.add_weight())
            self.last = self.add_weight()

    layer = Turns()
    layer.build(None)
    layer.plain = nn.Sequential(nn.PReLU(), nn.ParameterList([torch.ones(1)]))
    for model in (layer, copy.deepcopy(layer).double()):
        model.load_state_dict(layer.state_dict())
        names = list(model.torch_params)
        turns = [name.split(".")[0] for name in names if not name.endswith("bias")]
        assert [name for name in turns if name != "last"][:4] == ["left", "right"] * 2
        assert sorted(names) == sorted(model.state_dict())
        assert same(model.parameters(), model.weights)
        assert same(nn.Sequential(model).parameters(), model.weights)
        assert same(model.parameters(recurse=False), [model.last])
