"""Which calls become kernels: those that can, and only where it pays."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from emberjit.compiler.bounds import apart, count
from emberjit.ir import terms
from emberjit.ir.nodes import Step, nodes_in
from emberjit.ir.tensors import Call, Memory, Tensor
from emberjit.ir.terms import Term

# Up to this many elements, torch spends longer on wrapping a Python number than on the arithmetic.
OVERHEAD_BOUND = 4096


def operands_of(term: Term) -> tuple[Term, ...]:
    if isinstance(term, terms.Map):
        return term.operands
    if isinstance(term, terms.Cast | terms.Reduce | terms.Arrange):
        return (term.operand,)
    if isinstance(term, terms.Gather):
        return (term.operand, *term.indices)
    if isinstance(term, terms.Concatenate):
        return tuple(part for part in term.operands if part.sizes[term.axis] != 0)
    return ()


def ordered(roots: Iterable[Term]) -> list[Term]:
    """Every term under the roots, once, with operands before their users."""
    seen: dict[Term, None] = {}
    stack = [(root, False) for root in roots]
    stack.reverse()
    while stack:
        term, ready = stack.pop()
        if ready:
            seen[term] = None
        elif term not in seen:
            stack.append((term, True))
            stack.extend((operand, False) for operand in reversed(operands_of(term)))
    return list(seen)


def tensors_of(step: Step | Call) -> list[Tensor]:
    nodes = nodes_in((*step.args, *step.keywords.values()))
    return [node for node in nodes if isinstance(node, Tensor)]


def only_makes_views(call: Call) -> bool:
    if call.lowering is None or call.lowering.assignments or call.writes or call.fallible:
        return False
    memories = {tensor.memory for tensor in tensors_of(call)}
    return all(result is None or result.memory in memories for result in call.results)


def select(graph: list[Step | Call], accepts: Callable[[Tensor], bool]) -> dict[Call, list[Term]]:
    """The calls to compute in kernels, each with its terms in order."""
    able: dict[Call, list[Term]] = {}
    chosen: set[Call] = set()
    writer: dict[Memory, Call] = {}
    for call in graph:
        if not isinstance(call, Call):
            continue
        found = _terms_if_able(call, accepts)
        if found is None:
            for tensor in call.writes:
                writer.pop(tensor.memory, None)
            continue
        able[call] = found
        read = [term.tensor for term in found if isinstance(term, terms.Read)]
        written = [tensor for tensor, _ in call.lowering.assignments]
        for tensor in read + written:
            if tensor.memory in writer:
                chosen.update((call, writer[tensor.memory]))
        writer.update((tensor.memory, call) for tensor in written)
    return {
        call: found for call, found in able.items() if call in chosen or _pays_alone(call, found)
    }


def _terms_if_able(call: Call, accepts: Callable[[Tensor], bool]) -> list[Term] | None:
    if call.lowering is None or call.random or not call.lowering.assignments:
        return None
    assigned = [tensor for tensor, _ in call.lowering.assignments]
    arguments = tensors_of(call)
    for result in call.results:
        is_new = result is not None and result not in arguments
        if (
            result is not None
            and is_new
            and (result.memory.root is not result or result not in assigned)
        ):
            return None
    for tensor, term in call.lowering.assignments:
        if not (accepts(tensor) and term.dtype == tensor.dtype and count(tensor.sizes)):
            return None
        if not apart(tensor.sizes, tensor.strides):
            return None
    found = ordered(term for _, term in call.lowering.assignments)
    for term in found:
        if not count(term.sizes) or (isinstance(term, terms.Read) and not accepts(term.tensor)):
            return None
    return found


def _pays_alone(call: Call, found: list[Term]) -> bool:
    """Whether a kernel beats torch's own for a call that has nothing to fuse with."""
    if any(isinstance(term, terms.Reduce | terms.Gather | terms.Concatenate) for term in found):
        return False
    has_number = any(isinstance(term, terms.Number) for term in found)
    has_tensor = any(isinstance(term, terms.Read) for term in found)
    is_small = all(count(term.sizes) <= OVERHEAD_BOUND for term in found)
    return has_number and has_tensor and is_small and not call.writes
