"""When a run becomes a CUDA graph, and when it is launched step by step.

A graph has everything baked in: numbers and sizes, the choices of torch's libraries, and the
addresses of the inputs that it reads in place. There is one for each *case* of the former that
keeps coming back. An input that is seen to keep moving is copied in instead.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from emberjit.backends.cuda import capture, driver
from emberjit.backends.cuda.backend import is_allocation
from emberjit.compiler import Plan
from emberjit.compiler.bounds import count
from emberjit.ir import torch_private
from emberjit.ir.nodes import Node
from emberjit.ir.notices import warn_once
from emberjit.ir.tensors import Call, Tensor
from emberjit.runtime.cuda.grouping import is_view

FEWEST_LAUNCHES = 6  # below this, replaying a graph costs the host as much as launching
HOT = 3  # calls of one case on one thread, which also warm up the libraries' handles there
MOST_CASES = 32
MOST_GRAPHS = 4
MOST_ATTEMPTS = 12
BYTES_PER_LAUNCH = 1 << 21  # a GPU copies about this much in the time that a launch takes

_address = torch_private.TENSOR_METHODS.data_ptr


@dataclass
class _Case:
    """`moves` counts, for each input, the calls on which its address was not the last call's."""

    graph: capture.Graph | None = None
    calls: int = 0
    thread: int = 0
    addresses: dict[int, int] = field(default_factory=dict)
    moves: collections.Counter[int] = field(default_factory=collections.Counter)


class Bodies(NamedTuple):
    """`launch` runs a plan, and `capturable` does so in a way that a graph can hold.

    `try_out` takes such a function and values, and compares it with eager.
    """

    launch: Callable[..., Any]
    capturable: Callable[..., Any]
    try_out: Callable[[Callable[..., Any], Sequence[Any]], bool]


def _torch_calls(planned: Plan) -> list[Call]:
    calls = (step for step in planned.steps if isinstance(step, Call) and not is_view(step))
    return [call for call in calls if not is_allocation(call)]


def launches_in(planned: Plan) -> int:
    return len(_torch_calls(planned)) + sum(kernel.launches for kernel in planned.kernels)


