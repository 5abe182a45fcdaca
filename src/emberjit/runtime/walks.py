"""Sorts a segment's guards into walks, and the steps between them that may run any code.

Guards only read, so their order matters just where one makes another safe. A step of a walk is safe
by the types that the walk has tested, and goes into the first walk that has its operands. Any other
step follows all that came before it.
"""

from __future__ import annotations

import array
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from emberjit.backends.cpu import guard_walker as walker
from emberjit.backends.cpu.builtins import api_address
from emberjit.bytecode.primitives import has_flag, is_subtype
from emberjit.ir import predicates
from emberjit.ir.nodes import Constant, Guard, Node, Operand, Slot, Step
from emberjit.ir.sizes import Expression
from emberjit.ir.tensors import Tensor
from emberjit.ir.torch_private import TENSOR_METHODS, implementation_offset
from emberjit.recorder.classes import IMMUTABLE_FLAG, slot_of
from emberjit.recorder.fields import is_slot

_DESCRIPTOR_GET_SLOT = 54
_MANAGED_DICT_FLAG = 1 << 4
_MANY_TENSORS = 8
_MRO = vars(type)["__mro__"]
_STRUCTURES = (tuple, list, slice, Expression)
_SIZED = (dict, OrderedDict, list, tuple)
_COMPARABLE = (int, float, str, bytes)
_DICT_GET, _INSTANCE_DICT = map(api_address, ("PyDict_GetItemWithError", "PyObject_GenericGetDict"))
_ITEMS = {tuple: api_address("PyTuple_GetItem"), list: api_address("PyList_GetItem")}
# A function's attributes whose descriptors would call audit hooks.
_AUDITED = {
    "__code__": api_address("PyFunction_GetCode"),
    "__defaults__": api_address("PyFunction_GetDefaults"),
    "__kwdefaults__": api_address("PyFunction_GetKwDefaults"),
}
# Attributes that only give an object which their owner holds, and whether it is always the same.
_HELD = {
    (types.FunctionType, "__globals__"): True,
    (types.FunctionType, "__closure__"): True,
    (types.FunctionType, "__name__"): False,
    (types.MethodType, "__func__"): True,
    (types.MethodType, "__self__"): True,
    (types.CellType, "cell_contents"): False,
    (property, "fget"): False,
    (classmethod, "__func__"): False,
    (staticmethod, "__func__"): False,
}


def getter_of(descriptor: object) -> int:
    getter: int = slot_of(type(descriptor), _DESCRIPTOR_GET_SLOT)
    return getter


class Cell:
    """An object in a walk. What cannot change about it is tested where it is found: in `home`."""

    __slots__ = ("block", "cls", "has_dict", "home", "index", "is_dict", "items", "walk")

    def __init__(self, walk: Walk, home: list[int], content: int = 0) -> None:
        self.walk, self.home, self.index = walk, home, len(walk.cells)
        walk.cells.append(content)
        # Its exact type and its items', if they are known and final.
        self.cls: Any = None
        self.items: type | None = None
        # Whether its tested type derives from `dict`, and whether it gets `__dict__` from CPython.
        self.is_dict = self.has_dict = False
        self.block: list[int] | None = None


class Walk:
    """`steps` are those that follow it, each with its number."""

    def __init__(self, stage: int) -> None:
        self.stage = stage
        self.steps: list[tuple[int, Step]] = []
        self.main: list[int] = []
        self.cells: list[int] = [0]
        self.constants: dict[int, tuple[int, object]] = {}
        # Each dict's cell and block, by the place of its UNCHANGED in `main`.
        self.blocks: dict[int, tuple[int, list[int]]] = {}
        self.lent: dict[Node, int] = {}
        self.tensors: list[int] = []

    def word(self, content: int) -> int:
        self.cells.append(content)
        return len(self.cells) - 1

    def constant(self, value: object) -> int:
        known = self.constants.get(id(value))
        if known is None:
            known = self.constants[id(value)] = self.word(id(value)), value
        return known[0]

    def tables(
        self, results: Mapping[Node, int], kept: Sequence[Cell]
    ) -> tuple[array.array[int], array.array[int]]:
        """The code and the cells. `results` has the machine's number for each node that is lent."""
        code: list[int] = []
        for node, index in self.lent.items():
            code += walker.LEND | index << 32, 0, results[node]
        start = len(code)
        code += self.main
        if len(self.tensors) >= _MANY_TENSORS and (offset := implementation_offset()):
            # Torch's guard on them, and then the body, would wait for each miss in turn.
            for operation in walker.WARM, walker.WARM_PARTS:
                for index in self.tensors:
                    code += operation, index, offset
        for cell in kept:
            code += walker.KEEP, cell.index, 0
        code += walker.END, 0, 0
        for place, (index, block) in self.blocks.items():
            code[start + place] |= len(code) << 32
            code += block
            code += walker.SETTLE | (start + place) << 32, index, 0
        code += [0] * (walker.AHEAD * walker.WORDS)
        return array.array("Q", code), array.array("Q", self.cells)


