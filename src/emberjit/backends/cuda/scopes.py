"""Where a thread is in a kernel's loops.

A nest of loops is flattened into *items*, each one pack, and a thread takes an item's number apart
into counters. In generated code `u` counts a step's packs and `l` a pack's lanes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from emberjit.backends.cuda import layout
from emberjit.backends.cuda.source import NARROW, Integer, Source, ceiling, integer, product
from emberjit.ir.loops import Position

PACK, LANE = 1, 2
"""Bits that say with which of `u` and `l` something varies."""

# No step has this many items, so those that overshoot the last still fit the same type.
_OVERSHOOT = 1 << 16


class Counter(NamedTuple):
    """That of a pack's first lane. With a `bound`, it stays below that in every lane."""

    text: str
    varies: int
    bound: int | None


class Scope(NamedTuple):
    """Lanes run along loop `axis`. Only the first `live` of a pack are elements of the loops."""

    counters: tuple[Counter, ...]
    live: str
    axis: int = -1
    lanes: int = 1
    packs: int = 1

    def varies(self, position: Position) -> int:
        bits = LANE * (self.lane_stride(position) != 0)
        for counter, stride in zip(self.counters, position.strides):
            bits |= counter.varies * (stride != 0)
        return bits

    def lane_stride(self, position: Position) -> Integer:
        is_in_lanes = self.lanes > 1 and self.axis < len(position.strides)
        return integer(position.strides[self.axis]) if is_in_lanes else 0

    def offset(self, position: Position, *, of_lane: bool) -> str:
        """In 32 bits if no value of the counters can overflow them."""
        moves = [(c, stride) for c, stride in zip(self.counters, position.strides) if stride != 0]
        reach = abs(position.offset) if isinstance(position.offset, int) else NARROW
        for counter, stride in moves:
            if counter.bound is None or not isinstance(stride, int):
                reach = NARROW
            else:
                reach += (counter.bound - 1) * abs(stride)
        parts = [(counter.text, integer(stride)) for counter, stride in moves]
        if of_lane and self.lane_stride(position) != 0:
            parts.append(("l", self.lane_stride(position)))
        wide = "" if reach < NARROW else "(i64)"
        terms = [wide + text + ("" if stride == 1 else f" * {stride}") for text, stride in parts]
        terms += [str(integer(position.offset))] * (position.offset != 0)
        return " + ".join(terms) or "0"

    def loops(self, varies: int) -> str:
        """The opening of a block that runs for each pack, each lane, or both."""
        wanted = [("u", self.packs)] * bool(varies & PACK)
        wanted += [("l", self.lanes)] * bool(varies & LANE)
        return " ".join(f"UNROLLED for (int {k} = 0; {k} < {n}; ++{k})" for k, n in wanted)

    @property
    def everywhere(self) -> int:
        return PACK * (self.packs > 1) | LANE * (self.lanes > 1)

    @property
    def is_element(self) -> str:
        return f"{'l' if self.lanes > 1 else 0} < {self.live}"


class _Digit(NamedTuple):
    loop: int
    radix: Integer
    scale: int


class Nest:
    """Loops as items, with `lanes` along the last loop.

    With a `partner`, consecutive items make tiles over that loop and the last. The first loop may
    `stop` before its extent.
    """

    def __init__(
        self,
        extents: Sequence[Integer],
        lanes: int = 1,
        partner: int | None = None,
        stop: str | None = None,
    ) -> None:
        self.extents, self.lanes, self.partner = list(extents), lanes, partner
        last = len(extents) - 1
        scales = [1] * last + [lanes]
        tile = []
        if partner is not None:
            tile = [_Digit(partner, layout.TILE_ROWS, 1), _Digit(last, layout.TILE_PACKS, lanes)]
            scales[partner], scales[last] = layout.TILE_ROWS, layout.TILE_PACKS * lanes
        pairs = enumerate(zip(extents, scales))
        self.digits = [_Digit(k, ceiling(size, scale), scale) for k, (size, scale) in pairs] + tile
        self.bounds = [
            digit.radix * digit.scale if isinstance(digit.radix, int) else None
            for digit in self.digits[: len(extents)]
        ]
        self.most = product(digit.radix for digit in self.digits)
        is_narrow = isinstance(self.most, int) and self.most * lanes < NARROW - _OVERSHOOT
        # A 64-bit division takes a short path when its operands are small.
        self.item_type, self.counter_type = ("u32", "int") if is_narrow else ("u64", "i64")
        if stop is not None:
            self.extents[0] = stop
            self.digits[0] = self.digits[0]._replace(radix=ceiling(stop, scales[0]))
        self.items = product(digit.radix for digit in self.digits)

    def enter(self, out: Source, name: str, item: str, packs: int, outer: Scope) -> Scope:
        """Define the counters of item number `item`, which may mention `u` if there are packs."""
        depth, last = len(outer.counters), len(self.extents) - 1
        at, varies = ("[u]", PACK) if packs > 1 else ("", 0)
        size = f"[{packs}]" * (packs > 1)
        names = [f"{name}{loop}" for loop in range(last + 1)]
        if names:
            out.add(f"{self.counter_type} {', '.join(one + size for one in names)};")
        out.add(f"int {name}n{size};")
        counters = (Counter(one + at, varies, bound) for one, bound in zip(names, self.bounds))
        lanes = (depth + last, self.lanes) if self.lanes > 1 else (outer.axis, outer.lanes)
        scope = Scope((*outer.counters, *counters), f"{name}n{at}", *lanes, packs)

        with out.block(scope.loops(varies), always=True):
            out.add(f"{self.item_type} item = {item};")
            live = f"item < ({self.item_type}){self.items}"
            out.add(f"const bool inside = {live} && {outer.live} > 0;")
            if names:
                out.add("if (!inside) item = 0;")
                out.add(f"{' = '.join(one + at for one in names)} = 0;")
            for number, (loop, radix, scale) in reversed(list(enumerate(self.digits))):
                digit = f"item % {radix}" if number else "item"
                digit += f" * {scale}" * (scale != 1)
                rest = f" item /= {radix};" * bool(number)
                out.add(f"{names[loop]}{at} += {digit};{rest}")
            out.add(f"{scope.live} = {self._count(scope, outer)};")
        return scope

    def _count(self, scope: Scope, outer: Scope) -> str:
        counters = [counter.text for counter in scope.counters[len(outer.counters) :]]
        inside, count = "inside", outer.live if self.lanes == 1 else str(self.lanes)
        if self.partner is not None:
            inside += f" && {counters[self.partner]} < {self.extents[self.partner]}"
            inside += f" && {counters[-1]} < {self.extents[-1]}"
        if self.lanes > 1:
            extent = self.extents[-1]
            if not isinstance(extent, int) or extent % self.lanes:
                count = f"minimum<{self.counter_type}>({extent} - {counters[-1]}, {self.lanes})"
        return f"{inside} ? {count} : 0"


NOWHERE = Scope((), "1")
