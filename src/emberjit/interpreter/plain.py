"""Finishes frames on real values, with every callee run natively.

It takes over when a recording is given up in mid-call, and it runs the generators that escape from
a segment after they have started.
"""

from __future__ import annotations

import inspect
import itertools
import operator
import sys
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

from emberjit.bytecode import Program
from emberjit.bytecode.primitives import LAZY_IMPORT, MISSING, reraise
from emberjit.bytecode.program import JUMPS
from emberjit.interpreter import hot_loops, stubs
from emberjit.interpreter.frames import EMPTY, Frame, Status
from emberjit.interpreter.instructions import INSTRUCTIONS
from emberjit.interpreter.machine import Machine, Raised

FRAME_READERS = (sys._getframe, eval, exec, dir, breakpoint)
_FRAME_READERS = frozenset(map(id, FRAME_READERS))

_OF_THE_FRAME = _FRAME_READERS | frozenset(map(id, (super, locals, vars)))
# After so many trips, a loop is worth compiling.
_TRIPS_BEFORE_COMPILING = 30
_METHODS = FunctionType, MethodType, BuiltinFunctionType

_INERT = {int, float, bool, type(MISSING), type(iter(range(0))), type(iter([0])), type(iter(()))}
_ARITHMETIC = frozenset({next, *(f for f in vars(operator).values() if type(f) is type(next))}) - {
    operator.contains
}


class _Escaped(Raised):
    """An exception out of native code, which has set its context."""


