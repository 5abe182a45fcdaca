"""Gradient rules: each is written in torch's own calls, which are traced and then fused.

`declarations` says how a rule is written, and `tape` what it runs on. An operation without a rule
is left to torch's autograd.
"""

from emberjit.ops.gradients import (  # noqa: F401  (importing a family declares its rules)
    pointwise,
    products,
    reductions,
    structure,
)
from emberjit.ops.gradients.declarations import Stage, stage_of
from emberjit.ops.gradients.expansions import copy_of, expanded, out_of_place
from emberjit.ops.gradients.tape import Tape, Traced

__all__ = [
    "Stage",
    "Tape",
    "Traced",
    "copy_of",
    "expanded",
    "out_of_place",
    "stage_of",
]
