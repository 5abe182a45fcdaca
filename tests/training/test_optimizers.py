"""torch's optimizers follow eager step by step, each as one segment and one batch of kernels."""

import pytest
import torch
from checking import assert_same
from stepping import follow, give_gradients, last_body, parameters
from torch import nn, optim
from torch.optim import swa_utils

from emberjit import explain, jit, stats

ONE_BATCH = 1, [], 0
OPTIMIZERS = {
    "sgd": (optim.SGD, {}),
    "nesterov": (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "adam": (optim.Adam, {"weight_decay": 0.1, "maximize": True}),
    "adamw": (optim.AdamW, {}),
    "amsgrad": (optim.AdamW, {"amsgrad": True}),
    "rmsprop": (optim.RMSprop, {"momentum": 0.9, "centered": True}),
    "adagrad": (optim.Adagrad, {"lr_decay": 0.1}),
    "adadelta": (optim.Adadelta, {}),
    "adamax": (optim.Adamax, {}),
    "nadam": (optim.NAdam, {}),
    "radam": (optim.RAdam, {}),
}


def alone(cls, params=parameters, **options):
    def make():
        optimizer = cls(params(), **options)
        return optimizer, optimizer.step

    return make


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, form) for name in OPTIMIZERS for form in ("default", "foreach")]
    + [(name, "tensor_rate") for name in ("nesterov", "adamw", "rmsprop", "adagrad")],
)
def test_a_step_is_one_batch_of_kernels(name, form):
    cls, options = OPTIMIZERS[name]
    rate = torch.tensor(0.01) if form == "tensor_rate" else 0.01
    # RAdam changes its formula at the sixth step.
    steps, recordings = (8, 3) if name == "radam" else (4, 2)
    jitted = follow(alone(cls, lr=rate, foreach=form == "foreach", **options), steps)
    counts = stats(jitted)
    assert counts.cuts == 0 and counts.recordings <= recordings, explain(jitted)
    assert counts.kernels <= 5 * (recordings - 1) and last_body(jitted) == ONE_BATCH


@pytest.mark.parametrize("cls", [optim.SGD, optim.AdamW, optim.Adagrad])
def test_a_fused_optimizer_replays_around_its_one_native_call(cls):
    jitted = follow(alone(cls, lr=0.01, fused=True))
    natives = {line for line in str(explain(jitted)).splitlines() if "a native call of" in line}
    assert stats(jitted).replayed >= 3
    assert len(natives) == 1 and "_fused_" in natives.pop()


@pytest.mark.parametrize("cls", [optim.ASGD, optim.Rprop, optim.Adafactor])
def test_the_other_optimizers_replay(cls):
    assert stats(follow(alone(cls), steps=4)).replayed == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_other_dtypes(dtype):
    make = alone(optim.AdamW, lambda: parameters(dtype=dtype), foreach=True)
    assert stats(follow(make, steps=4)).replayed == 2


def test_groups_and_missing_gradients():
    def groups():
        first, second, third = parameters()
        return [{"params": [first, second]}, {"params": [third], "lr": 0.1, "weight_decay": 0}]

    def some_gradients(params, step):
        give_gradients(params, step)
        if step % 2:
            params[1].grad = None

    jitted = follow(alone(optim.AdamW, groups), steps=10, before=some_gradients)
    counts = stats(jitted)
    assert counts.cuts == 0 and counts.recordings == 3 and last_body(jitted) == ONE_BATCH


def test_a_counter_that_falls_out_of_step_is_noticed():
    def reset(optimizer, step):
        if step == 3:
            list(optimizer.state.values())[-1]["step"].zero_()

    assert stats(follow(alone(optim.Adam), steps=8, after=reset)).recordings == 3


def test_an_error_in_the_middle_leaves_eagers_state():
    def spoil(optimizer, step):
        if step == 2:
            list(optimizer.state.values())[-1]["step"].fill_(-1)  # its correction is then zero

    follow(alone(optim.Adam), steps=5, after=spoil)


