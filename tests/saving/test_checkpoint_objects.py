"""Each kind of object goes on from a checkpoint as it would have from where it was saved."""

import argparse
import collections
import dataclasses
import doctest
import enum
import functools
import random
import types

import numpy as np
import pytest
import safetensors.torch
import torch
from saved_objects import Counts, Dense, Partitioned, Stateful, tied_model, train
from stored_state import assert_same, awkward_tensors, awkward_values
from torch import nn, optim
from torch.testing._internal.two_tensor import TwoTensor

import emberjit
from emberjit import Checkpoint, DynamicEmbedding, TensorMap
from emberjit.saving import _checkpoint, _saveables, _slices, _values
from emberjit.saving._summaries import summarise


@pytest.fixture
def carry(tmp_path):
    def carry(source, target, **options):
        Checkpoint(source).save(tmp_path / "checkpoint")
        return Checkpoint(target).restore(tmp_path / "checkpoint", **options)

    return carry


@pytest.mark.parametrize("module", [_checkpoint, _saveables, _slices, _values])
def test_docstrings(module):
    examples = doctest.DocTestFinder().find(module, module=False, globs=vars(module))
    runner = doctest.DocTestRunner()
    results = [runner.run(one) for one in examples if one.name.startswith(module.__name__)]
    assert sum(one.attempted for one in results) and not any(one.failed for one in results)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    "make, dtype",
    [
        (functools.partial(optim.AdamW, amsgrad=True), torch.float32),
        (functools.partial(optim.Adam, fused=True), torch.float32),
        (functools.partial(optim.SGD, momentum=0.9), torch.float32),
        (functools.partial(optim.LBFGS, max_iter=2), torch.float32),
        (optim.Adagrad, torch.float32),
        (optim.Adafactor, torch.float32),
        # torch's own loading rounds these two's float32 scalars to the parameters' dtype.
        (optim.NAdam, torch.bfloat16),
        (optim.ASGD, torch.bfloat16),
    ],
)
def test_training_goes_on_bit_for_bit(tmp_path, make, dtype, steps_before):
    def run(seed):
        model = tied_model(seed).to(dtype)
        optimizer = make(model.parameters(), lr=0.01)
        schedules = [
            optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
            optim.lr_scheduler.MultiStepLR(optimizer, [1, 2]),
        ]
        schedule = optim.lr_scheduler.SequentialLR(optimizer, schedules, [1])
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    first, second = run(0), run(1)
    train(**first)
    Checkpoint(first | {"random": torch.default_generator}).save(tmp_path / "run")
    train(**first)
    train(**second, steps=steps_before)
    parameters = list(second["model"].parameters())
    Checkpoint(second | {"random": torch.default_generator}).restore(tmp_path / "run")
    train(**second)
    assert all(map(torch.Tensor.is_set_to, parameters, second["model"].parameters()))
    assert second["model"][0].weight is second["model"][3].weight
    for name in first:
        assert_same(second[name].state_dict(), first[name].state_dict(), name)


def test_an_optimizer_that_never_stepped_clears_one_that_has(carry):
    model = tied_model(0)
    train(model, stepped := optim.Adam(model.parameters()))
    carry({"optimizer": optim.Adam(model.parameters(), lr=0.5)}, {"optimizer": stepped})
    assert not stepped.state and stepped.param_groups[0]["lr"] == 0.5


def test_generators(tmp_path):
    draws = [
        (torch.Generator(), lambda one: torch.randn(3, generator=one).tolist()),
        *((one, lambda one: one.gauss()) for one in (random, random.Random(1))),
        *((one, lambda one: one.randn()) for one in (np.random, np.random.RandomState(1))),
        (np.random.default_rng(1), lambda one: (one.random(), one.spawn(1)[0].random())),
        (np.random.Generator(np.random.Philox(1)), lambda one: one.integers(99, dtype="u4")),
        (np.random.MT19937(1), lambda one: one.random_raw()),
    ]
    checkpoint = Checkpoint({"generators": [one for one, _ in draws]})
    before = [draw(one) for one, draw in draws]
    checkpoint.save(tmp_path / "file")
    expected = [draw(one) for one, draw in draws]
    checkpoint.restore(tmp_path / "file")
    assert [draw(one) for one, draw in draws] == expected != before


def test_tensors_and_values_of_every_kind(carry):
    state = {"tensors": awkward_tensors(), "values": awkward_values()}
    blank = {"tensors": None, "values": [], "inside": Stateful(None)}
    restored = carry(state | {"inside": Stateful(state)}, blank)
    assert restored is blank
    assert_same({name: restored[name] for name in state}, state)
    assert_same(restored["inside"].state, state)
    assert restored["inside"].state["tensors"]["weight"] is restored["tensors"]["tied"]
    restored["tensors"]["row"].fill_(7)
    assert restored["tensors"]["base"][1, 0] == 7


