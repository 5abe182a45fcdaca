"""A loop that the plain machine keeps going round, as a real Python function.

The function has the program's file, lines, name and globals. It takes a frame's variables and
stack, and hands them back at the first instruction that it lacks or that raises, whose error it
returns. Its own variables have names that are no identifiers, so they hide no global.
"""

from __future__ import annotations

import ast
import weakref
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from emberjit.bytecode import Fixed, Program
from emberjit.bytecode.program import JUMPS
from emberjit.interpreter.frames import EMPTY, Frame
from emberjit.interpreter.stubs import future_flags

_GLOBAL = "global_"
_SOURCE = """\
def loop(frame, constants):
 [{constants}] = constants
 [{variables}] = frame.variables
 [{stack}] = frame.stack + {padding}
 frame.variables = frame.stack = None
 at, begun = {start}, 0
 try:
  while True:
{body}
   if at not in {blocks}: break
 except {anything} as error:
  begun = 1
  error.__traceback__ = error.__traceback__.tb_next
  return error
 finally:
  frame.variables, frame.stack = [{variables}], [{stack}][: {depths}[at]]
  frame.position = (at if at >= 0 else ~at) + begun"""
_BODY_LINE = _SOURCE.splitlines().index("{body}") + 1

_loops: weakref.WeakKeyDictionary[Program, dict[tuple[int, int | None], tuple[CodeType, list[Any]]]]
_loops = weakref.WeakKeyDictionary()


def loop_at(frame: Frame[Any], end: int | None, frame_readers: frozenset[int]) -> Callable[[], Any]:
    """Runs from the frame's position while it stays before `end`. It calls no frame reader.

    With no end it is a generator function, which goes anywhere and yields what the frame yields.
    """
    known, key = _loops.setdefault(frame.program, {}), (frame.position, end)
    if key not in known:
        writer = _Writer(frame.program, frame_readers, frame.position, len(frame.stack))
        known[key] = writer.code(end), writer.constants
    code, constants = known[key]
    return partial(FunctionType(code, frame.globals), frame, constants)


def content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return EMPTY


