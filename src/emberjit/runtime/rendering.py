"""A segment as two Python functions: its guards, and its body.

Nothing of the user's enters the source but identifiers and the `repr` of plain strings and
integers. Every other object is a global of the generated function.
"""

from __future__ import annotations

import keyword
import operator
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from emberjit.bytecode import primitives
from emberjit.ir import predicates
from emberjit.ir.nodes import Constant, Guard, Inline, Node, Operand, Slot, Step, nodes_in
from emberjit.ir.segments import Segment, is_check
from emberjit.ir.sizes import Expression
from emberjit.ir.tensors import Call, Modes, Tensor

# What a body returns when a check has failed and nothing has happened.
FAILED: Any = object()

_INFIX = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
    operator.is_: "is",
    operator.is_not: "is not",
}
SPELLINGS: dict[object, str] = {
    function: f"{{0}} {sign} {{1}}" for function, sign in _INFIX.items()
}
SPELLINGS |= {
    operator.getitem: "{0}[{1}]",
    operator.contains: "{1} in {0}",
    operator.not_: "not {0}",
    predicates.lacks: "{1} not in {0}",
    predicates.has_type: "type({0}) is {1}",
}


def is_name(text: object) -> bool:
    return (
        type(text) is str and text.isascii() and text.isidentifier() and not keyword.iskeyword(text)
    )


def spell_call(
    function: Any,
    args: Sequence[Operand],
    keywords: Mapping[str, Operand],
    spell: Callable[[Operand], str],
) -> str:
    if function is getattr and len(args) == 2 and is_name(args[1]):
        return f"{spell(args[0])}.{args[1]}"
    parts = [spell(arg) for arg in args]
    if isinstance(function, Inline):
        return function.template.format(*parts)
    if type(function) in (types.BuiltinFunctionType, types.FunctionType):
        if function in SPELLINGS:
            return SPELLINGS[function].format(*parts)
        if function is primitives.build_list:
            return f"[{', '.join(parts)}]"
        if function is primitives.build_tuple:
            return f"({''.join(f'{part}, ' for part in parts)})"
        if function is primitives.build_dict:
            return f"{{{', '.join(f'{k}: {v}' for k, v in zip(parts[::2], parts[1::2]))}}}"
    for name, value in keywords.items():
        parts.append(
            f"{name}={spell(value)}" if is_name(name) else f"**{{{name!r}: {spell(value)}}}"
        )
    return f"{spell(function)}({', '.join(parts)})"


class _Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"__name__": __name__, "FAILED": FAILED}
        self._variables: dict[Node, str] = {}
        self._constants: dict[int, str] = {}

    def variable(self, node: Node) -> str:
        node = _stored_as(node)
        if type(node) is Constant:
            return self.constant(node.hint)
        name = self._variables.get(node)
        if name is None:
            name = self._variables[node] = f"v{len(self._variables)}"
        return name

    def constant(self, value: object) -> str:
        name = self._constants.get(id(value))
        if name is None:
            name = self._constants[id(value)] = f"c{len(self._constants)}"
            self.namespace[name] = value
        return name

    def spell(self, operand: Operand) -> str:
        kind = type(operand)
        if isinstance(operand, Node):
            return self.variable(operand)
        if kind is Expression:
            return str(operand.spell(self.variable))
        if operand is None or kind is bool or (kind is str and is_name(operand)):
            return repr(operand)
        if kind is int and abs(operand) < 1 << 63:
            return repr(operand) if operand >= 0 else f"({operand})"
        if kind is tuple:
            return f"({''.join(f'{self.spell(item)}, ' for item in operand)})"
        if kind is list:
            return f"[{', '.join(map(self.spell, operand))}]"
        if kind is slice and next(nodes_in([operand]), None) is not None:
            return f"slice{self.spell((operand.start, operand.stop, operand.step))}"
        return self.constant(operand)

    def expression(self, step: Step | Call) -> str:
        function = (
            getattr(step.function, "native", step.function)
            if type(step) is Guard
            else step.function
        )
        if function is operator.is_ or function is operator.is_not:
            return spell_call(function, step.args, step.keywords, self._identity)
        return spell_call(function, step.args, step.keywords, self.spell)

    def _identity(self, operand: Operand) -> str:
        """A literal would be an object of its own."""
        return self.constant(operand) if type(operand) in (int, str) else self.spell(operand)

    def define(self, name: str) -> Any:
        source = "\n".join(self.lines)
        exec(compile(source, "<emberjit>", "exec"), self.namespace)
        function = self.namespace.pop(name)
        function.source = source
        return function


def _stored_as(node: Node) -> Node:
    """An input tensor lives in its origin's variable."""
    return node.origin if type(node) is Tensor and node.origin is not None else node


def _reads(step: Step | Call) -> list[Node]:
    found = map(_stored_as, nodes_in((*step.args, *step.keywords.values())))
    return [node for node in found if type(node) is not Constant]


def outputs_of(segment: Segment) -> set[Node]:
    """What the effects and the exit use."""
    used = {node for step in segment.effects for node in _reads(step)}
    return used | set(nodes_in([segment.exit.value]))


def inputs_of(steps: Iterable[Step | Call], result: Operand) -> list[Node]:
    """The nodes that are used before anything defines them."""
    defined: set[Node | None] = set()
    inputs: dict[Node, None] = {}
    for step in steps:
        inputs.update((node, None) for node in _reads(step) if node not in defined)
        defined.update(step.results if isinstance(step, Call) else (step,))
    inputs.update((node, None) for node in nodes_in([result]) if node not in defined)
    return list(inputs)


