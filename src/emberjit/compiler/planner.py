"""The compiler's entry, and its last stage: kernels and kept calls as one list of host steps.

selection   which calls to lower
dataflow    their terms as values, and memories as versions
storage     which values get a place
looping     a task for each of those, by `evaluation`; `tuning` rewrites some for speed
products    the tasks of matrix products
schedule    tasks in batches between the kept steps; `fusion` groups them
assembly    each group as a kernel
"""

from __future__ import annotations

import logging
from array import array
from collections import Counter
from dataclasses import dataclass, field

from emberjit.compiler import bounds, storage
from emberjit.compiler.arena import LARGEST, Arena
from emberjit.compiler.assembly import Pointer, assemble
from emberjit.compiler.backend import Backend
from emberjit.compiler.dataflow import Dataflow, Kept, trace
from emberjit.compiler.fusion import Group
from emberjit.compiler.looping import make_tasks
from emberjit.compiler.schedule import Batch, schedule
from emberjit.compiler.selection import select
from emberjit.compiler.tasks import Buffer
from emberjit.compiler.tuning import tune
from emberjit.ir.loops import Address, AnyKernel, Launch
from emberjit.ir.nodes import Location, Node, Step
from emberjit.ir.sizes import Size, hint
from emberjit.ir.tensors import Call, Tensor
from emberjit.ir.torch_private import increment_versions

_log = logging.getLogger("emberjit.kernels")

_NAMED_CALLS = 5
# Nothing is freed during a native call, so one ends once this many bytes are allocated for it.
_ALLOCATED_AT_ONCE = 1 << 25


@dataclass
class PlannedKernel:
    """One of a plan's distinct kernels. `str` gives its loops."""

    name: str
    loops: AnyKernel
    locations: list[Location] = field(default_factory=list)
    launches: int = 0
    counter: array[int] = field(default_factory=lambda: array("Q", [0]))

    @property
    def ticks(self) -> int:
        """The time spent in it so far, in the back end's units. Racing threads may lose some."""
        return self.counter[0]

    def __str__(self) -> str:
        return str(self.loops)


@dataclass
class Plan:
    steps: list[Step | Call]
    kernels: list[PlannedKernel]


def plan(graph: list[Step | Call], outputs: set[Node], backend: Backend) -> Plan:
    """Steps that define the outputs and change the inputs as the graph does."""
    try:
        flow = trace(graph, outputs, select(graph, backend))
        storage.decide(flow)
        tasks = [tuned for task in make_tasks(flow) for tuned in tune(task, backend.tuning)]
        order = schedule(flow, tasks, outputs, backend.tuning)
        return _Planner(flow, order, outputs, backend).finish()
    finally:
        bounds.forget()


