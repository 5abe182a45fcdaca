"""The values and host steps of a segment.

An *operand* is a `Node`, a size `Expression`, a tuple, list or slice of operands (each stands for
a new object of that exact type), or any other object, which stands for itself. `Constant` wraps
an object that would otherwise be taken for one of the former.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, NoneType
from typing import Any, NamedTuple, TypeAlias

from emberjit.ir.sizes import Expression

Operand: TypeAlias = Any
NO_KEYWORDS: Mapping[str, Operand] = {}
# The commonest types of operands that stand for themselves. By `id`: not every class hashes.
LEAVES = frozenset(map(id, (str, int, bool, dict, type, NoneType, FunctionType, CodeType)))


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


class Node:
    """A value known only when the segment runs. Nodes never hold the user's objects.

    `late` values depend on the result of a tensor call; the others can be computed among the
    guards. `hint` is the value that a number or a string had in the recording.
    """

    __slots__ = ("hint", "late")

    def __init__(self, hint: Any = None, late: bool = False) -> None:
        self.hint = hint
        self.late = late


class Constant(Node):
    """One particular object."""

    __slots__ = ()


class Slot(Node):
    """One of the values with which a site is entered."""

    __slots__ = ("index", "name")

    def __init__(self, index: int, name: str) -> None:
        super().__init__()
        self.index = index
        self.name = name


class Step(Node):
    """A call made on the host: a read of the heap, arithmetic, or an effect.

    A step that is not `required` is dropped when nothing uses it. One that has a tensor among its
    arguments reads that tensor as it is at the step's place in the graph.
    """

    __slots__ = ("args", "function", "keywords", "location", "name", "path", "required")

    def __init__(
        self,
        function: Callable[..., Any] | Inline,
        args: tuple[Operand, ...],
        keywords: Mapping[str, Operand] = NO_KEYWORDS,
        *,
        hint: Any = None,
        late: bool = False,
        required: bool = False,
        location: Location | None = None,
    ) -> None:
        self.hint = hint
        self.late = late
        self.function = function
        self.args = args
        self.keywords = keywords
        self.required = required
        self.location = location
        # The parameter that first received its value, for reports.
        self.name: str | None = None
        # What `history.origin_key` has made of it.
        self.path: int | None = None


class Guard(Step):
    """A step whose result must be true. Among the tensor calls it is a check."""

    __slots__ = ()


class Inline(NamedTuple):
    """A step's function as a Python expression over `{0}`, `{1}`...; only the compiler makes it."""

    template: str


def nodes_in(operands: Iterable[Operand]) -> Iterator[Node]:
    """Every node that the operands mention, constants aside."""
    for operand in operands:
        kind = type(operand)
        if isinstance(operand, Node):
            if kind is not Constant:
                yield operand
        elif kind is tuple or kind is list:
            yield from nodes_in(operand)
        elif kind is slice:
            yield from nodes_in((operand.start, operand.stop, operand.step))
        elif kind is Expression:
            for symbol in operand.symbols():
                yield symbol.node


def hint_of(operand: Operand) -> Any:
    """What a scalar operand was in the recording."""
    return operand.hint if isinstance(operand, Node | Expression) else operand
