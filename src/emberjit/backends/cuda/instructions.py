"""A kernel's instructions as C, in whatever scope its loops have set up.

A value is an array over the packs and lanes with which it varies, and the loops over those are
unrolled, so it lives in registers. Instructions run in *stages* of loads, then arithmetic, then
stores, since a thread only stalls when it uses what it loaded. Nothing but an element of the loops
touches memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from emberjit.backends.cuda import arithmetic
from emberjit.backends.cuda.arithmetic import TYPES, memory_type
from emberjit.backends.cuda.rewrites import may_overlap
from emberjit.backends.cuda.scopes import LANE, PACK, Scope
from emberjit.backends.cuda.source import Source
from emberjit.ir.loops import Instruction, Kernel, Position


class Value(NamedTuple):
    text: str
    varies: int


class Stage(NamedTuple):
    loads: list[int]
    others: list[int]
    stores: list[int]


class Body:
    def __init__(self, out: Source, kernel: Kernel) -> None:
        self.out, self.kernel = out, kernel
        self.instructions = [step for one in kernel.passes for step in one.instructions]
        self.values: dict[int, Value] = {}

    def stages(self, numbers: Iterable[int]) -> list[Stage]:
        """Each instruction as early as its operands, and the accesses that it overlaps, allow."""
        found: dict[int, int] = {}
        stages: list[Stage] = []
        accesses: list[int] = []
        for number in numbers:
            instruction = self.instructions[number]
            before = [k for k in instruction.operands if k in found]
            kind = {"load": 0, "store": 2}.get(instruction.operation, 1)
            if kind != 1:
                others = ((k, self.instructions[k]) for k in accesses)
                before += [k for k, one in others if may_overlap(self.kernel, instruction, one)]
                accesses.append(number)
            found[number] = stage = max((found[k] + (kind == 0) for k in before), default=0)
            if stage == len(stages):
                stages.append(Stage([], [], []))
            stages[stage][kind].append(number)
        return stages

    def emit(self, numbers: Iterable[int], scope: Scope) -> None:
        for stage in self.stages(numbers):
            self.load(stage.loads, scope)
            self.compute(stage.others, scope)
            self.store(stage.stores, scope)

    def load(self, numbers: Sequence[int], scope: Scope) -> None:
        for number in numbers:
            _, dtype, operands, position = self.instructions[number]
            further = self._varies(operands)
            varies = scope.varies(position) | further
            # Packs differ in their counts, even where they read the same element.
            varies |= scope.everywhere & PACK
            if scope.lane_stride(position) == 1 and not further & LANE:
                type_ = f"Pack<{memory_type(dtype)}, {scope.lanes}>"
                name = self._declare(number, type_, varies & PACK, scope)
                address = self._address(number, scope, of_lane=False)
                line = f"{name} = load<{scope.lanes}>({address}, {scope.live});"
                self._each(scope, varies & PACK, line)
                name += ".get(l)"
            else:
                name = self._declare(number, memory_type(dtype), varies, scope)
                live = scope.is_element if varies & LANE else f"0 < {scope.live}"
                address = self._address(number, scope, of_lane=True)
                self._each(scope, varies, f"{name} = {live} ? *({address}) : 0;")
            self.values[number] = Value(f"({name} != 0)" if dtype == torch.bool else name, varies)

    def compute(self, numbers: Sequence[int], scope: Scope) -> None:
        """What varies least comes first, which keeps operands before their users."""
        statements: list[tuple[int, str]] = []
        for number in numbers:
            operation, dtype, operands, detail = self.instructions[number]
            if operation == "check":
                failed = f"{scope.is_element} && {self.values[operands[0]].text}"
                statements.append((scope.everywhere, f"if ({failed}) fail();"))
                continue
            varies = scope.varies(detail) if operation == "index" else self._varies(operands)
            name = self._declare(number, TYPES[dtype], varies, scope)
            statements.append((varies, f"{name} = {self._formula(number, scope)};"))
            self.values[number] = Value(name, varies)
        statements.sort(key=lambda statement: statement[0])
        for varies, group in itertools.groupby(statements, lambda statement: statement[0]):
            with self.out.block(scope.loops(varies)):
                for _, line in group:
                    self.out.add(line)

    def store(self, numbers: Sequence[int], scope: Scope) -> None:
        for number in numbers:
            _, dtype, (operand,), position = self.instructions[number]
            value = self.values[operand].text
            if scope.lane_stride(position) == 1:
                address = self._address(number, scope, of_lane=False)
                with self.out.block(scope.loops(scope.everywhere & PACK), always=True):
                    self.out.add(f"{memory_type(dtype)} values[{scope.lanes}];")
                    self._each(scope, LANE, f"values[l] = {value};")
                    self.out.add(f"store({address}, {scope.live}, values);")
            else:
                address = self._address(number, scope, of_lane=True)
                line = f"if ({scope.is_element}) *({address}) = {value};"
                self._each(scope, scope.everywhere, line)

    def _formula(self, number: int, scope: Scope) -> str:
        operation, dtype, operands, detail = self.instructions[number]
        if operation == "constant":
            return arithmetic.constant(detail.value, dtype)
        if operation == "argument":
            return f"a.{detail}"
        if operation == "index":
            return scope.offset(detail, of_lane=True)
        texts = [self.values[operand].text for operand in operands]
        source = self.instructions[operands[-1]].dtype
        if operation == "cast":
            return arithmetic.cast(texts[0], source, dtype)
        return arithmetic.apply(operation, source, texts)

    def _address(self, number: int, scope: Scope, *, of_lane: bool) -> str:
        operation, dtype, operands, position = self.instructions[number]
        offset = scope.offset(position, of_lane=of_lane)
        if operation == "load" and operands:
            offset = f"{self.values[operands[0]].text} + ({offset})"
        return f"({memory_type(dtype)}*)a.{position.base} + ({offset})"

    def _declare(self, number: int, type_: str, varies: int, scope: Scope) -> str:
        sizes = f"[{scope.packs}]" * bool(varies & PACK) + f"[{scope.lanes}]" * bool(varies & LANE)
        self.out.add(f"{type_} v{number}{sizes};")
        return f"v{number}" + "[u]" * bool(varies & PACK) + "[l]" * bool(varies & LANE)

    def _varies(self, operands: Iterable[int]) -> int:
        bits = 0
        for operand in operands:
            bits |= self.values[operand].varies
        return bits

    def _each(self, scope: Scope, varies: int, statement: str) -> None:
        self.out.add(f"{scope.loops(varies)} {statement}".lstrip())


def moves_within(instruction: Instruction, depth: int) -> bool:
    """Whether its position changes in the loops from `depth` on."""
    detail = instruction.detail
    return isinstance(detail, Position) and any(one != 0 for one in detail.strides[depth:])
