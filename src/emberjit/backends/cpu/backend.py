"""The CPU back end."""

from __future__ import annotations

from typing import Any


class Backend:
    def __init__(self, target: Any = None) -> None:
        self.target = target
