"""torch's OpInfo database through `jit(strict=True)`: eager, recorded and replayed.

Each sample runs alone and between two pointwise operations, with contiguous inputs and without.
Several samples share one jitted function, so that their sizes and numbers become run-time values.

    PYTHONPATH=tests python -m suites.opinfo [-k add,linalg] [--samples 4] [--shard 1/2]
"""

from __future__ import annotations

import functools
import itertools
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from suites.tensor_comparison import Tally, chosen, compare, suite_options, tensors_in

import emberjit

DTYPES = torch.float32, torch.bfloat16, torch.int64, torch.bool
SHARING_A_FUNCTION = 4
# When a sample is asked for, generating every one of the thousands that some have takes too long.
CONSIDERED = 60


class Trial(NamedTuple):
    label: str
    args: tuple[Any, ...]


def operations() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def _before(value: Any) -> Any:
    """Keeps the values, which many operations restrict."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return value
    return value | value if value.dtype is torch.bool else value * 1


def _after(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_after(item) for item in value]
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return value
    return ~value if value.dtype is torch.bool else value * 2


def program(operation: Callable[..., Any], *, between: bool) -> Callable[..., Any]:
    def alone(first: Any, args: Any, keywords: Any) -> Any:
        return operation(first, *args, **keywords)

    def enclosed(first: Any, args: Any, keywords: Any) -> Any:
        return _after(operation(_before(first), *args, **keywords))

    return enclosed if between else alone


def _cleared(function: Callable[..., Any]) -> Callable[..., Any]:
    """For an operation whose result has unspecified elements."""

    def call(*args: Any) -> Any:
        result = function(*args)
        for tensor in tensors_in(result):
            tensor.untyped_storage().fill_(0)
        return result

    return call


def _trials(info: Any, dtype: torch.dtype, count: int) -> Iterator[Trial]:
    samples = info.sample_inputs("cpu", dtype, set_seed=False)
    for number, sample in enumerate(itertools.islice(samples, CONSIDERED if count else None)):
        yield Trial(f"sample {number}", (sample.input, sample.args, sample.kwargs))
        try:
            sample = sample.noncontiguous()
        except (RuntimeError, TypeError, NotImplementedError):
            continue
        yield Trial(f"sample {number}, strided", (sample.input, sample.args, sample.kwargs))


def _error_trials(info: Any) -> list[Trial]:
    errors = info.error_inputs("cpu", set_seed=False) if info.error_inputs_func else ()
    samples = [error.sample_input for error in errors]
    return [Trial(f"error {n}", (s.input, s.args, s.kwargs)) for n, s in enumerate(samples)]


def _run(
    name: str, info: Any, operation: Any, trials: list[Trial], between: bool, tally: Tally
) -> None:
    options = {"through": _cleared} if info.has_nondeterministic_output else {}
    plain = program(operation, between=between)
    for start in range(0, len(trials), SHARING_A_FUNCTION):
        jitted = emberjit.jit(plain, strict=True)
        for label, args in trials[start : start + SHARING_A_FUNCTION]:
            place = "between" if between else "alone"
            check = functools.partial(compare, plain, jitted, args, **options)
            tally.judge(f"{name} {place}, {label}", check)


def run_operation(name: str, info: Any, count: int, seed: int, tally: Tally) -> None:
    """`count` trials for each dtype and of the errors, in one of the two places; 0 for all."""
    chance = random.Random(f"{name} {seed}")
    supported = info.supported_dtypes("cpu")
    groups: dict[str, list[Trial]] = {}
    with warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(seed)
        for dtype in [dtype for dtype in DTYPES if dtype in supported] or sorted(
            supported, key=str
        )[:1]:
            groups[str(dtype)] = list(_trials(info, dtype, count))
        groups["errors"] = _error_trials(info)
    variants = {"": info.op, " method": info.method_variant, " in place": info.inplace_variant}
    variants = {kind: operation for kind, operation in variants.items() if operation is not None}
    for group, trials in groups.items():
        settings = list(itertools.product(variants, (False, True)))
        if count:
            trials = chance.sample(trials, min(count, len(trials)))
            settings = [(chance.choice(["", *variants]), chance.random() < 0.7)]
        for kind, between in settings:
            _run(f"{name}{kind} {group}", info, variants[kind], trials, between, tally)
    tally["operations"] += 1


def main() -> int:
    options, tally = suite_options(__doc__, samples=0).parse_args(), Tally()
    for name, info in chosen(operations(), options).items():
        run_operation(name, info, options.samples, options.seed, tally)
    return tally.report()


if __name__ == "__main__":
    sys.exit(main())
