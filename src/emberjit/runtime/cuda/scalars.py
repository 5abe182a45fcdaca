"""A CPU tensor of rank 0 beside CUDA tensors is a number that the host reads, as it is in eager."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from emberjit.compiler.selection import ordered
from emberjit.ir import terms
from emberjit.ir.nodes import Step
from emberjit.ir.tensors import Call, Tensor
from emberjit.ir.terms import Term
from emberjit.ir.torch_private import TENSOR_METHODS
from emberjit.ops.values import number


def with_host_scalars(graph: Sequence[Step | Call]) -> Iterator[Step | Call]:
    """The graph with lowerings that read only the GPU, each after the steps for its numbers."""
    for call in graph:
        if isinstance(call, Call) and call.lowering and not call.enqueues:
            items: dict[Tensor, Step] = {}
            assignments = tuple(
                (target, _on_device(term, items) if target.device.type == "cuda" else term)
                for target, term in call.lowering.assignments
            )
            if items:
                yield from items.values()
                call = replace(call, lowering=call.lowering._replace(assignments=assignments))
        yield call


def _on_device(root: Term, items: dict[Tensor, Step]) -> Term:
    new: dict[Term, Term] = {}

    def renewed(part: Any) -> Any:
        if isinstance(part, Term):
            return new.get(part, part)
        return tuple(map(renewed, part)) if type(part) is tuple else part

    for term in ordered([root]):
        if isinstance(term, terms.Read) and term.tensor.device.type == "cpu":
            if not term.sizes:
                one = 1.0 if term.dtype.is_floating_point else 1
                read = Step(TENSOR_METHODS.item, (term.tensor,), hint=one, late=True)
                new[term] = number(items.setdefault(term.tensor, read), term.dtype).term
        else:
            new[term] = replace(
                term, **{f.name: renewed(getattr(term, f.name)) for f in fields(term)}
            )
    return new.get(root, root)
