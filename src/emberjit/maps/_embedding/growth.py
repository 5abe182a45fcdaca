"""Changing the number of a weight's rows under autograd.

Autograd gives a leaf one *accumulator* node, which knows the leaf's shape. A graph that was built
before the weight grew still ends in the old one, so that is made to pass on what it gets. A pass
that is given `inputs` skips all that does not lead to their present accumulators, and no hook can
see that it has. So such a pass is also asked, on its way to the engine, for the old ones.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from emberjit.ir import torch_private
from emberjit.maps._embedding.stretching import stretch
from emberjit.maps._embedding.weights import lengthened

_grown: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def lengthen(weight: torch.Tensor, length: int) -> None:
    """Autograd must be off."""
    if length == len(weight):
        return
    gradient = None if weight.grad is None else lengthened(weight.grad, length)
    if weight.requires_grad:
        # `set_` makes the weight forget this accumulator, which only graphs keep alive.
        get_gradient_edge(weight).node.register_prehook(functools.partial(_relay, weight))
        _grown[id(weight)] = weight
        _watch_passes()
    stretch(weight, length)
    weight.grad = gradient


def _relay(weight: torch.Tensor, gradients: tuple[torch.Tensor | None, ...]) -> tuple[None] | None:
    (gradient,) = gradients
    if gradient is None or gradient.shape == weight.shape:
        return None
    accumulator: Any = get_gradient_edge(weight).node
    accumulator(lengthened(gradient, len(weight)))
    return (None,)


@functools.cache
def _watch_passes() -> None:
    torch_private.wrap_engine(_run_pass)


def _run_pass(
    run: Callable[..., Any],
    tensors: Sequence[Any],
    grad_tensors: Any,
    keep_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any] = (),
    allow_unreachable: bool = False,
    accumulate_grad: bool = False,
) -> Any:
    """The parameters after `run` have the engine's names."""
    given = tensors, grad_tensors, keep_graph, create_graph
    if not any(id(one) in _grown for one in inputs):
        return run(*given, inputs, allow_unreachable, accumulate_grad)
    accumulators = _accumulators_behind(tensors)
    groups = [accumulators.get(id(one), [one]) for one in inputs]
    # Each input keeps its place, which the engine's errors name.
    edges = (*(group[0] for group in groups), *(edge for group in groups for edge in group[1:]))
    results = run(*given, edges, allow_unreachable, accumulate_grad)
    if accumulate_grad:
        return results
    others = iter(results[len(inputs) :])
    return tuple(
        _total(one, [first, *(next(others) for _ in group[1:])]) if id(one) in _grown else first
        for one, group, first in zip(inputs, groups, results)
    )


def _accumulators_behind(roots: Sequence[Any]) -> dict[int, list[GradientEdge]]:
    """Those of weights that have grown, by the `id` of each."""
    found: dict[int, list[GradientEdge]] = {}
    waiting = [root.node if isinstance(root, GradientEdge) else _node_of(root) for root in roots]
    seen = set()
    while waiting:
        node: Any = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += (following for following, _ in node.next_functions)
        if isinstance(node, torch_private.Accumulator) and id(node.variable) in _grown:
            found.setdefault(id(node.variable), []).append(GradientEdge(node, 0))
    return found


def _node_of(tensor: torch.Tensor) -> object:
    return get_gradient_edge(tensor).node if tensor.requires_grad else None


def _total(weight: torch.Tensor, parts: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    """A sparse tensor can be added to a dense one, but not the other way round."""
    whole = [lengthened(part, len(weight)) for part in parts if part is not None]
    whole.sort(key=lambda part: part.is_sparse)
    with torch.enable_grad():
        return functools.reduce(torch.add, whole) if whole else None
