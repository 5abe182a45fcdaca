"""What earlier recordings saw, which decides what the next one does differently."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

from emberjit.bytecode import Program
from emberjit.ir.nodes import Operand, Slot, Step
from emberjit.recorder.values import ATOMS


class Witness(Protocol):
    """It is told of each change before that is made, by recordings and by their replays."""

    def before_effect(self, function: Any, /, *args: Any) -> None: ...
    def before_write(self, target: Any) -> None:
        """Of a tensor, an array or a generator."""


@dataclass
class Lessons:
    """What holds for all of a jitted function's sites.

    `loop_heads` are the stacks of positions at which a loop has been cut. `abandoned` programs have
    run past a limit, and are called natively; a `strict` function gives up instead.
    """

    strict: bool = False
    loop_heads: set[tuple[tuple[Program, int], ...]] = field(default_factory=set)
    # The branches on changing numbers that have proved to be the tests of loops.
    loop_tests: set[Hashable] = field(default_factory=set)
    abandoned: set[Program] = field(default_factory=set)
    witness: Witness | None = None


class History:
    """The numbers that one site has read; those that have changed become run-time values.

    Origins are told apart by a hash of their path. A collision only costs speed.
    """

    def __init__(self) -> None:
        self._seen: dict[Hashable, tuple[int, ...]] = {}
        self._promoted: set[Hashable] = set()
        self._relied_on: dict[Hashable, set[Hashable]] = {}
        # How many recordings were made because a segment's check had failed.
        self.failed_checks = 0

    def promote(self, key: Hashable) -> None:
        self._promoted.add(key)

    def is_promoted(self, key: Hashable) -> bool:
        return key in self._promoted

    def count_values(self, key: Hashable, value: Hashable) -> int:
        """Note that a recording needs an origin as a constant, and say how many it has been."""
        values = self._relied_on.setdefault(key, set())
        values.add(value)
        return len(values)

    def observe(self, key: Hashable, value: object) -> Hashable | None:
        """None while an origin has always had this value.

        After that, a token that is the same for origins that have had the same values all along.
        """
        mark = hash(repr(value)) if type(value) in (int, float, complex) else hash(value)
        seen = self._seen.get(key, ())
        if not seen or seen[-1] != mark:
            self._seen[key] = seen = (*seen[-3:], mark)
        return seen if len(seen) > 1 or key in self._promoted else None

    def observe_size(self, key: Hashable, size: int, *, of_weight: bool) -> Hashable | None:
        """`observe` for one dimension of a tensor."""
        return self.observe(key, size)


def origin_key(operand: Operand) -> int:
    """The same in every recording that reaches a value by the same path."""
    chain = []
    while isinstance(operand, Step) and operand.path is None:
        chain.append(operand)
        operand = operand.args[0] if operand.args else None
    key = operand.path if isinstance(operand, Step) else _part(operand)
    assert key is not None
    for step in reversed(chain):
        key = step.path = hash((step.function, key, *map(_part, step.args[1:])))
    return key


def _part(operand: Operand, *, deep: bool = True) -> int:
    """What follows a step's first argument is a key or an index, whose own path matters little."""
    if type(operand) in ATOMS:
        return hash(operand)
    if isinstance(operand, Step):
        parts = (_part(arg, deep=False) for arg in operand.args)
        return hash((operand.function, *parts)) if deep else 0
    if isinstance(operand, Slot):
        return hash(("slot", operand.index))
    return id(operand) if isinstance(operand, dict | type) else 0
