"""The attention kernel, which holds only a block of the scores at a time.

Each lane of a vector is a query. So keys and values are both left operands, read in place, and the
softmax combines no lanes. Only a block of queries is transposed, on the way in and on the way out.
"""

from __future__ import annotations

import math

import torch

from emberjit.backends.cpu import elementary
from emberjit.backends.cpu.builder import Function
from emberjit.backends.cpu.casts import convert
from emberjit.backends.cpu.products.copies import add, copy
from emberjit.backends.cpu.products.matrices import (
    Matrix,
    counting,
    even_size,
    integer,
    lane_numbers,
    lanes_below,
    lanes_of,
    least,
    no_addend,
    on_heap,
    pieces,
    quotient,
    rounded_up,
    spread,
    zeros,
)
from emberjit.backends.cpu.products.problems import Problem, share_out
from emberjit.backends.cpu.products.tiles import Panels, Strips, width_of
from emberjit.backends.cpu.registers import Register
from emberjit.ir.products import CAUSAL_BLOCK, COLUMNS, LOOPS, OPERAND_SLOTS, ROWS, AttentionOptions

KEYS = 144  # whose scores stay in the first level of cache; a multiple of a tile's height


def emit_attend(entry: Function, dtype: torch.dtype) -> None:
    sizes = Problem(entry, dtype)
    padded = rounded_up(sizes.rows, lanes_of(entry.target))
    f, share = share_out(entry, sizes.batches() * padded * sizes.columns * sizes.depth * 3)
    problem, strips = Problem(f, dtype), Strips(f.module, dtype)
    # Queries that torch gives different blocks of keys must not be in one block here.
    is_causal = _option(problem, "is_causal").compare("ne", 0)
    is_long = is_causal & problem.rows.compare("sgt", CAUSAL_BLOCK)
    width = Panels.width_for(problem.rows).replace(is_long, 2 * lanes_of(f.target))
    blocks = pieces(problem.rows, width)
    first, count = share.of(problem.batches() * blocks)
    with on_heap(_Block.room(problem)) as room, counting(f, first, first + count) as unit:
        # Early and late queries take turns, since under a causal mask the late ones cost more.
        turn = unit.binary("urem", blocks)
        number = (turn >> 1).replace((turn & 1).compare("ne", 0), blocks - 1 - (turn >> 1))
        top, counters = number * width, problem.counters(quotient(unit, blocks))
        _Block(problem, strips, room, counters, top, least(problem.rows - top, width)).attend()


def _option(problem: Problem, name: str) -> Register:
    return problem.slot(LOOPS + 5 * OPERAND_SLOTS + AttentionOptions._fields.index(name))