class Replayer:
    # A capture that has failed may have left torch in any state, so there are no more.
    is_broken = False

    def __init__(
        self,
        gpu: driver.Gpu,
        planned: Plan,
        inputs: Sequence[Node],
        written: Sequence[Tensor],
        bodies: Bodies,
    ) -> None:
        self.gpu = gpu
        self._launch, self._capturable, self._try_out = bodies
        places = {node: number for number, node in enumerate(inputs)}
        self._numbers = [n for node, n in places.items() if not isinstance(node, Tensor)]
        self._roots = {
            number: places[node.memory.root]
            for node, number in places.items()
            if isinstance(node, Tensor) and node.device == gpu.device
        }
        self._written = {places[root] for root in written}
        self._launches = launches_in(planned)
        self._draws = any(call.random for call in _torch_calls(planned))
        self._cases: dict[Hashable, _Case] = {}
        self._attempts = self._replays = 0
        self._lock = threading.Lock()
        self._obstacle = self._find_obstacle(planned)
        self._remark = "they are not hot yet"

    def __str__(self) -> str:
        if graphs := self._count_graphs():
            plural = "s" * (graphs > 1)
            return f"replay as {graphs} CUDA graph{plural}, {self._replays} times so far"
        return f"are launched one by one: {self._obstacle or self._remark}"

    def _count_graphs(self) -> int:
        return sum(case.graph is not None for case in tuple(self._cases.values()))

    def _find_obstacle(self, planned: Plan) -> str | None:
        if (allocator := torch.cuda.get_allocator_backend()) != "native":
            # What a graph frees must stay mapped, for its results to be copied out.
            return f"graphs need torch's native allocator, not {allocator}"
        for call in _torch_calls(planned):
            if not call.enqueues:
                return f"{getattr(call.function, '__name__', 'a call')} may involve the host"
        calls = (step for step in planned.steps if isinstance(step, Call))
        sizes = [count(t.sizes) * t.dtype.itemsize for call in calls for t in call.results if t]
        if max(sizes, default=0) > capture.budget(self.gpu) // 4:
            return "a graph would hold too much memory"
        return "they are too few for a graph to pay" if self._launches < FEWEST_LAUNCHES else None

    def run(self, *values: Any) -> Any:
        if self._obstacle is not None or torch.cuda.is_current_stream_capturing():
            return self._launch(*values)
        stream = torch_private.current_raw_stream(self.gpu.index)
        # As text, since 1 is not 1.0, and 0.0 is not -0.0.
        numbers = repr([values[number] for number in self._numbers])
        key = numbers, stream, torch_private.cuda_library_settings()
        case = self._cases.get(key)
        if case is None or (results := self._replay(case, values)) is None:
            with self._lock:
                case = self._note_call(key, stream, values)
            if case is None or (results := self._replay(case, values)) is None:
                return self._launch(*values)
        return results

    def _replay(self, case: _Case, values: Sequence[Any]) -> list[torch.Tensor] | None:
        if (graph := case.graph) is None:
            return None
        results = graph.replay(values)
        if results is None:
            case.graph, case.calls, self._remark = None, 0, "their inputs have moved"
        self._replays += results is not None
        return results

    def _note_call(self, key: Hashable, stream: int, values: Sequence[Any]) -> _Case | None:
        if key not in self._cases and len(self._cases) == MOST_CASES:
            if not self._count_graphs():
                self._stop("their sizes or numbers keep changing")
            return None
        case = self._cases.setdefault(key, _Case())
        addresses = {root: _address(values[root]) for root in self._roots.values()}
        case.moves.update(n for n, at in case.addresses.items() if addresses[n] != at)
        case.calls = case.calls + 1 if case.thread == threading.get_ident() else 1
        case.addresses, case.thread = addresses, threading.get_ident()
        if case.calls < HOT or case.graph is not None or self._count_graphs() == MOST_GRAPHS:
            return case
        if self._draws and stream:
            self._remark = "graphs on different streams would share one random offset"
        elif torch.are_deterministic_algorithms_enabled():
            self._remark = "some deterministic algorithms wait for the GPU"
        elif Replayer.is_broken:
            self._remark = "a capture has failed"
        elif self._attempts < MOST_ATTEMPTS:
            self._attempts += 1
            self._capture(case, values)
        elif not self._count_graphs():
            self._stop(self._remark)
        return case

    def _stop(self, reason: str) -> None:
        self._obstacle = reason
        self._cases.clear()

    def _capture(self, case: _Case, values: Sequence[Any]) -> None:
        """One move, as of a parameter that is replaced, does not make an input one to copy."""
        copied = [number for number, moves in case.moves.items() if moves > 1]
        inputs = [values[number] for number in copied]
        returned = [values[number] for number in copied if number in self._written]
        case.calls = 0
        if not all(map(_is_dense, returned)) or not self._repays([*inputs, *returned]):
            self._remark = "copying their inputs would cost more than a graph saves"
            case.moves.clear()
            return
        try:
            graph = capture.Graph(
                self.gpu, self._capturable, values, self._roots, copied, self._written
            )
            if not self._repays([*inputs, *returned], graph.output_sizes):
                self._stop("copying their results would cost more than a graph saves")
            elif self._try_out(lambda *values: graph.replay(values), values):
                case.graph = graph
            else:
                self._remark = "their graph could not be checked against eager"
        except (capture.TooLarge, torch.OutOfMemoryError):
            self._stop("a graph would hold too much memory")
        except Exception as error:
            Replayer.is_broken = True
            self._stop(f"their capture failed with {error!r}")
            warn_once(f"emberjit makes no more CUDA graphs, after a capture failed: {error!r}")

    def _repays(self, copied: Sequence[torch.Tensor], outputs: Sequence[int] = ()) -> bool:
        """Copies take two launches and the graph a third. Each tensor adds work for the host."""
        sizes = [*map(capture.span_of, copied), *outputs]
        return len(sizes) / 4 + sum(sizes) / BYTES_PER_LAUNCH <= self._launches - 3


def _is_dense(tensor: torch.Tensor) -> bool:
    """If not, copying its bytes back would also write those between its elements."""
    return capture.span_of(tensor) == tensor.numel() * tensor.element_size()
