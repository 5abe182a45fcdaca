"""The recorder's models of torch. Importing this package fills the tables."""

from emberjit.recorder.tensors import (
    foreach,
    functions,
    library,
    metadata,
    modes,
    objects,
    operations,
    profiling,
    subclasses,
)

__all__ = [
    "foreach",
    "functions",
    "library",
    "metadata",
    "modes",
    "objects",
    "operations",
    "profiling",
    "subclasses",
]
