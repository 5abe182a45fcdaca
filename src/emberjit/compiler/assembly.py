"""A group of tasks as a kernel of the loop IR, and what goes into its argument block.

What one task stores and a later one loads from the same element is passed in a register. A
temporary that no other kernel uses is then not written at all, or is marked private to a row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from emberjit.compiler.bounds import count
from emberjit.compiler.epilogues import in_place, records
from emberjit.compiler.fusion import Group
from emberjit.compiler.tasks import PRODUCT, Access, Buffer, Task
from emberjit.compiler.tuning import SERIAL, Tuning
from emberjit.ir.loops import (
    AnyKernel,
    Argument,
    Extent,
    Instruction,
    Kernel,
    Pass,
    Position,
    Scalar,
)
from emberjit.ir.products import ATTEND, DEPTH, EPILOGUE, HEADER, OPERAND_SLOTS, ProductKernel
from emberjit.ir.sizes import Size, hint, terms_of


class Pointer(NamedTuple):
    buffer: Buffer
    offset: int


class Assembled(NamedTuple):
    kernel: AnyKernel
    arguments: Sequence[Pointer | Scalar | int]
    work: int | None


class _Draft(NamedTuple):
    """A pass whose instructions, given by number, still hold accesses and operands."""

    extents: tuple[Size, ...]
    limit: Size | None
    numbers: list[int]


def assemble(
    group: Group, is_private: Callable[[Buffer], bool], tuning: Tuning
) -> Assembled | None:
    """None if nobody will read what the group computes."""
    if group.tasks[0].reduction == PRODUCT:
        return _products(group.tasks, is_private, tuning.lanes)
    rows, passes = group.rows, group.passes
    is_pointwise = all(task.reduction is None for task in group.tasks)
    if is_pointwise and len(rows) > 1:
        order = _loop_order(rows, [task for tasks in passes for task in tasks], tuning.lanes)
        rows = tuple(rows[loop] for loop in order)
        passes = [[task.picked(order, len(order)) for task in tasks] for tasks in passes]
    across = bool(rows) and (is_pointwise or any(task.reduces_columns for task in group.tasks))

    merger = _Merger(len(rows))
    for tasks in passes:
        merger.add_pass(tasks)
    drafts = merger.live(is_private)
    if not drafts:
        return None

    block = _Block(lambda buffer: not across and is_private(buffer))
    extents = tuple(map(block.extent, rows))
    renumbered: dict[int, int] = {}
    finished = []
    for draft in drafts:
        instructions = []
        for number in draft.numbers:
            instructions.append(block.bind(merger.instructions[number], renumbered))
            renumbered[number] = len(renumbered)
        limit = None if draft.limit is None else block.extent(draft.limit)
        finished.append(Pass(tuple(map(block.extent, draft.extents)), tuple(instructions), limit))

    work = count(rows) * sum(count(draft.extents) * len(draft.numbers) for draft in drafts)
    is_fixed = all(isinstance(size, int) for task in group.tasks for size in task.extents)
    kernel = Kernel(extents, tuple(finished), across, work >= 2 * SERIAL)
    return Assembled(kernel, block.arguments, work if is_fixed else None)


def _products(tasks: list[Task], is_private: Callable[[Buffer], bool], lanes: int) -> Assembled:
    """The records of `ir.products`."""
    arguments: list[Pointer | Scalar | int] = []
    found, epilogues = records(tasks), []
    for number, (task, after) in enumerate(found):
        if task.kind == ATTEND:
            scale, *flags = task.options
            arguments += *_operands(task), Scalar(scale, True), *flags
            continue
        others = [one for own, more in found if own is not task for one in (own, *more)]
        shared = {access.buffer for one in others for access in one.accesses}
        written = {one.target.buffer for one in (task, *after)} - shared
        private = {buffer for buffer in written if buffer and is_private(buffer)}
        if after and task.target.buffer in private and after[-1].target.buffer in written:
            task, after = in_place(task, after)
        loops, block = _epilogue(after, private.__contains__)
        if loops is not None:
            epilogues.append((len(arguments) + EPILOGUE, loops))
        rest = [*map(_slot, task.options), *block]
        arguments += *_operands(task), len(found) - number, HEADER + len(rest), 0, *rest
    is_fixed = all(isinstance(size, int) for task in tasks for size in task.extents)
    work = sum(task.size for task in tasks) // lanes if is_fixed else None
    kernel = ProductKernel(tasks[0].accesses[1].dtype, tasks[0].kind, tuple(epilogues))
    return Assembled(kernel, arguments, work)


def _slot(size: Size) -> Scalar | int:
    return size if isinstance(size, int) else Scalar(size, False)


def _operands(task: Task) -> list[Pointer | Scalar | int]:
    slots: list[Pointer | Scalar | int] = list(map(_slot, task.extents))
    for access in task.accesses:
        assert access.buffer is not None
        slots += Pointer(access.buffer, 0), *map(_slot, (access.offset, *access.strides))
    missing = (5 if task.kind == ATTEND else 4) - len(task.accesses)
    return slots + [0] * (OPERAND_SLOTS * missing)


def _epilogue(
    tasks: list[Task], is_private: Callable[[Buffer], bool]
) -> tuple[Kernel | None, Sequence[Pointer | Scalar]]:
    if not tasks:
        return None, ()
    merger, block = _Merger(DEPTH), _GeneralBlock(lambda _: False)
    merger.add_pass(tasks)
    instructions, renumbered = [], dict[int, int]()
    for draft in merger.live(is_private):
        for number in draft.numbers:
            instructions.append(block.bind(merger.instructions[number], renumbered))
            renumbered[number] = len(renumbered)
    # The product says which part to visit, so the extents only count the loops.
    return Kernel((1,) * DEPTH, (Pass((), tuple(instructions)),), True, False), block.arguments


def _loop_order(rows: tuple[Size, ...], tasks: list[Task], lanes: int) -> list[int]:
    """Memory order, unless the innermost loop is too short to fill a vector."""

    def cost(loop: int) -> float:
        trips = hint(rows[loop])
        vector = sum(len(task.instructions) + lanes * task.scattered(loop) for task in tasks)
        return (vector * -(-trips // lanes) + 2 * lanes) / trips

    loops = list(range(len(rows)))
    if hint(rows[-1]) < lanes:
        loops.append(loops.pop(min(reversed(loops), key=cost)))
    return loops


class _Merger:
    """The instructions of all tasks in one numbering, without repeats."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.instructions: list[Instruction] = []
        self.drafts: list[_Draft] = []
        self._computed: dict[Instruction, int] = {}
        # The instruction that holds an element: in this pass, and for the whole row.
        self._in_pass: dict[Access, int] = {}
        self._in_row: dict[Access, int] = {}

    def add_pass(self, tasks: list[Task]) -> None:
        self._begin(tasks[0].extents[self.rows :], tasks[0].limit)
        reduced = []
        for task in tasks:
            target, result = task.target, self._add(task)
            if target.buffer is None:
                self._emit(Instruction("check", target.dtype, (result,)))
            elif task.reduction is None:
                self._store(target, result)
            else:
                total = self._once(Instruction("reduce", target.dtype, (result,), task.reduction))
                reduced.append((target._replace(strides=target.strides[: self.rows]), total))
        if reduced:
            self._begin((), None)
            for target, total in reduced:
                self._store(target, total)

    def live(self, is_private: Callable[[Buffer], bool]) -> list[_Draft]:
        """The passes without what nobody will read."""
        needed: set[int] = set()
        loaded: set[Buffer] = set()
        for number in reversed(range(len(self.instructions))):
            operation, _, operands, detail = self.instructions[number]
            if operation == "store":
                is_needed = detail.buffer in loaded or not is_private(detail.buffer)
            else:
                is_needed = operation == "check" or number in needed
            if is_needed:
                needed.add(number)
                needed.update(operands)
                if operation == "load":
                    loaded.add(detail.buffer)
        drafts = [d._replace(numbers=[n for n in d.numbers if n in needed]) for d in self.drafts]
        return [draft for draft in drafts if draft.numbers]

    def _begin(self, extents: tuple[Size, ...], limit: Size | None) -> None:
        if extents or not self.drafts or self.drafts[-1].extents:
            self.drafts.append(_Draft(extents, limit, []))
            self._computed, self._in_pass = {}, {}

    def _emit(self, instruction: Instruction) -> int:
        self.drafts[-1].numbers.append(len(self.instructions))
        self.instructions.append(instruction)
        return len(self.instructions) - 1

    def _once(self, instruction: Instruction) -> int:
        if instruction not in self._computed:
            self._computed[instruction] = self._emit(instruction)
        return self._computed[instruction]

    def _add(self, task: Task) -> int:
        numbers: list[int] = []
        for operation, dtype, operands, detail in task.instructions:
            if operation in ("load", "index"):
                detail = task.accesses[detail]
            instruction = Instruction(operation, dtype, tuple(numbers[k] for k in operands), detail)
            if operation == "load":
                numbers.append(self._load(instruction, detail))
                continue
            numbers.append(self._once(instruction))
        return numbers[task.result]

    def _load(self, instruction: Instruction, access: Access) -> int:
        if access.gathered:
            return self._emit(instruction)
        if all(stride == 0 for stride in access.strides[self.rows :]):
            held = self._in_row.get(access._replace(strides=access.strides[: self.rows]))
            if held is not None:
                return held
        if access not in self._in_pass:
            self._in_pass[access] = self._emit(instruction)
        return self._in_pass[access]

    def _store(self, access: Access, number: int) -> None:
        self._emit(Instruction("store", access.dtype, (number,), access))
        for held in self._in_pass, self._in_row:
            for stale in [other for other in held if other.buffer is access.buffer]:
                del held[stale]
        (self._in_pass if self.drafts[-1].extents else self._in_row)[access] = number


