"""From a validated function to the nodes that run it. No code is generated."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

import torch

from emberjit.bytecode.primitives import build_list, build_tuple
from emberjit.saving._programs import checked, nodes, records, refusals
from emberjit.saving._programs.data import (
    Alternative,
    Block,
    Condition,
    Function,
    Instruction,
    Jump,
    Operand,
    Program,
    Raise,
    Read,
    Record,
    Ref,
    Return,
    Step,
    Write,
)
from emberjit.saving._programs.nodes import DEVICE, LASTING, RESULT, ROOT, Node
from emberjit.saving._programs.operations import ERRORS, function_of

Input = tuple[bool, Any]
# How `nodes.read` finds a piece of state.
Home = tuple[tuple[str, ...], str | None, str]

_SHARED = {
    name: vars(nodes)[name] for name in ("__name__", "__builtins__", "HIDDEN_FRAMES", "LASTING")
}
_BUILDERS: dict[type, Any] = {tuple: build_tuple, list: build_list, slice: slice}
_TORCH = ("torch.", "Tensor.", "nn.", "linalg.", "special.", "fft.")


def link(program: Program, function: Function, homes: Mapping[str, Home]) -> Any:
    """What takes a loaded module and a call's arguments by name, and gives the result."""
    heads = [_node(nodes.keep) for _ in function.blocks]
    entries, (reached, loops) = list(heads), _search(function)
    for number in loops:
        entries[number] = _node(nodes.loop, THEN=heads[number], _end_segment=nodes._end_segment)
    for number in reached:
        _link_block(program, function.blocks[number], heads[number], entries, homes)
    helpers = {name: vars(nodes)[name] for name in ("_run", "_Unbuilt", "ROOT", "DEVICE")}
    return _node(nodes.start, THEN=entries[0], **helpers)


def _node(template: Callable[..., Any], **data: Any) -> Any:
    return FunctionType(template.__code__, _SHARED | data)


def _search(function: Function) -> tuple[set[int], set[int]]:
    """The blocks that can be reached, and some that between them are on every cycle."""

    def targets(number: int) -> Iterator[int]:
        exits = (one.exit for one in function.blocks[number].alternatives)
        return (exit.block for exit in exits if type(exit) is Jump)

    reached, open_blocks, loops, path = {0}, {0}, set(), [(0, targets(0))]
    while path:
        target = next(path[-1][1], None)
        if target is None:
            open_blocks.remove(path.pop()[0])
        elif target in open_blocks:
            loops.add(target)
        elif target not in reached:
            reached.add(target)
            open_blocks.add(target)
            path.append((target, targets(target)))
    return reached, loops


def _link_block(
    program: Program, block: Block, head: Any, entries: list[Node], homes: Mapping[str, Home]
) -> None:
    """An alternative starts by letting go of what the one before it has made."""
    parameters = frozenset((*LASTING, *map(str, range(block.parameters))))
    starts = [head, *(_node(nodes.keep) for _ in block.alternatives)]
    for start in starts:
        start.__globals__["INPUTS"] = parameters
    attempts = tuple(starts[:-1])
    starts[-1].__globals__["THEN"] = _refusal(refusals.nothing_fits, (program.name, attempts))
    for alternative, start, following in zip(block.alternatives, starts, starts[1:]):
        chain = _Chain(program, block.parameters, homes)
        start.__globals__["THEN"] = chain.link(alternative, following, entries)


def _refusal(explain: Callable[..., Exception], subject: Any) -> Any:
    return _node(nodes.refuse, FUNCTION=explain, TARGET=subject)