class PlainMachine(Machine[Any]):
    def __init__(self, frames: list[Frame[Any]]) -> None:
        super().__init__(frames)
        self._stubs: dict[tuple[Program, int, int], stubs.Stub] = {}
        self._trips: Counter[tuple[Program, int]] = Counter()

    def run(self, error: BaseException | None = None) -> Any:
        """Run to the end, starting with `error` if one is given."""
        if error is not None:
            self.unwind(error, again=False, linked=True)
            del error
        self._run_while(self.frames.__len__)
        if self.error is not EMPTY:
            reraise(vars(self).pop("error"))
        return self.result

    def leave_managers(self) -> None:
        """Go on to where an interrupt cannot leave a `with` half entered or half left."""
        self._run_while(self._is_amid_manager)

    def _is_amid_manager(self) -> bool:
        if not self.frames:
            return False
        frame = self.frames[-1]
        name, arguments, _, _ = frame.program.instructions[frame.position]
        if any(one.program.name in ("__enter__", "__exit__") for one in self.frames):
            return True
        if name == "CALL":
            callees = frame.stack[-arguments[0] - 2 :][:2]
            return any(type(one) in _METHODS and one.__name__ == "__exit__" for one in callees)
        is_back_edge = name in JUMPS and arguments[0] <= frame.position
        return name not in ("APPLY", "CALL_UNPACKED") and not is_back_edge

    def _run_while(self, condition: Callable[[], object]) -> None:
        frames = self.frames
        while condition():
            try:
                frame = frames[-1]
                name, arguments, _, _ = frame.program.instructions[frame.position]
                frame.position += 1
                INSTRUCTIONS[name](self, frame, *arguments)
                continue
            except Raised as raised:
                pending = raised.value, raised.again, isinstance(raised, _Escaped)
            except KeyboardInterrupt as interrupt:
                pending = interrupt, False, True
            self.unwind(pending[0], again=pending[1], linked=pending[2])
            del pending

    def jump(self, frame: Frame[Any], target: int) -> None:
        end, frame.position = frame.position, target
        if target < end:
            self._trips[frame.program, end] += 1
            if self._trips[frame.program, end] > _TRIPS_BEFORE_COMPILING:
                self.run_compiled(frame, end)

    def run_compiled(self, frame: Frame[Any], end: int) -> None:
        """The loop's own function stands for its frame."""
        loop = hot_loops.loop_at(frame, end, _OF_THE_FRAME)
        error = self._natively(loop, self._shown()[not frame.hidden :])
        if error is not None:
            try:
                raise _Escaped(stubs.below_stubs(error, 0))
            finally:
                del error

    def constant(self, value: object) -> Any:
        return value

    def call(self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        frame = self.frames[-1]
        if not args and not keywords:
            if function is super:
                args = self.super_arguments(frame)
            elif function is locals or function is vars:
                return self.variables(frame)
        shown = self._shown()
        variables = list(map(self.variables, shown)) if id(function) in _FRAME_READERS else None
        if not callable(function):
            return self._natively(partial(_call, function, args, keywords), shown)
        return self._natively(stubs.bind(function, *args, **keywords), shown, variables)

    def _shown(self) -> list[Frame[Any]]:
        return [frame for frame in reversed(self.frames) if not frame.hidden]

    def _natively(
        self,
        call: Callable[[], Any],
        shown: list[Frame[Any]],
        variables: list[dict[str, Any]] | None = None,
    ) -> Any:
        handled = self.handled(by_caller=False)
        try:
            frames = list(map(self._stub, shown))
            return stubs.through(frames, call, None if handled is EMPTY else handled, variables)()
        except BaseException as error:
            raise _Escaped(stubs.below_stubs(error, len(shown))) from None

    def apply(self, function: Any, args: Sequence[Any]) -> Any:
        """Arithmetic on numbers cannot see the stack, so it is made without stubs."""
        is_builtin = type(function) is BuiltinFunctionType and function in _ARITHMETIC
        if not (is_builtin and _INERT.issuperset(map(type, args))):
            return self.call(function, args, {})
        try:
            return function(*args)
        except Exception:
            pass
        return self.call(function, args, {})

    def call_unpacked(self, function: Any, args: Any, keywords: Any) -> Any:
        return self.call(function, args, keywords)

    def _stub(self, frame: Frame[Any]) -> stubs.Stub:
        key = frame.program, frame.position, id(frame.globals)
        if key not in self._stubs:
            self._stubs[key] = stubs.stub_for(frame)
        return self._stubs[key]

    def truth(self, value: Any) -> bool:
        return value is True

    def is_object(self, value: Any, constant: object) -> bool:
        return value is constant

    def is_lazy_import(self, value: Any) -> bool:
        return type(value) is LAZY_IMPORT

    def is_instance(self, value: Any, cls: type) -> bool:
        return issubclass(type(value), cls)

    def items(self, value: Any) -> Sequence[Any]:
        return tuple(value)

    def load_global(self, frame: Frame[Any], name: str) -> Any:
        for namespace in (frame.globals, frame.builtins):
            try:
                return namespace[name]
            except KeyError:
                pass
        return EMPTY

    def new_cell(self, content: Any) -> Any:
        return CellType() if content is EMPTY else CellType(content)

    def read_cell(self, cell: Any) -> Any:
        return hot_loops.content_of(cell)

    def write_cell(self, cell: Any, content: Any) -> None:
        if content is EMPTY:
            del cell.cell_contents
        else:
            cell.cell_contents = content

    def new_exception(self, cls: type[BaseException], *args: Any, **fields: Any) -> Any:
        error = cls(*args)
        for name, value in fields.items():
            setattr(error, name, value)
        return error

    def callers_exception(self) -> Any:
        error = sys.exception()
        while isinstance(error, Raised):
            error = error.__context__
        return EMPTY if error is None else error

    def link_context(self, error: Any, context: Any) -> None:
        link_context(error, context)

    def extend_traceback(self, error: Any, frame: Frame[Any]) -> None:
        entry = stubs.traceback_entry(self._stub(frame), error.__traceback__)
        BaseException.with_traceback(error, entry)


def _call(function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """For what `partial` refuses, so that the error is the call's own."""
    return function(*args, **keywords)


def link_context(error: BaseException, context: BaseException) -> None:
    """Set `__context__` as `raise` does, breaking the cycle that it would close."""
    if error is context:
        return
    link, seen = context, set()
    while link.__context__ is not None and id(link) not in seen:
        seen.add(id(link))
        if link.__context__ is error:
            object.__setattr__(link, "__context__", None)
            break
        link = link.__context__
    object.__setattr__(error, "__context__", context)


def real_generator(frame: Frame[Any]) -> Any:
    """A real generator or coroutine that goes on from where a frame stopped."""
    driver = _drive(frame)
    real: Any = _await(driver) if frame.program.flags & inspect.CO_COROUTINE else driver
    real.__name__, real.__qualname__ = frame.program.name, frame.program.qualname
    real.send(None)
    if frame.status is Status.FINISHED:
        real.close()
    return real


def _drive(frame: Frame[Any]) -> Generator[Any, Any, Any]:
    item = None
    for resumptions in itertools.count():
        sent = error = EMPTY
        try:
            sent = yield item
        except BaseException as thrown:
            if frame.status is Status.FINISHED:
                raise
            error = stubs.below_stubs(thrown, 0)
        machine, refused = PlainMachine([]), None
        try:
            machine.resume(frame, sent, error=error)
        except Raised as raised:
            refused = raised.value
        if resumptions > _TRIPS_BEFORE_COMPILING and refused is None and frame.handled is EMPTY:
            sent = item = None
            try:
                error = yield from hot_loops.loop_at(frame, None, _OF_THE_FRAME)()
            except GeneratorExit as closing:
                error = closing
            if error is not None:
                machine.unwind(stubs.below_stubs(error, 0), again=False, linked=True)
        if refused is not None:
            machine.unwind(refused, again=True)
        try:
            item = machine.run()
        except StopIteration as stop:
            return stop.value


class _Awaitable:
    def __init__(self, driver: Generator[Any, Any, Any]) -> None:
        self.driver = driver

    def __await__(self) -> Generator[Any, Any, Any]:
        return self.driver


async def _await(driver: Generator[Any, Any, Any]) -> Any:
    return await _Awaitable(driver)
