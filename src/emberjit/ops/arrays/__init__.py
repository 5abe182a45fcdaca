"""What emberjit knows about NumPy's functions: their sizes, aliasing and lowerings.

An array is a `Tensor` node whose value at run time is a real `ndarray`. As for torch, a call is
really made first, and its result gives the dtype and the layout and has the last word on sizes.
"""

from emberjit.ops.arrays import (  # noqa: F401  (importing a family declares its operations)
    factories,
    reductions,
    ufuncs,
    views,
)
