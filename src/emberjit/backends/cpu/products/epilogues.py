"""Pointwise work that a product does on each part of its target, while that is in the cache.

It is a small function of its own, so the large kernel is compiled only once.
"""

from __future__ import annotations

from typing import NamedTuple

from emberjit.backends.cpu import integers
from emberjit.backends.cpu.accesses import SCALAR, Lanes, first_lanes
from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.instructions import Body
from emberjit.backends.cpu.products.matrices import lanes_of
from emberjit.ir.loops import Kernel
from emberjit.ir.products import BATCH_LOOPS, COLUMNS, ROWS


class Epilogue(NamedTuple):
    """Its rows are the loops of the product's target, and its one pass has none."""

    loops: Kernel


def emit_epilogue(module: Module, name: str, epilogue: Epilogue) -> None:
    """It takes its block, the batch's counters, and the bounds of the rows and the columns."""
    counters = [f"%batch{loop}" for loop in range(BATCH_LOOPS)]
    numbers = [("i64", one) for one in (*counters, "%top", "%bottom", "%side", "%end")]
    f = module.function(name, "void", [("ptr", "%block"), *numbers])
    body, lanes = Body(f, epilogue.loops), lanes_of(module.target)
    body.counters, body.axis = dict(enumerate(counters)), COLUMNS
    body.emit_outside(0, ROWS)
    length = integers.subtract(f, "%end", "%side")
    rest = f.emit(f"and i64 {length}, {lanes - 1}")
    whole = integers.subtract(f, "%end", rest)
    with f.loop("%top", "%bottom") as rows:
        body.counters[ROWS], body.lanes = rows.index, SCALAR
        body.emit_level(0, ROWS)
        with f.loop("%side", whole, lanes) as columns:
            body.counters[COLUMNS], body.lanes = columns.index, Lanes(lanes)
            body.emit_level(0, COLUMNS)
        with f.when(f.emit(f"icmp ne i64 {rest}, 0")):
            body.counters[COLUMNS], body.lanes = whole, first_lanes(f, lanes, rest)
            body.emit_level(0, COLUMNS)
