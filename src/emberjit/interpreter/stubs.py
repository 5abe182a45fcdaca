"""Real frames that stand for interpreted ones while native code runs.

Warnings, log records and tracebacks look at the stack. A stub is a one-line function with the file,
line, name and globals of the frame that it stands for, and stubs call each other through
`functools.partial`, which has no frame of its own.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType, FunctionType, TracebackType
from typing import Any

from emberjit.interpreter.frames import Frame

Stub = FunctionType

_CALL = (lambda call: call()).__code__
# With no variable of its own, this one can show any mapping as its locals.
_CALL_CONSTANT = compile("[...].pop()()", "", "eval")
_set_handled = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyErr_SetHandledException", ctypes.pythonapi)
)


def _placed(template: CodeType, file: str, line: int, name: str, qualname: str) -> CodeType:
    """The template on one line, with no columns for a traceback to underline."""
    no_columns_on_the_same_line = bytes([0x80 | 13 << 3, 0])
    return template.replace(
        co_filename=file,
        co_firstlineno=line,
        co_name=name,
        co_qualname=qualname,
        co_linetable=no_columns_on_the_same_line * (len(template.co_code) // 2),
    )


def stub_for(frame: Frame[Any]) -> Stub:
    program = frame.program
    code = _placed(_CALL, program.file, frame.current.line, program.name, program.qualname)
    return FunctionType(code, frame.globals)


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
            at = stub.__code__
            code = _placed(
                _CALL_CONSTANT, at.co_filename, at.co_firstlineno, at.co_name, at.co_qualname
            )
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
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_globals.get("__name__", "").startswith(
        "emberjit."
    ):
        entry = entry.tb_next
    for _ in range(count):
        entry = entry and entry.tb_next
    return BaseException.with_traceback(error, entry)


def traceback_entry(stub: Stub, following: TracebackType | None) -> TracebackType:
    frame = stub(sys._getframe)
    return TracebackType(following, frame, 0, stub.__code__.co_firstlineno)
