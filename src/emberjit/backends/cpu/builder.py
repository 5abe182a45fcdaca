"""Builds LLVM IR as text. Values and types are plain strings: `%v7`, `42`, `<8 x float>`.

No IR pass runs on the result, so it is written in SSA form from the start: what a loop or a branch
changes is a phi, never a stack slot.

    module = Module(target)
    f = module.function("total", "i64", [("i64", "%n")])
    with f.loop("0", "%n", carried=[("i64", "0")]) as loop:
        loop.carry(f.emit(f"add i64 {loop.values[0]}, {loop.index}"))
    f.ret(loop.results[0])
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from emberjit.backends.cpu.target import Target

Typed = tuple[str, str]
"""A type and a value of that type."""


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.functions: dict[str, Function] = {}
        self._declarations: dict[str, None] = {}

    def function(
        self,
        name: str,
        returns: str = "void",
        parameters: Sequence[Typed] = (),
        *,
        internal: bool = False,
    ) -> Function:
        """Start a function. Parameters are pairs such as `("ptr noalias", "%block")`."""
        if name in self.functions:
            raise ValueError(f"the module already has a function named {name}")
        function = self.functions[name] = Function(self, name, returns, parameters, internal)
        return function

    def declare(self, line: str) -> None:
        """Add a top-level line, a `declare` or a global, unless it is there already."""
        self._declarations[line] = None

    def text(self) -> str:
        # Without the last two, LLVM splits 512-bit vectors on processors that prefer narrower ones.
        bits = self.target.vector_bytes * 8
        attributes = f'nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        # A large frame must meet the stack's guard page, not step over it.
        attributes += ' "probe-stack"="inline-asm"'
        functions = (function.text() for function in self.functions.values())
        return "\n".join([*self._declarations, *functions, f"attributes #0 = {{ {attributes} }}\n"])


@dataclass
class Loop:
    """`index` and `values` hold inside the loop; `end` and `results` hold after it."""

    index: str
    values: list[str]
    end: str = ""
    """The first index that was not run."""
    results: list[str] = field(default_factory=list)
    following: list[str] = field(default_factory=list)

    def carry(self, *values: str) -> None:
        """Give the carried values of the next iteration."""
        self.following = list(values)


class Function:
    def __init__(
        self, module: Module, name: str, returns: str, parameters: Sequence[Typed], internal: bool
    ) -> None:
        self.module = module
        self.target = module.target
        self.name = name
        self.returns = returns
        self.parameters = [value for _, value in parameters]
        self.block = "entry"
        """The label of the block being written."""
        self.terminated = False
        linkage = "internal " if internal else ""
        self._header = f"define {linkage}{returns} @{name}({_listed(parameters)}) #0 {{"
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def fresh(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def emit(self, instruction: str) -> str:
        """Append an instruction that has a result, and return the result's name."""
        name = self.fresh()
        self._lines.append(f"  {name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        """Append an instruction that has no result and does not end the block."""
        self._lines.append(f"  {instruction}")

    def call(self, returns: str, name: str, arguments: Sequence[Typed]) -> str:
        """Call a function, declaring it unless the module defines it. A void call gives ""."""
        if name not in self.module.functions:
            types = ", ".join(type_ for type_, _ in arguments)
            self.module.declare(f"declare {returns} @{name}({types})")
        instruction = f"call {returns} @{name}({_listed(arguments)})"
        if returns != "void":
            return self.emit(instruction)
        self.do(instruction)
        return ""

    def alloca(self, type_: str, count: int = 1, align: int = 64) -> str:
        """Stack memory, reserved once on entry wherever it is asked for."""
        name = self.fresh()
        self._allocas.append(f"  {name} = alloca {type_}, i64 {count}, align {align}")
        return name

    def label(self, hint: str = "block") -> str:
        self._count += 1
        return f"{hint}.{self._count}"

    def start(self, label: str) -> None:
        """Begin a block. One that is still open falls through to it."""
        if not self.terminated:
            self.jump(label)
        self._lines.append(f"{label}:")
        self.block, self.terminated = label, False

    def jump(self, label: str) -> None:
        self._terminate(f"br label %{label}")

    def branch(self, condition: str, then: str, otherwise: str, *, unlikely: bool = False) -> None:
        weights = ""
        if unlikely:
            self.module.declare('!0 = !{!"branch_weights", i32 1, i32 2000}')
            weights = ", !prof !0"
        self._terminate(f"br i1 {condition}, label %{then}, label %{otherwise}{weights}")

    def ret(self, value: str = "") -> None:
        self._terminate(f"ret {self.returns} {value}")

    def unreachable(self) -> None:
        self._terminate("unreachable")

    def phi(self, type_: str, incoming: Sequence[tuple[str, str]]) -> str:
        """`incoming` pairs each value with the label of the block that it comes from."""
        sources = ", ".join(f"[{value}, %{label}]" for value, label in incoming)
        return self.emit(f"phi {type_} {sources}")

    @contextmanager
    def when(self, condition: str, *, unlikely: bool = False) -> Iterator[None]:
        """Run the body only if the condition holds. The body may end with `ret`."""
        then, after = self.label("then"), self.label("after")
        self.branch(condition, then, after, unlikely=unlikely)
        self.start(then)
        yield
        self.start(after)

    def if_else(
        self,
        condition: str,
        then: Callable[[], Sequence[str] | None],
        otherwise: Callable[[], Sequence[str] | None],
        types: Sequence[str] = (),
        *,
        unlikely: bool = False,
    ) -> list[str]:
        """Emit both arms, each returning one value for each of `types`, and merge the values."""
        labels, after = (self.label("then"), self.label("else")), self.label("after")
        self.branch(condition, *labels, unlikely=unlikely)
        arms = []
        for label, arm in zip(labels, (then, otherwise)):
            self.start(label)
            values = arm() or ()
            if not self.terminated:
                arms.append((values, self.block))
                self.jump(after)
        self.start(after)
        return [
            self.phi(type_, [(values[i], block) for values, block in arms])
            for i, type_ in enumerate(types)
        ]

    @contextmanager
    def loop(
        self, start: str | int, stop: str | int, step: str | int = 1, carried: Sequence[Typed] = ()
    ) -> Iterator[Loop]:
        """`for index in range(start, stop, step)` over i64, with a positive step.

        `carried` gives types and first values, and the body passes the next to `Loop.carry`.
        The test is at the bottom, behind a guard, so that an iteration takes one branch.
        """
        body, after, before = self.label("loop"), self.label("done"), self.block
        self.branch(self.emit(f"icmp slt i64 {start}, {stop}"), body, after)
        self.start(body)
        header = len(self._lines)
        self._lines.append("")  # The phis go here once the body has named their second values.
        loop = Loop(self.fresh(), [self.fresh() for _ in carried])
        yield loop
        if len(loop.following) != len(carried):
            raise ValueError(f"the loop carries {len(carried)} values, not {len(loop.following)}")
        following = self.emit(f"add nsw i64 {loop.index}, {step}")
        self.branch(self.emit(f"icmp slt i64 {following}, {stop}"), body, after)
        phis = [
            f"phi {type_} [{first}, %{before}], [{value}, %{self.block}]"
            for (type_, first), value in zip(
                [("i64", str(start)), *carried], [following, *loop.following]
            )
        ]
        names = [loop.index, *loop.values]
        self._lines[header] = "\n".join(f"  {name} = {phi}" for name, phi in zip(names, phis))
        self.start(after)
        loop.end, *loop.results = (self.emit(phi) for phi in phis)

    def text(self) -> str:
        """The definition. A void function whose last block is open returns there."""
        ending = [] if self.terminated else ["  ret void"]
        return "\n".join([self._header, "entry:", *self._allocas, *self._lines, *ending, "}"])

    def _terminate(self, instruction: str) -> None:
        self.do(instruction)
        self.terminated = True


def _listed(arguments: Sequence[Typed]) -> str:
    return ", ".join(f"{type_} {value}" for type_, value in arguments)
