"""The regularizers and constraints that have names, with Keras's default settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from torch import Tensor

T = TypeVar("T")
Function: TypeAlias = Callable[[Tensor], Any]
# A name is kept as it is, so that pickles hold no function of ours.
Penalty: TypeAlias = str | Function | None

_STRENGTH = 0.01
_EPSILON = 1e-7


def _with_norms(weight: Tensor, low: float, high: float) -> Tensor:
    """With the norm along the first dimension, one for each output, brought into a range."""
    norms = weight.square().sum(0, keepdim=True).sqrt()
    return weight * (norms.clamp(low, high) / (norms + _EPSILON))


REGULARIZERS: dict[str, Function] = {
    "l1": lambda weight: _STRENGTH * weight.abs().sum(),
    "l2": lambda weight: _STRENGTH * weight.square().sum(),
    "l1_l2": lambda weight: weight.new_zeros(()),  # both of its strengths default to nothing
}
CONSTRAINTS: dict[str, Function] = {
    "non_neg": lambda weight: weight.clamp(min=0),
    "unit_norm": lambda weight: _with_norms(weight, 1, 1),
    "max_norm": lambda weight: _with_norms(weight, 0, 2),
    "min_max_norm": lambda weight: _with_norms(weight, 0, 1),
}


def checked(given: Any, known: Mapping[str, T], what: str) -> Any:
    """A name as the table spells it (`HeNormal` is `he_normal`), a callable, or None."""
    if isinstance(given, type):
        given = given()
    if given is None or callable(given):
        return given
    if isinstance(given, str):
        for name in known:
            if name.replace("_", "") == given.replace("_", "").lower():
                return name
    raise ValueError(f"{what} must be a callable or one of {', '.join(known)}, not {given!r}")


def function_for(penalty: str | Function, known: Mapping[str, Function]) -> Function:
    return known[penalty] if isinstance(penalty, str) else penalty
