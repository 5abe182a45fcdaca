"""From the objects of a checkpoint to a tree of plain values, and the tensors that it names."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from emberjit.saving import _generators, _trees, _values
from emberjit.saving._fields import dtype_name
from emberjit.saving._owners import Owned, extras_of, saveables_in, unwrapped
from emberjit.saving._packing import may_overlap_itself
from emberjit.saving._saveables import IMMUTABLE, SaveSpec
from emberjit.saving._shards import inner_tensors, is_sharded, shards_of
from emberjit.saving._slices import Slice, parse_slice
from emberjit.saving._trees import Node, Stored, child_key, class_label

# The factories of a `defaultdict` that can be named.
FACTORIES: dict[str, type] = {one.__name__: one for one in (int, float, bool, str, list, dict, set)}


@dataclasses.dataclass
class _Sliced:
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: dict[Slice, str] = dataclasses.field(default_factory=dict)


def capture(objects: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """A checkpoint's document, and its tensors, which share memory with the objects."""
    capturing = _Capture()
    with torch.no_grad():
        tree = {name: capturing.tree(one, child_key("", name), 1) for name, one in objects.items()}
    slices = {
        name: {
            "dtype": dtype_name(sliced.dtype),
            "shape": list(sliced.shape),
            "pieces": [[list(box.starts), piece] for box, piece in sliced.pieces.items()],
        }
        for name, sliced in capturing.sliced.items()
    }
    return {"state": _trees.to_json(tree), "slices": slices}, capturing.tensors


def shares_with_torch(array: np.ndarray[Any, Any]) -> torch.Tensor | None:
    """A tensor over an array's memory, where there can be one."""
    if type(array) is not np.ndarray and not isinstance(array, np.memmap):
        return None
    if array.dtype.kind not in "biufc" or not array.flags.writeable or not array.flags.aligned:
        return None
    try:
        return torch.from_numpy(array)
    except (TypeError, ValueError):  # long doubles, negative strides, the other byte order
        return None


