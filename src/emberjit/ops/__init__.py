"""What emberjit knows about torch's operations: their effects, sizes and lowerings.

`natives` and `effects` read torch's own schemas, and so cover every operation. The family modules
each declare some of them, which gives those symbolic sizes and lets them fuse.
"""

from emberjit.ops import (  # noqa: F401  (importing a family declares its operations)
    activations,
    arithmetic,
    elementary,
    factories,
    indexing,
    logic,
    losses,
    movement,
    norms,
    products,
    reductions,
    views,
)
from emberjit.ops.description import describe
from emberjit.ops.effects import Behaviour, behaviour
from emberjit.ops.natives import is_operation

__all__ = ["Behaviour", "behaviour", "describe", "is_operation"]
