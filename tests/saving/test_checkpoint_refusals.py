"""What does not fit is listed in full, and changes nothing."""

import copy
import random

import numpy as np
import pytest
import torch
from saved_objects import Counts, Dense, Partitioned, Stateful, tied_model, train
from stored_state import assert_same
from torch import nn, optim

from emberjit import Checkpoint, DynamicEmbedding
from emberjit.saving import SaveableObject, SaveSpec


def problems(path, target):
    with pytest.raises(ValueError, match="does not fit, so nothing was restored") as caught:
        Checkpoint(target).restore(path)
    assert str(path) in str(caught.value)
    return {line.strip().partition(": ")[0] for line in str(caught.value).splitlines()[1:]}


def table(dim, count, **options):
    made = DynamicEmbedding(dim, **options)
    made(torch.arange(count))
    return made


def test_every_problem_is_listed_and_partial_skips_them(tmp_path):
    old = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 3), "c": nn.Linear(1, 1, False)})
    new = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(4, 3), "d": nn.Linear(1, 1, False)})
    untied, tied = tied_model(0), tied_model(1)
    untied[3].weight = nn.Parameter(torch.rand(3, 3))
    adam = optim.Adam(old["a"].parameters())
    pairs = {
        "model": (old, new),
        "shapes": (optim.Adam(old["b"].parameters()), optim.Adam(new["b"].parameters())),
        "groups": (adam, optim.Adam(new.parameters())),
        "algorithm": (adam, optim.SGD(new["a"].parameters())),
        "schedule": (optim.lr_scheduler.StepLR(adam, 1), optim.lr_scheduler.ExponentialLR(adam, 1)),
        "dtype": (torch.ones(2), torch.zeros(2).double()),
        "layout": (torch.ones(2).to_sparse(), torch.zeros(2)),
        "meta": (torch.ones(2), torch.zeros(2, device="meta")),
        "array": (np.ones(2), np.zeros(3)),
        "kind": (nn.ReLU(), 3),
        "number": (3, torch.tensor(0)),
        "generator": (random.Random(), np.random.default_rng()),
        "list": ([torch.ones(1)] * 2, [torch.zeros(1)]),
        "tied": (untied, tied),
        "rows": (Partitioned([(0, 3, 0, 4)]), Partitioned([(0, 4, 0, 4)], 0.0)),
        "narrow": (table(2, 1), table(3, 1)),
        "full": (table(2, 5), table(2, 1, max_size=4)),
        "step": (7, 0),
    }
    Checkpoint({key: one for key, (one, _) in pairs.items()} | {"gone": 1}).save(tmp_path / "file")
    target = {key: one for key, (_, one) in pairs.items()} | {"added": 2}
    before = copy.deepcopy(new.state_dict())
    mismatched = "model/b.weight shapes/param_groups/0/params/0 groups/param_groups algorithm dtype"
    mismatched += " layout meta array kind number generator tied/3.weight narrow/weight full/weight"
    assert problems(tmp_path / "file", target) == {
        *(f"mismatched {key!r}" for key in mismatched.split()),
        *(f"missing {key!r}" for key in ("added", "model/d.weight", "rows/variable")),
        *(
            f"unexpected {key!r}"
            for key in ("gone", "model/c.weight", "list/1", "schedule/step_size")
        ),
    }
    assert_same(new.state_dict(), before)
    assert target["step"] == 0
    Checkpoint(target).restore(tmp_path / "file", partial=True)
    fitting = {key: old.state_dict()[key] for key in ("a.weight", "a.bias", "b.bias")}
    assert_same(new.state_dict(), before | fitting)
    assert [target[key] for key in ("step", "added", "kind")] == [7, 2, 3] and "gone" not in target
    assert len(target["full"]) == 1 and target["list"][0] == 1 and not target["dtype"].any()


