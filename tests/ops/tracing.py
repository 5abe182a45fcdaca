"""Trace a function of tensors into steps and calls, as the recorder would, for tests.

    traced = trace(lambda x, y: (x + y).sum(1), torch.ones(3, 4), torch.ones(4), symbolic=True)
    traced.graph        # list[Step | Call]
    traced.inputs       # a Tensor node, an Expression or a Node for each argument
    traced.outputs      # the returned structure, with nodes for its tensors
    traced.bind(x, y)   # the value of every input node and symbol, for other arguments

Python code is not interpreted: a size that the function reads from a tensor is a constant. With
`symbolic`, sizes of 2 and more are symbols (equal ones share a symbol), as are the strides that
do not follow from them. Arguments wrapped in `Varying` are run-time numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from emberjit import ops
from emberjit.ir.assumptions import Assumptions, Condition
from emberjit.ir.nodes import Constant, Node, Slot, Step
from emberjit.ir.sizes import Expression, Symbol
from emberjit.ir.sizes import symbolic as new_symbol
from emberjit.ir.tensors import Call, Modes, Tensor


class Cut(Exception):
    """The function made a call that a segment cannot hold."""


class Varying(NamedTuple):
    """A number that is a run-time value wherever that very object is passed to torch."""

    value: int | float


def evaluate_operand(operand: Any, values: dict[Node, Any]) -> Any:
    """An operand's value, given those of its nodes."""
    kind = type(operand)
    if kind is Constant:
        return operand.hint
    if isinstance(operand, Node):
        return values[operand]
    if kind is tuple or kind is list:
        return kind(evaluate_operand(item, values) for item in operand)
    if kind is slice:
        return slice(*evaluate_operand((operand.start, operand.stop, operand.step), values))
    if kind is not Expression:
        return operand
    total = 0
    for atoms, product in operand.terms:
        for atom in atoms:
            if isinstance(atom, Symbol):
                product *= values[atom.node]
            else:
                top, bottom = evaluate_operand((atom.top, atom.bottom), values)
                product *= top // bottom
        total += product
    return total


def holds(condition: Condition, values: dict[Node, Any]) -> bool:
    outcome = condition.function(*evaluate_operand(condition.args, values))
    return bool(outcome) == condition.outcome


@dataclass
class Trace:
    """`captured` has the real tensors that the function used without being passed them.

    `symbols` are the steps that read the inputs' sizes and strides; they precede the graph.
    `conditions` has what each call assumed.
    """

    graph: list[Step | Call] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)
    outputs: Any = None
    result: Any = None
    captured: dict[Tensor, torch.Tensor] = field(default_factory=dict)
    symbols: list[Step] = field(default_factory=list)
    assumptions: Assumptions = field(default_factory=Assumptions)
    conditions: dict[Call, list[Condition]] = field(default_factory=dict)

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.graph if isinstance(step, Call)]

    def bind(self, *args: Any) -> dict[Node, Any] | None:
        """The values of the inputs and their symbols, or None if the tensors do not fit them."""
        values: dict[Node, Any] = dict(self.captured)
        for node, arg in zip(self.inputs, args, strict=True):
            if isinstance(node, Expression):
                node = next(node.symbols()).node
            if isinstance(node, Node):
                values[node] = arg.value if isinstance(arg, Varying) else arg
        for step in self.symbols:
            values[step] = step.function(*evaluate_operand(step.args, values))
            if step.function is torch.Tensor.size and values[step] < 2:
                return None
        tensors = [node for node in self.inputs if isinstance(node, Tensor)]
        return values if all(describes(node, values[node], values) for node in tensors) else None


def describes(node: Tensor, real: torch.Tensor, values: dict[Node, Any]) -> bool:
    """Whether a node has the dtype, the sizes and the meaningful strides of a real tensor."""
    sizes, strides = evaluate_operand((node.sizes, node.strides), values)
    if node.dtype != real.dtype or sizes != real.shape:
        return False
    return 0 in sizes or all(n == 1 or a == b for n, a, b in zip(sizes, strides, real.stride()))


def current_modes() -> Modes:
    row = "cpu", torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    return Modes(torch.is_grad_enabled(), (row,), torch.is_autocast_cache_enabled())


