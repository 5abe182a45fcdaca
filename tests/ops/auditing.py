"""Run a trace's calls again, and hold every claim about them against what really happens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from ops.term_reference import FailedCheck, evaluate_term, view_of
from ops.tracing import Trace, Varying, describes, evaluate_operand, holds, trace

from emberjit.ir.nodes import Guard, Node, Step, nodes_in
from emberjit.ir.tensors import Call, Tensor

_TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-5}


def duplicate(value: Any) -> Any:
    """A copy with the same strides and offset."""
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage().clone()
    empty = torch.empty(0, dtype=value.dtype)
    copy = empty.set_(storage, value.storage_offset(), value.shape, value.stride())
    return copy.requires_grad_(value.requires_grad)


def assert_same(actual: torch.Tensor, expected: torch.Tensor, exact: bool, name: str) -> None:
    tolerance = 0.0
    if not exact and expected.is_floating_point():
        tolerance = _TOLERANCES.get(expected.dtype, 1e-11)
    torch.testing.assert_close(
        actual,
        expected,
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
        msg=lambda text: f"{name}: {text}",
    )
    if exact and expected.is_floating_point():
        same_sign = (actual.signbit() == expected.signbit()) | expected.isnan()
        assert same_sign.all(), f"{name}: the sign of a zero differs"


def audit(traced: Trace, *args: Any, exact: bool = False) -> bool:
    """Check the trace on these arguments; false if a guard or a check turns them away."""
    values = traced.bind(*args)
    if values is None:
        return False
    for step in traced.graph:
        if isinstance(step, Step):
            values[step] = step.function(*evaluate_operand(step.args, values))
            if isinstance(step, Guard) and not values[step]:
                return False
        else:
            admitted = all(holds(condition, values) for condition in traced.conditions[step])
            if not (admitted and _audit_call(step, values, exact)):
                return False
        if step is traced.graph[-1] or isinstance(traced.graph[traced.graph.index(step) + 1], Call):
            _audit_metadata(values)
    return True


def _audit_call(call: Call, values: dict[Node, Any], exact: bool) -> bool:
    name = call.function.__name__
    operands = nodes_in((*call.args, *call.keywords.values()))
    written = {tensor.memory for tensor in call.writes}
    spared = [node for node in operands if isinstance(node, Tensor) and node.memory not in written]
    before = [values[node].detach().clone() for node in spared]
    state = torch.get_rng_state()
    try:
        assignments = () if call.lowering is None else call.lowering.assignments
        predicted = [evaluate_term(term, values) for _, term in assignments]
    except FailedCheck:
        assert call.fallible, f"{name} has a check, but is declared infallible"
        predicted = None
    keywords = {key: evaluate_operand(value, values) for key, value in call.keywords.items()}
    try:
        with torch.set_grad_enabled(call.modes.grad):
            result = call.function(*evaluate_operand(call.args, values), **keywords)
    except (RuntimeError, IndexError, ValueError, OverflowError, TypeError) as error:
        assert call.fallible, f"{name} is declared infallible: {error}"
        assert call.lowering is None or predicted is None, f"{name} has no check for: {error}"
        return False
    assert predicted is not None, f"{name} fails a check where eager succeeds"
    results = list(result) if call.unpacks else [] if result is None else [result]
    if len(results) != len(call.results):
        assert call.fallible, f"{name} returns another number of results"
        return False
    for node, real in zip(call.results, results):
        if node is not None:
            assert values.setdefault(node, real) is real, f"{name} does not return its argument"
    for node, old in zip(spared, before):
        assert_same(values[node].detach(), old, True, f"{name} writes an undeclared argument")
    assert call.random or torch.equal(state, torch.get_rng_state()), f"{name} draws numbers"
    for (target, _), value in zip(assignments, predicted):
        assert_same(value, view_of(target, values), exact, name)
    return True


def _audit_metadata(values: dict[Node, Any]) -> None:
    roots: dict[int, Tensor] = {}
    for node, real in values.items():
        if not isinstance(node, Tensor):
            continue
        assert describes(node, real, values), (node.sizes, node.strides, real.shape, real.stride())
        assert node.requires_grad == real.requires_grad
        sizes = zip(node.sizes, real.shape)
        assert all(isinstance(size, int) or actual > 1 for size, actual in sizes)
        if not real.numel():
            continue
        root = node.memory.root
        offset = evaluate_operand(node.offset, values) * real.element_size()
        assert real.data_ptr() == values[root].data_ptr() + offset, "the offset is wrong"
        other = roots.setdefault(real.untyped_storage().data_ptr(), root)
        assert other is root or root.origin is not None, "a new result shares memory"


def check(function: Callable[..., Any], *args: Any, exact: bool = False) -> Trace:
    """Trace and audit a function, with constant sizes and with symbolic ones."""
    for symbolic in True, False:
        traced = trace(function, *map(duplicate, args), symbolic=symbolic)
        assert audit(traced, *map(duplicate, args), exact=exact)
    return traced


def check_lowered(function: Callable[..., Any], *args: Any, exact: bool = False) -> None:
    calls = check(function, *args, exact=exact).calls
    assert [call.function for call in calls if call.lowering is None] == []


def varying(value: Any) -> Any:
    return Varying(value) if type(value) in (int, float) else value