class _Chain:
    """One alternative's nodes, each with the names that it reads and the one that it makes."""

    def __init__(self, program: Program, parameters: int, homes: Mapping[str, Home]) -> None:
        self.program, self.homes = program, homes
        self.device = torch.device(program.device)
        self.parameters = self.count = parameters
        self.links: list[tuple[Any, list[str], str | None]] = []
        self.makers: dict[Ref, Step] = {}

    def link(self, alternative: Alternative, otherwise: Node, entries: list[Node]) -> Any:
        for instruction in alternative.tests:
            self._add(instruction)
        for node, _, _ in self.links:
            node.__globals__["OTHERWISE"] = otherwise
        tests = len(self.links)
        self.links.append((_node(nodes.keep), [], None))
        for instruction in alternative.steps:
            self._add(instruction)
        last = self._exit(alternative.exit, entries)
        self._release(tests)
        for (node, _, _), (following, _, _) in zip(self.links, self.links[1:]):
            node.__globals__["THEN"] = following
        self.links[-1][0].__globals__["THEN"] = last
        return self.links[0][0]

    def _release(self, tests: int) -> None:
        """Let each value go after its last use. Parameters last through the tests."""
        live = {*LASTING, RESULT}
        for position in reversed(range(len(self.links))):
            node, reads, made = self.links[position]
            if position == tests:
                node.__globals__["INPUTS"] = frozenset(live)
            names = dict.fromkeys(reads if made is None else (*reads, made))
            node.__globals__["DEAD"] = tuple(
                name
                for name in names
                if name not in live and not (position < tests and self._is_parameter(name))
            )
            live.update(reads)

    def _is_parameter(self, name: str) -> bool:
        return name.isdigit() and int(name) < self.parameters

    def _add(self, instruction: Instruction) -> None:
        match instruction:
            case Step():
                self._step(instruction)
            case Read(state):
                self._call(nodes.read, self._place(state), target=str(self.count))
            case Write(state, value):
                self._call(nodes.write, (*self._place(state), self._input(value)))
            case Condition():
                self._condition(instruction)
        self.count += isinstance(instruction, Step | Read)

    def _place(self, state: str) -> tuple[Input, ...]:
        return ((True, ROOT), *((False, part) for part in self.homes[state]))

    def _step(self, step: Step) -> None:
        step = self._with_devices(step)
        function: Any = function_of(step.operation)
        inputs = tuple(map(self._input, step.args))
        keywords = tuple((name, *self._input(value)) for name, value in step.keywords.items())
        wrappers: list[tuple[Any, ...]] = []
        if "out" in step.keywords and step.operation.startswith(_TORCH):
            wrappers.append((checked.into,))
        if step.modes.grad is not None:
            wrappers.append((nodes.with_grad, step.modes.grad))
        wrappers += [(nodes.with_autocast, *setting) for setting in step.modes.autocast]
        for wrapper, *settings in wrappers:
            inputs = (*((False, one) for one in (*settings, function)), *inputs)
            function = wrapper
        self._call(function, inputs, keywords, str(self.count))
        self.makers[Ref(self.count)] = step
        self._locate(f"in {step.operation}", step.line)

    def _with_devices(self, step: Step) -> Step:
        """Each way to spell the program's device becomes that constant, which follows a move."""
        home = self.device
        spellings = (home.type, str(home), torch.device(home.type))

        def plainly(operand: Operand) -> Operand:
            return (
                home if type(operand) in (str, torch.device) and operand in spellings else operand
            )

        if step.operation == "Tensor.cuda" and home.type == "cuda" and len(step.args) == 1:
            if "device" not in step.keywords:
                return dataclasses.replace(step, operation="Tensor.to", args=(*step.args, home))
        elif step.operation == "Tensor.to":
            step = dataclasses.replace(step, args=tuple(map(plainly, step.args)))
        if "device" in step.keywords and step.operation.startswith(_TORCH):
            device = plainly(step.keywords["device"])
            step = dataclasses.replace(step, keywords={**step.keywords, "device": device})
        return step

    def _locate(self, what: str, line: str) -> None:
        origin = f", saved from {line}" if line else ""
        self.links[-1][0].__globals__["WHERE"] = f"{what} of the loaded {self.program.name}{origin}"

    def _condition(self, condition: Condition) -> None:
        is_named, name = self._input(condition.test)
        if not is_named:
            name = self._call(nodes.itself, ((False, name),))
        maker = self.makers.get(condition.test) if type(condition.test) is Ref else None
        expectation = refusals.Expectation(condition, maker)
        # Among the tests, the next alternative takes this one's place.
        refusal = _refusal(refusals.too_late, (self.program.name, expectation))
        node = _node(nodes.test, TARGET=name, EXPECTATION=expectation, OTHERWISE=refusal)
        self.links.append((node, [name], None))

    def _exit(self, exit: Return | Jump | Raise, entries: list[Node]) -> Node | None:
        if isinstance(exit, Return):
            self._call(nodes.itself, (self._input(exit.value),), target=RESULT)
            return None
        inputs = tuple(map(self._input, exit.args))
        if isinstance(exit, Raise):
            self._call(nodes.raise_error, ((False, ERRORS[exit.error]), *inputs))
            self._locate("at a `raise`", exit.line)
            return None
        node = _node(nodes.jump, INPUTS=inputs, TARGET=tuple(map(str, range(len(inputs)))))
        self.links.append((node, [name for is_named, name in inputs if is_named], None))
        return entries[exit.block]

    def _call(
        self,
        function: Any,
        inputs: tuple[Input, ...],
        keywords: tuple[tuple[str, bool, Any], ...] = (),
        target: str | None = None,
    ) -> str:
        target = target or f"t{len(self.links)}"
        node = _node(nodes.call, FUNCTION=function, INPUTS=inputs, KEYWORDS=keywords, TARGET=target)
        reads: list[Any] = [one[-1] for one in (*inputs, *keywords) if one[-2]]
        self.links.append((node, reads, target))
        return target

    def _input(self, operand: Operand) -> Input:
        cls = type(operand)
        if cls is Ref:
            return True, str(operand.number)
        if cls is Record:
            return False, records.class_of(operand)
        if cls is torch.device and operand == self.device:
            return True, DEVICE
        if cls not in _BUILDERS:
            return False, operand
        parts = (operand.start, operand.stop, operand.step) if cls is slice else operand
        inputs = tuple(map(self._input, parts))
        if cls is not list and not any(is_named for is_named, _ in inputs):
            return False, operand
        return True, self._call(_BUILDERS[cls], inputs)
