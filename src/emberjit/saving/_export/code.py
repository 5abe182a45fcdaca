"""The instructions of one alternative, while they are written."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

from emberjit.ir.nodes import Location
from emberjit.saving._export.values import Runtime
from emberjit.saving._programs import data
from emberjit.saving._programs.data import Condition, Instruction, Read, Ref, Step, Write

_SIGNS = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "same": "=="},
    **{"is": "is", "is_not": "is not"},
}
_BOOLEAN = frozenset(("eq", "ne", "lt", "le", "gt", "ge", "is", "is_not", "same", "not", "truth"))
_ATTRIBUTES = ("shape", "ndim", "dtype", "device", "requires_grad")
_LONGEST_LABEL = 80


class Misfit(Exception):
    """A guard is false whatever the loaded program is called with."""


@dataclasses.dataclass(eq=False)
class Line:
    """One that is `final` changes something, so no other alternative can be tried after it."""

    instruction: Instruction
    result: Runtime | None = None
    is_pure: bool = False
    removable: bool = False
    final: bool = False


def shown(value: object) -> str:
    if type(value) is Runtime:
        return value.label or "a computed value"
    if type(value) is tuple:
        return f"({', '.join(map(shown, value))}{',' * (len(value) == 1)})"
    return reprlib.repr(value) if type(value) in (str, int, list) else str(value)


def _label(operation: str, args: Sequence[Any]) -> str:
    if any(type(arg) is Runtime and not arg.label for arg in args):
        return ""
    parts, name = list(map(shown, args)), operation.rpartition(".")[2]
    if operation in _SIGNS:
        parts = [f"({part})" if " " in part else part for part in parts]
        label = f" {_SIGNS[operation]} ".join(parts)
    elif operation == "getitem":
        label = f"{parts[0]}[{parts[1]}]"
    elif operation == "field":
        label = f"{parts[0]}.{args[1]}"
    elif operation == "contains":
        label = f"{parts[1]} in {parts[0]}"
    elif name in _ATTRIBUTES:
        label = f"{parts[0]}.{name}"
    else:
        label = f"{name}({', '.join(parts)})"
    return label if len(label) <= _LONGEST_LABEL else ""


def _key(operand: Any) -> Any:
    if type(operand) in (tuple, list):
        return type(operand), *map(_key, operand)
    if type(operand) is slice:
        return slice, _key((operand.start, operand.stop, operand.step))
    return operand if type(operand) is Runtime else (type(operand), repr(operand))


def _mapped(operand: Any, function: Callable[[Runtime], Any]) -> Any:
    if type(operand) in (tuple, list):
        return type(operand)(_mapped(part, function) for part in operand)
    if type(operand) is slice:
        return slice(*_mapped((operand.start, operand.stop, operand.step), function))
    return function(operand) if type(operand) is Runtime else operand


def runtimes_in(operands: Any) -> list[Runtime]:
    return [leaf for leaf in data.leaves_of(operands) if type(leaf) is Runtime]


class Code:
    """Operands are those of the stored program, with a `Runtime` in the place of each `Ref`."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.line = ""
        # What the conditions so far have shown values to equal.
        self.facts: dict[Runtime, Any] = {}
        # The numbers and strings that the recording took for constants, and where it did.
        self.pinned: list[tuple[Runtime, Location | None]] = []
        # The steps that read each variable.
        self.readers: dict[Runtime, Any] = {}
        self._required: set[Runtime] = set()
        self._made: dict[Hashable, Runtime] = {}

    def settled(self, value: Any) -> Any:
        while type(value) is Runtime and value in self.facts:
            value = self.facts[value]
        return value

    def pure(self, operation: str, *args: Any, kind: str | None = None) -> Runtime:
        """A step that gives the same for the same operands, and is dropped if it is not used."""
        key = operation, _key(args)
        if key not in self._made:
            sources = runtimes_in(args)
            is_metadata = operation.rpartition(".")[2] in _ATTRIBUTES
            result = self._made[key] = Runtime(
                "bool" if operation in _BOOLEAN and kind is None and _are_numbers(args) else kind,
                _label(operation, args),
                argument=bool(sources) and all(source.argument for source in sources),
                data=not is_metadata and any(source.data for source in sources),
                counter=any(source.counter for source in sources),
                measure=is_metadata
                or operation in ("len", "kind", "keys")
                or all(source.measure for source in sources),
            )
            self.lines.append(
                Line(Step(operation, args, line=self.line), result, is_pure=True, removable=True)
            )
        return self._made[key]

    def keep(self, result: Runtime) -> None:
        """Keep a pure step whose failure would matter."""
        line = next((line for line in reversed(self.lines) if line.result is result), None)
        if line is not None:
            line.removable = False

    def call(
        self,
        operation: str,
        args: Sequence[Any],
        keywords: Mapping[str, Any] = {},
        *,
        modes: data.Modes = data.Modes(),  # noqa: B008  (it is immutable)
        kind: str | None = None,
        final: bool = False,
    ) -> Runtime:
        step = Step(operation, tuple(args), dict(keywords), modes, self.line)
        self.lines.append(Line(step, result := Runtime(kind), final=final))
        return result

    def read(self, name: str, *, kind: str | None = None, changes: bool = False) -> Runtime:
        if name not in self._made:
            result = self._made[name] = Runtime(kind, name, data=changes)
            self.lines.append(Line(Read(name), result, removable=True))
        return self._made[name]

    def write(self, name: str, value: Any) -> None:
        self.lines.append(Line(Write(name, value), final=True))

    def require(self, test: Runtime, expected: str) -> None:
        if test not in self._required:
            self._required.add(test)
            self.lines.append(Line(Condition(test, expected, self.line)))

    def require_equal(self, left: Any, right: Any, expected: str = "", test: str = "eq") -> None:
        """For values whose types are settled, so that either can stand for the other."""
        left, right = self.settled(left), self.settled(right)
        if type(left) is not Runtime:
            left, right = right, left
        if type(left) is not Runtime:
            if left != right:
                raise Misfit
        elif left is not right:
            wanted = f"`{shown(right)}`" if type(right) is Runtime else shown(right)
            self.require(self.pure(test, left, right), expected or f"{quoted(left)} to be {wanted}")
            self.facts[left] = right

    def writes(self) -> set[str]:
        return {one.instruction.state for one in self.lines if type(one.instruction) is Write}

    def mentions(self, label: str) -> bool:
        return any(value.label == label for value in self._made.values())

    def reads(self, exit: Any, unread: Collection[str]) -> set[str]:
        lines = self._live(exit, unread)
        return {line.instruction.state for line in lines if type(line.instruction) is Read}

    def _live(self, exit: Any, unread: Collection[str]) -> list[Line]:
        used, live = set(runtimes_in(data.operands_of(exit))), []
        for line in reversed(self.lines):
            instruction = line.instruction
            is_idle = type(instruction) is Write and instruction.state in unread
            if not is_idle and (not line.removable or line.result in used):
                used.update(runtimes_in(data.operands_of(instruction)))
                live.append(line)
        return live[::-1]

    def finish(
        self, parameters: Sequence[Runtime], exit: Any, unread: Collection[str]
    ) -> data.Alternative:
        """Number the values. Writes to the `unread` state are left out."""
        refs = {parameter: Ref(number) for number, parameter in enumerate(parameters)}
        lines, instructions = self._live(exit, unread), []
        for line in lines:
            instructions.append(_numbered(line.instruction, refs.__getitem__))
            if line.result is not None:
                refs[line.result] = Ref(len(refs))
        first_final = next((n for n, line in enumerate(lines) if line.final), len(lines))
        tests = [n for n in range(first_final) if type(instructions[n]) is Condition]
        count = tests[-1] + 1 if tests else 0
        return data.Alternative(
            tuple(instructions[:count]),
            tuple(instructions[count:]),
            _numbered(exit, refs.__getitem__),
        )


def quoted(value: Runtime) -> str:
    return f"`{value.label}`" if value.label else "a computed value"


def _are_numbers(args: Sequence[Any]) -> bool:
    return all(type(arg) is not Runtime or arg.kind in ("int", "float", "bool") for arg in args)


def _numbered(part: Any, ref_of: Callable[[Runtime], Ref]) -> Any:
    changes = {
        name: _mapped(getattr(part, name), ref_of)
        for name in ("args", "value", "test")
        if hasattr(part, name)
    }
    if type(part) is Step:
        changes["keywords"] = {name: _mapped(one, ref_of) for name, one in part.keywords.items()}
    return dataclasses.replace(part, **changes)