class _Block:
    """Gives out the slots of the argument block, in the order of first use."""

    def __init__(self, is_private: Callable[[Buffer], bool]) -> None:
        self.arguments: list[Pointer | Scalar] = []
        self._is_private = is_private
        self._scalars: dict[Scalar, Argument] = {}
        self._bases: dict[tuple[Buffer, int], tuple[Argument, int]] = {}

    def extent(self, size: Size) -> Extent:
        return size if isinstance(size, int) else self._scalar(Scalar(size, False))

    def bind(self, instruction: Instruction, renumbered: dict[int, int]) -> Instruction:
        operation, dtype, operands, detail = instruction
        if operation == "argument":
            detail = self._scalar(Scalar(detail, dtype.is_floating_point))
        elif isinstance(detail, Access):
            detail = self._position(detail)
        return Instruction(operation, dtype, tuple(renumbered[k] for k in operands), detail)

    def _scalar(self, scalar: Scalar) -> Argument:
        if scalar not in self._scalars:
            self._scalars[scalar] = Argument(len(self.arguments))
            self.arguments.append(scalar)
        return self._scalars[scalar]

    def _position(self, access: Access) -> Position:
        buffer, strides = access.buffer, tuple(map(self.extent, access.strides))
        if buffer is None:
            return Position(None, strides, self.extent(access.offset))
        # A constant offset goes into the address, so that kernels on different slices are equal.
        key = buffer, access.dtype.itemsize
        if key not in self._bases:
            start = dict(terms_of(access.offset)).get((), 0)
            self._bases[key] = Argument(len(self.arguments)), start
            self.arguments.append(Pointer(buffer, start * access.dtype.itemsize))
        base, start = self._bases[key]
        return Position(base, strides, self.extent(access.offset - start), self._is_private(buffer))


class _GeneralBlock(_Block):
    """Takes constant strides as arguments too, so that layers of any width share a kernel."""

    def extent(self, size: Size) -> Extent:
        is_plain = size in (0, 1)
        return super().extent(size) if is_plain else self._scalar(Scalar(size, False))