class _Writer:
    """Blocks stand in order, each under a test of `at`, so only a back edge goes round `while`.

    `depths` has the depth of the stack before each instruction that can be reached. Its
    complement stands for a yield at which the frame waits.
    """

    def __init__(self, program: Program, readers: frozenset[int], start: int, depth: int) -> None:
        self.program, self.start, self.position = program, start, start
        self.constants: list[Any] = []
        self.empty, self.readers = self._constant(EMPTY), self._constant(readers)
        self.depths = {start: depth}
        self.depth = self.deepest = depth
        self.yields = False
        self.globals: list[str] = []
        self.blocks: set[int] = set()
        # Each with the line of the program that it stands for.
        self.lines: list[tuple[str, int]] = []

    def code(self, end: int | None) -> CodeType:
        self.yields = end is None
        positions = range(self.start, end) if end else range(len(self.program.instructions))
        known = 0
        # What lies before the start is found by a jump back to it, and written in the next round.
        while known < len(self.depths):
            known, self.lines = len(self.depths), []
            self._blocks(positions)
        return self._compile()

    def _blocks(self, positions: range) -> None:
        instructions = self.program.instructions
        targets = {one.arguments[0] for one in instructions if one.name in JUMPS} | {self.start}
        goes_on = False
        for position in positions:
            self.position = position
            if goes_on and position in targets:
                goes_on = self._go(position)
            if not goes_on and position in self.depths:
                self.depth, goes_on = self.depths[position], True
                self.blocks.add(position)
                self._line(f"if at == {position}:", indent="")
            if goes_on:
                self.depths[position] = self.depth
                name, arguments, _, _ = instructions[position]
                goes_on = self._instruction(name, *arguments)
        if goes_on:
            self._go(positions.stop)
        if self.yields:
            self._line("if False: yield", indent="")

    def _compile(self) -> CodeType:
        padding = [None] * (self.deepest - self.depths[self.start])
        tables: dict[str, Any] = {"padding": padding, "blocks": self.blocks, "depths": self.depths}
        tables["anything"] = BaseException
        source = _SOURCE.format(
            **{name: self._constant(table) for name, table in tables.items()},
            constants=_names("c", len(self.constants)),
            variables=_names("v", len(self.program.variables)),
            stack=_names("s", self.deepest),
            start=self.start,
            body="\n".join(text for text, _ in self.lines),
        )
        tree = ast.parse(source)
        for node in ast.walk(tree):
            self._rewrite(node)
        module = compile(tree, self.program.file, "exec", future_flags(self.program), True)
        code = next(one for one in module.co_consts if type(one) is CodeType)
        return code.replace(co_name=self.program.name, co_qualname=self.program.qualname)

    def _rewrite(self, node: Any) -> None:
        if hasattr(node, "lineno"):
            row = min(max(node.lineno - _BODY_LINE, 0), len(self.lines) - 1)
            node.lineno = node.end_lineno = self.lines[row][1]
            node.col_offset = node.end_col_offset = 0
        if type(node) is ast.arg:
            node.arg = f".{node.arg}"
        elif type(node) is ast.ExceptHandler:
            node.name = f".{node.name}"
        elif type(node) is ast.Name:
            number = node.id.removeprefix(_GLOBAL)
            node.id = f".{node.id}" if number == node.id else self.globals[int(number)]

    def _line(self, text: str, indent: str = " ") -> None:
        self.lines.append((f"   {indent}{text}", self.program.instructions[self.position].line))

    def _constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def _at(self, depth: int) -> str:
        return f"s{self.depth - depth}"

    def _replace(self, count: int, value: str | None = None, results: int = 1) -> None:
        """Put a value, or its items, in the place of the top ones, and let go of the rest."""
        base = self.depth - count
        depth = base if value is None else base + results
        if value is not None:
            targets = ", ".join(f"s{number}" for number in reversed(range(base, depth)))
            self._line(f"{targets or '[]'} = {value}")
        for number in range(depth, self.depth):
            self._line(f"s{number} = None")
        self.depth, self.deepest = depth, max(self.deepest, depth)

    def _may_raise(self) -> None:
        self._line(f"at = {self.position}")

    def _stop_if(self, condition: str) -> None:
        self._line(f"if {condition}: at = {self.position}; break")

    def _go(self, target: int) -> bool:
        self.depths.setdefault(target, self.depth)
        self._line(f"at = {target}")
        return False

    def _instruction(self, name: str, *arguments: Any) -> bool:
        """Whether the next instruction follows in the same block."""
        at, empty = self._at, self.empty
        instruction: tuple[Any, ...] = name, *arguments
        match instruction:
            case "JUMP", target:
                return self._go(target)
            case "BRANCH", target, when:
                return self._branch(target, when, True)
            case "BRANCH_IS", target, when, constant:
                return self._branch(target, when, constant)
            case "CONSTANT", value:
                self._replace(0, self._constant(value))
            case ("EMPTY",):
                self._replace(0, empty)
            case "LOAD", index:
                self._stop_if(f"v{index} is {empty}")
                self._replace(0, f"v{index}")
            case "STORE", index:
                self._line(f"v{index} = {at(1)}")
                self._replace(1)
            case "TAKE", index:
                self._replace(0, f"v{index}")
                self._line(f"v{index} = {empty}")
            case "LOAD_CELL", index:
                self._may_raise()
                self._replace(0, f"{self._constant(content_of)}(v{index})")
                self._stop_if(f"{at(1)} is {empty}")
            case "STORE_CELL", index:
                self._line(f"v{index}.cell_contents = {at(1)}")
                self._replace(1)
            case "LOAD_GLOBAL", text:
                self._may_raise()
                self._replace(0, f"{_GLOBAL}{len(self.globals)}")
                self.globals.append(text)
            case ("POP",):
                self._replace(1)
            case "COPY", depth:
                self._replace(0, at(depth))
            case "CALLEE", depth:
                self._replace(0, f"{at(depth)} if {at(depth + 1)} is {empty} else {at(depth + 1)}")
            case "SWAP", depth:
                self._line(f"{at(1)}, {at(depth)} = {at(depth)}, {at(1)}")
            case "SPREAD", count:
                self._replace(1, at(1) + "[0]" * (count == 1), count)
            case "APPLY", function, operands, drop:
                args = [self._constant(o.value) if type(o) is Fixed else at(o) for o in operands]
                self._may_raise()
                self._replace(drop, f"{self._constant(function)}({', '.join(args)})")
            case "CALL", count, names:
                args = [at(count - number) for number in range(count)]
                for number, keyword in enumerate(names, count - len(names)):
                    args[number] = f"**{{{self._constant(keyword)}: {args[number]}}}"
                self._call(count, ", ".join(args))
            case ("CALL_UNPACKED",):
                self._call(2, f"*{at(2)}, **{at(1)}")
            case ("YIELD",) if self.yields:
                # What is thrown in finds the stack without the value.
                self._line(f"at = {~self.position}")
                self.depths[~self.position] = self.depth - 1
                self._replace(1, f"yield ({at(1)}, {at(1)} := None)[0]")
            case _:
                self._stop_if("True")
                return False
        return True

    def _branch(self, target: int, when: bool, constant: object) -> bool:
        test = f"{self._at(1)} is {'' if when else 'not '}{self._constant(constant)}"
        self._line(f"at = {target} if {test} else {self.position + 1}")
        self._replace(1)
        for following in (target, self.position + 1):
            self.depths.setdefault(following, self.depth)
        return False

    def _call(self, count: int, args: str) -> None:
        function, receiver, empty = self._at(count + 2), self._at(count + 1), self.empty
        self._may_raise()
        self._line(f"if {function} is {empty}: {function}, {receiver} = {receiver}, {empty}")
        self._stop_if(f"{self._constant(id)}({function}) in {self.readers}")
        bound = f"{function}({receiver}, {args})"
        self._replace(count + 2, f"{function}({args}) if {receiver} is {empty} else {bound}")


def _names(letter: str, count: int) -> str:
    return ", ".join(f"{letter}{number}" for number in range(count))
