"""Matrix products, convolutions and attention: a kernel of each kind for all sizes and strides.

A product picks its form when it runs.

| Form    | For                               | Vectors run along | Copies                   |
|---------|-----------------------------------|-------------------|--------------------------|
| dots    | `x @ w.T`, very few rows or columns | the sum         | nothing                  |
| streams | `x @ w`, very few rows            | the target's rows | nothing                  |
| flipped | `x @ w.T`, few rows               | its columns       | `x`, and the sums        |
| blocks  | the rest                          | its rows          | `w`, a block at a time   |

The form, and the order of an element's sum, depend on the sizes and strides alone, so results do
not depend on the number of threads.
"""

from __future__ import annotations

from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.products.attention import emit_attend
from emberjit.backends.cpu.products.choice import beats_library
from emberjit.backends.cpu.products.convolutions import emit_convolve
from emberjit.backends.cpu.products.epilogues import Epilogue, emit_epilogue
from emberjit.backends.cpu.products.forms import emit_multiply
from emberjit.ir.products import ATTEND, CONVOLVE, MULTIPLY, ProductKernel

__all__ = ["Epilogue", "beats_library", "emit_epilogue", "emit_product"]

_EMITTERS = {MULTIPLY: emit_multiply, CONVOLVE: emit_convolve, ATTEND: emit_attend}


def emit_product(module: Module, name: str, kernel: ProductKernel) -> None:
    """`void name(ptr block)`."""
    _EMITTERS[kernel.kind](module.function(name, "void", [("ptr", "%block")]), kernel.dtype)
