"""Our gradient rules against torch's autograd, on the samples of torch's OpInfo database.

Every call that has a rule becomes an autograd node, however small. Each sample is differentiated as
it is, with edge values in it, twice, and after each of its tensors was changed in place. A whole
run fails if it has left a rule unused.

    PYTHONPATH=tests python -m suites.gradients [-k add,linalg] [--samples 4] [--shard 1/2]
"""

import contextlib
import functools
import itertools
import math
import random
import sys
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from suites import opinfo
from suites.gradient_checks import TOLERANCES, assert_close, fused_nodes, weights_for
from suites.tensor_comparison import Mismatch, Tally, chosen, duplicate, suite_options, tensors_in
from torch.utils._pytree import tree_map_only

import emberjit
from emberjit.compiler.autograd import regions
from emberjit.ir.tensors import Call
from emberjit.ops.declarations import OPERATIONS
from emberjit.ops.gradients import declarations

EDGES = (0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 3.0, -3.0, 6.0, 20.0, -30.0, 200.0)
NOT_FINITE = (math.inf, -math.inf, math.nan)
# At NaN, eager's vector loop and its scalar tail disagree. Ours gives what the vector loop does.
UNDECIDED_AT_NAN = ("elu", "selu", "celu", "hardswish", "hardtanh", "relu6")
SHARING_A_FUNCTION = 4
# Spellings and forms that the database has no sample of.
EXTRA = {
    "extra.positive_base": lambda x: torch.pow(1.5, x),
    "extra.rms_norm": lambda x: F.rms_norm(x, (4,), x[0], 1e-3),
    "extra.reshaping_index": lambda x: x[None, :, None],
    "extra.where_method": lambda x: x.where(x.detach() > 0, x[0]),
    "extra.clamp": lambda x: x.clamp(-1, 1) + x.clamp(min=0.5) + x.clamp(max=0),
    "extra.clamp_min": lambda x: x.clamp_min(1) + x.clamp_max(-1),
    "extra.repeat_interleave": lambda x: x.repeat_interleave(2, 1),
    "extra.split": lambda x: torch.mul(*x.split(2, 1)) + torch.sub(*x.chunk(2, -1)),
    "extra.split_with_sizes": lambda x: x.split_with_sizes([1, 2, 1], 1)[1] * 2,
    "extra.unbind": lambda x: torch.mul(*x.unbind(1)[1:3]),
    "extra.remainder": lambda x: x.remainder(1.5) + x.fmod(1.5),
    "extra.pow": lambda x: torch.stack([x**power for power in (0, 1, 2, 3, 0.5, -1, 1.5)]),
    "extra.tile": lambda x: x.tile(2) + x.repeat(1, 2) + x.expand_as(x.detach()[None]).tile(1, 2),
    "extra.max": lambda x: x.max(0).values + x.min(1, keepdim=True).values,
    "extra.min": lambda x: torch.min(x, x[0]) + torch.max(x, x[1]),
}


@contextlib.contextmanager
def every_call_a_node():
    """Gives the declarations that were used, so far."""
    used = set()

    def pays(region):
        used.update(id(stage.derivative) for stage in region.stages)
        return True

    with mock.patch.object(regions.Region, "pays", property(pays)):
        yield used


def _tracked(tree):
    return list({id(t): t for t in tensors_in(tree) if t.requires_grad}.values())


def _gradients(outputs, inputs, **options):
    return torch.autograd.grad(outputs, inputs, weights_for(outputs), allow_unused=True, **options)


def first(function, args):
    outputs = _tracked(function(*args))
    return outputs, _gradients(outputs, _tracked(args))


def second(function, args):
    outputs, inputs = _tracked(function(*args)), _tracked(args)
    slopes = _tracked(_gradients([t * t for t in outputs], inputs, create_graph=True))
    found = _gradients(slopes, inputs)
    return outputs, [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found)]


def changing(number, function, args):
    """The backward raises, or gives the gradients of the values that the forward saw."""
    outputs = _tracked(function(*args))
    floats = [t for t in (*tensors_in(args), *outputs) if t.is_floating_point()]
    victim = floats[number % len(floats)].detach()
    victim.as_strided((min(victim.numel(), 1),), (1,)).add_(1)
    return outputs, _gradients(outputs, _tracked(args))


def _outcome(way, function, args):
    torch.default_generator.manual_seed(0)
    try:
        return way(function, duplicate(args))
    except (RuntimeError, NotImplementedError, ValueError) as error:
        if isinstance(error, emberjit.runtime.errors.Refusal):
            raise
        return [], str(error)[:60]


