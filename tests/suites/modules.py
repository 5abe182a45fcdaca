"""torch's database of modules through `jit(strict=True)`: eager, recorded and replayed.

Each sample runs in training and in evaluation mode, without gradients and with a backward pass.
Parameters, buffers and all gradients are compared too.

    PYTHONPATH=tests python -m suites.modules [-k nn.LSTM] [--samples 4] [--shard 1/2]
"""

from __future__ import annotations

import functools
import itertools
import random
import sys
import warnings
from typing import Any

import torch
from suites.tensor_comparison import Tally, chosen, compare, suite_options, with_backward

import emberjit


def modules() -> dict[str, Any]:
    from torch.testing._internal.common_modules import module_db

    return {info.name: info for info in module_db}


def forward(module: torch.nn.Module, args: Any, keywords: Any) -> Any:
    return module(*args, **keywords)


def _compare(sample: Any, cls: type, training: bool, gradients: bool) -> bool:
    made, given = sample.constructor_input, sample.forward_input
    module = cls(*made.args, **made.kwargs).train(training)
    if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
        forward(module, given.args, given.kwargs)  # uninitialized parameters cannot be copied
    jitted = emberjit.jit(forward, strict=True)
    through = with_backward if gradients else torch.no_grad()
    return compare(forward, jitted, (module, given.args, given.kwargs), through=through)


def run_module(name: str, info: Any, count: int, seed: int, tally: Tally) -> None:
    """`count` samples with gradients and as many without; 0 for all."""
    chance = random.Random(f"{name} {seed}")
    torch.default_generator.manual_seed(seed)
    for gradients in (False, True):
        trials = []
        for training in (False, True):
            samples = info.module_inputs_func(info, "cpu", torch.float32, gradients, training)
            trials += itertools.product([training], enumerate(samples))
        trials = [trial for trial in trials if trial[1][1].forward_input is not None]
        if count:
            trials = chance.sample(trials, min(count, len(trials)))
        for training, (number, sample) in trials:
            label = f"{name}, sample {number}, {training=}, {gradients=}"
            check = functools.partial(_compare, sample, info.module_cls, training, gradients)
            with warnings.catch_warnings(action="ignore"):
                tally.judge(label, check)
    tally["modules"] += 1


def main() -> int:
    options, tally = suite_options(__doc__, samples=0).parse_args(), Tally()
    for name, info in chosen(modules(), options).items():
        run_module(name, info, options.samples, options.seed, tally)
    return tally.report()


if __name__ == "__main__":
    sys.exit(main())