class _Tracer(TorchFunctionMode):
    def __init__(self, symbolic: bool) -> None:
        super().__init__()
        self.symbolic = symbolic
        self.trace = Trace()
        self.nodes: dict[int, Any] = {}
        self.alive: list[Any] = []
        self.sizes: dict[int, Expression] = {}

    def add_input(self, value: Any, symbolic: bool) -> Any:
        if id(value) in self.nodes:
            return self.nodes[id(value)]
        slot = Slot(len(self.nodes), f"input{len(self.nodes)}")
        if isinstance(value, Varying):
            value = slot.hint = value.value
            node = new_symbol(slot, value) if type(value) is int else slot
        elif isinstance(value, torch.Tensor):
            plain = value.is_cpu and not (value.is_conj() or value.is_neg())
            options = {"requires_grad": value.requires_grad, "plain": plain, "origin": slot}
            node = Tensor(value.dtype, value.device, tuple(value.shape), value.stride(), **options)
            if symbolic:
                self.make_symbolic(node, value)
        else:
            return value
        self.remember(value, node)
        return node

    def make_symbolic(self, node: Tensor, real: torch.Tensor) -> None:
        def symbol(function: Any, axis: int, low: int) -> Expression:
            step = Step(function, (node, axis), hint=function(real, axis))
            self.trace.symbols.append(step)
            return new_symbol(step, step.hint, low)

        for axis, size in enumerate(real.shape):
            if size >= 2 and size not in self.sizes:
                self.sizes[size] = symbol(torch.Tensor.size, axis, 2)
        node.sizes = tuple(self.sizes.get(size, size) for size in real.shape)
        strides, known = list(real.stride()), {0: 0, 1: 1}
        for axis in sorted(range(real.dim()), key=real.stride):
            stride = real.stride(axis)
            if real.size(axis) > 1 and stride not in known:
                known[stride] = symbol(torch.Tensor.stride, axis, 0)
            strides[axis] = known.get(stride, stride)
            if real.size(axis) > 1:
                known.setdefault(stride * real.size(axis), strides[axis] * node.sizes[axis])
        node.strides = tuple(strides)

    def remember(self, value: Any, node: Any) -> None:
        self.nodes[id(value)] = node
        self.alive.append(value)

    def operand(self, value: Any) -> Any:
        if id(value) in self.nodes:
            return self.nodes[id(value)]
        if isinstance(value, torch.Tensor):
            node = self.add_input(value, symbolic=False)
            self.trace.captured[node] = value
            return node
        if isinstance(value, tuple | list):
            items = [self.operand(item) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, slice):
            return slice(*self.operand((value.start, value.stop, value.step)))
        return value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None):
        keywords = kwargs or {}
        if isinstance(function, FunctionType) and function.__name__ in ("pow", "pow_", "unflatten"):
            # A mode is told of these methods' Python wrappers even when the native one is called.
            function = getattr(torch._C.TensorBase, function.__name__)
        effects = ops.behaviour(function, args, keywords)
        if effects is None:
            result = function(*args, **keywords)
            items = result if isinstance(result, tuple | list) else [result]
            if any(isinstance(item, torch.Tensor) for item in items):
                raise Cut(function)
            return result
        call = Call(
            function,
            self.operand(tuple(args)),
            {name: self.operand(value) for name, value in keywords.items()},
            current_modes(),
            writes=self.operand(effects.writes),
            random=effects.random,
        )
        result = function(*args, **keywords)
        conditions = self.trace.assumptions.conditions
        start = len(conditions)
        steps = ops.describe(call, args, keywords, result, self.trace.assumptions)
        if steps is None:
            raise Cut(function)
        self.trace.graph += [call, *steps]
        self.trace.conditions[call] = conditions[start:]
        for node, real in zip(call.results, result if call.unpacks else [result]):
            if node is not None:
                self.remember(real, node)
        return result


@contextmanager
def _wrappers_inlined() -> Iterator[None]:
    """Torch's Python functions find no override, so a mode sees the native calls that they make."""
    with ExitStack() as stack:
        for module in (torch.nn.functional, torch.functional, torch._tensor):
            tests = [name for name in vars(module) if name.startswith("has_torch_function")]
            stack.enter_context(mock.patch.multiple(module, **dict.fromkeys(tests, _never)))
        yield


def _never(*args: Any) -> bool:
    return False


def trace(function: Callable[..., Any], *args: Any, symbolic: bool = False) -> Trace:
    """Run the function once on the arguments; raises `Cut` if it is not one straight graph."""
    tracer = _Tracer(symbolic)
    tracer.trace.inputs = [tracer.add_input(arg, symbolic) for arg in args]
    with _wrappers_inlined(), tracer:
        result = function(*(arg.value if isinstance(arg, Varying) else arg for arg in args))
    tracer.trace.result = result
    tracer.trace.outputs = tracer.operand(result)
    return tracer.trace