class Sorter:
    """Each of its rules takes a step's arguments. It gives true, or a cell, if it has placed it."""

    def __init__(self, guards: Sequence[Step]) -> None:
        self.walks = [Walk(0)]
        self.cells: dict[Node, Cell] = {}
        # The steps `len(x)` that need not be made if they are only compared, each with its `x`.
        self.lengths: dict[Node, Cell] = {}
        self._stages: dict[Node, int] = {}
        self._constants: dict[int, Cell] = {}
        self._head = 0
        first = self.walks[0]
        self._state = Cell(first, first.main)
        first.main += walker.LEND | self._state.index << 32, 0, 0
        for number, step in enumerate(guards):
            self._head = 16 * number
            self._place(number, step)

    def _place(self, number: int, step: Step) -> None:
        function, args = step.function, step.args
        rule = (_TESTS if type(step) is Guard else _READS).get(id(function))
        placed: Any = None
        if step.keywords:
            pass
        elif rule is not None:
            placed = len(args) == rule[1] and rule[0](self, *args)
        elif type(step) is Guard or len(args) != 1:
            pass
        elif function is len:
            if (cell := self.cell(args[0])) and cell.cls in _SIZED:
                self.lengths[step] = cell
        elif type(function) is types.MethodWrapperType and function.__name__ == "__get__":
            placed = self._field(function.__self__, args[0])
        if not placed:
            last = self.walks[-1]
            last.steps.append((number, step))
            self._stages[step] = last.stage
        elif placed is not True:
            self.cells[step] = placed

    def cell(self, operand: Operand) -> Cell | None:
        kind = type(operand)
        if kind is Step or kind is Slot:
            return self.cells.get(operand) or self._bring(operand)
        if kind is Tensor:
            return self.cell(operand.origin)
        if kind in _STRUCTURES:
            return None
        value = operand.hint if kind is Constant else operand
        cell = self._constants.get(id(value))
        if cell is None:
            first = self.walks[0]
            cell = self._constants[id(value)] = Cell(first, first.main, id(value))
            first.constants.setdefault(id(value), (cell.index, value))
            cell.cls = type(value) if _is_final(type(value)) else None
        return cell

    def _bring(self, node: Step | Slot) -> Cell:
        if isinstance(node, Slot):
            state = self._state
            index = state.walk.word(node.index)
            cell = self._read(state.home, walker.BORROW, state, index, _ITEMS[tuple])
        else:
            stage = self._stages[node] + 1
            if stage == len(self.walks):
                self.walks.append(Walk(stage))
            walk = self.walks[stage]
            cell = Cell(walk, walk.main)
            walk.lent[node] = cell.index
        self.cells[node] = cell
        return cell

    def _test(self, code: list[int], operation: int, cell: Cell, second: int, detail: int) -> bool:
        code += self._head + operation, cell.index | second << 32, detail
        return True

    def _read(self, code: list[int], operation: int, cell: Cell, second: int, detail: int) -> Cell:
        found = Cell(cell.walk, code)
        code += self._head + operation | found.index << 32, cell.index | second << 32, detail
        return found

    def _search(
        self, owner: Operand, key: Operand, *, exact: bool = True
    ) -> tuple[list[int], Cell, int] | None:
        """The block of a dict that is asked for a string, the dict's cell and the string's."""
        cell = self.cell(owner) if type(key) is str else None
        if cell is None or not (cell.cls is dict or (cell.is_dict and not exact)):
            return None
        walk = cell.walk
        if cell.block is None:
            cell.block = []
            walk.blocks[len(walk.main)] = cell.index, cell.block
            self._test(walk.main, walker.UNCHANGED, cell, walk.word(0), walker.NO_VERSION)
        return cell.block, cell, walk.constant(key)

    def has_type(self, value: Operand, cls: Operand) -> bool:
        if type(value) is Step and value in self.lengths:
            return cls is int
        cell = self.cell(value) if issubclass(type(cls), type) else None
        if cell is None:
            return False
        code, cell.is_dict = cell.walk.main, is_subtype(cls, dict)
        if _is_final(cls):
            cell.cls, code = cls, cell.home
        else:
            cell.has_dict = has_flag(cls, _MANAGED_DICT_FLAG)
            if is_subtype(cls, TENSOR_METHODS):
                cell.walk.tensors.append(cell.index)
        return self._test(code, walker.TYPED, cell, cell.walk.constant(cls), 0)

    def is_(self, left: Operand, right: Operand, outcome: bool = True) -> bool:
        cell, kind = self.cell(left), type(right)
        if cell is None:
            return False
        if kind is Step or kind is Slot or kind is Tensor or kind in _STRUCTURES:
            other = self.cell(right)
            if other is None or other.walk is not cell.walk:
                return False
            return self._test(cell.walk.main, walker.SAME, cell, other.index, outcome)
        constant = cell.walk.constant(right.hint if kind is Constant else right)
        return self._test(cell.home, walker.SAME, cell, constant, outcome)

    def is_not(self, left: Operand, right: Operand) -> bool:
        return self.is_(left, right, False)

    def equals(self, value: Operand, constant: Operand) -> bool:
        kind = type(constant)
        # The comparison takes an object for equal to itself, which NaN is not.
        if kind not in _COMPARABLE or constant != constant:
            return False
        if type(value) is Step and value in self.lengths:
            is_length = kind is int and 0 <= constant < 1 << 63
            return is_length and self._size(self.lengths[value], walker.SIZED, constant)
        cell = self.cell(value)
        if cell is None or cell.cls is not kind:
            return False
        return self._test(cell.home, walker.EQUAL, cell, cell.walk.constant(constant), 0)

    def is_empty(self, value: Operand) -> bool:
        return self._size(self.cell(value), walker.SIZED, 0)

    def is_filled(self, value: Operand) -> bool:
        return self._size(self.cell(value), walker.FILLED, 0)

    def _size(self, cell: Cell | None, operation: int, length: int) -> bool:
        if cell is None or cell.cls not in _SIZED:
            return False
        code = cell.home if cell.cls is tuple else cell.walk.main
        return self._test(code, operation, cell, 0, length)

    def lacks(self, owner: Operand, key: Operand) -> bool:
        found = self._search(owner, key)
        return found is not None and self._test(found[0], walker.LACKS, *found[1:], 0)

    def get(self, owner: Operand, key: Operand) -> Cell | None:
        found = self._search(owner, key, exact=False)
        return found and self._read(found[0], walker.BORROW, *found[1:], _DICT_GET)

    def item(self, owner: Operand, key: Operand) -> Cell | None:
        if found := self._search(owner, key):
            return self._read(found[0], walker.ENTRY, *found[1:], 0)
        cell = self.cell(owner) if type(key) is int and 0 <= key < 1 << 63 else None
        if cell is None or (cls := tuple if cell.items else cell.cls) not in _ITEMS:
            return None
        code = cell.home if cls is tuple else cell.walk.main
        item = self._read(code, walker.BORROW, cell, cell.walk.word(key), _ITEMS[cls])
        item.cls = cell.items
        return item

    def attribute(self, owner: Operand, name: Operand) -> Cell | None:
        cell = self.cell(owner) if type(name) is str else None
        if cell is None:
            return None
        if cell.cls is types.FunctionType and name in _AUDITED:
            return self._read(cell.walk.main, walker.BORROW, cell, 0, _AUDITED[name])
        is_fixed = _HELD.get((cell.cls, name))
        if is_fixed is None:
            return None
        found = self._get(cell.home if is_fixed else cell.walk.main, vars(cell.cls)[name], cell)
        if name == "__closure__":
            # It is a tuple of cells, or None, which `PyTuple_GetItem` refuses.
            found.items = types.CellType
        return found

    def _field(self, descriptor: Any, owner: Operand) -> Cell | None:
        if type(descriptor) not in (types.GetSetDescriptorType, types.MemberDescriptorType):
            return None
        cell = self.cell(owner)
        if cell is None:
            return None
        if descriptor is _MRO or is_slot(descriptor):
            return self._get(cell.walk.main, descriptor, cell)
        if descriptor.__name__ == "__dict__" and cell.has_dict:
            return self._read(cell.walk.main, walker.GET, cell, cell.index, _INSTANCE_DICT)
        return None

    def _get(self, code: list[int], descriptor: object, cell: Cell) -> Cell:
        constant = cell.walk.constant(descriptor)
        return self._read(code, walker.GET, cell, constant, getter_of(descriptor))


def _is_final(cls: type) -> bool:
    """Whether an instance's `__class__` cannot be assigned."""
    is_native = type(cls) is type and has_flag(cls, IMMUTABLE_FLAG)
    return is_native and not issubclass(cls, types.ModuleType)


# By the `id` of a step's function: the rule, and how many arguments it takes.
_TESTS: dict[int, tuple[Callable[..., bool], int]] = {
    id(predicates.has_type): (Sorter.has_type, 2),
    id(predicates.lacks): (Sorter.lacks, 2),
    id(operator.is_): (Sorter.is_, 2),
    id(operator.is_not): (Sorter.is_not, 2),
    id(operator.eq): (Sorter.equals, 2),
    id(operator.not_): (Sorter.is_empty, 1),
    id(operator.truth): (Sorter.is_filled, 1),
}
_READS: dict[int, tuple[Callable[..., Cell | None], int]] = {
    id(operator.getitem): (Sorter.item, 2),
    id(dict.get): (Sorter.get, 2),
    id(getattr): (Sorter.attribute, 2),
}