def test_tensors_of_every_kind_in_place(carry):
    saved, targets = awkward_tensors(), awkward_tensors(seed=1)
    kept = dict(targets)
    carry({"tensors": saved}, {"tensors": targets})
    assert all(targets[name] is kept[name] for name in kept)
    assert_same(targets, saved)


def test_layouts_stay_those_of_the_targets(carry):
    values = torch.rand(3, 4)
    targets = {
        "a": torch.zeros(4, 3).t(),
        "b": np.zeros((3, 4), "f4")[::-1],
        "c": torch.zeros(3, 4),
    }
    with torch.inference_mode():
        targets["d"] = torch.zeros(3, 4)
    carry(
        {"a": values, "b": values.numpy(), "c": values.t().contiguous().t(), "d": values}, targets
    )
    assert all(one.tolist() == values.tolist() for one in targets.values())
    assert (targets["a"].stride(), targets["c"].stride()) == ((1, 3), (4, 1))


class Phase(enum.Enum):
    WARM, HOT = 1, 2


Best = collections.namedtuple("Best", "loss weight")


@dataclasses.dataclass
class Progress:
    step: int
    phase: Phase
    history: list


@dataclasses.dataclass(frozen=True)
class Frozen:
    step: int
    weight: torch.Tensor


def test_containers_are_refilled_and_immutable_values_replaced(carry):
    def state(n):
        weight = torch.full((2,), float(n))
        return {
            "progress": Progress(n, list(Phase)[n], [0.5] * n),
            "best": Best(n / 2, weight),
            "frozen": Frozen(n, weight),
            "pair": (n, [n] * n),
            "recent": collections.deque([n] * n, 3),
            "lists": collections.defaultdict(list, {n: [n]}),
            "seen": {n},
            "arguments": argparse.Namespace(rate=n),
            "view": types.MappingProxyType({"step": n, "weight": weight}),
            "later": [Best(1, Phase.HOT), Progress(1, Phase.WARM, []), TensorMap()] * n,
            "shared": [[1], [2]] if n else [[]] * 2,
        }

    saved, target = state(1), state(0)
    before, inner = dict(target), [target["progress"].history, target["pair"][1]]
    carry(saved, target)
    assert repr(target) == repr(saved | {"view": dict(saved["view"])})
    replaced = [name for name in target if target[name] is not before[name]]
    assert replaced == ["best", "frozen", "pair", "view"]
    assert inner == [[0.5], [1]] and target["best"].weight is before["best"].weight


def test_the_mapping_is_read_at_each_save(tmp_path):
    checkpoint = Checkpoint(state := {"step": 0})
    state["step"] = 5
    checkpoint.save(tmp_path / "file")
    assert Checkpoint(types.MappingProxyType({"step": 0})).restore(tmp_path / "file") == {"step": 5}


def test_tensor_maps(carry):
    table = TensorMap({"é\ud800": torch.ones(2, requires_grad=True), 3: torch.tensor(1j)})
    table = table.insert(torch.eye(2).bfloat16(), torch.empty(0, 2)).insert("", torch.tensor(True))
    holders = nn.Linear(1, 1), nn.Linear(1, 1)
    holders[0].table, holders[1].table = table, TensorMap()
    empty = TensorMap()
    restored = carry(
        {"map": table, "inside": Stateful(table), "module": holders[0]},
        {"map": empty, "inside": Stateful(None), "module": holders[1]},
    )
    for one in restored["map"], restored["inside"].state, holders[1].table:
        assert one == table and repr(list(one)) == repr(list(table))
        assert one["é\ud800"].requires_grad
    assert not empty


@pytest.mark.parametrize("sparse", [False, True])
def test_a_table_and_its_optimizer_go_on_from_another_size(tmp_path, sparse):
    def run(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(DynamicEmbedding(3, max_size=12, sparse=sparse), nn.Tanh())
        optimizer = (optim.SparseAdam if sparse else optim.Adam)(model.parameters(), 0.1)
        return {"model": model, "optimizer": optimizer}

    def steps(model, optimizer, starts):
        for start in starts:
            optimizer.zero_grad()
            model(torch.arange(start, start + 4)).sum().backward()
            optimizer.step()

    first, second = run(0), run(1)
    steps(**first, starts=[0, 3, 9, 20])
    first["model"](torch.tensor([77]))
    steps(**second, starts=[100])
    Checkpoint(first).save(tmp_path / "run")
    Checkpoint(second).restore(tmp_path / "run")
    for state in first, second:
        steps(**state, starts=[2, 30, 21])
    for name in first:
        assert_same(second[name].state_dict(), first[name].state_dict(), name)


class Growing(emberjit.Layer):
    def build(self, shape):
        self.table, self.dense = DynamicEmbedding(3), Dense()
        self.counts, self.variable = Counts(), Partitioned([(1, 2, 0, 4)], 0.0)

    def call(self, ids):
        return self.dense(self.table(ids))


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential])
def test_an_unbuilt_layer_restores_when_it_builds(carry, wrap):
    ids, layers = torch.tensor([5, 9]), [Growing() for _ in range(3)]
    expected = layers[0](ids)
    layers[0].counts.counts[4] = 2.0
    layers[0].variable = Partitioned([(0, 3, 0, 4), (3, 3, 0, 4)])
    carry({"model": wrap(layers[0])}, {"model": wrap(layers[1])})
    carry({"model": wrap(layers[1])}, {"model": wrap(layers[2])})
    for layer in layers[1:]:
        assert not layer.built
        assert torch.equal(layer(ids), expected)
        assert layer.counts.counts == {4: 2.0}
        assert_same(layer.variable.blocks, Partitioned([(1, 2, 0, 4)]).blocks)


