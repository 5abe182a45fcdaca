"""The compiler's entry."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from emberjit.ir.nodes import Node, Step
from emberjit.ir.tensors import Call


@dataclass
class Plan:
    """The steps that replace a graph. `str(kernel)` is a kernel's loop IR."""

    steps: list[Step | Call]
    kernels: list[Any]


def plan(graph: list[Step | Call], outputs: set[Node], backend: Any) -> Plan:
    return Plan(list(graph), [])
