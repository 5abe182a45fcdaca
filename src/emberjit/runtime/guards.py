"""A segment's guards as a table for the native guard machine."""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from emberjit.backends.cpu import guard_machine as machine
from emberjit.backends.cpu.builtins import api_address
from emberjit.ir import predicates
from emberjit.ir.nodes import NO_KEYWORDS, Constant, Guard, Node, Operand, Slot, Step, nodes_in
from emberjit.ir.sizes import Expression, Symbol
from emberjit.ir.tensors import Tensor
from emberjit.recorder.classes import slot_of

_STATE = 1
_DESCRIPTOR_GET_SLOT = 54
_FINAL = (dict, types.FunctionType)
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
# Quicker ways to read an attribute, by the owner's exact type and the name.
_GETTERS: dict[tuple[type | None, str], tuple[int, int]] = {
    (types.FunctionType, "__code__"): (machine.BORROW, api_address("PyFunction_GetCode")),
    (types.FunctionType, "__globals__"): (machine.BORROW, api_address("PyFunction_GetGlobals")),
}
_ATTRIBUTE = machine.FETCH, api_address("PyObject_GetAttr")
_ITEM = machine.FETCH, api_address("PyObject_GetItem")
_ENTRY = machine.BORROW, api_address("PyDict_GetItemWithError")


def assemble_guards(guards: Sequence[Step], wanted: Sequence[Node]) -> Callable[[Any], Any]:
    """A function of a site's state: the wanted values, or the number of the step that failed."""
    table = _Table()
    for table.number, step in enumerate(guards):
        if type(step) is Guard:
            table.test(step)
        else:
            table.known[step] = table.value(step.function, step.args, step.keywords)
    table.add(machine.RETURN, 0, table.pack(wanted))
    return machine.function_for(table.words, table.results + table.widest, table.objects)


class _Table:
    """Methods that give an int add instructions, and give the operand for their result."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self.objects: list[object] = []
        self.known: dict[Node | Expression, int] = {}
        # The operands whose exact type is a function's or a dict's, and so cannot change.
        self.types: dict[int, type] = {}
        self.number = self.widest = 0
        self.results = 1

    def add(self, operation: int, detail: int, first: int = 0, second: int = 0) -> None:
        self.words += operation + 16 * self.number, detail, first, second

    def test(self, guard: Step) -> None:
        test = _TESTS.get(id(guard.function))
        if test is None:
            function = getattr(guard.function, "native", guard.function)
            self.add(*_TESTS[id(operator.truth)], self.value(function, guard.args, guard.keywords))
        else:
            operands = list(map(self._operand, guard.args))
            if test[0] == machine.TYPED and any(guard.args[1] is cls for cls in _FINAL):
                self.types[operands[0]] = guard.args[1]
            if guard.function is predicates.lacks and self._is_entry(*guard.args):
                self._search(machine.LACKS, *operands)
            else:
                self.add(*test, *operands)

    def value(
        self, function: Any, args: Sequence[Operand], keywords: Mapping[str, Operand] = NO_KEYWORDS
    ) -> int:
        if function is operator.getitem:
            owner = self._operand(args[0])
            if self._is_entry(*args):
                self._search(machine.ENTRY, owner, self._operand(args[1]))
                return self._result()
            return self._fetch(_ENTRY if self.types.get(owner) is dict else _ITEM, owner, args[1])
        if function is getattr and len(args) == 2 and type(args[1]) is str:
            owner, name = self._operand(args[0]), sys.intern(args[1])
            return self._fetch(_GETTERS.get((self.types.get(owner), name), _ATTRIBUTE), owner, name)
        if type(function) is types.MethodWrapperType and function.__name__ == "__get__":
            field = function.__self__
            if type(field) in _FIELDS and len(args) == 1:
                getter = machine.FETCH, slot_of(type(field), _DESCRIPTOR_GET_SLOT)
                return self._fetch(getter, self._constant(field), *args)
        names = self._constant(tuple(keywords)) if keywords else 0
        given = (*args, *keywords.values())
        return self._gather(machine.CALL, given, self._constant(function), names)

    def pack(self, items: Sequence[Operand]) -> int:
        return self._gather(machine.PACK, items, 0, 0)

    def _is_entry(self, owner: Operand, key: Operand) -> bool:
        is_dict = self.types.get(self._operand(owner)) is dict
        return machine.HAS_DICT_VERSIONS and is_dict and type(key) is str

    def _search(self, operation: int, owner: int, key: int) -> None:
        """No dict has the version 0."""
        self.add(operation, 0, owner, key)
        self.words.append(0)

    def _fetch(self, way: tuple[int, int], owner: int, key: Operand) -> int:
        self.add(*way, owner, self._operand(key))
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
        if type(value) is dict:
            self.types[id(value)] = dict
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
