"""The token of a context variable, for as long as only interpreted frames hold it."""

from __future__ import annotations

import contextvars
from typing import Any

from emberjit.interpreter.twins.table import StandIn

HIDDEN_FRAMES = True


class OwnToken(StandIn):
    """A real token does not say whether it was used, or in which context it was made.

    No native code has seen this one, so both are known, and it can be reset after a cut.
    """

    __slots__ = ("before", "spent", "token", "variable")
    stands_for = contextvars.Token
    token: Any

    def native(self) -> Any:
        return self.token
