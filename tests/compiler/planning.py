"""Trace a function, plan its graph, run the plan, and compare everything with eager."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from targets import runnable_targets

from emberjit.backends.cpu import Backend
from emberjit.backends.cpu.target import Target, host_target
from emberjit.compiler import plan
from emberjit.ir.nodes import Guard, Inline, nodes_in
from emberjit.ir.tensors import Call

sys.path.insert(0, str(Path(__file__).parents[1] / "ops"))
from tracing import Cut, Varying, evaluate_operand, holds, trace

__all__ = ["CheckFailed", "Compiled", "Cut", "Varying", "agree", "copy_of", "tilings"]

TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 2e-5, torch.float64: 1e-11}


class _ManyRegisters(Target):
    """This machine, tiled as one with 32 registers. LLVM spills and splits what does not fit."""

    vector_registers = 32


def tilings() -> list[Target]:
    """The targets that run here, and stand-ins for AVX-512 and NEON."""
    host = host_target()
    others = (_ManyRegisters(host.triple, host.cpu, host.features, width) for width in (64, 16))
    return [*runnable_targets(), *others]


class CheckFailed(Exception):
    """A guard of the plan was false."""


def copy_of(value: Any) -> Any:
    """A tensor with the same strides, in a copy of the whole storage, so that gaps are seen too."""
    if not isinstance(value, torch.Tensor):
        return value
    copy = torch.empty(0, dtype=value.dtype)
    copy.set_(value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride())
    return copy.requires_grad_(value.requires_grad)


class Compiled:
    def __init__(
        self,
        function: Callable[..., Any],
        *args: Any,
        symbolic: bool = False,
        target: Target | None = None,
    ) -> None:
        self.function = function
        self.trace = trace(function, *map(copy_of, args), symbolic=symbolic)
        backend, self.batches = Backend(target), []

        def launch(*args, original=backend.launch):
            self.batches.append(original(*args))
            return self.batches[-1]

        backend.launch = launch
        self.plan = plan(self.trace.graph, set(nodes_in([self.trace.outputs])), backend)

    @property
    def launches(self) -> int:
        return sum(kernel.launches for kernel in self.plan.kernels)

    @property
    def torch_calls(self) -> list[str]:
        """The names of the user's calls that the plan still makes."""
        calls = self.trace.calls
        return [step.function.__name__ for step in self.plan.steps if step in calls]

    def fits(self, *args: Any) -> bool:
        values = self.trace.bind(*args)
        conditions = self.trace.assumptions.conditions
        early = [one for one in conditions if not any(n.late for n in nodes_in(one.args))]
        return values is not None and all(holds(condition, values) for condition in early)

    def __call__(self, *args: Any) -> Any:
        assert self.fits(*args)
        values = self.trace.bind(*args)
        for step in self.plan.steps:
            operands = evaluate_operand(tuple(step.args), values)
            keywords = {name: evaluate_operand(v, values) for name, v in step.keywords.items()}
            if isinstance(step.function, Inline):
                source = step.function.template.format(*(f"x[{k}]" for k in range(len(operands))))
                result = eval(source, {"x": operands})
            elif isinstance(step, Call):
                with torch.set_grad_enabled(step.modes.grad):
                    result = step.function(*operands, **keywords)
            else:
                result = step.function(*operands, **keywords)
            if isinstance(step, Call):
                values.update(zip(step.results, result if step.unpacks else [result]))
            elif isinstance(step, Guard) and not result:
                raise CheckFailed
            else:
                values[step] = result
        return evaluate_operand(self.trace.outputs, values)

    def check(self, *args: Any, exact: bool = False, slack: float = 1) -> None:
        """Values, strides, aliasing, and what becomes of the inputs and their version counters."""
        ours, theirs = list(map(copy_of, args)), list(map(copy_of, args))
        actual = _tensors([self(*ours), ours])
        plain = [arg.value if isinstance(arg, Varying) else arg for arg in theirs]
        expected = _tensors([self.function(*plain), theirs])
        assert list(map(_layout, actual)) == list(map(_layout, expected))
        assert _aliasing(actual) == _aliasing(expected)
        assert [t._version for t in _tensors(ours)] == [t._version for t in _tensors(theirs)]
        actual += map(_whole_storage, _tensors(ours))
        expected += map(_whole_storage, _tensors(theirs))
        for mine, eagers in zip(actual, expected, strict=True):
            tolerance = 0 if exact else slack * TOLERANCES.get(mine.dtype, 0)
            torch.testing.assert_close(mine, eagers, rtol=tolerance, atol=tolerance, equal_nan=True)


def agree(
    function: Callable[..., Any],
    *args: Any,
    launches: int | None = None,
    exact: bool = False,
    **options: Any,
) -> Compiled:
    """Check the plan against eager, and that it runs kernels: exactly `launches`, if given."""
    compiled = Compiled(function, *args, **options)
    listing = "\n\n".join(f"{kernel.name}\n{kernel}" for kernel in compiled.plan.kernels)
    assert compiled.launches == launches or (launches is None and compiled.launches), listing
    compiled.check(*args, exact=exact)
    return compiled


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple | list) and not isinstance(value, Varying):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _layout(tensor: torch.Tensor) -> Any:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size != 1]
    return tensor.dtype, tensor.shape, tensor.numel() and strides, tensor.requires_grad


def _aliasing(tensors: list[torch.Tensor]) -> list[Any]:
    owners = [tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()]
    objects = list(map(id, tensors))
    return [list(map(owners.index, owners)), list(map(objects.index, objects))]


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