class _Planner:
    def __init__(
        self, flow: Dataflow, order: list[Kept | Batch], outputs: set[Node], backend: Backend
    ) -> None:
        self.flow, self.order, self.outputs, self.backend = flow, order, outputs, backend
        self.steps: list[Step | Call] = []
        self.kernels: dict[AnyKernel, PlannedKernel] = {}
        self.allocated: dict[Buffer, Tensor] = {}
        self.lease: Step | None = None
        # For the native call being put together: the bytes allocated for it, and by their size
        # the temporaries outside the arena that it has finished with.
        self.fresh = 0
        self.spare: dict[Size, list[Tensor]] = {}

        groups = [group for entry in order if isinstance(entry, Batch) for group in entry.groups]
        for group in groups:
            group.buffers = {
                one.buffer
                for task in group.tasks
                for one in task.accesses
                if one.buffer is not None
            }
        self.users = Counter(buffer for group in groups for buffer in group.buffers)
        seen = {one.memory for kept in order if isinstance(kept, Kept) for one in kept.tensors}
        # The buffers that must be torch's tensors: all but the plan's own that nothing else sees.
        self.real = {
            buffer
            for memory, buffer in flow.buffers.items()
            if memory not in flow.makers or memory in seen or memory in flow.held
        }
        assembled = {group: assemble(group, self._is_private, backend.tuning) for group in groups}
        self.assembled = {group: one for group, one in assembled.items() if one is not None}
        last_users = {
            argument.buffer: group
            for group, one in self.assembled.items()
            for argument in one.arguments
            if isinstance(argument, Pointer) and argument.buffer not in self.real
        }
        # The temporaries that each kernel is the last to use.
        self.finished: dict[Group, list[Buffer]] = {group: [] for group in self.assembled}
        for buffer, group in last_users.items():
            self.finished[group].append(buffer)
        self.places, self.arena_size = self._lay_out_arena()

    def finish(self) -> Plan:
        self.backend.prepare([one.kernel for one in self.assembled.values()])
        for entry in self.order:
            if isinstance(entry, Batch):
                self._run(entry)
            else:
                self._provide(entry.tensors)
                self.steps.append(entry.step)
        self._provide([node for node in self.outputs if isinstance(node, Tensor)])
        if self.lease is not None:
            self.steps.append(self.backend.release(self.lease))
        return Plan(self.steps, list(self.kernels.values()))

    def _is_private(self, buffer: Buffer) -> bool:
        return buffer not in self.real and self.users[buffer] == 1

    def _lay_out_arena(self) -> tuple[dict[Buffer, Size], Size]:
        """Temporaries whose size is known only halfway through are not in it."""
        arena = Arena()
        for group, assembled in self.assembled.items():
            for argument in assembled.arguments:
                if isinstance(argument, Pointer) and argument.buffer not in self.real:
                    size = argument.buffer.bytes
                    is_known = isinstance(size, int) or (not size.late and bounds.nonnegative(size))
                    if is_known and hint(size) <= LARGEST:
                        arena.take(argument.buffer, size)
            for buffer in self.finished[group]:
                arena.free(buffer)
        return arena.laid_out()

    def _provide(self, tensors: list[Tensor]) -> None:
        """Allocate the memories of these tensors, where that falls to the plan."""
        for tensor in tensors:
            maker = self.flow.makers.get(tensor.memory)
            if maker is not None:
                self._tensor(self.flow.buffers[tensor.memory], maker)

    def _tensor(self, buffer: Buffer, call: Call) -> Tensor:
        root = buffer.root
        if root is not None and root.memory not in self.flow.makers:
            return root
        if buffer in self.allocated:
            return self.allocated[buffer]
        size = buffer.bytes
        if buffer not in self.real and self.spare.get(size):
            root = self.spare[size].pop()
        else:
            if root is None:
                device = call.lowering.assignments[0][0].device
                root = Tensor(buffer.dtype, device, (buffer.length,), (1,))
            self.steps.append(self.backend.allocate(root, call.modes))
            self.fresh += hint(size)
        self.allocated[buffer] = root
        return root

    def _run(self, batch: Batch) -> None:
        groups = [group for group in batch.groups if group in self.assembled]
        while groups:
            launches, self.fresh = list[Launch](), 0
            for group in groups:
                launches.append(self._launch(group))
                for buffer in self.finished[group]:
                    if buffer in self.allocated:
                        self.spare.setdefault(buffer.bytes, []).append(self.allocated[buffer])
                if self.fresh > _ALLOCATED_AT_ONCE:
                    break
            self.steps.append(self.backend.launch(launches, groups[0].tasks[0].calls[0].location))
            self.spare.clear()
            del groups[: len(launches)]
        if batch.written:
            self._provide(batch.written)
            self.steps.append(Step(increment_versions, (tuple(batch.written),), required=True))

    def _launch(self, group: Group) -> Launch:
        kernel, arguments, work = self.assembled[group]
        calls = list({call: None for task in group.tasks for call in task.calls})
        if kernel not in self.kernels:
            self.kernels[kernel] = PlannedKernel(_name(calls, group), kernel)
            _log.debug("%s:\n%s", self.kernels[kernel].name, kernel)
        planned = self.kernels[kernel]
        planned.launches += 1
        for call in calls:
            if call.location is not None and call.location not in planned.locations:
                planned.locations.append(call.location)
        bound = [self._address(a, calls[0]) if isinstance(a, Pointer) else a for a in arguments]
        return Launch(kernel, tuple(bound), work, planned.counter, planned.name)

    def _address(self, pointer: Pointer, call: Call) -> Address:
        if pointer.buffer not in self.places:
            return Address(self._tensor(pointer.buffer, call), pointer.offset)
        if self.lease is None:
            self.lease = self.backend.lease(self.arena_size)
            self.steps.append(self.lease)
        return Address(self.lease, self.places[pointer.buffer] + pointer.offset)


def _name(calls: list[Call], group: Group) -> str:
    words = list({getattr(call.function, "__name__", "call").strip("_"): None for call in calls})
    if len(words) > _NAMED_CALLS:
        words[_NAMED_CALLS - 1 : -1] = ["etc"]
    only_checks = all(task.target.buffer is None for task in group.tasks)
    return "_".join(["check"] * only_checks + words)
