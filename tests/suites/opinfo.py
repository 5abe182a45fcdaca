"""torch's OpInfo database through `jit(strict=True)`: eager, recorded and replayed.

Each sample runs alone and between two pointwise operations, with contiguous inputs and without.
Several samples share one jitted function, so that their sizes and numbers become run-time values.
With --overridden, a subclass or a mode logs every torch call, and the logs must agree too.

    PYTHONPATH=tests python -m suites.opinfo [-k add,linalg] [--samples 4] [--shard 1/2]
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from suites.tensor_comparison import (
    Setting,
    Tally,
    chosen,
    compare,
    duplicate,
    suite_options,
    tensors_in,
)
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import emberjit

DTYPES = torch.float32, torch.bfloat16, torch.int64, torch.bool
SHARING_A_FUNCTION = 4
# When a sample is asked for, generating every one of the thousands that some have takes too long.
CONSIDERED = 60
# Where large terms cancel, the order of a sum shows. These get elements whose products are exact.
SUMS_OF_PRODUCTS = frozenset(
    {
        *("matmul", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "mv", "einsum"),
        *("nn.functional.linear", "nn.functional.multi_head_attention_forward"),
    }
)
UNINITIALISED = frozenset(
    {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
)
_LOG: list[Any] = []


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


def _filled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Some operations enlarge `out` before they raise. In this mode the new elements are NaN."""

    def call(*args: Any) -> Any:
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            return function(*args)
        finally:
            torch.use_deterministic_algorithms(False)

    return call


def _note(function: Any, types: Any, keywords: Any) -> None:
    _LOG.append((function.__name__, [cls.__name__ for cls in types], list(keywords or ())))


class _Logged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, keywords: Any = None) -> Any:
        _note(function, types, keywords)
        return super().__torch_function__(function, types, args, keywords)


class _Logging(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any, keywords: Any = None) -> Any:
        _note(function, types, keywords)
        return function(*args, **(keywords or {}))


def _as_logged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(_Logged) if tensor.layout is torch.strided else tensor


def _overridden(by_mode: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        if not by_mode:
            is_size = lambda value: isinstance(value, torch.Size)  # noqa: E731
            args = tree_map_only(torch.Tensor, _as_logged, args, is_leaf=is_size)
        _LOG.clear()
        with _Logging() if by_mode else contextlib.nullcontext():
            return function(*args), list(map(repr, _LOG))

    return call


def _trials(info: Any, dtype: torch.dtype, count: int) -> Iterator[Trial]:
    samples = info.sample_inputs(Setting.device, dtype, set_seed=False)
    for number, sample in enumerate(itertools.islice(samples, CONSIDERED if count else None)):
        yield Trial(f"sample {number}", (sample.input, sample.args, sample.kwargs))
        try:
            sample = sample.noncontiguous()
        except (RuntimeError, TypeError, NotImplementedError):
            continue
        yield Trial(f"sample {number}, strided", (sample.input, sample.args, sample.kwargs))


def _in_quarters(trial: Trial) -> Trial:
    args = duplicate(trial.args)
    for tensor in tensors_in(args):
        if tensor.is_floating_point() and tensor.layout is torch.strided:
            memory = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            memory.set_(tensor.untyped_storage())
            memory.mul_(4).round_().div_(4)
    return Trial(trial.label, args)


def _error_trials(info: Any) -> list[Trial]:
    errors = info.error_inputs("cpu", set_seed=False) if info.error_inputs_func else ()
    samples = [error.sample_input for error in errors]
    return [Trial(f"error {n}", (s.input, s.args, s.kwargs)) for n, s in enumerate(samples)]


def _run(name: str, plain: Any, through: Any, trials: list[Trial], tally: Tally) -> None:
    for start in range(0, len(trials), SHARING_A_FUNCTION):
        jitted = emberjit.jit(plain, strict=True)
        for label, args in trials[start : start + SHARING_A_FUNCTION]:
            check = functools.partial(compare, plain, jitted, args, through=through)
            tally.judge(f"{name}, {label}", check)


def _wrapped(info: Any, by_mode: bool | None, raises: bool, function: Any) -> Any:
    function = _filled(function) if raises else function
    function = function if by_mode is None else _overridden(by_mode, function)
    return _cleared(function) if info.name in UNINITIALISED else function


def run_operation(
    name: str, info: Any, count: int, seed: int, tally: Tally, *, overridden: bool = False
) -> None:
    """`count` trials for each dtype and of the errors, in one setting each; 0 for all in all."""
    chance = random.Random(f"{name} {seed}")
    supported = sorted(info.supported_dtypes(Setting.device), key=str)
    dtypes = [dtype for dtype in DTYPES if dtype in supported] or supported[:1]
    with warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(seed)
        groups = {str(d): list(_trials(info, d, count)) for d in dtypes[: 1 if overridden else 4]}
        if info.name in SUMS_OF_PRODUCTS:
            groups = {key: list(map(_in_quarters, trials)) for key, trials in groups.items()}
        # On a GPU many errors are assertions, after which nothing more can run.
        groups["errors"] = _error_trials(info) if Setting.device == "cpu" else []
    variants = {"": info.op, " method": info.method_variant, " in place": info.inplace_variant}
    variants = {kind: operation for kind, operation in variants.items() if operation is not None}
    for group, trials in groups.items():
        settings = list(itertools.product(variants, (False, True)))
        if count:
            trials = chance.sample(trials, min(count, len(trials)))
            settings = [(chance.choice(["", *variants]), chance.random() < 0.7)]
        for (kind, between), by_mode in itertools.product(
            settings, (False, True) if overridden else (None,)
        ):
            label = f"{name}{kind} {group} {'between' if between else 'alone'}"
            label += {None: "", False: " on a subclass", True: " under a mode"}[by_mode]
            through = functools.partial(_wrapped, info, by_mode, group == "errors")
            _run(label, program(variants[kind], between=between), through, trials, tally)
    tally["operations"] += 1


def main() -> int:
    parser, tally = suite_options(__doc__, samples=0), Tally()
    parser.add_argument("--overridden", action="store_true", help="in one dtype, with overrides")
    options = parser.parse_args()
    for name, info in chosen(operations(), options).items():
        count, seed = options.samples, options.seed
        run_operation(name, info, count, seed, tally, overridden=options.overridden)
    return tally.report()


if __name__ == "__main__":
    sys.exit(main())
