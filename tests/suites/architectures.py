"""Runs transformers' architectures, from tiny configurations, at two shapes under `strict=True`.

    python tests/suites/architectures.py [--sample 3] [--seed 0] [-k vision,decoder.Llama] [-v]

Each must agree with eager on every call and replay at both shapes, with no Python of transformers
or torch.nn running natively. The median model may have two cuts.
"""

import functools
import random
import sys

import torch
import transformers
import watching
from tiny_transformers import ARCHITECTURES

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


def main():
    parser = watching.parser_for(__doc__)
    parser.add_argument("--sample", type=int, help="run only this many, chosen at random")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chosen = ARCHITECTURES
    if options.sample:
        chosen = random.Random(options.seed).sample(chosen, options.sample)
    transformers.logging.set_verbosity_error()
    # What all models need is imported once, before the forks.
    _ = transformers.BertModel
    cases = [
        (f"{each.family}.{each.model}", functools.partial(run_architecture, each), WATCHED)
        for each in chosen
    ]
    outcomes = watching.run_table(cases, options)
    is_rarely_cut = options.sample or options.k or watching.median_cuts(outcomes) <= MEDIAN_CUTS
    return int(not (watching.all_passed(outcomes) and is_rarely_cut))


if __name__ == "__main__":
    sys.exit(main())
