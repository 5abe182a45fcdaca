"""From a graph of torch calls to a plan: the calls that stay, and kernels for the rest."""

from emberjit.compiler.backend import Backend
from emberjit.compiler.planner import Plan, PlannedKernel, plan

__all__ = ["Backend", "Plan", "PlannedKernel", "plan"]
