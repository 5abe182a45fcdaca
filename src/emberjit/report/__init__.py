"""What a jitted function has done, as counts and in words."""

from emberjit.report.explanation import Explanation, explain
from emberjit.report.statistics import Stats, stats

__all__ = ["Explanation", "Stats", "explain", "stats"]
