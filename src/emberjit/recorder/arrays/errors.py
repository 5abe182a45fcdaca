"""NumPy's floating-point errors.

A segment never reports one. Its NumPy calls run with every error that is not ignored set to
raise, and its kernels test their results, so an error is a failed check. The recording that
follows cuts at that call, which is then really made, and warns, raises or calls back as it would.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from emberjit.ops.arrays.description import Errors
from emberjit.recorder.reasons import LIMITS
from emberjit.recorder.tracer import Tracer

EVERY_ERROR = frozenset(("divide", "over", "under", "invalid"))


def watched_errors() -> str:
    return " ".join([kind for kind, action in np.geterr().items() if action != "ignore"])


def errors_of(tracer: Tracer) -> Errors:
    """`np.errstate` and `np.seterr` are cuts, so the state on entry holds throughout."""
    watched = frozenset(tracer.fix(tracer.load(watched_errors(), watched_errors)).split())
    return Errors(watched, testable=tracer.history.failed_checks < LIMITS.failed_checks)


@functools.cache
def raising(function: Callable[..., Any], errors: frozenset[str]) -> Callable[..., Any]:
    if not errors:
        return function
    settings: Any = dict.fromkeys(errors, "raise")
    return np.errstate(**settings)(function)


@functools.cache
def boxing(function: Callable[..., Any]) -> Callable[..., Any]:
    """With its scalar result as an array of rank 0, which is what a kernel gives."""

    @functools.wraps(function, updated=())
    def boxed(*args: Any, **keywords: Any) -> Any:
        return np.asarray(function(*args, **keywords))

    return boxed
