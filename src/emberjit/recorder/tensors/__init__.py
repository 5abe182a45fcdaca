"""The recorder's models of torch. Importing this package fills the tables."""

from emberjit.recorder.tensors import (
    foreach,
    functions,
    gpus,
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
    "gpus",
    "library",
    "metadata",
    "modes",
    "objects",
    "operations",
    "profiling",
    "subclasses",
]
