"""From a graph of torch calls to a plan: the calls that stay, and kernels for the rest."""

from emberjit.compiler.planner import Plan, plan

__all__ = ["Plan", "plan"]
