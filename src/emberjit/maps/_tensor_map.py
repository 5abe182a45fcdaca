"""`TensorMap`: a persistent hash trie from frozen keys to tensors that nobody else holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from rpds import HashTrieMap

from emberjit.ir.torch_private import pytree
from emberjit.maps import _keys, _saveables, _ties
from emberjit.maps._keys import Frozen, Key
from emberjit.recorder.table import OPAQUE
from emberjit.saving._saveables import IMMUTABLE

# Every method is a native call at a cut, so no guard ever looks at a key or inside a map.
OPAQUE.add(__name__)

_SHOWN = 6


class _Entry(NamedTuple):
    position: int
    value: torch.Tensor


class TensorMap(Mapping[Any, torch.Tensor]):
    """An immutable map from tensors, strings and numbers to tensors, which carries gradients.

    Keys are equal when dtype, shape and bytes are. A Python int, float or bool is an int64, float64
    or bool scalar. Keys and values are copied on the way in and on the way out.

    >>> import emberjit, torch
    >>> weight = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> table = emberjit.TensorMap({"bias": torch.zeros(2)}).insert(7, weight * 3)
    >>> table.lookup(torch.tensor(7)).sum().backward()
    >>> weight.grad
    tensor([3., 3.])
    >>> len(table.erase(7)), len(table)
    (1, 2)
    """

    __slots__ = ("__weakref__", "_entries", "_next", "_tie")
    # What pickles name.
    __module__ = "emberjit"

    def __init__(
        self, items: Mapping[Any, torch.Tensor] | Iterable[tuple[Key, torch.Tensor]] = (), /
    ) -> None:
        pairs = items.items() if isinstance(items, Mapping) else items
        self._adopt([(_keys.freeze(key), _own_copy(value)) for key, value in pairs])

    def _adopt(self, pairs: Sequence[tuple[Frozen, torch.Tensor]]) -> None:
        self._entries: HashTrieMap[Frozen, _Entry] = HashTrieMap(
            {key: _Entry(n, value) for n, (key, value) in enumerate(dict(pairs).items())}
        )
        # The position of the next new key in the order of insertion.
        self._next = len(self._entries)
        self._tie: torch.Tensor | None = None
        for _, value in pairs:
            self._tie = _ties.extend(self._tie, value)

    def _version(self, entries: HashTrieMap[Frozen, _Entry], tie: torch.Tensor | None) -> TensorMap:
        made = object.__new__(TensorMap)
        made._entries, made._next, made._tie = entries, self._next + 1, tie
        return made

    def _value(self, key: Frozen) -> torch.Tensor:
        entry = self._entries.get(key)
        if entry is None:
            raise KeyError(_keys.thaw(key))
        return entry.value

    def _ordered(self) -> dict[Frozen, torch.Tensor]:
        pairs = sorted(self._entries.items(), key=lambda pair: pair[1].position)
        return {key: entry.value for key, entry in pairs}

    def insert(self, key: Key, value: torch.Tensor) -> TensorMap:
        """A map in which `key` has `value`. A key that was there keeps its place in the order."""
        frozen, value = _keys.freeze(key), _own_copy(value)
        replaced = self._entries.get(frozen)
        entry = _Entry(self._next if replaced is None else replaced.position, value)
        return self._version(self._entries.insert(frozen, entry), _ties.extend(self._tie, value))

    def erase(self, key: Key) -> TensorMap:
        """A map without `key`, which must be in this one."""
        frozen = _keys.freeze(key)
        self._value(frozen)
        return self._version(self._entries.remove(frozen), self._tie)

    def lookup(self, key: Key) -> torch.Tensor:
        """A copy of the value, whose gradient goes to the tensor that was inserted."""
        return _ties.read(self._value(_keys.freeze(key)), self._tie)

    __getitem__ = lookup

    def has_key(self, key: Key) -> torch.Tensor:
        """`key in self`, as a bool scalar."""
        return torch.scalar_tensor(key in self, dtype=torch.bool, device="cpu")

    def size(self) -> torch.Tensor:
        """`len(self)`, as an int32 scalar."""
        return torch.scalar_tensor(len(self), dtype=torch.int32, device="cpu")

    def stack_keys(self) -> torch.Tensor | list[str]:
        """The keys in the order of insertion: one CPU tensor, or a list if they are strings."""
        return _keys.stack(list(self._ordered()))

    saveable_factories = _saveables.saveable_factories

    def __contains__(self, key: object) -> bool:
        return _keys.freeze(key) in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[torch.Tensor | str]:
        return map(_keys.thaw, self._ordered())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorMap):
            return NotImplemented
        return len(self) == len(other) and all(
            key in other._entries and _are_equal(entry.value, other._value(key))
            for key, entry in self._entries.items()
        )

    def __repr__(self) -> str:
        pairs = list(self._ordered().items())
        shown = [f"{_keys.thaw(key)!r}: {value!r}" for key, value in pairs[:_SHOWN]]
        if len(pairs) > _SHOWN:
            shown.append(f"... {len(pairs) - _SHOWN} more")
        return f"TensorMap({{{', '.join(shown)}}})"

    def __copy__(self) -> TensorMap:
        return self

    def __getstate__(self) -> dict[str, list[Any]]:
        """The stored layout. As in any pickled tensor, `requires_grad` stays and history goes."""
        entries = self._ordered()
        values = [value.detach().requires_grad_(value.requires_grad) for value in entries.values()]
        return {"keys": list(map(_keys.stored, entries)), "values": values}

    def __setstate__(self, state: dict[str, list[Any]]) -> None:
        self._adopt(list(zip(map(_keys.restored, state["keys"]), state["values"], strict=True)))


IMMUTABLE["TensorMap"] = TensorMap


def dtype_at(table: TensorMap, key: Key) -> torch.dtype:
    return table._value(_keys.freeze(key)).dtype


def _own_copy(value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"a TensorMap's value must be a tensor, not a {type(value).__name__}")
    _keys.require_dense(value, "value")
    return value.clone(memory_format=torch.contiguous_format)


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """A NaN equals a NaN, so that a map equals its copy."""
    if one.dtype != other.dtype or one.shape != other.shape:
        return False
    other = other.to(one.device)
    return bool(((one == other) | ((one != one) & (other != other))).all())


def _flatten(table: TensorMap) -> tuple[list[Any], list[Frozen]]:
    """The leaves are the map's own tensors, so that one can ask for gradients by them."""
    entries = table._ordered()
    return list(entries.values()), list(entries)


def _flatten_with_keys(table: TensorMap) -> tuple[list[tuple[Any, Any]], list[Frozen]]:
    values, keys = _flatten(table)
    return [(pytree.MappingKey(_keys.thaw(key)), value) for key, value in zip(keys, values)], keys


def _unflatten(values: Iterable[Any], keys: list[Frozen]) -> TensorMap:
    table = object.__new__(TensorMap)
    table._adopt(list(zip(keys, values, strict=True)))
    return table


pytree.register_pytree_node(
    TensorMap, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys
)