def test_an_object_that_refuses_its_state_undoes_all_the_others(tmp_path):
    def state(seed, last):
        model, hooked, layer = tied_model(seed), nn.Linear(2, 2), Dense()
        hooked.register_load_state_dict_post_hook(lambda *_: None)
        train(model, optimizer := optim.Adam(model.parameters(), seed + 1), seed + 1)
        if seed:
            layer(torch.ones(1, 3))
        made = {"model": model, "hooked": hooked, "optimizer": optimizer, "layer": layer}
        made |= {"table": table(2, seed + 1), "other": Stateful([torch.rand(2)])}
        made["optimizer with a hook"] = last_optimizer = optim.SGD(model.parameters(), seed + 1)
        if last == "refusing":
            last_optimizer.register_load_state_dict_pre_hook(refuse_once)
        return made

    def refuse_once(optimizer, state):
        if state["param_groups"][0]["lr"] == 2:
            raise KeyError("not this one")

    saved, target = state(1, None), state(0, "refusing")
    before = {key: copy.deepcopy(one.state_dict()) for key, one in target.items()}
    generator, counts, history = random.Random(0), Counts({1: 1.0}), [1]
    Checkpoint(saved | {"others": [random.Random(1), Counts({2: 2.0}), [2]]}).save(
        tmp_path / "file"
    )
    found = problems(tmp_path / "file", target | {"others": [generator, counts, history]})
    assert "mismatched 'optimizer with a hook'" in found
    assert_same({key: one.state_dict() for key, one in target.items()}, before)
    assert (generator.random(), counts.counts, history) == (
        random.Random(0).random(),
        {1: 1.0},
        [1],
    )


def test_the_object_that_fails_is_put_back_too(tmp_path):
    Checkpoint({"one": Stateful("poison")}).save(tmp_path / "file")
    with pytest.raises(ValueError, match="'one': loading it raised ValueError: cannot take poison"):
        Checkpoint({"one": (one := Stateful("water"))}).restore(tmp_path / "file")
    assert one.state == "water"


def test_modules_with_hooks_are_checked_too(tmp_path):
    saved, target = nn.Linear(2, 3), nn.Linear(4, 3)
    target.register_load_state_dict_pre_hook(lambda *_: None)
    before = copy.deepcopy(target.state_dict())
    Checkpoint({"model": saved}).save(tmp_path / "file")
    assert "mismatched 'model/weight'" in problems(tmp_path / "file", {"model": target})
    assert "mismatched 'model/weight'" in problems(tmp_path / "file", {"model": target, "more": 1})
    assert_same(target.state_dict(), before)
    Checkpoint({"model": target}).restore(tmp_path / "file", partial=True)
    assert_same(target.state_dict(), before | {"bias": saved.bias.detach()})


def test_a_hook_may_rename_keys(tmp_path):
    def rename(module, state, prefix, *_):
        state[f"{prefix}bias"] = state.pop(f"{prefix}offset")

    saved, target = nn.Linear(2, 2, bias=False), nn.Linear(2, 2)
    saved.offset = nn.Parameter(torch.ones(2))
    target.register_load_state_dict_pre_hook(rename)
    Checkpoint({"model": saved}).save(tmp_path / "file")
    Checkpoint({"model": target}).restore(tmp_path / "file")
    assert target.bias.tolist() == [1, 1]


class WithSpecs:
    def __init__(self, *specs):
        self.saveable_factories = lambda: {"a": lambda name: SaveableObject(None, specs, name)}


def cyclic():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    "value, reason",
    [
        ({"f": [object()]}, "'x/f/0': a builtins.object cannot be stored without pickle"),
        (print, "'x'.*without pickle"),
        (np.array([None]), "'x'.*dtype object"),
        (cyclic(), "contains itself"),
        (nn.LazyLinear(2), "'x/weight'.*not initialised"),
        (Partitioned([(0, 3, 0, 4), (2, 4, 0, 4)]), "'6 4 0,3:-' and '6 4 2,4:-' overlap"),
        (WithSpecs(SaveSpec(torch.ones(2), "6 0,3", "a")), r"has the shape \(3,\), and its tensor"),
        (WithSpecs(*[SaveSpec(torch.ones(2), "", "a")] * 2), "two specs have that name"),
        (WithSpecs(SaveSpec(lambda: 3, "", "a")), "gave a int"),
        (WithSpecs(SaveSpec(lambda: torch.ones(1), "", "a", torch.int8)), "declares torch.int8"),
    ],
)
def test_what_cannot_be_saved_is_named_and_the_old_file_stays(tmp_path, value, reason):
    (tmp_path / "file").write_text("old")
    with pytest.raises((TypeError, ValueError), match=reason):
        Checkpoint({"x": value}).save(tmp_path / "file", background=True)
    assert [one.read_text() for one in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("spec", ["6 4", "6 4 2,3", "6 2,5", "6 -1,2", "6 1;2", "x -", "٦ -", None])
def test_bad_slice_specs(spec):
    with pytest.raises((TypeError, ValueError), match="slice spec"):
        SaveSpec(torch.ones(1), spec, "a")


@pytest.mark.parametrize("objects", [nn.ReLU(), [1], {1: 2}])
def test_a_checkpoint_takes_names(objects):
    with pytest.raises(TypeError, match="names"):
        Checkpoint(objects)