def test_saveables_change_their_sizes_and_partitions(carry):
    rows, blocks = [(0, 2, 0, 4), (2, 4, 0, 4)], [(0, 5, 0, 1), (0, 5, 1, 3), (5, 1, 0, 4)]
    holders = nn.Linear(1, 1), nn.Linear(1, 1)
    holders[0].counts, holders[1].counts = Counts({7: 1.0}), Counts()
    target = {"rows": Partitioned(blocks, 0.0), "counts": Counts({0: 0.0}), "module": holders[1]}
    carry(
        {"rows": Partitioned(rows), "counts": Counts({1: 2.0, 3: 4.0}), "module": holders[0]},
        target,
    )
    assert_same(target["rows"].blocks, Partitioned(blocks).blocks)
    assert (target["counts"].counts, holders[1].counts.counts) == ({1: 2.0, 3: 4.0}, {7: 1.0})


class Cached(nn.Linear):
    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls, self.total = state["calls"], self.weight.sum().item()


def test_modules_own_code_takes_part(carry):
    def model(seed, lazy):
        torch.manual_seed(seed)
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
        observer = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)
        made = nn.Sequential(lazy, normed, Cached(2, 2), nn.Linear(2, 2), observer)
        made[2].calls = seed
        made[3].register_load_state_dict_post_hook(lambda one, _: seen.append(one.bias.tolist()))
        return made

    seen = []
    saved, target = model(5, nn.Linear(3, 2)), model(6, nn.LazyLinear(2))
    saved(torch.rand(4, 3))
    carry({"model": saved}, {"model": target})
    assert_same(target.state_dict(), saved.state_dict())
    assert target[2].total == saved[2].weight.sum().item() and seen == [saved[3].bias.tolist()]


def test_subclasses_that_wrap_tensors(carry):
    saved, target = (TwoTensor(torch.rand(2), torch.rand(2)) for _ in range(2))
    inside = Stateful(target.clone())
    carry({"pair": saved, "inside": Stateful(saved)}, {"pair": target, "inside": inside})
    for one in target, inside.state:
        assert_same([one.a, one.b], [saved.a, saved.b])


def test_jitted_modules_use_what_is_restored(carry, tmp_path):
    saved, x = tied_model(0).eval(), torch.rand(2, 3)
    jitted = emberjit.jit(tied_model(1).eval(), strict=True)
    with torch.no_grad():
        before = [jitted(x) for _ in range(3)]
        carry({"model": nn.DataParallel(saved)}, {"model": jitted})
        replayed = emberjit.stats(jitted).replayed
        torch.testing.assert_close(jitted(x), saved(x))
    assert emberjit.stats(jitted).replayed == replayed + 1 and not torch.equal(before[0], saved(x))


def test_saving_and_restoring_inside_a_jitted_function(tmp_path):
    checkpoint = Checkpoint(state := {"x": torch.ones(2)})

    @emberjit.jit(strict=True)
    def step():
        state["x"].add_(1)
        checkpoint.save(tmp_path / "file")
        state["x"].mul_(10)
        return checkpoint.restore(tmp_path / "file")["x"] * 2

    assert [step()[0].item() for _ in range(4)] == [4, 6, 8, 10]
    assert emberjit.stats(step).replayed


def test_autograd_notices_a_restore(carry):
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    carry({"weight": torch.zeros(2)}, {"weight": weight})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_other_tools_and_the_summary_see_the_keys(tmp_path):
    model = tied_model(0)
    state = {"model": model, "step": 3, "rows": Partitioned([(0, 2, 0, 4)])}
    Checkpoint(state | {"optimizer": optim.SGD(model.parameters())}).save(tmp_path / "file")
    plain = safetensors.torch.load_file(tmp_path / "file")
    assert torch.equal(plain["model/0.weight"], model[0].weight)
    summary = summarise(tmp_path / "file")
    items = {item.key: item for item in summary.items}
    assert (summary.version, items["step"].text, items["optimizer"].text) == (1, "3", "SGD")
    assert items["model/3.weight"][2:] == (torch.float32, (3, 3))
    assert items["rows/variable"].shape == (6, 4)
    assert "format version 1" in str(summary) and "float32[3, 3]" in str(summary)
