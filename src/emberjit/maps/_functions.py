"""The functions of TensorFlow's `map_ops`, with its names and its order of arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

from emberjit.maps._keys import Key
from emberjit.maps._tensor_map import TensorMap, dtype_at
from emberjit.recorder.table import OPAQUE

OPAQUE.add(__name__)

F = TypeVar("F", bound=Callable[..., object])


def _public(function: F) -> F:
    """Have pickles name the package."""
    function.__module__ = "emberjit.maps"
    return function


def _checked(m: object) -> TensorMap:
    if not isinstance(m, TensorMap):
        raise TypeError(f"the first argument must be a TensorMap, not a {type(m).__name__}")
    return m


def _require_value_dtype(found: torch.dtype, value_dtype: object) -> None:
    if found is not value_dtype:
        raise TypeError(f"value_dtype is {value_dtype!r}, but the key's value has dtype {found}")


@_public
def empty_tensor_map() -> TensorMap:
    """A map with no entries.

    >>> empty_tensor_map()
    TensorMap({})
    """
    return TensorMap()


@_public
def tensor_map_size(m: TensorMap) -> torch.Tensor:
    """The number of entries, as an int32 scalar.

    >>> tensor_map_size(empty_tensor_map())
    tensor(0, dtype=torch.int32)
    """
    return _checked(m).size()


@_public
def tensor_map_insert(m: TensorMap, key: Key, value: torch.Tensor) -> TensorMap:
    """A map like `m`, in which `key` has `value`.

    >>> import torch
    >>> tensor_map_insert(empty_tensor_map(), "a", torch.ones(2))
    TensorMap({'a': tensor([1., 1.])})
    """
    return _checked(m).insert(key, value)


@_public
def tensor_map_lookup(m: TensorMap, key: Key, value_dtype: torch.dtype) -> torch.Tensor:
    """The value of `key`, which must have that dtype.

    >>> import torch
    >>> tensor_map_lookup(TensorMap({1: torch.ones(2)}), 1, torch.float32)
    tensor([1., 1.])
    """
    value = _checked(m).lookup(key)
    _require_value_dtype(value.dtype, value_dtype)
    return value


@_public
def tensor_map_erase(m: TensorMap, key: Key, value_dtype: torch.dtype) -> TensorMap:
    """A map like `m` without `key`, whose value must have that dtype.

    >>> import torch
    >>> tensor_map_erase(TensorMap({1: torch.ones(2)}), 1, torch.float32)
    TensorMap({})
    """
    _require_value_dtype(dtype_at(_checked(m), key), value_dtype)
    return m.erase(key)


@_public
def tensor_map_has_key(m: TensorMap, key: Key) -> torch.Tensor:
    """Whether `m` has `key`, as a bool scalar.

    >>> tensor_map_has_key(empty_tensor_map(), 1)
    tensor(False)
    """
    return _checked(m).has_key(key)


@_public
def tensor_map_stack_keys(
    m: TensorMap, key_dtype: torch.dtype | type[str]
) -> torch.Tensor | list[str]:
    """The keys in the order of insertion, which must all have that dtype: `str` for strings.

    >>> import torch
    >>> tensor_map_stack_keys(TensorMap({5: torch.ones(2), 3: torch.ones(1)}), torch.int64)
    tensor([5, 3])
    """
    keys = _checked(m).stack_keys()
    found = str if isinstance(keys, list) else keys.dtype
    if found is not key_dtype:
        raise TypeError(f"key_dtype is {key_dtype!r}, but the keys have dtype {found}")
    return keys