class _Capture:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.sliced: dict[str, _Sliced] = {}
        self.arrays: dict[int, tuple[object, Stored]] = {}
        # How many `state_dict`s the walk is inside.
        self.inside = 0

    def tree(self, value: Any, key: str, depth: int) -> Any:
        if type(value) in _trees.ATOMS:
            return value
        # A node adds levels of its own, which count in the limit of stored values.
        if depth > _values.MAX_DEPTH // 4:
            raise ValueError(
                f"cannot save {key[:80]!r}: it contains itself, or is nested over "
                f"{_values.MAX_DEPTH // 4} deep"
            )
        kind = _trees.kind_of(value)
        if kind in _trees.CONTAINERS:
            return self._container(value, kind, key, depth)
        if kind in _trees.OBJECTS or kind == "immutable":
            self.inside += 1
            node = getattr(self, f"_{kind}")(value, key, depth + 1)
            self.inside -= 1
            return node
        if kind == "tensor":
            return self._tensor(value, key, depth)
        if kind == "array" and (stored := self._array(value, key)) is not None:
            return stored
        if kind == "enum":
            return Node(kind, class_label(value), {"value": self.tree(value.value, key, depth + 1)})
        # A schedule's function, say. The object that is restored keeps its own.
        if kind == "code" and self.inside:
            return Node(kind, "function", {})
        return _plain(value, key)

    def _members(self, members: Mapping[Any, Any], key: str, depth: int) -> dict[Any, Any]:
        return {
            _plain(name, key): one
            if type(one) in _trees.ATOMS
            else self.tree(one, child_key(key, name), depth + 1)
            for name, one in members.items()
        }

    def _container(self, value: Any, kind: str, key: str, depth: int) -> Any:
        members = self._members(_trees.members_of(value, kind), key, depth)
        if kind == "deque":
            return collections.deque(members.values(), value.maxlen)
        if kind in _trees.SEQUENCES:
            return list(members.values()) if kind == "list" else tuple(members.values())
        if kind == "dict":
            is_exact = type(value) in (collections.OrderedDict, collections.Counter)
            return type(value)(members) if is_exact else members
        if kind == "versioned":
            return Node(kind, "", {"items": members, "versions": self._versions(value, key)})
        if kind == "defaultdict":
            factory = value.default_factory
            return Node(kind, factory.__name__ if factory in FACTORIES.values() else "", members)
        return Node(kind, class_label(value), members)

    def _versions(self, state: object, key: str) -> dict[Any, Any]:
        return {name: _plain(one, key) for name, one in getattr(state, "_metadata", {}).items()}

    def _tensor(self, tensor: torch.Tensor, key: str, depth: int) -> Stored | Node:
        if (inner := inner_tensors(tensor)) is not None:
            return Node("wrapper", class_label(tensor), self._members(inner, key, depth))
        name = self._unused(key)
        if not is_sharded(tensor):
            self.tensors[name] = tensor
            return Stored(name)
        self.sliced[name] = _Sliced(tuple(tensor.shape), tensor.dtype)
        try:
            shards = shards_of(tensor)
        except ValueError as error:
            raise ValueError(f"cannot save {key!r}: {error}") from error
        for box, local in shards:
            self._piece(name, box, local)
        return Stored(name)

    def _array(self, array: np.ndarray[Any, Any], key: str) -> Stored | None:
        if id(array) not in self.arrays:
            tensor = shares_with_torch(array)
            if tensor is None and type(array) in (np.ndarray, np.memmap):
                tensor = shares_with_torch(np.array(array)) if array.dtype.kind in "biufc" else None
            if tensor is None:
                return None
            name = self._unused(key)
            self.tensors[name], self.arrays[id(array)] = tensor, (array, Stored(name, True))
        return self.arrays[id(array)][1]

    def _unused(self, name: str) -> str:
        while name in self.tensors or name in self.sliced:
            name += "'"
        return name

    def _piece(self, name: str, box: Slice, tensor: torch.Tensor) -> None:
        if name in self.tensors:
            raise ValueError(f"cannot save {name!r}: it is given both whole and in slices")
        sliced = self.sliced.setdefault(name, _Sliced(box.full_shape, tensor.dtype))
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise TypeError(f"cannot save {name!r}: a slice must be a dense tensor")
        if tensor.shape != box.shape:
            raise ValueError(
                f"cannot save {name!r}: the slice '{box}' has the shape {box.shape}, and its "
                f"tensor {tuple(tensor.shape)}"
            )
        if (box.full_shape, tensor.dtype) != (sliced.shape, sliced.dtype):
            raise ValueError(f"cannot save {name!r}: its slices differ in dtype or in full shape")
        # An object may be in a checkpoint twice.
        if box in sliced.pieces and torch.equal(self.tensors[sliced.pieces[box]], tensor):
            return
        for other in sliced.pieces:
            if box.overlap(other):
                raise ValueError(f"cannot save {name!r}: the slices '{other}' and '{box}' overlap")
        sliced.pieces[box] = piece = self._unused(f"{name}[{box}]")
        is_expanded = may_overlap_itself(tensor.shape, tensor.stride())
        self.tensors[piece] = tensor.contiguous() if is_expanded else tensor

    def _saveables(self, owned: Iterable[Owned], key: str, depth: int) -> dict[str, Any]:
        saved: dict[str, Any] = {}
        for saveable, names in owned:
            is_plain = isinstance(saveable, torch.Tensor)
            for spec, name in zip(
                [SaveSpec(saveable, "", "")] if is_plain else saveable.specs, names
            ):
                # Slices under one name make one tensor, whichever objects they come from.
                full_name = name if name == spec.name else f"{key}/{name}"
                tensor, box = read_spec(spec, full_name), parse_slice(spec.slice_spec)
                if name in saved and (box is None or full_name not in self.sliced):
                    raise ValueError(f"cannot save {full_name!r}: two specs have that name")
                if tensor is None:
                    saved.setdefault(name, None)
                elif box is None:
                    saved[name] = self._tensor(tensor, full_name, depth)
                else:
                    self._piece(full_name, box, tensor)
                    saved[name] = Stored(full_name)
        return saved

    def _module(self, module: torch.nn.Module, key: str, depth: int) -> Node:
        module = unwrapped(module)
        state = module.state_dict()
        owned, held = extras_of(module, key)
        saved = self._saveables(owned, key, depth)
        members = dict(state) | {name: getattr(*place) for name, place in held.items()}
        whole = {
            name: saved[name] if name in saved else self.tree(one, f"{key}/{name}", depth + 1)
            for name, one in members.items()
        }
        fields = {"state": whole | saved, "versions": self._versions(state, key)}
        return Node("module", type(module).__name__, fields)

    def _optimizer(self, optimizer: torch.optim.Optimizer, key: str, depth: int) -> Node:
        parameters = [
            [
                None if torch.nn.parameter.is_lazy(one) else (one.dtype, one.shape)
                for one in group["params"]
            ]
            for group in optimizer.param_groups
        ]
        node = self._object(optimizer, key, depth)
        return Node("optimizer", node.label, node.fields | {"parameters": parameters})

    def _object(self, owner: Any, key: str, depth: int) -> Node:
        fields = {}
        if saveables := self._saveables(saveables_in(owner, key), key, depth):
            fields["saveables"] = saveables
        if _trees.has_state_dict(owner):
            fields["state"] = self.tree(owner.state_dict(), key, depth)
        return Node("object", type(owner).__name__, fields)

    def _immutable(self, value: object, key: str, depth: int) -> Node:
        label = next(name for name, cls in IMMUTABLE.items() if cls is type(value))
        return Node("immutable", label, self._saveables(saveables_in(value, key), key, depth))

    def _generator(self, generator: object, key: str, depth: int) -> Node:
        state = self.tree(_generators.state_of(generator), key, depth)
        return Node("generator", str(_generators.name_of(generator)), {"state": state})


def read_spec(spec: SaveSpec, name: str) -> torch.Tensor | None:
    tensor: object = spec.tensor
    if tensor is None:
        return None
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"the spec {name!r} gave a {type(tensor).__name__}, and not a tensor")
    if spec.dtype not in (None, tensor.dtype):
        raise TypeError(
            f"the spec {name!r} declares {spec.dtype}, and its tensor is {tensor.dtype}"
        )
    return tensor


def _plain(value: Any, key: str) -> Any:
    if type(value) not in _trees.ATOMS:
        try:
            _values.encode(value)
        except _values.Unencodable as error:
            raise TypeError(
                f"cannot save {key!r}: {error}. Give it `state_dict` and `load_state_dict`, or "
                "`saveable_factories`"
            ) from None
    return value
