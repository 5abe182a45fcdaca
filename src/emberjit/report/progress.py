"""Saying on a terminal what is taking time."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

_SAVE_CURSOR, _ERASE_FROM_SAVED = "\x1b7", "\x1b8\x1b[K"


@contextlib.contextmanager
def progress(text: str) -> Iterator[None]:
    """Show the text while the block runs, and leave no trace of it. The block must not print."""
    if not sys.stderr.isatty():
        yield
        return
    print(f"{_SAVE_CURSOR}{text}...", end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print(_ERASE_FROM_SAVED, end="", file=sys.stderr, flush=True)
