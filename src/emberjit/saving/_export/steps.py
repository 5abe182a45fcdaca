"""A segment's guards and host steps: made now if their operands are known, and else written."""

from __future__ import annotations

import contextvars
import itertools
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from emberjit.ir import predicates, torch_private
from emberjit.ir.nodes import Guard, Operand, Step
from emberjit.ops import observed
from emberjit.recorder import fields
from emberjit.recorder.arrays import arguments, inputs
from emberjit.recorder.arrays.operations import stored_as
from emberjit.recorder.tensors import modes, transactions
from emberjit.recorder.tensors.state import TensorCheck
from emberjit.saving._export import layouts
from emberjit.saving._export.code import Misfit, quoted, shown
from emberjit.saving._export.evaluation import Evaluation
from emberjit.saving._export.journal import Cell, cell_read_by
from emberjit.saving._export.natives import operation_of, plainly
from emberjit.saving._export.refusals import Refusal, name_of_callable
from emberjit.saving._export.reliance import Needs
from emberjit.saving._export.state import UNSET, is_state
from emberjit.saving._export.texts import write_text
from emberjit.saving._export.values import IGNORED, Bound, Fields, Runtime, has_runtime, type_of
from emberjit.saving._programs.validation import is_constant

_TENSOR = torch_private.TENSOR_METHODS
# What only the process that recorded has, or only kernels need.
_IGNORED = (
    *(modes.autocast_nesting, torch.is_inference_mode_enabled),
    *(transactions.are_disjoint, observed.distance_between),
)
# These look no deeper than a container's own items, so it may hold run-time values.
_SHALLOW = frozenset(("getitem", "len", "tuple", "keys", "truth", "not", "is", "is_not"))
_KINDS = {"len": "int", "index": "int", "tuple": "tuple", "keys": "tuple", "contains": "bool"}
_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_COMPARED = {"gt": "over", "lt": "under", "ge": "at least", "le": "at most", "ne": "other than"}