def test_a_loop_over_many_parameters_is_not_cut(monkeypatch):
    monkeypatch.setattr("emberjit.recorder.reasons.LIMITS.calls_per_segment", 10)
    assert stats(follow(alone(optim.AdamW, lambda: parameters([(7,)] * 12)), steps=3)).cuts == 0


CLIPS = {
    "norm": lambda params: nn.utils.clip_grad_norm_(params, 1.0),
    "largest": lambda params: nn.utils.clip_grad_norm_(params, 1.0, "inf", foreach=False),
    "value": lambda params: nn.utils.clip_grad_value_(params, 0.5),
}


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("clip", CLIPS)
def test_clipping_hooks_and_clearing_join_the_batch(clip, set_to_none):
    def make():
        params, log = parameters(), []
        optimizer = optim.AdamW(params)
        optimizer.register_step_pre_hook(lambda *_: log.append("before"))
        optimizer.register_step_post_hook(lambda *_: log.append("after"))

        def step():
            norm = CLIPS[clip](params)
            optimizer.step()
            optimizer.zero_grad(set_to_none)
            return norm, log

        return optimizer, step

    jitted = follow(make, steps=4)
    assert stats(jitted).cuts == 0 and last_body(jitted) == ONE_BATCH


def test_clipping_several_dtypes():
    def make():
        params = parameters() + parameters([(5,)], torch.bfloat16) + parameters([(3,)])
        return optim.SGD(params), lambda: nn.utils.clip_grad_norm_(params, 1.0)

    assert stats(follow(make, steps=3)).cuts == 0


def test_averages_of_the_parameters():
    def make():
        model = nn.ParameterList(parameters())
        optimizer, plain = optim.SGD(model.parameters(), lr=0.1), parameters()
        averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))

        def step():
            optimizer.step()
            for average, param in zip(plain, model):
                average.data.mul_(0.9).add_(param.data, alpha=0.1)
            averaged.update_parameters(model)
            return plain, list(averaged.parameters())

        return optimizer, step

    jitted = follow(make, steps=4)
    assert stats(jitted).replayed == 2 and "a native call" not in str(explain(jitted))


def test_autograd_notices_a_replayed_update():
    params = parameters()
    step = jit(optim.Adam(params).step, strict=True)
    give_gradients(params, 0)
    for _ in range(4):
        loss = params[0].square().sum()
        step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert stats(step).replayed == 2


def test_a_profiler_sees_the_ranges_that_are_otherwise_left_out():
    params = parameters()
    step = jit(optim.SGD(params).step, strict=True)
    give_gradients(params, 0)
    for _ in range(2):
        step()
    assert stats(step).cuts == 0
    with torch.autograd.profiler.profile() as profile:
        for _ in range(3):
            step()
    assert [event.name for event in profile.function_events].count("Optimizer.step#SGD.step") == 3


def test_an_idle_range_may_outlive_the_call():
    def enter(x):
        return torch.profiler.record_function("kept").__enter__(), x + 1

    jitted = jit(enter, strict=True)
    leave = jit(lambda scope: scope.__exit__(None, None, None), strict=True)
    for _ in range(3):
        scope, _ = jitted(torch.ones(2))
        assert type(scope.record) is torch.ScriptObject
        leave(scope)
    assert stats(jitted).replayed == stats(leave).replayed == 2 and not stats(leave).cuts


def test_a_whole_step_records_its_forward_pass_once():
    def trainer():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
        optimizer = optim.AdamW(model.parameters())

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss.detach(), list(model.parameters())

        return step

    eager, jitted = trainer(), jit(trainer(), strict=True)
    for x in torch.randn(5, 4, 8):
        assert_same(eager(x), jitted(x))
    assert str(explain(jitted)).count("a native call") == 1 and stats(jitted).replayed == 3
    assert last_body(jitted) == (1, ["detach"], 0)


def test_a_closure_runs_backward_inside_the_step():
    def make():
        (param,) = parameters([(7,)])
        optimizer = optim.Adam([param])

        def closure():
            optimizer.zero_grad()
            loss = param.square().sum()
            loss.backward()
            return loss

        return optimizer, lambda: optimizer.step(closure).item()

    assert stats(follow(make, steps=5)).replayed == 3
