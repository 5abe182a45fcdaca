"""Which calls become kernels: those that can, and only where it pays."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from emberjit.compiler.backend import Backend
from emberjit.compiler.bounds import apart, count
from emberjit.ir import terms
from emberjit.ir.nodes import Step, nodes_in
from emberjit.ir.products import ATTEND, CONVOLVE, ProductShape
from emberjit.ir.tensors import Call, Memory, Tensor
from emberjit.ir.terms import Term

# Up to this many elements, torch spends longer on wrapping a Python number than on the arithmetic.
OVERHEAD_BOUND = 4096
# Up to this many, a slow operation in a kernel still costs less than a call of torch's.
SLOW_ELEMENTS = 128
# In float32, our polynomials outrun the vector libraries that torch calls.
_QUICKER = ("exp", "log", "tanh", "erf", "sin", "cos")


def operands_of(term: Term) -> tuple[Term, ...]:
    if isinstance(term, terms.Map):
        return term.operands
    if isinstance(term, terms.Cast | terms.Reduce | terms.Arrange):
        return (term.operand,)
    if isinstance(term, terms.Gather):
        return (term.operand, *term.indices)
    if isinstance(term, terms.Concatenate):
        return tuple(part for part in term.operands if part.sizes[term.axis] != 0)
    if isinstance(term, terms.Product) and term.addend is not None:
        return term.left, term.right, term.addend
    if isinstance(term, terms.Attention):
        return term.left, term.right, term.values, *filter(None, [term.mask])
    if isinstance(term, terms.Contraction):
        return term.left, term.right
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


def select(graph: list[Step | Call], backend: Backend) -> dict[Call, list[Term]]:
    """The calls to compute in kernels, each with its terms in order."""
    able: dict[Call, list[Term]] = {}
    chosen: set[Call] = set()
    writer: dict[Memory, Call] = {}
    previous: Call | None = None
    for call in graph:
        if not isinstance(call, Call):
            continue
        found = _terms_if_able(call, backend)
        neighbour, previous = previous, call
        if found is None:
            for tensor in call.writes:
                writer.pop(tensor.memory, None)
            continue
        able[call] = found
        # Kernels in a row are one native call, which beats a call of torch's for each update.
        if neighbour in able:
            chosen.update(one for one in (neighbour, call) if _is_update(one, able[one]))
        read = [term.tensor for term in found if isinstance(term, terms.Read)]
        written = [tensor for tensor, _ in call.lowering.assignments]
        for tensor in read + written:
            if tensor.memory in writer:
                chosen.update((call, writer[tensor.memory]))
        writer.update((tensor.memory, call) for tensor in written)
    return {
        call: found for call, found in able.items() if call in chosen or _pays_alone(call, found)
    }


def _terms_if_able(call: Call, backend: Backend) -> list[Term] | None:
    if call.lowering is None or call.random or not call.lowering.assignments:
        return None
    # A new result may be filled through a view that covers it, as a copying `reshape` is.
    assigned = {tensor.memory for tensor, _ in call.lowering.assignments}
    arguments = tensors_of(call)
    made = [result for result in call.results if result is not None and result not in arguments]
    if any(result.memory.root is not result or result.memory not in assigned for result in made):
        return None
    for tensor, term in call.lowering.assignments:
        if not (backend.accepts(tensor) and term.dtype == tensor.dtype and count(tensor.sizes)):
            return None
        if not apart(tensor.sizes, tensor.strides):
            return None
    found = ordered(term for _, term in call.lowering.assignments)
    for term in found:
        size = count(term.sizes)
        if not size or (isinstance(term, terms.Read) and not backend.accepts(term.tensor)):
            return None
        is_slow = isinstance(term, terms.Map) and backend.is_slow(term.operation, term.dtype)
        if is_slow and size > SLOW_ELEMENTS:
            return None
        if not isinstance(term, terms.Contraction):
            continue
        if not backend.multiplies(_shape(term), term.left.dtype):
            return None
    return found


def _is_update(call: Call, found: list[Term]) -> bool:
    return bool(call.writes) and not any(
        isinstance(term, terms.Gather | terms.Concatenate) for term in found
    )


def _shape(term: terms.Contraction) -> ProductShape:
    if isinstance(term, terms.Convolution):
        images, filters = count(term.sizes[:1]) * term.groups, count(term.sizes[1:2]) // term.groups
        windows, depth = count(term.sizes[2:]), count(term.left.sizes[1:])
        return ProductShape(images, filters, windows, depth, CONVOLVE)
    if isinstance(term, terms.Attention):
        queries, keys = (count(one.sizes[-2:-1]) for one in (term, term.right))
        return ProductShape(count(term.sizes[:-2]), queries, keys, count(term.sizes[-1:]), ATTEND)
    rank = len(term.sizes)
    rows = count(size for size, other in zip(term.sizes, term.right.sizes) if other == 1)
    columns = count(size for size, other in zip(term.sizes, term.left.sizes) if other == 1)
    batch = count(term.sizes) // (rows * columns)
    return ProductShape(batch, rows, columns, count(term.left.sizes[rank:]))


def _pays_alone(call: Call, found: list[Term]) -> bool:
    """Whether a kernel beats torch's own for a call that has nothing to fuse with."""
    if any(isinstance(term, terms.Contraction) for term in found):
        return True
    reads = [term.tensor for term in found if isinstance(term, terms.Read)]
    if not reads or any(isinstance(term, terms.Gather | terms.Concatenate) for term in found):
        return False
    largest = max(reads, key=lambda tensor: count(tensor.sizes))
    reductions = [term for term in found if isinstance(term, terms.Reduce)]
    if largest.array:  # NumPy has one thread, and is slow along short rows
        return bool(reductions) or any(
            isinstance(term, terms.Map) and term.operation in terms.APPROXIMATE for term in found
        )
    if count(largest.sizes) <= OVERHEAD_BOUND and not call.writes:
        has_number = any(isinstance(term, terms.Number) for term in found)
        if has_number and all(count(term.sizes) <= OVERHEAD_BOUND for term in found):
            return True
    if largest.strides[-1:] != (1,) or largest.dtype == torch.float64:
        return False
    if reductions:  # a norm or a softmax, where a row is visited several times
        is_rowwise = all(term.axes == (len(term.sizes) - 1,) for term in reductions)
        return len(reductions) > 1 and is_rowwise and count(largest.sizes[-1:]) >= 16
    return any(isinstance(term, terms.Map) and term.operation in _QUICKER for term in found)
