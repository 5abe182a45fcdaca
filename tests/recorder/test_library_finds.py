"""What other people's models found, each cut down to a few lines."""

import copy
import enum
import typing

import pytest
import torch
from checking import assert_same
from torch import nn

import emberjit


@pytest.mark.parametrize("container", [list, nn.ModuleList, "by name"])
def test_module_chosen_by_tensor_data(container):
    experts = [nn.Linear(2, 2) for _ in range(3)]
    named = nn.ModuleDict({f"expert_{number}": each for number, each in enumerate(experts)})
    listed = None if container == "by name" else container(experts)

    def route(x, choice):
        return (named[f"expert_{choice[0]}"] if listed is None else listed[choice[0]])(x)

    jitted = emberjit.jit(route, strict=True)
    with torch.no_grad():
        for choice in [0, 1, 2, 1, 0, 2, 0]:
            before = emberjit.stats(jitted).replayed
            arguments = torch.ones(2), torch.tensor([choice])
            assert_same(route(*arguments), jitted(*arguments))
    assert emberjit.stats(jitted).replayed > before


class Configuration:
    def __init__(self):
        self.dtype, self.sizes, self.labels = torch.float32, (2, 3), {0: "no", 1: "yes"}
        self.layers = self.same_layers = ["full", "sliding"]
        self.nested = ([1], int)

    def __getattribute__(self, name):
        return super().__getattribute__("sizes" if name == "shape" else name)


def test_deep_copy_of_a_configuration_is_no_cut(check):
    def step(x, configuration):
        made = copy.deepcopy(configuration)
        made.layers.append("added")
        return x.new_ones(made.shape), made, made.sizes is configuration.sizes

    check(step, torch.ones(2), Configuration(), recordings=1, cuts=0)


def test_deep_copy_follows_changes_to_what_it_copies():
    configuration, jitted = Configuration(), emberjit.jit(copy.deepcopy, strict=True)
    for name, value in [
        ("sizes", (4, 5)),
        ("same_layers", ["full", "sliding"]),
        ("weight", torch.ones(2)),
        ("weight", configuration),
        ("weight", None),
        ("__deepcopy__", lambda memo: "its own way"),
    ]:
        setattr(configuration, name, value)
        for _ in range(3):
            expected, actual = copy.deepcopy(configuration), jitted(configuration)
            assert_same((configuration, expected), (configuration, actual))


def test_tuple_plus_changing_size_is_no_cut():
    def flatten(x):
        shape = (-1,) + x.shape[1:] + (1,)
        return x.view(shape), shape

    jitted = emberjit.jit(flatten, strict=True)
    for columns in (3, 4, 5):
        assert_same(flatten(torch.ones(2, columns)), jitted(torch.ones(2, columns)))
    assert emberjit.stats(jitted).replayed and not emberjit.stats(jitted).cuts


@pytest.mark.parametrize("annotation", [int | None, list[int]])
def test_reading_an_annotation_is_no_cut(check, annotation):
    check(lambda: (typing.get_args(annotation), typing.get_origin(annotation)), cuts=0)


class Mode(str, enum.Enum):  # noqa: UP042
    SAMPLE = "sample"
    BEAMS = "beams"


def test_string_enum_as_a_key_is_no_cut(check):
    scales = {Mode.SAMPLE: 2, "beams": 3}

    def step(x, mode):
        return x * scales[mode] + scales[Mode.BEAMS], {mode: 1, "sample": 2}, {mode}

    check(step, torch.ones(2), Mode.SAMPLE, cuts=0)


def test_union_in_place_is_no_cut(check):
    def step(seen):
        names = same = {"x", "mask"}
        names |= {"labels"}
        seen |= names
        return names is same, "labels" in seen

    check(step, {"cache"}, cuts=0)


def test_binding_a_descriptor_by_hand_is_no_cut(check):
    def step(configuration):
        assign = object.__setattr__.__get__(configuration)
        assign("sizes", Configuration.__getattribute__.__get__(configuration)("shape") * 2)

    check(step, Configuration(), cuts=0)


def test_named_results_of_torch_are_no_cut(check):
    def step(x):
        return x.max(-1).values + x.topk(1).indices

    check(step, torch.randn(3, 3), cuts=0)


def test_asking_about_process_groups_and_marking_addresses_is_no_cut(check):
    def step(x):
        torch._dynamo.mark_static_address(y := x + 1)
        return y, dict(vars(y)), torch.distributed.is_initialized()

    pytest.importorskip("torch._dynamo")
    check(step, torch.ones(2), cuts=0)


def over_experts_that_were_hit(x, choices):
    for expert in choices.bincount(minlength=48).nonzero():
        if expert[0] < 47:
            (rows,) = torch.where(choices == expert[0])
            x = x.index_add(0, rows, x[rows] * 0.5)
    return x


def over_all_experts(x, choices):
    for expert in range(6):
        (rows,) = torch.where(choices % 16 == expert)
        x = x.index_add(0, rows, x[rows] * 0.5)
    return x


@pytest.mark.parametrize("layer", [over_experts_that_were_hit, over_all_experts])
def test_routing_that_changes_on_every_call_settles(layer):
    jitted, generator = emberjit.jit(layer, strict=True), torch.Generator().manual_seed(0)
    for call in range(120):
        if call == 100:
            before = emberjit.stats(jitted).replayed
        tokens = 2 + call * 7 % 60
        arguments = torch.ones(tokens, 2), torch.randint(48, (tokens,), generator=generator)
        assert_same(layer(*arguments), jitted(*arguments))
    assert emberjit.stats(jitted).replayed >= before + 18


def test_constant_tuples_of_many_lengths_are_joined_without_a_cut(check):
    def pad(x):
        widths = sum([(0, 0), (1,), (2, 0, 1)], ())
        return nn.functional.pad(x, widths)

    check(pad, torch.ones(2, 2, 2), cuts=0)
