"""A segment's guards as a table for the native guard machine."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from emberjit.backends.cpu import guard_machine as machine
from emberjit.backends.cpu import guard_walker
from emberjit.backends.cpu.builtins import api_address
from emberjit.ir import predicates
from emberjit.ir.nodes import NO_KEYWORDS, Constant, Guard, Node, Operand, Slot, Step, nodes_in
from emberjit.ir.sizes import Expression, Symbol
from emberjit.ir.tensors import Tensor
from emberjit.runtime.walks import Cell, Sorter, Walk, getter_of

_STATE = 1
_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# By the `id` of a guard's function: the operation and its detail.
_TESTS = {
    id(predicates.has_type): (machine.TYPED, 0),
    id(operator.is_): (machine.SAME, 1),
    id(operator.is_not): (machine.SAME, 0),
    id(operator.contains): (machine.HOLDS, api_address("PySequence_Contains")),
    id(predicates.lacks): (machine.FAILS, api_address("PySequence_Contains")),
    id(operator.truth): (machine.HOLDS, api_address("PyObject_IsTrue")),
    id(operator.not_): (machine.FAILS, api_address("PyObject_IsTrue")),
}
_ATTRIBUTE = api_address("PyObject_GetAttr")
_ITEM = api_address("PyObject_GetItem")


def assemble_guards(guards: Sequence[Step], wanted: Sequence[Node]) -> Callable[[Any], Any]:
    """A function of a site's state: the wanted values, or the number of a step that failed.

    That need not be the first one to fail. The state is a tuple.
    """
    if not guard_walker.can_walk():
        return _without_walks(guards, wanted)
    sorter, table = Sorter(guards), _Table()
    kept = _kept(sorter, wanted)
    for walk in sorter.walks:
        table.walk(walk, kept.get(walk, {}))
        table.steps(walk.steps)
    plain = functools.cache(lambda: _without_walks(guards, wanted))
    return table.function(wanted, lambda state: plain()(state))


def _without_walks(guards: Sequence[Step], wanted: Sequence[Node]) -> Callable[[Any], Any]:
    table = _Table()
    table.steps(enumerate(guards))
    return table.function(wanted, None)


def _kept(sorter: Sorter, wanted: Sequence[Node]) -> dict[Walk, dict[Node, Cell]]:
    """What each walk finds that is used outside it. Lengths that nothing uses are dropped."""
    used: dict[Node, None] = {}

    def use(operands: Iterable[Operand]) -> None:
        for node in nodes_in(operands):
            used[node.origin if type(node) is Tensor and node.origin else node] = None

    use(wanted)
    lent = {node for walk in sorter.walks for node in walk.lent}
    for walk in reversed(sorter.walks):
        steps = []
        for number, step in reversed(walk.steps):
            if step not in sorter.lengths or step in used or step in lent:
                steps.append((number, step))
                use((*step.args, *step.keywords.values()))
        walk.steps = steps[::-1]
    kept: dict[Walk, dict[Node, Cell]] = {}
    for node in used:
        cell = sorter.cell(node) if type(node) is Slot else sorter.cells.get(node)
        if cell is not None and node not in lent:
            kept.setdefault(cell.walk, {})[node] = cell
    return kept


class _Table:
    """Methods that give an int add instructions, and give the operand for their result."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self.objects: list[object] = []
        self.known: dict[Node | Expression, int] = {}
        self.number = self.widest = 0
        self.results = 1

    def add(self, operation: int, detail: int, first: int = 0, second: int = 0) -> None:
        self.words += operation + 16 * self.number, detail, first, second

    def function(self, wanted: Sequence[Node], otherwise: Any) -> Callable[[Any], Any]:
        self.add(machine.RETURN, 0, self.pack(wanted))
        return machine.function_for(self.words, self.results + self.widest, self.objects, otherwise)

    def walk(self, walk: Walk, kept: Mapping[Node, Cell]) -> None:
        if not walk.main and not kept:
            return
        lent = {node: self.known[node] // 2 for node in walk.lent}
        code, cells = walk.tables(lent, list(kept.values()))
        self.objects += code, cells, *(value for _, value in walk.constants.values())
        self.add(machine.WALK, 0, code.buffer_info()[0], cells.buffer_info()[0])
        for node in kept:
            self.known[node] = self._result()

    def steps(self, numbered: Iterable[tuple[int, Step]]) -> None:
        for self.number, step in numbered:
            if type(step) is not Guard:
                self.known[step] = self.value(step.function, step.args, step.keywords)
            elif test := _TESTS.get(id(step.function)):
                self.add(*test, *map(self._operand, step.args))
            else:
                function = getattr(step.function, "native", step.function)
                result = self.value(function, step.args, step.keywords)
                self.add(*_TESTS[id(operator.truth)], result)

    def value(
        self, function: Any, args: Sequence[Operand], keywords: Mapping[str, Operand] = NO_KEYWORDS
    ) -> int:
        if function is operator.getitem:
            return self._fetch(_ITEM, self._operand(args[0]), args[1])
        if function is getattr and len(args) == 2 and type(args[1]) is str:
            return self._fetch(_ATTRIBUTE, self._operand(args[0]), sys.intern(args[1]))
        if type(function) is types.MethodWrapperType and function.__name__ == "__get__":
            field = function.__self__
            if type(field) in _FIELDS and len(args) == 1:
                return self._fetch(getter_of(field), self._constant(field), *args)
        names = self._constant(tuple(keywords)) if keywords else 0
        given = (*args, *keywords.values())
        return self._gather(machine.CALL, given, self._constant(function), names)

    def pack(self, items: Sequence[Operand]) -> int:
        return self._gather(machine.PACK, items, 0, 0)

    def _fetch(self, function: int, owner: int, key: Operand) -> int:
        self.add(machine.FETCH, function, owner, self._operand(key))
        return self._result()

    def _gather(self, operation: int, items: Sequence[Operand], first: int, second: int) -> int:
        operands = list(map(self._operand, items))
        self.add(operation, len(operands), first, second)
        self.words += operands
        self.widest = max(self.widest, len(operands))
        return self._result()

    def _result(self) -> int:
        self.results += 1
        return 2 * self.results - 1

    def _constant(self, value: object) -> int:
        self.objects.append(value)
        return id(value)

    def _operand(self, operand: Operand) -> int:
        kind = type(operand)
        if kind is Step:
            return self.known[operand]
        if kind is Constant:
            return self._constant(operand.hint)
        if kind is Tensor:
            return self._operand(operand.origin)
        if kind is Slot or kind is Expression:
            if operand not in self.known:
                self.known[operand] = (
                    self._fetch(_ITEM, _STATE, operand.index)
                    if kind is Slot
                    else self._sum(operand)
                )
            return self.known[operand]
        if kind is tuple:
            is_constant = all(type(item) in (int, str) for item in operand)
            return self._constant(operand) if is_constant else self.pack(operand)
        if kind is list:
            return self.value(list, [tuple(operand)])
        if kind is slice and next(nodes_in([operand]), None) is not None:
            return self.value(slice, (operand.start, operand.stop, operand.step))
        return self._constant(operand)

    def _sum(self, size: Expression) -> int:
        total: Operand = None
        for atoms, factor in size.terms:
            product: Operand = factor if factor != 1 or not atoms else None
            for atom in atoms:
                if isinstance(atom, Symbol):
                    node = atom.node
                else:
                    node = self._step(operator.floordiv, atom.top, atom.bottom)
                product = node if product is None else self._step(operator.mul, product, node)
            total = product if total is None else self._step(operator.add, total, product)
        return self._operand(total)

    def _step(self, function: Callable[..., Any], *args: Operand) -> Step:
        step = Step(function, args)
        self.known[step] = self.value(function, args)
        return step
