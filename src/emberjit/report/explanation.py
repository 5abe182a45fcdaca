"""`explain`."""

from __future__ import annotations

import os
from pathlib import Path

from emberjit.recorder.table import opaque
from emberjit.report.facts import Facts, facts_of
from emberjit.report.text import as_text


class Explanation:
    """A report on a jitted function at one moment. Print it, save it, or show it in a notebook."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts

    def __repr__(self) -> str:
        return as_text(self._facts)

    @opaque
    def _repr_html_(self) -> str:
        from emberjit.report.page import as_fragment

        return as_fragment(self._facts)

    @opaque
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as an HTML page that needs no other file."""
        from emberjit.report.page import as_page

        Path(path).expanduser().write_text(as_page(self._facts), "utf-8", "backslashreplace")


@opaque
def explain(jitted: object) -> Explanation:
    """Segments, kernels, cuts and fallbacks, and why each new recording was needed.

    >>> import emberjit, torch
    >>> double = emberjit.jit(lambda x: x * 2)
    >>> _ = double(torch.ones(4)), double(torch.ones(5))
    >>> "had shape [4], and now [5]" in str(emberjit.explain(double))
    True
    """
    return Explanation(facts_of(jitted))
