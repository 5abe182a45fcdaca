"""Tensors and the torch calls between them, as the user wrote them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from emberjit.ir.nodes import Location, Node, Operand
from emberjit.ir.sizes import Size

if TYPE_CHECKING:
    import torch


class Memory:
    """What a tensor and its views share. Its `root` is the input or result that brought it.

    Each input has a memory of its own. Inputs that are only read may overlap when the segment
    runs; one that is written is guarded to overlap no other.
    """

    __slots__ = ("root",)

    def __init__(self, root: Tensor) -> None:
        self.root = root


class Tensor(Node):
    """A strided tensor. Sizes that are expressions are at least 2.

    `offset` counts elements from the first element of the memory's root. An input has an
    `origin`, the node that yields it. A tensor is `plain` when a kernel may read its bytes: it is
    on a device that has kernels, and has no lazy sign or conjugation. The stride of a dimension of
    size 1, and every stride of an empty tensor, means nothing.

    An `array` is an `ndarray` when the segment runs, and its strides may be negative.
    """

    __slots__ = (
        "array",
        "device",
        "dtype",
        "memory",
        "offset",
        "origin",
        "plain",
        "requires_grad",
        "sizes",
        "strides",
    )

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        sizes: tuple[Size, ...],
        strides: tuple[Size, ...],
        *,
        memory: Memory | None = None,
        offset: Size = 0,
        requires_grad: bool = False,
        plain: bool = True,
        origin: Node | None = None,
        array: bool = False,
    ) -> None:
        super().__init__(late=origin is None)
        self.array = array
        self.dtype = dtype
        self.device = device
        self.sizes = sizes
        self.strides = strides
        self.memory = memory or Memory(self)
        self.offset = offset
        self.requires_grad = requires_grad
        self.plain = plain
        self.origin = origin


class Modes(NamedTuple):
    """The modes that a segment may switch. `autocast` has (device type, enabled, dtype) rows."""

    grad: bool
    autocast: tuple[tuple[str, bool, torch.dtype], ...]
    autocast_cache: bool


class Tracked(NamedTuple):
    """A call that autograd records, as its declaration took it, and its lowering without that."""

    operation: Any
    args: tuple[Operand, ...]
    keywords: Mapping[str, Operand]
    lowering: Any


@dataclass(eq=False, slots=True)
class Call:
    """A call of one of torch's native functions; a method has its tensor as first argument.

    `results` has the returned tensor, or the items of the returned sequence if `unpacks`. A result
    that is one of the arguments (in-place calls, a needless `contiguous`) is that very node.
    `writes` are the arguments whose elements change. A `fallible` call can raise on some values
    that pass the guards. `lowering` is for the compiler, from the operation's declaration.
    A call that autograd records has none, and is `tracked` if kernels could take its tensors.
    `grad_scopes` counts the `no_grad` blocks and their like that the segment has opened.
    One that `enqueues` only puts work on a GPU's stream. `explain` shows a plan's `remark`s.
    """

    function: Callable[..., Any]
    args: tuple[Operand, ...]
    keywords: Mapping[str, Operand]
    modes: Modes
    location: Location | None = None
    results: tuple[Tensor | None, ...] = ()
    unpacks: bool = False
    writes: tuple[Tensor, ...] = ()
    random: bool = False
    fallible: bool = True
    lowering: Any = field(default=None, repr=False)
    tracked: Tracked | None = field(default=None, repr=False)
    grad_scopes: int = 0
    enqueues: bool = False
    remark: object = field(default=None, repr=False)
