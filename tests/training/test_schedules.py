"""Settings that change between steps: schedulers, and the scale of mixed precision."""

import pytest
import torch
from stepping import follow, last_body, parameters
from torch import optim
from torch.optim import lr_scheduler

from emberjit import explain, stats

# Each with the number of other paths that its own Python takes.
SCHEDULERS = {
    "step": (lambda optimizer: lr_scheduler.StepLR(optimizer, 3), 1),
    "cosine": (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20), 0),
    "warm_up": (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda n: min(1.0, n / 4)), 0),
    "one_cycle": (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20), 1),
}


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_causes_no_recording(name, inside):
    schedule, paths = SCHEDULERS[name]

    def make():
        optimizer = optim.AdamW(parameters())
        scheduler = optimizer.scheduler = schedule(optimizer)

        def step():
            optimizer.step()
            if inside:
                scheduler.step()
            return scheduler.get_last_lr()

        return optimizer, step

    jitted = follow(make, 9, after=None if inside else lambda own, _: own.scheduler.step())
    counts = stats(jitted)
    # The first recording creates the optimizer's state.
    assert (counts.cuts, counts.recordings) == (0, 2 + paths * inside), explain(jitted)
    assert last_body(jitted) == (1, [], 0)


def test_many_groups_with_a_rate_each():
    def make():
        groups = [
            {"params": [param], "lr": 0.9**number, "weight_decay": number % 2 / 10}
            for number, param in enumerate(parameters([(7,)] * 12))
        ]
        optimizer = optim.AdamW(groups)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
        return optimizer, lambda: (optimizer.step(), scheduler.step())

    counts = stats(follow(make, steps=4))
    assert (counts.cuts, counts.recordings) == (0, 2)


def test_a_tensor_rate_that_is_scheduled():
    def make():
        optimizer = optim.Adam(parameters(), lr=torch.tensor(0.1))
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
        return optimizer, lambda: (optimizer.step(), scheduler.step(), scheduler.get_last_lr())

    assert stats(follow(make, steps=5)).replayed == 3


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_the_step_that_overflows(fused):
    scales = []

    def make():
        first, _, second = params = parameters()
        optimizer, x = optim.AdamW(params, fused=fused), torch.eye(4, 130)
        scaler, count = torch.amp.GradScaler("cpu", 4.0, growth_interval=2), torch.zeros(())

        def step():
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                loss = (x @ first)[0, 0].float() * second[0, 0] / (count.add_(1) % 4)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(params, 1.0)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
            return scales[-1], first.isfinite().all()

        return optimizer, step

    assert stats(follow(make, steps=9)).replayed >= 6
    assert scales[1::2] == [4, 8, 8, 4, 4, 8, 8, 4, 4]
