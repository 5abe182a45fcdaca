"""Real frames that stand for interpreted ones while native code runs.

Warnings, log records and tracebacks look at the stack. A stub is a one-line function with the file,
line, name and globals of the frame that it stands for, and stubs call each other through
`functools.partial`, which has no frame of its own.
"""

from __future__ import annotations
import __future__

import ctypes
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType, FunctionType, TracebackType
from typing import Any

from emberjit.bytecode.program import Program, Span
from emberjit.interpreter.frames import Frame

Stub = FunctionType

_CALL = (lambda call: call()).__code__
_IDLE = (lambda: (yield)).__code__
# With no variable of its own, this one can show any mapping as its locals.
_CALL_CONSTANT = compile("[...].pop()()", "", "eval")
# `exec` and `compile` inherit these from the frame that calls them.
_FUTURES = __future__.annotations.compiler_flag | __future__.barry_as_FLUFL.compiler_flag
_set_handled = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyErr_SetHandledException", ctypes.pythonapi)
)


def _varints(*numbers: int) -> bytes:
    digits = []
    for number in numbers:
        while number >= 64:
            number, digit = divmod(number, 64)
            digits.append(64 | digit)
        digits.append(number)
    return bytes(digits)


def _line_table(first_line: int, span: Span, length: int) -> bytes:
    """CPython's table of locations, which gives each of `length` code units the same span."""
    long_form, offset = bytes([0x80 | 14 << 3]), span.line - first_line
    rest = _varints(max(span.end_line - span.line, 0), span.column, span.end_column)
    first = long_form + _varints(abs(offset) << 1 | (offset < 0)) + rest
    return first + (long_form + _varints(0) + rest) * (length - 1)


def future_flags(program: Program) -> int:
    return program.flags & _FUTURES


def _placed(template: CodeType, program: Program, span: Span) -> CodeType:
    return template.replace(
        co_flags=template.co_flags & ~_FUTURES | future_flags(program),
        co_filename=program.file,
        co_firstlineno=program.first_line,
        co_name=program.name,
        co_qualname=program.qualname,
        co_linetable=_line_table(program.first_line, span, len(template.co_code) // 2),
    )


def stub_for(frame: Frame[Any]) -> Stub:
    place = frame.program, frame.program.spans[max(frame.position - 1, 0)]
    stub = FunctionType(_placed(_CALL, *place), frame.globals)
    vars(stub)["place"] = place
    return stub


def _bind_verbatim(function: Any, /, *args: Any, **keywords: Any) -> Callable[[], Any]:
    return partial(operator.methodcaller("__call__", function, *args, **keywords), operator.call)


# Makes a call for later. From Python 3.14 on, `partial` would take a `Placeholder` for its own.
bind: Callable[..., Callable[[], Any]] = partial if sys.version_info < (3, 14) else _bind_verbatim


def through(
    stubs: Sequence[Stub],
    call: Callable[[], Any],
    handled: BaseException | None = None,
    variables: Sequence[dict[str, Any]] | None = None,
) -> Callable[[], Any]:
    """`call`, made from under the stubs (innermost first), which may show `variables` as locals."""
    if variables is None:
        for stub in stubs:
            call = partial(stub, call)
    else:
        for stub, shown in zip(stubs, variables):
            code = _placed(_CALL_CONSTANT, *vars(stub)["place"])
            constants = tuple(call if c is ... else c for c in code.co_consts)
            call = partial(eval, code.replace(co_consts=constants), stub.__globals__, shown)
    return call if handled is None else partial(_while_handling, handled, call)


def _while_handling(error: BaseException, call: Callable[[], Any]) -> Any:
    # Leaving the `except` block puts back whatever was being handled before.
    try:
        raise LookupError
    except LookupError:
        _set_handled(error)
        return call()


def below_stubs(error: BaseException, count: int) -> BaseException:
    """Drop our own frames and `count` stubs from a traceback: unwinding adds them one by one."""
    entry = _below_ours(error.__traceback__)
    for _ in range(count):
        entry = entry and entry.tb_next
    return BaseException.with_traceback(error, _below_ours(entry))


def _below_ours(entry: TracebackType | None) -> TracebackType | None:
    while entry is not None and _is_ours(entry.tb_frame.f_globals.get("__name__")):
        entry = entry.tb_next
    return entry


def _is_ours(module: object) -> bool:
    return type(module) is str and module.startswith("emberjit.")


def traceback_entry(stub: Stub, following: TracebackType | None) -> TracebackType:
    """The frame is a generator's. One that was called would keep ours alive, as its `f_back`."""
    program, span = vars(stub)["place"]
    frame = FunctionType(_placed(_IDLE, program, span), stub.__globals__)().gi_frame
    return TracebackType(following, frame, 0, span.line)
