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
    def before_call(self, function: Any, /, *args: Any, **keywords: Any) -> None:
        """Of the native call at a cut."""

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

    def learn_from(self, other: History) -> None:
        """What has changed from call to call there is a run-time value here."""
        self._promoted |= other._promoted
        self._promoted.update(key for key, seen in other._seen.items() if len(seen) > 1)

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
    if not isinstance(operand, Step):
        return _key_of(operand)
    pending = [operand]  # a path may be longer than Python lets a recursion be
    while operand.path is None:
        step = pending[-1]
        unknown = [arg for arg in step.args if isinstance(arg, Step) and arg.path is None]
        if unknown:
            pending += unknown
        else:
            pending.pop().path = hash((step.function, *map(_key_of, step.args)))
    return operand.path


def _key_of(operand: Operand) -> int:
    if isinstance(operand, Step):
        return operand.path or 0
    if isinstance(operand, Slot):
        return hash(("slot", operand.index))
    if type(operand) in ATOMS:
        return hash(operand)
    return id(operand) if isinstance(operand, dict | type) else 0
