"""Finding the call at fault: the graph is compiled again, with each call beside eager's.

Eager gets the compiled code's own arguments there, so rounding that later calls amplify (at a
comparison, say) is not taken for a fault.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from emberjit.ir.modes import current_modes, set_modes
from emberjit.ir.nodes import Location, Step
from emberjit.ir.tensors import Call, Tensor
from emberjit.runtime.verification.agreement import copy_of, difference, nudged
from emberjit.runtime.verification.undoing import Saved

Fault = tuple[Location | None, str]
_NUDGES = 3


def with_probes(graph: Sequence[Step | Call], faults: list[Fault]) -> Iterator[Step | Call]:
    """A graph that, as it runs, notes in `faults` each lowered call that differs from eager."""
    for call in graph:
        if not (isinstance(call, Call) and call.lowering and call.lowering.assignments):
            yield call
            continue
        probe = _Probe(call, faults)
        arguments = call.args, tuple(call.keywords.values()), call.writes
        expected = Step(probe.expect, arguments, late=True, required=True)
        yield from (expected, call)
        yield Step(probe.compare, (expected, probe.watched), late=True, required=True)


class _Probe:
    def __init__(self, call: Call, faults: list[Fault]) -> None:
        self.call, self.faults = call, faults
        self.watched: tuple[Tensor | None, ...] = call.writes or call.results

    def expect(self, args: Any, keywords: Any, written: Any) -> list[list[Any]] | Exception:
        """Eager's results, and then those on nudged arguments."""
        modes, saved = current_modes(), Saved(written)
        generator = torch.Generator().manual_seed(0)
        set_modes(self.call.modes)
        try:
            results = self._call(args, keywords)
            if written:
                return [list(map(copy_of, written))]
            nudges = (self._call(*nudged((args, keywords), generator)) for _ in range(_NUDGES))
            return [list(map(copy_of, results)), *nudges]
        except Exception as error:
            return error
        finally:
            saved.restore()
            set_modes(modes)

    def _call(self, args: Any, keywords: Any) -> list[Any]:
        result = self.call.function(*args, **dict(zip(self.call.keywords, keywords)))
        return list(result) if self.call.unpacks else [result]

    def compare(self, expected: list[list[Any]] | Exception, found: Sequence[Any]) -> None:
        if isinstance(expected, Exception):
            texts: list[str | None] = [f"eager raises {expected!r}"]
        else:
            texts = [
                difference(eager, ours, nudges) for ours, eager, *nudges in zip(found, *expected)
            ]
        name = getattr(self.call.function, "__name__", "a call")
        for text in filter(operator.truth, texts):
            self.faults.append((self.call.location, f"in {name}, {text}"))
