"""Keras's layers as sublayers of ours. Keras is never imported: it is there if the user has it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

HIDDEN_FRAMES = True
_STATE, _CURRENT_CALL = "keras.src.backend.common.global_state", "current_call_ctx"


def is_keras_layer(module: object) -> bool:
    """Told from the class alone, so that it costs a compiled call one guard for each class."""
    return hasattr(type(module), "_get_call_context")


def lacks_weights(layer: Any) -> bool:
    return not layer.built and not all(
        one.built or getattr(one.build, "_is_default", False) for one in layer._flatten_layers()
    )


def clear_losses(layer: Any) -> None:
    layer._clear_losses()


@contextmanager
def keras_call(training: bool) -> Iterator[None]:
    """Make Keras's layers take their calls for parts of one call, which has this `training`."""
    state = sys.modules[_STATE]
    outer = state.get_global_attribute(_CURRENT_CALL)
    call = sys.modules["keras.src.layers.layer"].CallContext(entry_layer=None)
    call.training = training
    state.set_global_attribute(_CURRENT_CALL, call)
    try:
        yield
    finally:
        state.set_global_attribute(_CURRENT_CALL, outer)
