"""The conditions under which a table is changed, or a checkpoint restored."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def changing_state() -> Iterator[None]:
    """What is made here outlives the caller's modes, and Ctrl-C waits until it is whole."""
    interrupts: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    defers = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    try:
        if defers:
            signal.signal(signal.SIGINT, lambda number, frame: interrupts.append(number))
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        # Autocast keeps its cast of a parameter until its block ends, whatever becomes of that.
        torch.clear_autocast_cache()
        if defers:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if interrupts:
            raise KeyboardInterrupt
