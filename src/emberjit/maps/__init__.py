"""Maps whose keys are data: `DynamicEmbedding`, `TensorMap`, and TensorFlow's functions on it."""

from emberjit.maps import _programs  # noqa: F401  (importing declares maps to saved programs)
from emberjit.maps._embedding import DynamicEmbedding
from emberjit.maps._functions import (
    empty_tensor_map,
    tensor_map_erase,
    tensor_map_has_key,
    tensor_map_insert,
    tensor_map_lookup,
    tensor_map_size,
    tensor_map_stack_keys,
)
from emberjit.maps._tensor_map import TensorMap

__all__ = [
    "DynamicEmbedding",
    "TensorMap",
    "empty_tensor_map",
    "tensor_map_erase",
    "tensor_map_has_key",
    "tensor_map_insert",
    "tensor_map_lookup",
    "tensor_map_size",
    "tensor_map_stack_keys",
]
