"""Native code that calls back into Python, written again in Python so that it can be inlined.

A twin is only ever interpreted in place of its original; its frames are hidden from the program.
"""

from emberjit.interpreter.twins import (
    containers,
    copying,
    detours,
    functions,
    generators,
    iterators,
    ordering,
    protocols,
    texts,
    tools,
)
from emberjit.interpreter.twins.table import TWINS, StandIn

__all__ = [
    "TWINS",
    "StandIn",
    "containers",
    "copying",
    "detours",
    "functions",
    "generators",
    "iterators",
    "ordering",
    "protocols",
    "texts",
    "tools",
]
