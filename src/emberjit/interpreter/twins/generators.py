"""The methods of generators and coroutines."""

from __future__ import annotations

import sys
import warnings
from types import CoroutineType, GeneratorType, TracebackType
from typing import Any

from emberjit.bytecode.intrinsics import is_exception_class
from emberjit.bytecode.primitives import MISSING, is_subtype, natively, report_unraisable
from emberjit.interpreter.twins.table import twin_of

HIDDEN_FRAMES = True
PARTS_ARE_DEPRECATED = sys.version_info >= (3, 12)
CLOSE_RETURNS = sys.version_info >= (3, 13)


def thrown_exception(kind: Any, value: Any = None, traceback: Any = None) -> Any:
    """What `throw` makes of its arguments, or MISSING if they are wrong."""
    if traceback is not None and type(traceback) is not TracebackType:
        return MISSING
    if is_exception_class(kind):
        if not is_subtype(type(value), kind):
            value = kind(*(() if value is None else value if type(value) is tuple else (value,)))
    elif is_exception_class(type(kind)) and value is None:
        value = kind
    else:
        return MISSING
    if not is_exception_class(type(value)):
        return MISSING
    if traceback is not None:
        value.__traceback__ = traceback
    return value


def has_origin_tracking() -> bool:
    """Whether coroutines note where they were made, for which they must be real."""
    return sys.get_coroutine_origin_tracking_depth() > 0


def warn_of_signature(name: str) -> None:
    if PARTS_ARE_DEPRECATED:
        message = (
            f"the (type, exc, tb) signature of {name}() is deprecated, "
            "use the single-arg signature instead."
        )
        natively(warnings.warn, message, DeprecationWarning)


@twin_of(GeneratorType.throw, CoroutineType.throw)
def throw(generator: Any, kind: Any, /, *details: Any) -> Any:
    error = thrown_exception(kind, *details) if len(details) < 3 else MISSING
    if error is MISSING:
        return natively(type(generator).throw, generator, kind, *details)
    if details:
        warn_of_signature("throw")
    return generator.throw(error)


@twin_of(GeneratorType.close, CoroutineType.close)
def close(generator: Any, /) -> Any:
    try:
        generator.throw(GeneratorExit())
    except GeneratorExit:
        return None
    except StopIteration as stop:
        return stop.value if CLOSE_RETURNS else None
    raise RuntimeError(f"{type(generator).__name__} ignored GeneratorExit")


def finalize(generator: Any) -> None:
    """Close a generator that nothing refers to. What that raises can only be reported."""
    try:
        generator.close()
    except BaseException as error:
        natively(report_unraisable, error)


def warn_unawaited(message: str) -> None:
    try:
        natively(warnings.warn, message, RuntimeWarning)
    except BaseException as error:
        natively(report_unraisable, error)
