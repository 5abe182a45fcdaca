"""`save` and `load`, from a jitted original to a program that has none of its code."""

import collections
import copy
import dataclasses
import os
import warnings

import numpy as np
import pytest
import safetensors
import torch
from suites import saved_programs
from torch import nn

import emberjit

pytestmark = pytest.mark.filterwarnings("error:the saved .* lacks a branch")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.safetensors"


@pytest.fixture
def reloaded(path):
    def through_a_file(target, *examples):
        emberjit.save(emberjit.jit(target), path, examples=examples)
        return emberjit.load(path)

    return through_a_file


def assert_agrees(loaded, eager, *calls):
    """Each call is made until the loaded program has replayed."""
    for args in calls * 4:
        torch.testing.assert_close(loaded(*args), eager(*args))
    counts = emberjit.stats(loaded)
    assert counts.replayed and not counts.fallbacks, emberjit.explain(loaded)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.GELU())


def test_one_example_serves_other_sizes(reloaded):
    def attend(x):
        scores = x @ x.transpose(1, 2) / x.shape[-1] ** 0.5
        return (scores.softmax(-1) @ x).reshape(len(x), -1) + torch.arange(x[0].numel())

    loaded = reloaded(attend, (torch.randn(2, 3, 4),))
    assert_agrees(loaded, attend, *((torch.randn(n),) for n in [(5, 7, 2), (1, 3, 4), (3, 3, 3)]))


def test_calls_that_were_made_need_no_examples(path):
    def halve(x, limit):
        steps = 0
        while x.abs().max() > limit:
            x, steps = x / 2, steps + 1
        return (x if x.sum() > 0 else x - 1), steps

    jitted = emberjit.jit(halve)
    for x in torch.full((3,), 5.0), torch.full((3,), -0.5):
        jitted(x, 1.0)
    emberjit.save(jitted, path)
    calls = (torch.full((4,), 900.0), 0.3), (-torch.arange(9.0), 2.0), (torch.ones(2), 7.0)
    assert_agrees(emberjit.load(path), halve, *calls)


def test_a_loop_that_collects_its_results_takes_any_number_of_trips(reloaded):
    busy = []

    def scan(x):
        busy.append(True)
        first = total = x[0] * 0
        totals = [first]
        for index in range(len(x)):
            totals.append(total := total.tanh() + x[index])
        busy.pop()
        return torch.stack(totals), total

    loaded = reloaded(scan, (torch.randn(4, 3),))
    assert_agrees(loaded, scan, *((torch.randn(n, n + 1),) for n in (20, 1, 2, 3, 5, 8)))


def test_a_loop_that_adds_to_a_list_in_the_state(reloaded):
    sums = [0]

    def halve(x):
        while x.sum() > 1:
            sums.append(int(x.sum()))
            x = x / 2
        return x * len(sums)

    loaded = reloaded(halve, (torch.ones(4),))
    assert_agrees(loaded, halve, (torch.ones(70),))
    assert loaded.sums == sums


def test_a_branch_inside_the_argument_of_a_method(reloaded):
    def collect(x):
        parts = [x]
        parts.append(x if x.sum() > 0 else -x)
        return torch.stack(parts)

    calls = (torch.ones(2),), (-torch.ones(2),)
    assert_agrees(reloaded(collect, *calls), collect, *calls)


def test_sizes_that_the_program_rejects_leave_its_state_alone(reloaded):
    ends = []

    def join(x):
        try:
            return torch.cat([x, torch.ones(1, 3)]).unbind()
        finally:
            ends.append(len(x))

    reloaded(join, (torch.ones(2, 3),))
    assert not ends


def test_a_container_that_a_built_in_makes_is_new_on_each_call(reloaded):
    def count(x, text):
        words = text.split()
        if x.sum() > 0:
            words.append("more")
        return x * len(words)

    calls = (torch.ones(2), "a b"), (-torch.ones(2), "a b")
    assert_agrees(reloaded(count, *calls), count, *calls)


