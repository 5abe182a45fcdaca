"""Kernels as loops over scalars, for any device.

A kernel is a nest of loops over *rows*, which are independent of each other and may run in any
order or at once. For each row its *passes* run in order; a pass is a nest of inner loops, perhaps
of none, around instructions in SSA form. A pointwise kernel has one pass with no loops; a softmax
has a pass for the maximum, one for the sum and one for the quotient.

Instructions are numbered through the whole kernel. One may use those before it in its own pass,
the results of earlier `reduce`s, and anything from an earlier pass that has no loops.

A kernel holds nothing of the graph that it came from: addresses, and the sizes and numbers that
vary, are slots of one argument block. So equal kernels compare equal, and compile once.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from emberjit.ir.nodes import Node, Operand
from emberjit.ir.products import ProductKernel
from emberjit.ir.sizes import Size

if TYPE_CHECKING:
    import torch

MAX_SLOTS = 400


class Argument(NamedTuple):
    """A slot of the argument block: eight bytes that hold an address, an int64 or a float64."""

    slot: int

    def __str__(self) -> str:
        return f"a{self.slot}"


Extent: TypeAlias = int | Argument


class Position(NamedTuple):
    """An element: `offset` plus each loop's counter times its stride, rows first.

    Without a `base` it is just that number. The elements of a `private` position live only during
    one row, so a worker may use the same row's place for all of its rows.
    """

    base: Argument | None
    strides: tuple[Extent, ...]
    offset: Extent
    private: bool = False


class Literal(NamedTuple):
    """A Python number, kept as text so that 0.0 differs from -0.0 and NaN equals itself."""

    text: str

    @property
    def value(self) -> bool | int | float:
        if self.text in ("True", "False"):
            return self.text == "True"
        return int(self.text) if self.text.lstrip("-").isdigit() else float(self.text)

    def __str__(self) -> str:
        return self.text


class Instruction(NamedTuple):
    """An operation of `terms.Map`, or one of these.

    | operation | operands               | detail     |                                       |
    |-----------|------------------------|------------|---------------------------------------|
    | constant  |                        | `Literal`  |                                       |
    | argument  |                        | `Argument` | an int64 or a float64                 |
    | index     |                        | `Position` | an int64                              |
    | load      | a further offset, if any | `Position` |                                     |
    | store     | the value              | `Position` |                                       |
    | cast      | the value              |            |                                       |
    | reduce    | the value              | operation  | over all the loops of its pass        |
    | check     | a bool                 |            | if it is ever true, the kernel fails  |

    No instruction traps: an integer division by zero gives some number.
    """

    operation: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    detail: Any = None


class Pass(NamedTuple):
    """With a `limit`, the first row loop counts chunks of this pass's first loop, which stops
    where `row * extent + counter` reaches the limit."""

    extents: tuple[Extent, ...]
    instructions: tuple[Instruction, ...]
    limit: Extent | None = None


class Kernel(NamedTuple):
    """Neighbours in memory lie along the last row loop if `across`, else along each pass's last.

    A `large` kernel is expected to run long enough to deserve more code.
    """

    rows: tuple[Extent, ...]
    passes: tuple[Pass, ...]
    across: bool
    large: bool

    def __str__(self) -> str:
        return "\n".join(_lines(self))


AnyKernel: TypeAlias = Kernel | ProductKernel


class Address(NamedTuple):
    """A number of bytes past the first element of a tensor, or the start of an arena."""

    tensor: Node
    offset: Size


class Scalar(NamedTuple):
    value: Operand
    is_float: bool


class Launch(NamedTuple):
    """A kernel, what fills its block, and its number of instructions run if that is constant.

    A back end may add the time that it takes, in units of its own, to the one word of `ticks`.
    `name` is for torch's profiler.
    """

    kernel: AnyKernel
    arguments: tuple[Address | Scalar | int, ...]
    work: int | None
    ticks: array[int] | None = None
    name: str = "kernel"

    @property
    def fallible(self) -> bool:
        passes = self.kernel.passes if isinstance(self.kernel, Kernel) else ()
        return any(step.operation == "check" for one in passes for step in one.instructions)


def _lines(kernel: Kernel) -> Iterator[str]:
    rows = [f"i{axis}" for axis in range(len(kernel.rows))]
    yield f"for {_ranges(rows, kernel.rows)}:" if rows else "once:"
    number = 0
    for one in kernel.passes:
        inner = [f"j{axis}" for axis in range(len(one.extents))]
        if inner:
            limit = "" if one.limit is None else f" while {one.extents[0]}*i0 + j0 < {one.limit}"
            yield f"  for {_ranges(inner, one.extents)}{limit}:"
        for instruction in one.instructions:
            yield ("    " if inner else "  ") + _spell(number, instruction, rows + inner)
            number += 1


def _ranges(counters: list[str], extents: tuple[Extent, ...]) -> str:
    return ", ".join(f"{counter} < {extent}" for counter, extent in zip(counters, extents))


def _spell(number: int, instruction: Instruction, counters: list[str]) -> str:
    operation, dtype, operands, detail = instruction
    names = [f"v{operand}" for operand in operands]
    if isinstance(detail, Position):
        parts = [
            counter if stride == 1 else f"{stride}*{counter}"
            for counter, stride in zip(counters, detail.strides)
            if stride != 0
        ]
        parts += [str(detail.offset)] * (detail.offset != 0) + names * (operation == "load")
        text = " + ".join(parts) or "0"
        if detail.base is not None:
            text = f"{'cache ' * detail.private}{detail.base}[{text}]"
        if operation == "store":
            return f"{text} = {names[0]}"
    elif operation == "check":
        return f"fail if {names[0]}"
    elif operation == "reduce":
        text = f"reduce {detail}({names[0]})"
    else:
        text = f"{operation}({', '.join(names)})" if operands else str(detail)
    return f"v{number}: {str(dtype).removeprefix('torch.')} = {text}"
