"""A kernel's loops as CUDA C.

The function has one parameter, its argument block, unless that is empty. Blocks and grids have one
dimension, shared memory is static, and nothing has to be set up before a launch. Any number of
blocks gives the same bits, since each goes on through the rows in strides of the grid. Alignment
and remainders are tested in the kernel, so there is one function for all addresses and sizes.

Every thread of a block runs through the same barriers and shuffles. One with no row only has no
elements.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any, NamedTuple

from emberjit.backends.cuda import reductions
from emberjit.backends.cuda.instructions import Body, moves_within
from emberjit.backends.cuda.layout import COLUMNS, POINTWISE, Grid, Layout, lay_out
from emberjit.backends.cuda.reductions import Team, Totals
from emberjit.backends.cuda.rewrites import may_overlap, rewrite
from emberjit.backends.cuda.scopes import NOWHERE, Nest, Scope
from emberjit.backends.cuda.source import Source, ceiling, integer
from emberjit.ir.loops import Argument, Instruction, Kernel, Pass, Position

_NAME = "NAME"
_EFFECTS = ("store", "check", *reductions.OPERATIONS)


class Rendered(NamedTuple):
    """A function that takes `slots` words, for blocks of `threads`. It needs the prelude."""

    name: str
    source: str
    slots: int
    threads: int
    grid: Grid


@functools.cache
def read_source(name: str) -> str:
    """One of the files of CUDA C in this package."""
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def module_source(kernels: Iterable[Kernel]) -> str:
    """A whole translation unit. The order of the kernels does not change it."""
    functions = {one.name: one.source for one in map(render, kernels)}
    return "\n".join([read_source("prelude.cuh"), *(functions[name] for name in sorted(functions))])


@functools.lru_cache(2048)
def render(kernel: Kernel) -> Rendered:
    layout, fields = lay_out(kernel), _fields(kernel)
    out = Source()
    out.add(f"struct {_NAME}_block {{ {' '.join(fields)} }};")
    bounds, parameter = f"__launch_bounds__({layout.threads})", f"const {_NAME}_block a"
    with out.block(f'extern "C" __global__ void {bounds} {_NAME}({parameter * bool(fields)})'):
        _Emitter(out, rewrite(kernel, layout), layout).emit()
    text = "\n".join(out.lines) + "\n"
    name = f"ember_{layout.scheme}_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    return Rendered(name, text.replace(_NAME, name), len(fields), layout.threads, layout.grid)


def _fields(kernel: Kernel) -> list[str]:
    """Addresses are declared as such, from which the compiler knows that they are global."""
    types: dict[Any, str] = dict.fromkeys(kernel.rows, "i64")
    for one in kernel.passes:
        types |= dict.fromkeys((*one.extents, one.limit), "i64")
        for operation, dtype, _, detail in one.instructions:
            if operation == "argument":
                types[detail] = "double" if dtype.is_floating_point else "i64"
            elif isinstance(detail, Position):
                types |= dict.fromkeys((*detail.strides, detail.offset), "i64")
                types[detail.base] = "void*"
    slots = max((key.slot + 1 for key in types if isinstance(key, Argument)), default=0)
    return [f"{types.get(slot, 'i64')} {slot};" for slot in map(Argument, range(slots))]


class _Emitter:
    def __init__(self, out: Source, kernel: Kernel, layout: Layout) -> None:
        self.out, self.kernel, self.layout = out, kernel, layout
        self.body = Body(out, kernel)
        self.extents = list(map(integer, kernel.rows))
        self.inner: set[int] = set()  # the instructions that are inside a pass's loops
        # The accesses since the last barrier. Equal owners give an element to one thread.
        self.unordered: list[tuple[Instruction, object]] = []

    def emit(self) -> None:
        if self.layout.scheme == POINTWISE:
            self._pointwise()
        else:
            self._in_teams()

    def _pointwise(self) -> None:
        (lanes, packs, _), threads = self.layout.steps[()], self.layout.threads
        numbers = self._hoist(range(len(self.body.instructions)), NOWHERE)
        nest = Nest(self.extents, lanes, self.layout.partner)
        with self.out.block(self._tiles(nest, threads * packs)):
            item = f"tile * {threads * packs} + threadIdx.x" + f" + u * {threads}" * (packs > 1)
            self.body.emit(numbers, nest.enter(self.out, "i", item, packs, NOWHERE))

    def _tiles(self, nest: Nest, size: int | str) -> str:
        tiles = f"({nest.item_type}){ceiling(nest.items, size)}"
        return f"for ({nest.item_type} tile = blockIdx.x; tile < {tiles}; tile += gridDim.x)"

    def _in_teams(self) -> None:
        out, layout = self.out, self.layout
        threads, lanes = layout.threads, layout.steps[()].lanes
        teams = f"({threads} / team)" if layout.team is None else threads // layout.team
        out.add(f"const int team = {layout.team or self._team_from_sizes()};")
        if layout.scheme == COLUMNS:
            assert isinstance(teams, int)
            out.add(f"const int member = threadIdx.x / {teams}, place = threadIdx.x % {teams};")
            team = Team(threads, teams, layout.team or "team")
        else:
            out.add("const int member = threadIdx.x % team, place = threadIdx.x / team;")
            team = Team(threads, 1, layout.team or "team")
        totals = [one for one in self.body.instructions if one.operation in reductions.OPERATIONS]
        if totals and team.size != 1:
            size = threads * lanes * max(one.dtype.itemsize for one in totals)
            out.add(f"__shared__ u64 scratch[{size // 8}];")

        nest = Nest(self.extents, lanes)
        with out.block(self._tiles(nest, teams)):
            rows = nest.enter(out, "i", f"tile * {teams} + place", 1, NOWHERE)
            first = 0
            for one in self.kernel.passes:
                numbers = range(first, first + len(one.instructions))
                if one.extents:
                    self._sweep(one, numbers, rows, team)
                else:
                    self._once(numbers, rows)
                first = numbers.stop

    def _team_from_sizes(self) -> str:
        longest = "1"
        for extents, (lanes, packs, _) in self.layout.steps.items():
            if extents:
                items = Nest(list(map(integer, extents)), lanes).items
                longest = f"maximum<i64>({longest}, {ceiling(items, packs)})"
        return f"team_for<{self.layout.threads}>({longest})"

    def _once(self, numbers: Sequence[int], rows: Scope) -> None:
        """A pass with no loops: the whole team computes it, and its first member stores."""
        leader = rows._replace(live=f"(member == 0 ? {rows.live} : 0)")
        for stage in self.body.stages(numbers):
            self._order((number, None) for number in stage.loads)
            self.body.load(stage.loads, rows)
            self.body.compute(stage.others, rows)
            self._order((number, "leader") for number in stage.stores)
            self.body.store(stage.stores, leader)

    def _sweep(self, one: Pass, numbers: Sequence[int], rows: Scope, team: Team) -> None:
        out, body, name = self.out, self.body, f"j{numbers[0]}_"
        lanes, packs, is_held = self.layout.steps[one.extents]
        self._order(self._owners(one, numbers))
        inside = self._hoist(numbers, rows)
        reduced = [k for k in inside if body.instructions[k].operation in reductions.OPERATIONS]
        totals = Totals(body, reduced, rows, lanes)

        extents, stop = list(map(integer, one.extents)), None
        nest = Nest(extents, 1 if self.layout.scheme == COLUMNS else lanes)
        if one.limit is not None:
            stop = f"{name}stop"
            rest = f"{integer(one.limit)} - (i64){rows.counters[0].text} * {extents[0]}"
            out.add(f"const {nest.counter_type} {stop} = minimum<i64>({extents[0]}, {rest});")
            nest = Nest(extents, nest.lanes, stop=stop)
        item = "member" + " + u * team" * (packs > 1)
        opening = ""
        if not is_held:
            item, items = f"start + {item}", f"({nest.item_type}){nest.items}"
            step = f"start += {packs} * team"
            opening = f"ROLLED for ({nest.item_type} start = 0; start < {items}; {step})"
        with out.block(opening):
            scope = nest.enter(out, name, item, packs, rows)
            body.emit([k for k in inside if k not in reduced], scope)
            totals.step(scope)
        totals.finish(team)

    def _hoist(self, numbers: Sequence[int], outer: Scope) -> list[int]:
        """Emit what is the same throughout the loops inside a scope, and return the rest."""
        steps = self.body.instructions
        stores = [steps[k] for k in numbers if steps[k].operation == "store"]
        for number in numbers:
            step = steps[number]
            if (
                step.operation in _EFFECTS
                or moves_within(step, len(outer.counters))
                or not self.inner.isdisjoint(step.operands)
                or (step.operation == "load" and self._overlaps(step, stores))
            ):
                self.inner.add(number)
        inside = [number for number in numbers if number in self.inner]
        self.body.emit([number for number in numbers if number not in self.inner], outer)
        self.inner -= {k for k in inside if steps[k].operation in reductions.OPERATIONS}
        return inside

    def _owners(self, one: Pass, numbers: Sequence[int]) -> Iterable[tuple[int, object]]:
        for number in numbers:
            operation, dtype, operands, detail = self.body.instructions[number]
            if operation == "store" or (operation == "load" and not operands):
                yield number, (one.extents, one.limit, dtype, detail)
            elif operation == "load":
                yield number, None

    def _order(self, accesses: Iterable[tuple[int, object]]) -> None:
        """A barrier, if these accesses may meet an earlier one of another thread."""
        coming = [(self.body.instructions[number], owner) for number, owner in accesses]
        for access, owner in coming:
            strangers = (old for old, its in self.unordered if its is None or its != owner)
            if self.layout.team != 1 and self._overlaps(access, strangers):
                self.out.add("__syncthreads();")
                self.unordered = []
                break
        self.unordered += coming

    def _overlaps(self, access: Instruction, others: Iterable[Instruction]) -> bool:
        return any(may_overlap(self.kernel, access, other) for other in others)
