"""Runs Keras's built-in layers beside eager under `strict=True`, in inference and in training.

    python tests/suites/keras_layers.py [--sample 3] [--seed 0] [-k Conv,LSTM] [-v]

Each must agree with eager in its outputs, masks, losses, gradients and variables, and replay at
other batch sizes with no cut, and no Python of Keras's run natively, but those that are listed.
"""

import copy
import functools
import os
import random
import sys

os.environ["KERAS_BACKEND"] = "torch"

import keras
import torch
import watching
from keras_cases import CASES, PREPROCESSING

from emberjit.recorder.reasons import Cut

FEWEST_CLASSES = 60

# The cuts that docs/keras.md lists.
CALL, DATA = "a native call of ", Cut.DATA.value
STACK_WALK = "keras.src.utils.backend_utils:in_grain_data_pipeline"
TIME_LOOP = {DATA, Cut.LOOP.value, CALL + "list.__setitem__"}
STEPPED = {
    **dict.fromkeys(("SimpleRNN", "RNN"), TIME_LOOP),
    **{f"{name}.masked": {*TIME_LOOP, CALL + "warn"} for name in ("SimpleRNN", "GRU", "LSTM")},
    "ConvLSTM1D": {*TIME_LOOP, *(CALL + name for name in ("truediv", "ndarray.__iter__", "next"))},
}
LISTED_CUTS = {
    **STEPPED,
    **{name: {CALL + "in_grain_data_pipeline"} for name in PREPROCESSING},
    "BatchNormalization": {CALL + "TensorBase.mul_", CALL + "TensorBase.add_"},
    "SpectralNormalization": {DATA},
}
LISTED_CUTS["Discretization"].add(CALL + "_VariableFunctionsClass.as_tensor")
LISTED_CUTS["RandomCrop"].add(DATA)
# Keras takes their batches apart, so each of the first sizes is recorded.
BY_BATCH = {*STEPPED, "RandomRotation", "RandomZoom"}
for _name in BY_BATCH:
    LISTED_CUTS[_name] = {*LISTED_CUTS[_name], Cut.LOOP.value}


def observer(layer, training):
    """What calls a layer and gives all that the call has changed, without any Python of Keras's."""
    variables = [variable.value for variable in layer.variables]
    trained = [variable for variable in variables if variable.requires_grad]

    def observe(*inputs):
        with torch.set_grad_enabled(training):
            output = layer(*inputs, training=training)
        losses = list(layer._losses)
        gradients = None
        if output.requires_grad and trained:
            total = output.sin().sum() + sum(losses)
            gradients = torch.autograd.grad(total, trained, allow_unused=True)
        return output, losses, gradients, variables

    return observe


def run_layer(name, trial):
    make_layer, make_inputs = CASES[name]
    trial.excused.add(STACK_WALK)
    batches = [[make(size) for make in make_inputs] for size in (4, 3, 5)]
    pair = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        pair.append(layer := make_layer())
        layer(*copy.deepcopy(batches[0]))
    eager, jitted = pair[0], trial.jit(pair[1])
    for training in (False, True):
        observers = observer(eager, training), observer(jitted, training)
        trial.settles(*observers, *batches[0])
        trial.settles(*observers, *batches[1])
        trial.replays(*observers, *batches[1 if name in BY_BATCH else 2], seed=1)


def has_unlisted_cuts(name, outcome):
    return not set(outcome.cuts) <= LISTED_CUTS.get(name, set())


def main():
    parser = watching.parser_for(__doc__)
    parser.add_argument("--sample", type=int, help="run only this many, chosen at random")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    names = [name for name in CASES if name.startswith(tuple(options.k.split(",")))]
    if options.sample:
        names = random.Random(options.seed).sample(names, options.sample)
    cases = [(name, functools.partial(run_layer, name), ("keras",)) for name in names]
    outcomes = watching.run_table(cases, options)
    unlisted = [name for name, outcome in zip(names, outcomes) if has_unlisted_cuts(name, outcome)]
    classes = {name.partition(".")[0] for name in names}
    print(f"{len(classes)} classes; with a cut that is not listed: {', '.join(unlisted) or 'none'}")
    is_enough = options.sample or options.k or len(classes) >= FEWEST_CLASSES
    return int(not (watching.all_passed(outcomes) and is_enough and not unlisted))


if __name__ == "__main__":
    sys.exit(main())
