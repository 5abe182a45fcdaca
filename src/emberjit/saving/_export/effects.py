"""A segment's effects: objects are really built and changed, and changes to state are written."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from types import GetSetDescriptorType
from typing import Any

import torch

from emberjit.bytecode import primitives
from emberjit.interpreter import stubs
from emberjit.ir import torch_private
from emberjit.ir.nodes import Node, Operand, Step
from emberjit.ir.sizes import Expression
from emberjit.recorder import escapes
from emberjit.recorder.natives import caches, library
from emberjit.saving._export.code import quoted
from emberjit.saving._export.evaluation import Evaluation
from emberjit.saving._export.journal import Contents, Entry, Journal, cell_changed_by
from emberjit.saving._export.natives import NativeCall, operation_of, plainly
from emberjit.saving._export.refusals import Refusal, name_of_callable
from emberjit.saving._export.state import UNSET, is_plain
from emberjit.saving._export.values import Bound, Range, Runtime, Shape, has_runtime

_SKIPPED = (
    *(caches.count_hit, library.made, torch_private.close_range),
    *(torch.autocast_increment_nesting, torch.autocast_decrement_nesting),
)
_FUNCTION_MODES = (
    *(torch_private.push_function_mode, torch_private.pop_function_mode),
    torch_private.set_override_level,
)
_COUNTING = frozenset(("add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "index", "pow"))


class Effects:
    """A segment of a loop that is being `closed` passes on its counters and lists as run-time
    values, so that the next trip looks like this one."""

    def __init__(self, at: Evaluation, *, closed: bool) -> None:
        self.at, self.heap, self.code, self.closed = at, at.heap, at.code, closed
        self._new: set[int] = set()

    def value(self, operand: Operand) -> Any:
        if type(operand) in (tuple, list):
            return type(operand)(map(self.value, operand))
        value = self.at.value(operand)
        if self.closed and type(value) in (int, float) and _is_computed(operand):
            value = self.code.pure("pos", value, kind=type(value).__name__)
            value.counter, value.label = True, ""
        return value

    def perform(self, step: Step) -> None:
        if type(getattr(step.function, "__self__", None)) is Journal:
            return
        keywords = {name: self.value(one) for name, one in step.keywords.items()}
        args = self.value(step.args)
        if step.function is stubs.bind:
            self.at.values[step] = plainly(args[0], args[1:], keywords)
            return
        call = plainly(step.function, args, keywords)
        if any(call.function is one for one in _FUNCTION_MODES):
            raise Refusal("leaves a mode or a `torch.device` block open across a cut")
        if not any(call.function is one for one in _SKIPPED) and not self.change(call, step.args):
            self.at.values[step] = self._build(call)

    def change(self, call: NativeCall, operands: Sequence[Operand] = ()) -> bool:
        """False if the call is no change to an object."""
        function, args, _ = call
        if not args:
            return False
        if function is contextvars.ContextVar.reset:
            self.heap.reset_variable(*args)
            return True
        target = args[0]
        if type(target) is Runtime:
            return self._change_runtime(call)
        cell = cell_changed_by(function, args)
        if cell is None:
            return False
        if self._grows(call):
            self.at.lifter.release(target)
        if (items := self.at.lifter.runtime_list(target)) is not None:
            return self._change_runtime(call._replace(args=(items, *args[1:])))
        if isinstance(cell, Entry) and type(cell.key) is Runtime:
            if type(self.code.settled(cell.key)) is Runtime and not self.at.pin(operands[1:2]):
                raise _keyed_at_run_time()
            cell.key = self.code.settled(cell.key)
            args = target, cell.key, *args[2:]
        if (name := self.heap.names.variables.get(cell.address)) is not None:
            value = UNSET if function.__name__.startswith("__del") else args[-1]
            self.code.write(name, self.at.lifter.release(value))
            return True
        if function.__name__ == "__delitem__" and self.heap.variable_at(*args) is not None:
            self.code.write(self.heap.names.variables[id(target), args[1]], UNSET)  # type: ignore[arg-type]
            return True
        if id(target) not in self._new:
            self.heap.journal.note(cell)
        _really(function, args, {})
        if isinstance(cell, Contents) and isinstance(target, dict | set):
            _refuse_runtime_keys(target)
        return True

    def _grows(self, call: NativeCall) -> bool:
        target = call.args[0]
        is_old = type(target) is list and self.heap.is_made(target) and id(target) not in self._new
        is_added = call.function in (list.append, list.extend)
        return self.closed and is_old and is_added and is_plain(call.args)

    def _change_runtime(self, call: NativeCall) -> bool:
        function, (target, *rest), _ = call
        name = getattr(function, "__name__", "")
        if name == "__set__" and function.__self__.__name__ == "__dict__":
            target.attributes = rest[0]
        elif function is list.extend:
            for item in rest[0]:
                self._change_runtime(NativeCall(list.append, (target, item), {}))
        elif (operation := operation_of(function)) in ("append", "setitem", "delitem"):
            operands = target, *map(self.at.lifter.release, rest)
            self.code.call(operation, operands, final=True)
        elif name in ("__set__", "__delete__") or hasattr(function, "__objclass__"):
            how = name_of_callable(getattr(function, "__self__", function))
            raise Refusal(f"changes {quoted(target)} by {how}, which a saved program cannot do")
        else:
            return False
        return True

    def _build(self, call: NativeCall) -> Any:
        function, args, keywords = call
        if function is library.token_for:
            return self.heap.set_variable(*args)
        if function is escapes.bound and type(args[1]) is Runtime:
            return Bound(*args)
        if function is range and has_runtime(args):
            return Range(*args)
        if args and args[0] is torch.Size and has_runtime(args[1:]):
            return Shape(args[1])
        result = self.heap.made(_really(function, args, keywords))
        if function is primitives.build_dict:
            _refuse_runtime_keys(result)
        namespace = primitives.lookup(type(result), "__dict__")
        if type(namespace) is GetSetDescriptorType:  # a later segment may be the first to use it
            self.heap.made(namespace.__get__(result))
        self._new.add(id(result))
        return result


def _is_computed(operand: Operand) -> bool:
    if isinstance(operand, Node):
        return type(operand) is Step and operation_of(operand.function) in _COUNTING
    return type(operand) is Expression


def _really(function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    try:
        return function(*args, **keywords)
    except Refusal:
        raise
    except Exception as error:
        reason = f"passes run-time values to {name_of_callable(function)} at a cut"
        raise Refusal(reason) from error


def _refuse_runtime_keys(container: Any) -> None:
    if any(map(has_runtime, Contents(container).get()[:: 1 + isinstance(container, dict)])):
        raise _keyed_at_run_time()


def _keyed_at_run_time() -> Refusal:
    return Refusal("keeps a dict or a set whose keys are known only at run time")