def test_a_trained_model_in_eval_mode_is_saved_without_its_dropout(path):
    jitted = emberjit.jit(model := network())
    for _ in range(3):
        jitted(torch.randn(5, 4)).sum().backward()
    emberjit.save(jitted.eval(), path, examples=[(torch.randn(5, 4),)])
    loaded = emberjit.load(path)
    torch.testing.assert_close(dict(loaded.state_dict()), dict(model.state_dict()))
    assert_agrees(loaded, model, (torch.randn(3, 4),), (torch.randn(1, 4),))


def test_saving_changes_nothing_and_the_program_updates_its_state(reloaded):
    model, x = network(), torch.randn(5, 4)
    before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    loaded = reloaded(model, (x,))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), stream)
    for seed in range(5):
        x = torch.randn(seed + 2, 4)
        results = [(torch.manual_seed(seed), one(x))[1] for one in (loaded, model)]
        torch.testing.assert_close(*results)
    torch.testing.assert_close(dict(loaded.state_dict()), dict(model.state_dict()))
    assert emberjit.stats(loaded).replayed


def test_a_branch_that_was_never_taken_is_named_twice(reloaded):
    def fold(x):
        if x.sum() > 0:
            return x * 2
        return -x

    line = f"test_saved_programs.py:{fold.__code__.co_firstlineno + 1}"
    with pytest.warns(UserWarning, match=f"lacks a branch: at .*{line}"):
        loaded = reloaded(fold, (torch.ones(2),))
    for _ in range(4):
        assert loaded(torch.ones(3)).tolist() == [2, 2, 2]
        with pytest.raises(ValueError, match=f"expected .*{line}"):
            loaded(-torch.ones(2))


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ((torch.ones(2, 4, 1), "sum"), {}, "2 dimensions, and found 3"),
        ((torch.ones(2, 4).double(), "sum"), {}, "float32, and found torch.float64"),
        ((torch.ones(2, 4), "max"), {}, "'sum'"),
        (([1.0], "sum"), {}, "tensor"),
        ((torch.ones(2, 4),), {}, "how"),
        ((torch.ones(2, 4), "sum"), {"other": 1}, "how"),
    ],
)
def test_an_input_that_was_never_recorded_says_what_was_expected(reloaded, args, keywords, message):
    loaded = reloaded(lambda x, how: getattr(x, how)(1), (torch.ones(2, 4), "sum"))
    with pytest.raises(ValueError, match=f"expected .*{message}"):
        loaded(*args, **keywords)


def test_arguments_go_by_position_or_name_and_keep_their_defaults(reloaded):
    def scale(x, by=2.0, *, shift=None):
        return x * by if shift is None else x * by + shift

    x = torch.arange(3.0)
    loaded = reloaded(scale, (x,), {"x": x, "by": 3.0, "shift": x})
    torch.testing.assert_close(loaded(x=x), x * 2)
    torch.testing.assert_close(loaded(x, 5.0, shift=-x), x * 4)


@pytest.mark.parametrize("is_shared_in_example", [False, True])
def test_arguments_that_share_memory_see_each_others_writes(reloaded, is_shared_in_example):
    def overwrite(first, second, rows):
        first.zero_()
        second.index_fill_(0, rows, 3)
        return first.mul(1)

    x, rows = torch.ones(4), torch.tensor([0, 2])
    loaded = reloaded(overwrite, (x, x[...] if is_shared_in_example else x + 1, rows))
    for _ in range(4):
        assert loaded(x, x[...], rows).tolist() == [3, 0, 3, 0]


def test_what_cannot_be_saved_is_refused_with_its_line(path, capsys):
    def chatty(x):
        print(x.shape)
        return x + 1

    line = f"test_saved_programs.py:{chatty.__code__.co_firstlineno + 1}"
    with pytest.raises(ValueError, match=f"cannot save .*chatty: at .*{line}.*`print`"):
        emberjit.save(emberjit.jit(chatty), path, examples=[(torch.ones(2),)])
    assert not os.listdir(path.parent) and not capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "examples", "error", "message"),
    [
        (torch.relu, [], TypeError, "jit"),
        (emberjit.jit(lambda x: x), [], ValueError, "call it first, or pass examples"),
        (emberjit.jit(lambda x: x), (torch.ones(2),), TypeError, r"examples\[0\] is a Tensor"),
        (emberjit.jit(lambda x: x), {"x": 1}, TypeError, "must be a list of examples"),
        (emberjit.jit(lambda x: x @ x), [(torch.ones(2, 3),)], RuntimeError, "cannot be multip"),
    ],
)
def test_mistakes_in_the_call_of_save(path, target, examples, error, message):
    with pytest.raises(error, match=message):
        emberjit.save(target, path, examples=examples)