def render_guards(guards: Sequence[Step], wanted: Sequence[Node]) -> Callable[[Any], Any]:
    """A function of a site's state: the wanted values, or the number of the step that failed."""
    out = _Source()
    slots = {node for step in guards for node in _reads(step)} | set(wanted)
    out.lines += ["def guards(state):", " try:"]
    out.lines += [
        f"  {out.variable(node)} = state[{node.index}]" for node in slots if type(node) is Slot
    ]
    first = len(out.lines) + 1
    for number, step in enumerate(guards):
        if type(step) is not Guard:
            out.lines.append(f"  {out.variable(step)} = {out.expression(step)}")
        elif step.function is operator.truth:
            out.lines.append(f"  if not {out.spell(step.args[0])}: return {number}")
        else:
            out.lines.append(f"  if not ({out.expression(step)}): return {number}")
    out.lines += [
        f"  return {out.spell(tuple(wanted))}",
        " except Exception as error:",
        f"  return error.__traceback__.tb_lineno - {first}",
    ]
    guards_function: Callable[[Any], Any] = out.define("guards")
    return guards_function


def render_body(
    segment: Segment, plan: Sequence[Step | Call], inputs: Sequence[Node], *, retries: bool = True
) -> Callable[..., Any]:
    """A function of the inputs: the exit's value, or FAILED. Without `retries`, that raises."""
    return _Body(segment, plan, inputs).function(retries)


class _Body:
    def __init__(
        self, segment: Segment, plan: Sequence[Step | Call], inputs: Sequence[Node]
    ) -> None:
        self.segment, self.plan, self.inputs = segment, plan, inputs
        self.out = _Source()
        self.modes = segment.modes
        self.switches_modes = any(
            isinstance(step, Call) and step.modes != segment.modes for step in plan
        )
        kept = {*inputs, *outputs_of(segment)}
        self.last_use: dict[Node, Step | Call] = {
            node: step
            for step in plan
            for node in (*_reads(step), *(step.results if isinstance(step, Call) else ()))
            if type(node) is Tensor and node.origin is None and node not in kept
        }

    def function(self, retries: bool) -> Callable[..., Any]:
        out, segment = self.out, self.segment
        out.lines.append(f"def body({', '.join(map(out.variable, self.inputs))}):")
        self._steps(segment.backups, " ")
        checked = self._checked_part() if retries else 0
        if checked:
            out.lines.append(" try:")
            self._steps(self.plan[:checked], "  ")
            out.lines.append(" except BaseException as error:")
            self._reset_modes()
            self._steps(segment.rollback, "  ")
            out.lines += ["  if isinstance(error, Exception): return FAILED", "  raise"]
        if self.switches_modes:
            out.lines += [" try:", "  pass"]
            self._steps(self.plan[checked:], "  ")
            self._switch(segment.modes, "  ")
            out.lines.append(" except BaseException:")
            self._reset_modes()
            out.lines.append("  raise")
        else:
            self._steps(self.plan[checked:], " ")
        if segment.shield is not None:
            shielded = [f" {line}" for line in out.lines[1:]]
            out.lines[1:] = [f" with {out.constant(segment.shield)}():", "  pass", *shielded]
        self._steps(segment.effects, " ")
        out.lines.append(f" return {out.spell(segment.exit.value)}")
        body: Callable[..., Any] = out.define("body")
        return body

    def _checked_part(self) -> int:
        """How much of the plan can be retried: what follows the last check may write for good."""
        if not self.segment.writes:
            return len(self.plan)
        checks = {id(step) for step in self.segment.graph if is_check(step)}
        numbers = [
            n
            for n, step in enumerate(self.plan)
            if id(step) in checks or type(step) is Guard or (type(step) is Call and step.fallible)
        ]
        return numbers[-1] + 1 if numbers else 0

    def _reset_modes(self) -> None:
        if self.switches_modes:
            from emberjit.ir.modes import set_modes  # a segment without tensors needs no torch

            modes = self.out.constant(self.segment.modes)
            self.out.lines.append(f"  {self.out.constant(set_modes)}({modes})")

    def _switch(self, modes: Modes | None, indent: str) -> None:
        if modes is not None and self.modes is not None and modes != self.modes:
            from emberjit.ir.modes import switches

            for function, args in switches(self.modes, modes):
                self.out.lines.append(indent + spell_call(function, args, {}, self.out.spell))
            self.modes = modes

    def _steps(self, steps: Sequence[Step | Call], indent: str) -> None:
        out = self.out
        for step in steps:
            if isinstance(step, Call):
                self._switch(step.modes, indent)
                out.lines.append(indent + self._targets(step) + out.expression(step))
            elif type(step) is Guard:
                out.lines.append(f"{indent}if not ({out.expression(step)}): raise ValueError")
            else:
                out.lines.append(f"{indent}{out.variable(step)} = {out.expression(step)}")
            used = (*_reads(step), *(step.results if isinstance(step, Call) else ()))
            dead = {node: None for node in used if node and self.last_use.get(node) is step}
            if dead:
                out.lines.append(f"{indent}del {', '.join(map(out.variable, dead))}")

    def _targets(self, call: Call) -> str:
        names = [
            "_" if node is None or node.origin is not None else self.out.variable(node)
            for node in call.results
        ]
        if not names:
            return ""
        return f"{', '.join(names)}{',' if call.unpacks else ''} = "