class _Block:
    """Some queries of one head. Its matrices have a column for each."""

    def __init__(
        self,
        problem: Problem,
        strips: Strips,
        room: Register,
        counters: list[Register],
        top: Register,
        count: Register,
    ) -> None:
        f = self.f = problem.f
        self.problem, self.strips, self.top, self.count = problem, strips, top, count
        self.lanes, dtype = lanes_of(f.target), problem.dtype
        self.columns = rounded_up(count, self.lanes)
        self.target = problem.matrix(0, (ROWS, None), counters).at(top, 0)
        self.queries = problem.matrix(1, (ROWS, None), counters, dtype).at(top, 0)
        self.keys, self.values = (
            problem.matrix(k, (COLUMNS, None), counters, dtype) for k in (2, 3)
        )
        self.masks = {
            kind: problem.matrix(4, (COLUMNS, ROWS), counters, kind).at(0, top)
            for kind in (torch.bool, dtype)
        }
        self.has_mask = problem.slot(LOOPS + 4 * OPERAND_SLOTS).compare("ne", 0)
        scale, *flags = (_option(problem, name) for name in AttentionOptions._fields)
        self.scale = spread(convert(scale.as_float(), torch.float32), self.lanes)
        self.is_causal, self.masks_by_bools = (flag.compare("ne", 0) for flag in flags)

        depth = rounded_up(problem.depth, self.lanes)
        self.turned = Matrix(room, self.columns)
        self.sums = self.turned.at(depth, 0)
        self.scores = self.sums.at(depth, 0)
        self.bias = self.scores.at(KEYS, 0)
        self.peaks, self.totals = self.bias.at(KEYS, 0), self.bias.at(KEYS + 1, 0)

    @staticmethod
    def room(problem: Problem) -> Register:
        target = problem.f.target
        return (rounded_up(problem.depth, lanes_of(target)) * 2 + 2 * KEYS + 2) * width_of(target)

    def attend(self) -> None:
        f, problem, depth = self.f, self.problem, self.problem.depth
        seen = least(
            problem.columns.replace(self.is_causal, self.top + self.count), problem.columns
        )
        copy(self.turned, self.queries.flipped, depth, self.count)
        with counting(f, 0, self.columns, self.lanes) as column:
            zero = zeros(f, self.lanes)
            self.peaks.at(0, column).store(zero.like(torch.finfo(torch.float32).min))
            self.totals.at(0, column).store(zero)

        step = even_size(seen, KEYS, self.strips.height)
        with counting(f, 0, seen, step) as start:
            keys, is_later = least(seen - start, step), start.compare("ne", 0)
            self._multiply(
                self.scores, self.keys.at(start, 0), self.turned, no_addend(f), keys, depth
            )
            with f.when(self.has_mask.name):
                bools, floats = (mask.at(start, 0) for mask in self.masks.values())
                f.if_else(
                    self.masks_by_bools.name,
                    lambda: copy(self.bias, bools, keys, self.count),
                    lambda: copy(self.bias, floats, keys, self.count),
                )
            with counting(f, 0, self.columns, self.lanes) as column:
                self._weigh(column, start, keys)
            earlier, values = no_addend(f).unless(is_later, self.sums), self.values.at(start, 0)
            self._multiply(self.sums, values.flipped, self.scores, earlier, depth, keys)
        self._finish(seen)

    def _multiply(
        self,
        target: Matrix,
        left: Matrix,
        right: Matrix,
        addend: Matrix,
        rows: Register,
        depth: Register,
    ) -> None:
        panels, height = Panels.packed(right.address, depth, self.columns), self.strips.height
        with counting(self.f, 0, rows, height) as row:
            sizes = least(rows - row, height), self.columns, depth
            self.strips.multiply(
                target.at(row, 0), left.at(row, 0), panels, addend.at(row, 0), sizes
            )

    def _weigh(self, column: Register, start: Register, keys: Register) -> None:
        """Turn a vector of queries' scores into weights, and bring what earlier keys have given to
        the scale of the highest score so far."""
        f, lanes = self.f, self.lanes
        scores, bias = self.scores.at(0, column), self.bias.at(0, column)
        bias = bias.unless(~self.has_mask, no_addend(f))
        visible = (self.top + column - start).replace(~self.is_causal, KEYS)
        last = spread(convert(least(visible, KEYS), torch.int32), lanes) + lane_numbers(f, lanes)
        earlier = self.peaks.at(0, column).load(lanes)
        with f.loop(0, keys.name, carried=[(earlier.type, earlier.name)]) as loop:
            key = integer(f, loop.index)
            score = scores.at(key, 0).load(lanes) * self.scale + bias.at(key, 0).load(lanes)
            is_hidden = spread(convert(key, torch.int32), lanes).compare("sgt", last)
            score = score.replace(is_hidden, -math.inf)
            scores.at(key, 0).store(score)
            loop.carry(earlier.named(loop.values[0]).at_least(score).name)
        peak = earlier.named(loop.results[0])
        self.peaks.at(0, column).store(peak)

        with f.loop(0, keys.name, carried=[(peak.type, zeros(f, lanes).name)]) as loop:
            row = scores.at(integer(f, loop.index), 0)
            weight = elementary.exp(row.load(lanes) - peak)
            row.store(convert(convert(weight, self.problem.dtype), torch.float32))
            loop.carry((peak.named(loop.values[0]) + weight).name)
        totals, shrink = self.totals.at(0, column), elementary.exp(earlier - peak)
        totals.store(totals.load(lanes).multiply_add(shrink, peak.named(loop.results[0])))
        with f.when(start.compare("ne", 0).name):
            self._rescale(column, shrink)

    def _rescale(self, column: Register, factor: Register) -> None:
        with counting(self.f, 0, self.problem.depth) as row:
            sums = self.sums.at(row, column)
            sums.store(sums.load(self.lanes) * factor)

    def _finish(self, seen: Register) -> None:
        f, problem, lanes = self.f, self.problem, self.lanes
        with counting(f, 0, self.columns, lanes) as column:
            # A total is at least 1, unless the query sees no key.
            total = self.totals.at(0, column).load(lanes).at_least(1.0)
            self._rescale(column, total.like(1.0) / total)
        result = self.turned._replace(down=rounded_up(problem.depth, lanes))
        copy(result, self.sums.flipped, rounded_up(self.count, 4), problem.depth)

        # Torch gives hidden keys a weight of zero up to the end of a block, which makes NaN of a
        # value that is not finite. So every query gets what the skipped ones would have added.
        taint, zero = self.sums._replace(down=0), zeros(f, lanes)
        stop = least(rounded_up(seen, CAUSAL_BLOCK), problem.columns)
        with counting(f, 0, problem.depth, lanes) as column:
            mask = lanes_below(problem.depth - column, lanes)
            with f.loop(seen.name, stop.name, carried=[(zero.type, zero.name)]) as loop:
                value = self.values.at(integer(f, loop.index), column).load(lanes, mask)
                loop.carry(
                    ((value - value).bits() | zero.named(loop.values[0]).bits()).as_float().name
                )
            taint.at(0, column).store(zero.named(loop.results[0]))
        add(self.target, result, taint, self.count, problem.depth)
