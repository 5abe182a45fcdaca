"""Matrix products in float32: one kernel, compiled once, for all sizes and strides.

It picks one of three forms when it runs.

| Form      | For                                         | Vectors run along | Copies             |
|-----------|---------------------------------------------|-------------------|--------------------|
| `dots`    | few rows or columns, operands along the sum | the sum           | nothing            |
| `streams` | few rows, right operand along its rows      | the target's rows | nothing            |
| `blocks`  | the rest                                    | the target's rows | a block at a time  |

A convolution is a second kernel, of the `blocks` form, whose copy gathers an image's windows.

Each thread takes room for its blocks from the heap, since its stack may be small. The order of an
element's sum depends on the sizes and strides alone, so results do not depend on the number of
threads.
"""

from emberjit.backends.cpu.products.choice import beats_library
from emberjit.backends.cpu.products.entry import emit_product

__all__ = ["beats_library", "emit_product"]
