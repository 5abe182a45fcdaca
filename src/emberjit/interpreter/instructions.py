"""What each instruction does.

An instruction changes its frame only once nothing can interrupt it, so a machine may abandon one
by raising, and run it again later.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from emberjit.bytecode import Fixed
from emberjit.interpreter import frames, machine
from emberjit.interpreter.frames import EMPTY, Status
from emberjit.interpreter.machine import Raised

Machine: TypeAlias = machine.Machine[Any]
Frame: TypeAlias = frames.Frame[Any]
F = TypeVar("F", bound=Callable[..., None])

INSTRUCTIONS: dict[str, Callable[..., None]] = {}


def instruction(name: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        INSTRUCTIONS[name] = function
        return function

    return register


@instruction("CONSTANT")
def push_constant(machine: Machine, frame: Frame, value: object) -> None:
    frame.stack.append(machine.constant(value))


@instruction("EMPTY")
def push_empty(machine: Machine, frame: Frame) -> None:
    frame.stack.append(EMPTY)


@instruction("GLOBALS")
def push_globals(machine: Machine, frame: Frame) -> None:
    frame.stack.append(machine.constant(frame.globals))


def _unbound(machine: Machine, frame: Frame, index: int) -> Raised:
    program = frame.program
    name, reason = program.variables[index], "where it is not associated with a value"
    if index < len(program.variables) - program.free:
        return machine.failure(UnboundLocalError, f"cannot access local variable '{name}' {reason}")
    message = f"cannot access free variable '{name}' {reason} in enclosing scope"
    return machine.failure(NameError, message, name=name)


@instruction("LOAD")
def load(machine: Machine, frame: Frame, index: int) -> None:
    value = frame.variables[index]
    if value is EMPTY:
        raise _unbound(machine, frame, index)
    frame.stack.append(value)


@instruction("STORE")
def store(machine: Machine, frame: Frame, index: int) -> None:
    frame.variables[index] = frame.stack.pop()


@instruction("DELETE")
def delete(machine: Machine, frame: Frame, index: int) -> None:
    if frame.variables[index] is EMPTY:
        raise _unbound(machine, frame, index)
    frame.variables[index] = EMPTY


@instruction("TAKE")
def take(machine: Machine, frame: Frame, index: int) -> None:
    frame.stack.append(frame.variables[index])
    frame.variables[index] = EMPTY


@instruction("MAKE_CELL")
def make_cell(machine: Machine, frame: Frame, index: int) -> None:
    frame.variables[index] = machine.new_cell(frame.variables[index])


@instruction("LOAD_CELL")
def load_cell(machine: Machine, frame: Frame, index: int) -> None:
    value = machine.read_cell(frame.variables[index])
    if value is EMPTY:
        raise _unbound(machine, frame, index)
    frame.stack.append(value)


@instruction("STORE_CELL")
def store_cell(machine: Machine, frame: Frame, index: int) -> None:
    machine.write_cell(frame.variables[index], frame.stack[-1])
    frame.stack.pop()


@instruction("DELETE_CELL")
def delete_cell(machine: Machine, frame: Frame, index: int) -> None:
    if machine.read_cell(frame.variables[index]) is EMPTY:
        raise _unbound(machine, frame, index)
    machine.write_cell(frame.variables[index], EMPTY)


@instruction("LOAD_GLOBAL")
def load_global(machine: Machine, frame: Frame, name: str) -> None:
    value = machine.load_global(frame, name)
    if value is EMPTY:
        raise machine.failure(NameError, f"name '{name}' is not defined", name=name)
    if machine.is_lazy_import(value):
        # CPython imports the module and rebinds the name when it looks the name up itself.
        operands = [machine.constant(name), machine.constant(frame.globals)]
        _call(machine, frame, 0, machine.apply, eval, operands)
    else:
        frame.stack.append(value)


@instruction("POP")
def pop(machine: Machine, frame: Frame) -> None:
    frame.stack.pop()


@instruction("COPY")
def copy(machine: Machine, frame: Frame, depth: int) -> None:
    frame.stack.append(frame.stack[-depth])


@instruction("CALLEE")
def copy_callee(machine: Machine, frame: Frame, depth: int) -> None:
    stack = frame.stack
    stack.append(stack[-depth] if stack[-depth - 1] is EMPTY else stack[-depth - 1])


@instruction("SWAP")
def swap(machine: Machine, frame: Frame, depth: int) -> None:
    stack = frame.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


@instruction("SPREAD")
def spread(machine: Machine, frame: Frame, count: int) -> None:
    frame.stack[-1:] = reversed(machine.items(frame.stack[-1]))


@instruction("JUMP")
def jump(machine: Machine, frame: Frame, target: int) -> None:
    machine.jump(frame, target)


@instruction("BRANCH")
def branch(machine: Machine, frame: Frame, target: int, when: bool) -> None:
    taken = machine.truth(frame.stack[-1]) is when
    frame.stack.pop()
    if taken:
        machine.jump(frame, target)


@instruction("BRANCH_IS")
def branch_is(machine: Machine, frame: Frame, target: int, when: bool, constant: object) -> None:
    taken = machine.is_object(frame.stack[-1], constant) is when
    frame.stack.pop()
    if taken:
        machine.jump(frame, target)


def _call(machine: Machine, frame: Frame, drop: int, call: Callable[..., Any], *args: Any) -> None:
    """A call that throws into a generator has consumed its operands, although it raises."""
    stack = frame.stack
    try:
        result = call(*args)
    except Raised:
        if drop:
            del stack[-drop:]
        raise
    if drop:
        del stack[-drop:]
    if result is not EMPTY:
        stack.append(result)


@instruction("APPLY")
def apply(
    machine: Machine, frame: Frame, function: Any, operands: tuple[int | Fixed, ...], drop: int
) -> None:
    stack = frame.stack
    args = [stack[-at] if isinstance(at, int) else machine.constant(at.value) for at in operands]
    _call(machine, frame, drop, machine.apply, function, args)


@instruction("CALL")
def call(machine: Machine, frame: Frame, count: int, names: tuple[str, ...]) -> None:
    function, *args = [value for value in frame.stack[-count - 2 :] if value is not EMPTY]
    keywords = {}
    if names:
        keywords = dict(zip(names, args[-len(names) :]))
        del args[-len(names) :]
    _call(machine, frame, count + 2, machine.call, function, args, keywords)


@instruction("CALL_UNPACKED")
def call_unpacked(machine: Machine, frame: Frame) -> None:
    operands = [value for value in frame.stack[-4:] if value is not EMPTY]
    _call(machine, frame, 4, machine.call_unpacked, *operands)


@instruction("RETURN")
def return_value(machine: Machine, frame: Frame) -> None:
    machine.leave(frame, frame.stack[-1])


@instruction("YIELD")
def yield_value(machine: Machine, frame: Frame) -> None:
    frame.status, frame.default = Status.SUSPENDED, EMPTY
    machine.frames.pop()
    machine.deliver(frame.stack.pop())


@instruction("RAISE")
def raise_exception(machine: Machine, frame: Frame) -> None:
    raise Raised(frame.stack.pop())


@instruction("RERAISE")
def reraise(machine: Machine, frame: Frame) -> None:
    raise Raised(frame.stack.pop(), again=True)


@instruction("HANDLED")
def push_current_exception(machine: Machine, frame: Frame) -> None:
    error = machine.handled()
    if error is EMPTY:
        raise machine.failure(RuntimeError, "No active exception to reraise")
    frame.stack.append(error)


@instruction("PUSH_HANDLED")
def push_handled(machine: Machine, frame: Frame) -> None:
    frame.stack.insert(-1, frame.handled)
    frame.handled = frame.stack[-1]


@instruction("POP_HANDLED")
def pop_handled(machine: Machine, frame: Frame) -> None:
    frame.handled = frame.stack.pop()


@instruction("SET_HANDLED")
def set_handled(machine: Machine, frame: Frame) -> None:
    frame.handled = frame.stack[-1]
