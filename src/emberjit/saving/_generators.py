"""The states of torch's, NumPy's and Python's random generators."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy as np
import torch


def name_of(value: object) -> str | None:
    """What a generator can exchange states with; None for anything else.

    The modules `random` and `numpy.random` stand for their global generators.
    """
    if isinstance(value, torch.Generator):
        return f"torch generator for {value.device.type}"
    if value is random or isinstance(value, random.Random):
        return "Python generator"
    # NumPy imports this on first use, and nothing is one of its generators until then.
    if (library := sys.modules.get("numpy.random")) is None:
        return None
    if value is library or isinstance(value, library.RandomState):
        return "NumPy RandomState"
    bits = value.bit_generator if isinstance(value, library.Generator) else value
    return f"NumPy {type(bits).__name__}" if isinstance(bits, library.BitGenerator) else None


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.SystemRandom):
        raise TypeError("a SystemRandom has no state to save")
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    bits = getattr(generator, "bit_generator", generator)
    # The seed sequence decides what `spawn` gives.
    has_seeds = isinstance(bits.seed_seq, np.random.SeedSequence)
    return {"bits": bits.state, "seeds": bits.seed_seq.state if has_seeds else None}


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(_in_range(state))
    else:
        bits, seeds = getattr(generator, "bit_generator", generator), state["seeds"]
        if seeds is None:
            bits.state = _in_range(state["bits"])
        elif not 0 < seeds["pool_size"] <= 4096:
            raise ValueError(f"a seed sequence has a pool of {seeds['pool_size']}")
        else:
            bits.__setstate__((_in_range(state["bits"]), np.random.SeedSequence(**seeds)))


def _in_range(state: dict[str, Any]) -> dict[str, Any]:
    """NumPy reads its buffers at whatever position it is given."""
    if not 0 <= state["state"].get("pos", 0) <= 624 or not 0 <= state.get("buffer_pos", 0) <= 4:
        raise ValueError("a generator's position is outside its buffer")
    return state
