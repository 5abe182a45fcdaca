"""Runs transformers' architectures, from tiny configurations, at two shapes under `strict=True`.

    python tests/suites/architectures.py [--sample 3] [--seed 0] [-k vision,decoder.Llama] [-v]
        [--gradients]

Each must agree with eager on every call and replay at both shapes, with no Python of transformers
or torch.nn running natively. The median model may have two cuts. With --gradients, each is in
training mode, and its parameters must get eager's gradients from a compiled backward.
"""

import functools
import random
import sys

import numpy as np
import torch
import transformers
import watching
from suites.gradient_checks import assert_close, fused_nodes
from tiny_transformers import ARCHITECTURES

import emberjit

MEDIAN_CUTS = 2
WATCHED = ("transformers", "torch.nn")


def run_architecture(architecture, trial):
    eager, jitted = trial.pair(architecture.build())
    first, second = architecture.inputs(False), architecture.inputs(True)
    with torch.no_grad():
        trial.settles(eager, jitted, **first)
        trial.settles(eager, jitted, **second)
        trial.replays(eager, jitted, **first)
        # Other data may route tokens to other experts, which takes a new recording.
        trial.agree(eager, jitted, seed=1, **architecture.inputs(True))


def train_architecture(architecture, trial):
    eager, jitted = trial.pair(architecture.build().train())
    nodes = []

    def step(model, **inputs):
        model.zero_grad()
        outputs = [one for one in model(**inputs).values() if isinstance(one, torch.Tensor)]
        outputs = [one for one in outputs if one.requires_grad]
        nodes.append(fused_nodes(*outputs))
        sum((one * torch.randn(one.shape)).mean() for one in outputs).backward()
        return [parameter.grad for parameter in model.parameters()]

    for larger in False, True:
        inputs = architecture.inputs(larger)
        for _ in range(3):
            found = []
            for model in eager, jitted:
                random.seed(0), np.random.seed(0), torch.default_generator.manual_seed(0)
                found.append(step(model, **inputs))
            try:
                assert_close(*found)
            except AssertionError as error:
                raise watching.Failure("wrong", " ".join(str(error).split())) from None
    if not emberjit.stats(jitted).replayed:
        raise watching.Failure("unsettled", "no call replayed")
    # Between convolutions and batch norms there may be nothing to fuse.
    has_batch_norm = any(isinstance(one, torch.nn.BatchNorm2d) for one in eager.modules())
    if not nodes[-1] and not has_batch_norm:
        raise watching.Failure("unsettled", "the last backward was not compiled")


def main():
    parser = watching.parser_for(__doc__)
    parser.add_argument("--sample", type=int, help="run only this many, chosen at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gradients", action="store_true")
    options = parser.parse_args()
    chosen = ARCHITECTURES
    if options.sample:
        chosen = random.Random(options.seed).sample(chosen, options.sample)
    transformers.logging.set_verbosity_error()
    # What all models need is imported once, before the forks.
    _ = transformers.BertModel
    run = train_architecture if options.gradients else run_architecture
    cases = [
        (f"{each.family}.{each.model}", functools.partial(run, each), WATCHED) for each in chosen
    ]
    outcomes = watching.run_table(cases, options)
    is_partial = options.sample or options.k or options.gradients
    is_rarely_cut = is_partial or watching.median_cuts(outcomes) <= MEDIAN_CUTS
    return int(not (watching.all_passed(outcomes) and is_rarely_cut))


if __name__ == "__main__":
    sys.exit(main())
