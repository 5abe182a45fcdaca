"""Saying why a call is none that the saved program was recorded for."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from emberjit.recorder.table import opaque
from emberjit.saving._programs.data import Condition, Ref, Step

_SHOWN = 4
_COMPARISONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge", "same", "is", "is_not", "has_keys"))


class UnrecordedError(ValueError, RuntimeError):
    """A loaded program was given an input, or has come to a branch, that was never recorded."""


class Expectation(NamedTuple):
    """A condition, and the step that made its test."""

    condition: Condition
    maker: Step | None

    def worded(self, values: Mapping[str, Any]) -> str:
        text, maker = f"expected {self.condition.expected}", self.maker
        if maker is not None and maker.operation in _COMPARISONS:
            names = [str(one.number) for one in maker.args if type(one) is Ref]
            if names and all(name in values for name in names):
                text += ", and found " + " and ".join(_described(values[name]) for name in names)
        return f"{text} ({self.condition.line})" if self.condition.line else text


def _described(value: object) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return ", ".join(map(reprlib.repr, value)) or "nothing"
    return reprlib.repr(value)


class _Lasting(dict[str, Any]):
    """Values that outlive their last use, to be shown."""

    def __delitem__(self, name: str) -> None:
        pass


@opaque
def nothing_fits(block: tuple[str, tuple[Any, ...]], values: dict[str, Any]) -> Exception:
    """Tests change nothing, so they run again, and those that get furthest say what is wrong."""
    name, starts = block
    failures = [_first_failure(start, _Lasting(values)) for start in starts]
    furthest = max((passed for passed, _ in failures), default=0)
    nearest = [failure for passed, failure in failures if passed == furthest]
    texts = list(dict.fromkeys(one for one in nearest if isinstance(one, str)))
    if nearest and isinstance(nearest[0], Exception) and not texts:
        return nearest[0]
    return _unrecorded(name, "; or ".join(texts[:_SHOWN]) or "no path from here was recorded")


def _first_failure(start: Any, values: _Lasting) -> tuple[int, str | Exception]:
    """How many conditions an alternative passes, and what stops it."""
    node, passed = start.__globals__["THEN"], 0
    while "OTHERWISE" in (data := node.__globals__):
        try:
            node = node(values)
        except Exception as error:
            if "WHERE" in data:
                error.add_note(data["WHERE"])
            return passed, error
        if node is not data["THEN"]:
            return passed, data["EXPECTATION"].worded(values)
        passed += "EXPECTATION" in data
    return -1, "its arguments changed during the call"


@opaque
def too_late(subject: tuple[str, Expectation], values: dict[str, Any]) -> Exception:
    name, expectation = subject
    return _unrecorded(name, expectation.worded({}))


def _unrecorded(name: str, reason: str) -> UnrecordedError:
    return UnrecordedError(
        f"{name} was not saved for this call: {reason}. Save it again with such a call among the"
        " examples."
    )