def test_structured_results_keep_their_field_names(reloaded):
    Pair = collections.namedtuple("Pair", "low high")

    @dataclasses.dataclass
    class Summary:
        bounds: Pair
        rest: dict

    def summarize(x):
        return Summary(Pair(x.min(), x.max()), {"top": x.topk(1), "count": len(x)})

    found = reloaded(summarize, (torch.rand(4),))(torch.tensor([1.0, 3.0, 2.0]))
    assert (found.bounds.low, found.bounds.high, found.rest["count"]) == (1, 3, 3)
    assert found.rest["top"].indices.tolist() == [1]


def test_a_numpy_program(reloaded):
    weights = np.linspace(0, 1, 3)

    def spread(x):
        return np.sqrt(((x - x.mean(0)) ** 2) @ weights)

    loaded = reloaded(spread, (np.random.default_rng(0).random((4, 3)),))
    assert_agrees(loaded, spread, (np.arange(18.0).reshape(6, 3),))


class Distilling(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        return (self.student(x) - target).square().mean()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_fine_tuning_lifts_the_callers_mode_and_never_the_programs(reloaded, path, mode):
    model, x = Distilling(), torch.randn(5, 3)
    with mode():
        loaded = reloaded(model, (x,))
    for one in loaded, model:
        optimizer = torch.optim.SGD(one.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            one(x).backward()
            optimizer.step()
    assert loaded.teacher.weight.grad is None and emberjit.stats(loaded).replayed
    emberjit.save(loaded, path)
    torch.testing.assert_close(dict(emberjit.load(path).state_dict()), dict(model.state_dict()))


def test_fine_tuning_refuses_by_name_what_has_no_gradient(reloaded):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    with torch.no_grad():
        loaded = reloaded(lambda x: Reversed.apply(x).sum(), (torch.ones(2),))
    with pytest.raises(RuntimeError, match=r"cannot fine-tune through .*Reversed"):
        loaded(torch.ones(2, requires_grad=True)).backward()


def test_awkward_state_comes_back_as_it_was(reloaded, path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[0].bias = nn.Parameter(torch.arange(6.0)[::2])
    model.register_buffer("sparse", torch.eye(3).to_sparse())
    model.register_buffer("wide", torch.ones(2, dtype=torch.complex128))
    model.register_buffer("row", model[0].weight.detach()[1])
    loaded = reloaded(model, (torch.ones(3),))
    state = loaded.state_dict()
    torch.testing.assert_close(dict(state), dict(model.state_dict()), check_stride=True)
    assert loaded.get_parameter("1.weight") is loaded.get_parameter("0.weight")
    assert state["row"].data_ptr() == state["0.weight"][1].data_ptr()
    with safetensors.safe_open(path, "pt") as file:
        assert torch.equal(file.get_tensor("1.bias"), model[1].bias)


def test_a_layer_is_saved_with_its_weights(reloaded):
    class Dense(emberjit.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(shape=(shape[-1], 2))

        def call(self, x):
            return (x @ self.kernel).relu()

    layer = Dense()
    layer(torch.ones(1, 3))
    assert_agrees(reloaded(layer, (torch.ones(4, 3),)), layer, (torch.randn(7, 3),))


@pytest.mark.parametrize(("part", "count"), [("tensors", 25), ("state", 12), ("transformers", 1)])
def test_a_sample_of_the_suite(part, count):
    with warnings.catch_warnings():
        tally, failures = saved_programs.run(part, count, seed=0)
    assert not failures, "\n".join(failures)
    assert tally["calls that agree"] >= count, tally
