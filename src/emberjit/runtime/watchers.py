"""Tools that must see the program's own Python. While one watches, jitted functions step aside."""

from __future__ import annotations

import sys

import torch

from emberjit.ir.torch_private import is_tracing

if sys.version_info >= (3, 12):
    monitoring = sys.monitoring

    def are_lines_watched() -> bool:
        """Whether a debugger or a coverage tool is active."""
        return (
            sys.gettrace() is not None
            or monitoring.get_tool(monitoring.DEBUGGER_ID) is not None
            or monitoring.get_tool(monitoring.COVERAGE_ID) is not None
        )

else:
    are_lines_watched = sys.gettrace


def is_watched() -> bool:
    """By those, or by torch.compile, torch.export or torch.jit.trace."""
    return torch.compiler.is_compiling() or is_tracing() or bool(are_lines_watched())