class Steps:
    """`branches` gets each decision that data, state or a number among the arguments made: its
    place, and its outcome. That is a bool, or the condition in words."""

    def __init__(self, at: Evaluation, needs: Needs, guards: Sequence[Step]) -> None:
        self.at, self.needs, self.code, self.heap = at, needs, at.code, at.heap
        self.branches: list[tuple[Any, bool | str]] = []
        self.reads_training = False
        # What each input tensor must be like. It is required early, for clearer messages.
        self._tensors: dict[Hashable, dict[str, Any]] = {
            origin: expected
            for guard in guards
            if type(guard.function) is TensorCheck
            for origin, expected in zip(guard.args, guard.function.expected)
        }

    def perform(self, step: Step) -> None:
        at = self.at
        if self.needs.spares(step):
            return
        function, operands, _ = plainly(step.function, step.args, {})
        if type(function) is TensorCheck:
            for origin, expected in zip(operands, function.expected):
                if at.value(origin) is not IGNORED:
                    layouts.require_tensor(at, self.needs, origin, expected)
        elif function is observed.has_layout:
            layouts.require_layout(at, self.needs, at.value(operands[0]), *operands[1:])
        elif _is_among(function, _IGNORED) or at.is_ignored((*operands, *step.keywords.values())):
            at.values[step] = IGNORED
        else:
            result = at.values[step] = self._result(step, function, operands)
            if type(step) is Guard:
                self._require(step, result)

    def _require(self, guard: Step, test: Any) -> None:
        test = self.code.settled(test)
        if type(test) is Runtime:
            self.code.require(test, f"`{test.label}`" if test.label else "what was recorded")
            if _decides(test) and operation_of(guard.function) not in ("is", "is_not"):
                self.branches.append((guard.location, test.label))
        elif not test:
            raise Misfit

    def _result(self, step: Step, function: Any, operands: tuple[Operand, ...]) -> Any:
        at, name = self.at, operation_of(function)
        args = at.value(operands, settled=True)
        keywords = {key: at.value(one, settled=True) for key, one in step.keywords.items()}
        if function in (predicates.are_distinct, predicates.are_apart):
            return self._apart(function, args)
        if function is predicates.has_type:
            return self._has_type(operands[0], *args)
        if name in ("is", "is_not"):
            return self._identity(step, name, *args)
        if args and (items := at.lifter.runtime_list(args[0])) is not None:
            args = items, *args[1:]
        if function is getattr and type(args[0]) is Bound:
            method = args[0]
            return method.instance if args[1] == "__self__" else getattr(method.descriptor, args[1])
        if args and type(args[0]) is Fields:
            return self._field(function, name, *args)
        if args and type(args[0]) is Runtime:
            found = self._about_runtime(step, function, args)
            if found is not NotImplemented:
                return found
        is_runtime = (
            any(type(arg) is Runtime for arg in args)
            or bool(at.runtime_nodes((*operands, *step.keywords.values())))
            or (name is not None and name not in _SHALLOW and has_runtime(args))
            or (any(map(is_state, args)) and (step.late or function is _TENSOR.item))
        )
        if not is_runtime:
            return self._known(step, function, args, keywords)
        try:
            return self._written(step, function, name, args, keywords)
        except Refusal:
            if not at.pin((*operands, *step.keywords.values())):
                raise
        return self._result(step, function, operands)

    def _known(self, step: Step, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        heap, names = self.heap, self.heap.names
        if function is contextvars.ContextVar.get and args[0] in heap.context:
            return heap.context[args[0]]
        cell = cell_read_by(function, args) if args else None
        if cell is not None and cell.address in names.variables:
            if (variable := names.variables[cell.address]) is not None:
                return self._variable(step, function, variable)
            self._refuse_stale(cell)
        elif cell is None and args and id(args[0]) in names.unsteady:
            shown_as = names.path_of(args[0]) or "a dict"
            raise Refusal(f"adds entries to `{shown_as}`, and also goes over all of them")
        try:
            result = function(*args, **keywords)
        except Exception:
            raise Misfit from None
        if type(step) is not Guard and args and type(result) is not Runtime:
            key = getattr(cell.key, "__name__", cell.key) if cell else (*args, None)[1]
            self.reads_training |= result is True and key == "training"
            if type(result) is set and cell is None and function is not operator.getitem:
                heap.made(result)
            elif not heap.is_made(result):
                names.reached(result, args[0], key)
        return result

    def _refuse_stale(self, cell: Cell) -> None:
        if not self.heap.was_written(cell.address):
            raise Refusal(
                f"reads `{self.heap.names.label(cell)}`, in which each call leaves an object that"
                " cannot be saved as state"
            )

    def _variable(self, step: Step, function: Any, name: str) -> Any:
        code, question = self.code, getattr(function, "__name__", "").strip("_")
        value = code.read(name, changes=True)
        code.readers[value] = step
        can_lack = self.heap.names.may_be_unset(name)
        if question in ("lacks", "is_empty"):
            return can_lack and code.pure("is", value, UNSET, kind="bool")
        exists = not can_lack or code.pure("is_not", value, UNSET, kind="bool")
        if question == "contains":
            return exists
        if exists is not True:
            code.require(exists, f"`{name}` to exist")
        return value

    def _has_type(self, origin: Operand, value: Any, cls: type) -> bool:
        if type(value) is not Runtime:
            return type_of(value) is cls
        self.at.require_type(value, cls)
        if value.kind == "tensor" and origin in self._tensors:
            layouts.require_tensor(self.at, self.needs, origin, self._tensors[origin])
        return True

    def _identity(self, step: Step, name: str, left: Any, right: Any) -> Any:
        if type(left) is not Runtime:
            left, right = right, left
        if type(left) is not Runtime or left is right:
            return (left is right) is (name == "is")
        is_wanted = type(step) is Guard and name == "is"
        if not (type(right) is Runtime or is_constant(right) or is_state(right)):
            if is_wanted and left.argument:
                raise Refusal(
                    f"takes one particular {type(right).__qualname__} as {quoted(left)}, which a"
                    " saved program cannot be given"
                )
            return name != "is"
        if right is None and left.kind is not None:
            return name != "is"
        if is_wanted and is_constant(right):
            if type(right) is bool and left.data:
                self.branches.append((step.location, right))
            subject = quoted(left) if left.label or not left.data else "this line's condition"
            test = "same" if type(right) in (int, float, str) else "is"
            self.code.require_equal(left, right, f"{subject} to be {shown(right)}", test)
            return True
        return self.code.pure(name, left, self.at.lifter.operand(right), kind="bool")

    def _apart(self, function: Any, args: Any) -> bool:
        written, others = args if function is predicates.are_apart else (args, ())
        known = [[one for one in part if type(one) is not Runtime] for part in (written, others)]
        if len(known[0]) + len(known[1]) < len(written) + len(others):
            pairs = (*itertools.combinations(written, 2), *itertools.product(written, others))
            for left, right in pairs:
                if type(left) is Runtime and type(right) is Runtime:
                    expected = f"{quoted(left)} and {quoted(right)} to be two objects"
                    self.code.require(self.code.pure("is_not", left, right), expected)
        return predicates.are_apart(*map(tuple, known))

    def _field(self, function: Any, name: str | None, held: Fields, *keys: Any) -> Any:
        if function is predicates.lacks:
            return True  # a record's methods are its class's
        if name == "getitem" and type(keys[0]) is str:
            self.code.keep(field := self.code.pure("field", held.record, keys[0]))
            return field
        raise Refusal(f"goes over all the attributes of {quoted(held.record)}")

    def _about_runtime(self, step: Step, function: Any, args: Any) -> Any:
        """The steps that are not stored as they are. NotImplemented for the others."""
        at, value = self.at, args[0]
        descriptor: Any = getattr(function, "__self__", None)
        if function is getattr:
            return self._attribute(value, args[1])
        if type(descriptor) in fields.DESCRIPTORS:
            return self._attribute(value, descriptor.__name__)
        if type(descriptor) in _METHODS:
            return Bound(descriptor, value)
        if function is _TENSOR.size:
            return at.size(value, args[1]) if self.needs.late_sizes else IGNORED
        if function is _TENSOR.stride and not self.needs.strides:
            return IGNORED
        if function is observed.has_kind or function is inputs.has_kind:
            rank, dtype = args[1:3] if function is observed.has_kind else args[2:0:-1]
            if function is inputs.has_kind:
                at.require_dtype(value, dtype)
            at.require_rank(value, rank)
            return True
        if function is inputs.is_ordinary:
            return IGNORED
        if function is arguments.itself:
            return value
        if function is stored_as:
            return self.code.pure(f"numpy.{args[1].name}", value)
        if getattr(function, "__objclass__", None) is np.generic and function.__name__ == "item":
            return self.code.pure(type(step.hint).__name__, value)
        return NotImplemented

    def _attribute(self, value: Runtime, name: str) -> Any:
        if name == "__dict__":
            return self.heap.made(value.attributes) if value.kind == "tensor" else Fields(value)
        if value.kind in ("tensor", "array"):
            if name == "shape":
                return self.at.attribute(value, name)
            if name == "strides" and not self.needs.strides:
                return IGNORED
        elif value.kind == "object" and value.argument:
            return self._field(operator.getitem, "getitem", Fields(value), name)
        raise Refusal(f"reads `{name}` of {quoted(value)}, which a saved program cannot do")

    def _written(
        self, step: Step, function: Any, name: str | None, args: Any, keywords: dict[str, Any]
    ) -> Any:
        code, lift = self.code, self.at.lifter.operand
        if function is predicates.lacks:
            return code.pure("not", self._written(step, None, "contains", args, {}), kind="bool")
        if name is None and (text := write_text(code, function, args, keywords)) is not None:
            return text
        if name is None:
            raise Refusal(f"gives run-time values to {name_of_callable(function)}")
        operands = list(map(lift, args))
        if type(step) is Guard and self._compared(name, *operands):
            self._note_comparison(step, name, operands)
            return True
        if keywords or (step.late and any(map(_is_data, operands))):
            result = code.call(name, operands, {key: lift(one) for key, one in keywords.items()})
            result.data = True
            return result
        result = code.pure(name, *operands, kind=_kind_of(name, operands))
        result.data |= function is _TENSOR.item
        if step.required and type(step) is not Guard:
            code.keep(result)
        return result

    def _note_comparison(self, guard: Step, name: str, operands: Sequence[Any]) -> None:
        deciding = [one for one in operands if type(one) is Runtime and _decides(one)]
        if (
            deciding
            and name in ("eq", "same")
            and any(type(one) is not Runtime for one in operands)
        ):
            self.code.pinned.append((deciding[0], guard.location))
        elif deciding:
            self.branches.append((guard.location, self.code.pure(name, *operands).label or name))

    def _compared(self, name: str, left: Any = None, right: Any = None, *_: Any) -> bool:
        """Require a comparison of numbers or of shapes, in words. False if this is none."""
        if name in ("eq", "same") and _is_atom(left) and _is_atom(right):
            self.code.require_equal(left, right, test=name)
        elif name == "eq" and type(right) is tuple and getattr(left, "is_shape", False):
            self.code.require_equal(self.code.pure("len", left, kind="int"), len(right))
            for axis, size in enumerate(right):
                self.code.require_equal(self.code.pure("getitem", left, axis, kind="int"), size)
        elif name in _COMPARED and type(left) is Runtime and _is_atom(left):
            expected = f"{quoted(left)} to be {_COMPARED[name]} {shown(right)}"
            self.code.require(self.code.pure(name, left, right), expected)
        else:
            return False
        return True


def _is_among(function: object, functions: Sequence[Callable[..., Any]]) -> bool:
    return any(function is one for one in functions)


def _decides(value: Runtime) -> bool:
    return (value.data or value.argument) and not value.measure


def _is_data(operand: object) -> bool:
    """Whether a step on it may give another result later, once it has been written."""
    return type(operand) is Runtime and operand.kind in ("tensor", "array")


def _is_atom(operand: Any) -> bool:
    if type(operand) is Runtime:
        return operand.kind in ("int", "float", "str", "bool")
    return type(operand) in (int, float, str, bool)


def _kind_of(name: str, operands: Sequence[Any]) -> str | None:
    first = operands[0] if operands else None
    is_of_shape = type(first) is Runtime and first.is_shape
    if name == "getitem" and is_of_shape and type(operands[1]) is int:
        return "int"
    return _KINDS.get(name)
