"""Warnings that the program runs more slowly than it might, with the same results."""

from __future__ import annotations

import contextlib
import functools
import warnings


def warn(message: str) -> None:
    """A filter that makes warnings errors must not interrupt the program in mid-call."""
    with contextlib.suppress(RuntimeWarning):
        warnings.warn(message, RuntimeWarning, stacklevel=1)


warn_once = functools.cache(warn)
