"""The running values of a pass's reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from emberjit.backends.cpu.accesses import pick
from emberjit.backends.cpu.arithmetic import apply
from emberjit.backends.cpu.builder import Loop, Typed
from emberjit.backends.cpu.casts import convert
from emberjit.backends.cpu.instructions import Body
from emberjit.backends.cpu.registers import Register, constant

State = list[Register]


class Accumulators:
    """A state has one register for each reduction, and is empty for a pass with none."""

    def __init__(self, body: Body, number: int) -> None:
        self.body = body
        everything = (k for numbers in body.levels[number].values() for k in numbers)
        self.numbers = [k for k in everything if body.instructions[k].operation == "reduce"]
        self.reductions = [body.instructions[k] for k in self.numbers]
        self._float_sums = [
            k
            for k, one in enumerate(self.reductions)
            if one.detail == "add" and one.dtype.is_floating_point
        ]
        self._long_sums = [k for k in self._float_sums if self.reductions[k].dtype == torch.float64]
        self.has_float_sum = bool(self._float_sums)

    def start(self, lanes: int) -> State:
        return [
            Register(self.body.f, dtype, lanes, constant(_identity(operation, dtype), dtype, lanes))
            for _, dtype, _, operation in self.reductions
        ]

    def start_precise(self, lanes: int) -> State:
        """A state in which sums of floats have twice the digits: float32 ones are in float64, and
        each float64 one has a further register, at the end, for what its additions have lost."""
        state, losses = self.start(lanes), []
        for k in self._float_sums:
            zero = state[k].named(constant(0, torch.float64, lanes), torch.float64)
            losses += [zero] * (state[k].dtype == torch.float64)
            state[k] = zero
        return state + losses

    def merge_precise(self, state: State, other: State) -> State:
        totals, losses = self.merge(state, other), []
        for k, lost in zip(self._long_sums, state[len(totals) :]):
            taken = totals[k] - state[k]
            losses.append(lost + ((state[k] - (totals[k] - taken)) + (other[k] - taken)))
        return totals + losses

    def settle(self, state: State) -> State:
        """A precise state without its losses. They are NaN once a sum has overflowed."""
        totals = state[: len(self.reductions)]
        for k, lost in zip(self._long_sums, state[len(totals) :]):
            totals[k] = totals[k].replace(lost.compare("ord", lost), totals[k] + lost)
        return totals

    def step(self, state: State) -> State:
        """The state after the body's current values."""
        mask = self.body.lanes.mask
        following = self.merge(
            state, [self.body.spread(one.operands[0]) for one in self.reductions]
        )
        if mask is None:
            return following
        return [old.replace(old.named(mask, torch.bool), new) for old, new in zip(state, following)]

    def merge(self, state: State, other: State) -> State:
        return [
            _combine(one.detail, left, convert(right, left.dtype))
            for one, left, right in zip(self.reductions, state, other)
        ]

    def narrow(self, state: State, lanes: int) -> State:
        """Combine lanes pairwise until that many remain."""
        while state and state[0].lanes > lanes:
            half = state[0].lanes // 2
            low = [pick(value, range(half)) for value in state]
            state = self.merge(low, [pick(value, range(half, 2 * half)) for value in state])
        return state

    def finish(self, state: State) -> None:
        for number, one, value in zip(self.numbers, self.reductions, state):
            self.body.values[number] = convert(value, one.dtype)


def carried(state: State) -> list[Typed]:
    return [(value.type, value.name) for value in state]


def renamed(state: State, names: Sequence[str]) -> State:
    return [value.named(name) for value, name in zip(state, names)]


def carry(loop: Loop, state: State) -> None:
    loop.carry(*(value.name for value in state))


def _combine(operation: str, left: Register, right: Register) -> Register:
    names = [left.name, right.name]
    return left.named(apply(left.function, operation, left.dtype, left.lanes, names))


def _identity(operation: str, dtype: torch.dtype) -> float:
    if operation in ("maximum", "minimum"):
        if dtype == torch.bool:
            return operation == "minimum"
        if dtype.is_floating_point:
            return -math.inf if operation == "maximum" else math.inf
        return torch.iinfo(dtype).min if operation == "maximum" else torch.iinfo(dtype).max
    return {"add": 0, "or": 0, "mul": 1, "and": -1}[operation]
