"""The running values of a pass's reductions: first in each thread, then over its team."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from emberjit.backends.cuda.arithmetic import TYPES, apply, identity
from emberjit.backends.cuda.instructions import Body, Value
from emberjit.backends.cuda.rewrites import EXPONENTIALS
from emberjit.backends.cuda.scopes import LANE, PACK, Scope
from emberjit.backends.cuda.source import Integer

OPERATIONS = ("reduce", EXPONENTIALS)


class Team(NamedTuple):
    """`size` threads that are `gap` apart, in a block of `threads`."""

    threads: int
    gap: int
    size: Integer


class Totals:
    """Each reduction has a running value `t<number>` in each of `lanes` lanes.

    They are the rows' own if `rows` has lanes, and otherwise are added up at the end.
    """

    def __init__(self, body: Body, numbers: Sequence[int], rows: Scope, lanes: int) -> None:
        self.body, self.out, self.rows, self.lanes = body, body.out, rows, lanes
        steps = {number: body.instructions[number] for number in numbers}
        self.plain = {k: step for k, step in steps.items() if step.operation == "reduce"}
        self.rescaled = {k: step for k, step in steps.items() if step.operation == EXPONENTIALS}
        self.each = f"UNROLLED for (int l = 0; l < {lanes}; ++l)"
        for number, step in steps.items():
            self.out.add(f"{TYPES[step.dtype]} t{number}[{lanes}];")
            start = identity(self._operation(number), step.dtype)
            self.out.add(f"{self.each} t{number}[l] = {start};")
        for number, step in self.rescaled.items():
            # The maximum so far, to which the sum so far is relative.
            self.out.add(f"{TYPES[step.dtype]} m{number}[{lanes}];")
            self.out.add(f"{self.each} m{number}[l] = {identity('maximum', step.dtype)};")

    def step(self, scope: Scope) -> None:
        packs = scope.loops(scope.everywhere & PACK)
        for number, (_, dtype, (operand,), operation) in self.plain.items():
            total = f"t{number}[l]"
            following = apply(operation, dtype, [total, self.body.values[operand].text])
            self.out.add(f"{self.each} {packs} if (l < {scope.live}) {total} = {following};")
        for number, (_, dtype, (operand, peak), _) in self.rescaled.items():
            total, before, now = f"t{number}[l]", f"m{number}[l]", f"t{peak}[l]"
            with self.out.block(self.each):
                # While all scores are minus infinity their sum is zero, relative to anything.
                lowest = identity("maximum", dtype)
                self.out.add(f"const {TYPES[dtype]} shift = {now} == {lowest} ? 0 : {now};")
                scale = apply("exp", dtype, [f"{before} - shift"])
                self.out.add(f"if ({before} != {now}) {total} *= {scale};")
                self.out.add(f"{before} = {now};")
                term = apply("exp", dtype, [f"{self.body.values[operand].text} - shift"])
                self.out.add(f"{packs} if (l < {scope.live}) {total} += {term};")

    def finish(self, team: Team) -> None:
        for number in self.plain:
            self._combine(number, team)
        for number, (_, dtype, (_, peak), _) in self.rescaled.items():
            scale = apply("exp", dtype, [f"m{number}[l] - {self.body.values[peak].text}"])
            self.out.add(f"{self.each} t{number}[l] *= {scale};")
            self._combine(number, team)

    def _operation(self, number: int) -> str:
        return str(self.plain[number].detail) if number in self.plain else "add"

    def _combine(self, number: int, team: Team) -> None:
        dtype, operation = self.body.instructions[number].dtype, self._operation(number)
        type_, name = TYPES[dtype], f"t{number}"
        if self.rows.lanes < self.lanes:
            self.out.add(f"{type_} r{number}[1] = {{{name}[0]}};")
            folded = apply(operation, dtype, [f"r{number}[0]", f"{name}[l]"])
            name = f"r{number}"
            self.out.add(f"UNROLLED for (int l = 1; l < {self.lanes}; ++l) {name}[0] = {folded};")
        if team.size != 1:
            result = apply(operation, dtype, ["x", "y"])
            pair = f"[]({type_} x, {type_} y) -> {type_} {{ return {result}; }}"
            self.out.add(f"combine<{team.threads}>({name}, {team.gap}, team, scratch, {pair});")
        has_lanes = self.rows.lanes > 1
        self.body.values[number] = Value(f"{name}[{'l' if has_lanes else 0}]", LANE * has_lanes)