def agrees(way, plain, jitted, args):
    """Whether a node of ours was among what agreed."""
    _, expected = _outcome(way, plain, args)
    for _ in range(4):
        before = emberjit.stats(jitted).replayed
        outputs, actual = _outcome(way, jitted, args)
        if emberjit.stats(jitted).replayed > before:
            break
    if isinstance(expected, str) or isinstance(actual, str):
        # Eager saves a few tensors that it never reads. Changing those is no error of ours.
        if isinstance(expected, str) and (expected == actual or way is not first):
            return expected == actual
        raise Mismatch(f"eager gives {expected!r:.80}, and we give {actual!r:.80}")
    try:
        assert_close(expected, actual)
    except AssertionError as error:
        raise Mismatch(" ".join(str(error).split())) from None
    return fused_nodes(*outputs) > 0


def with_edges(args, chance, values):
    def sprinkled(tensor):
        if tensor.requires_grad and tensor.layout is torch.strided:
            flat = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
            places = range(len(flat))
            for place in chance.sample(places, min(len(flat), 40, 1 + len(flat) // 2)):
                flat[place] = chance.choice(values)
        return tensor

    is_size = lambda value: isinstance(value, torch.Size)  # noqa: E731
    return tree_map_only(torch.Tensor, sprinkled, duplicate(args), is_leaf=is_size)


def _samples(info, dtype, count, chance):
    if callable(info) and not hasattr(info, "sample_inputs"):
        return [(torch.randn(n, 4, dtype=dtype, requires_grad=True), (), {}) for n in (3, 5)]
    if not info.supports_autograd or dtype not in info.supported_backward_dtypes("cpu"):
        return []
    found = info.sample_inputs("cpu", dtype, requires_grad=True, set_seed=False)
    found = list(itertools.islice(found, opinfo.CONSIDERED if count else None))
    found = chance.sample(found, min(count, len(found))) if count else found
    for number in range(1, len(found), 2):
        with contextlib.suppress(RuntimeError, TypeError, NotImplementedError):
            found[number] = found[number].noncontiguous()
    return [(one.input, one.args, one.kwargs) for one in found]


def _has_rule(operation, samples):
    """Whether a sample is made of calls that all have rules."""
    for args in samples[:: 1 + len(samples) // 6]:
        jitted = emberjit.jit(opinfo.program(operation, between=False))
        with contextlib.suppress(Exception):
            jitted(*duplicate(args))
        replays = emberjit.runtime.api.dispatcher_of(jitted).replays
        calls = [c for one in replays for c in one.segment.graph if isinstance(c, Call)]
        calls = [c for c in calls if not regions._returns_its_argument(c)]
        tracked = [c for c in calls if any(t and t.requires_grad for t in c.results)]
        if tracked and all(declarations.stage_of(p) for c in tracked for p in regions.expanded(c)):
            return True
    return False


def run_operation(name, info, count, seed, tally):
    chance, operation = random.Random(f"{name} {seed}"), getattr(info, "op", info)
    not_finite = NOT_FINITE[:2] if name.split(".")[-1] in UNDECIDED_AT_NAN else NOT_FINITE
    torch.default_generator.manual_seed(seed)
    for dtype in TOLERANCES:
        samples = _samples(
            info, dtype, count if dtype is torch.float32 else min(count or 4, 4), chance
        )
        if dtype is torch.float32:
            if not _has_rule(operation, samples):
                return
            tally["operations"] += 1
        for number, args in enumerate(samples):
            if number % SHARING_A_FUNCTION == 0:
                plain = opinfo.program(operation, between=True)
                jitted = emberjit.jit(plain, strict=True)
            trials = {"plain": (first, plain, jitted, args)}
            if dtype is not torch.bfloat16:
                for label, values in ("edges", EDGES), ("not finite", EDGES + not_finite):
                    trials[label] = first, plain, jitted, with_edges(args, chance, values)
            if dtype is torch.float64:
                alone = opinfo.program(operation, between=False)
                kept = emberjit.jit(alone, strict=True)
                for victim in range(len(tensors_in(args)) + 1):
                    way = functools.partial(changing, victim)
                    trials[f"changing {victim}"] = way, alone, kept, args
                trials["twice"] = second, plain, emberjit.jit(plain, strict=True), args
            for label, trial in trials.items():
                tally.judge(f"{name} {dtype} {number}, {label}", functools.partial(agrees, *trial))


def unused_rules(used):
    names = {operation: name for name, operation in OPERATIONS.items()}
    return [
        f"{names[operation]}, rule {number + 1}"
        for operation, derivatives in declarations.DERIVATIVES.items()
        for number, derivative in enumerate(derivatives)
        if id(derivative) not in used and operation in names
    ]


def main():
    options, tally = suite_options(__doc__, samples=0).parse_args(), Tally()
    with every_call_a_node() as used, warnings.catch_warnings(action="ignore"):
        for name, info in chosen(opinfo.operations() | EXTRA, options).items():
            run_operation(name, info, options.samples, options.seed, tally)
    if not options.k and options.shard == "1/1":
        tally.wrong += [f"never used: {rule}" for rule in unused_rules(used)]
        print(*(line for line in tally.wrong if line.startswith("never")), sep="\n")
    return tally.report()


if __name__ == "__main__":
    sys.exit(main())
