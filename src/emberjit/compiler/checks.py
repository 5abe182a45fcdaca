"""Which lowered calls test their own `failure`.

NumPy reports a floating-point error where it arises, but an infinity or a NaN mostly survives
the arithmetic that follows. So one test at the end of a chain stands for all the calls in it.
"""

from __future__ import annotations

from collections.abc import Container

from emberjit.ir.nodes import Step
from emberjit.ir.tensors import Call, Memory, Tensor


def calls_to_check(graph: list[Step | Call], lowered: Container[Call]) -> set[Call]:
    checked: set[Call] = set()
    # The tensors in which a later check would notice any element that is not finite.
    covered: dict[Memory, set[Tensor]] = {}
    for call in reversed(graph):
        if not isinstance(call, Call):
            continue
        is_covered = not call.writes and any(
            result in covered.get(result.memory, ()) for result in call.results if result
        )
        for tensor in call.writes:
            covered.pop(tensor.memory, None)
        if call not in lowered:
            continue
        can_fail = call.lowering.failure is not None
        if can_fail and not is_covered:
            checked.add(call)
        if can_fail or is_covered:
            for tensor in call.lowering.carries:
                covered.setdefault(tensor.memory, set()).add(tensor)
    return checked
