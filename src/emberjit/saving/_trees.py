"""The state of a checkpoint as a tree of plain values, and what kind of thing each object is.

In such a tree a `Stored` stands for a tensor, and a `Node` for an instance of any other class.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import enum
import functools
import types
from collections.abc import Iterator, Mapping, MutableSequence
from typing import Any

import numpy as np
import torch

from emberjit.saving import _generators, _values
from emberjit.saving._fields import Malformed, expect
from emberjit.saving._saveables import IMMUTABLE

# Kinds of objects that are restored in place, and so must be there already.
OBJECTS = frozenset({"module", "optimizer", "generator", "object"})
TENSORS = frozenset({"tensor", "array"})
# Kinds of containers. Sequences and dicts are stored as values, and the others as nodes.
SEQUENCES = frozenset({"list", "tuple", "deque"})
MAPPINGS = frozenset({"dict", "defaultdict", "versioned", "namespace"})
RECORDS = frozenset({"namedtuple", "dataclass"})
CONTAINERS = SEQUENCES | MAPPINGS | RECORDS
_NODES = OBJECTS | (MAPPINGS - {"dict"}) | RECORDS | {"enum", "immutable", "code", "wrapper"}

ATOMS = frozenset({type(None), bool, int, float, str, bytes, complex})
_VALUES = ATOMS | {torch.Size, torch.dtype, bytearray}
NAMESPACES = types.SimpleNamespace, argparse.Namespace
_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial, type)


@dataclasses.dataclass
class Stored:
    """A tensor, or a NumPy array, by its name among those that one rank saved."""

    name: str
    is_array: bool = False
    rank: int = 0


@dataclasses.dataclass
class Node:
    """`label` names the class, and `fields` is what was saved of the instance."""

    kind: str
    label: str
    fields: dict[Any, Any]


def kind_of(value: object) -> str:
    cls = type(value)
    if cls in _VALUES:
        return "value"
    if cls in (list, tuple, dict):
        return cls.__name__
    if isinstance(value, _CODE):
        return "code"
    if _generators.name_of(value) is not None:
        return "generator"
    for kind, classes in _BY_CLASS:
        if isinstance(value, classes):
            return kind
    if cls in IMMUTABLE.values():
        return "immutable"
    if has_state_dict(value) or hasattr(cls, "saveable_factories"):
        return "object"
    if isinstance(value, Mapping):
        if isinstance(value, collections.defaultdict):
            return "defaultdict"
        return "versioned" if hasattr(value, "_metadata") else "dict"
    if isinstance(value, tuple):
        return "namedtuple" if hasattr(cls, "_fields") else "tuple"
    if isinstance(value, MutableSequence):
        return "deque" if isinstance(value, collections.deque) else "list"
    if dataclasses.is_dataclass(value):
        return "dataclass"
    return "object" if hasattr(value, "saveable_factories") else "value"


_BY_CLASS: list[tuple[str, Any]] = [
    ("tensor", torch.Tensor),
    ("array", np.ndarray),
    ("module", torch.nn.Module),
    ("optimizer", torch.optim.Optimizer),
    ("enum", enum.Enum),
    ("namespace", NAMESPACES),
]


def has_state_dict(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def members_of(value: Any, kind: str) -> dict[Any, Any]:
    """What is in a container, by key, position or name."""
    if kind in SEQUENCES:
        return dict(enumerate(value))
    if kind == "namedtuple":
        return dict(zip(value._fields, value))
    if kind == "dataclass":
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return dict(vars(value) if kind == "namespace" else value)


def saved_kind(saved: object) -> str:
    if isinstance(saved, Stored):
        return "array" if saved.is_array else "tensor"
    return saved.kind if isinstance(saved, Node) else kind_of(saved)


def saved_members(saved: Any) -> dict[Any, Any]:
    if isinstance(saved, Node):
        return part(saved, "items") if saved.kind == "versioned" else saved.fields
    return members_of(saved, kind_of(saved))


def part(node: Node, name: str) -> dict[Any, Any]:
    """A field that is a dict, or that was left out because it is empty."""
    return expect(node.fields.get(name, {}), dict, f"the {name} of a {node.kind}")


def leaves_of(value: object, depth: int = 0) -> Iterator[tuple[Any, str]]:
    """All that is below a user's containers, with its kind, but for numbers and strings."""
    if depth > _values.MAX_DEPTH:
        raise ValueError(f"a container holds itself, or is nested over {_values.MAX_DEPTH} deep")
    if (kind := kind_of(value)) not in CONTAINERS:
        yield value, kind
        return
    for member in members_of(value, kind).values():
        if type(member) not in ATOMS:
            yield from leaves_of(member, depth + 1)


def child_key(key: str, name: object) -> str:
    text = name if isinstance(name, str) and "/" not in name else repr(name)
    return f"{key}/{text}" if key else text


def class_label(value: object) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def described(saved: object) -> str:
    if isinstance(saved, Node):
        return f"a {saved.label.rpartition(':')[2] or saved.kind}"
    if isinstance(saved, Stored):
        return "an array" if saved.is_array else "a tensor"
    return "None" if saved is None else f"a value of type {type(saved).__name__}"


def to_json(tree: object) -> Any:
    def extension(value: object) -> dict[str, Any] | None:
        if isinstance(value, Stored):
            return {"array" if value.is_array else "tensor": value.name}
        if isinstance(value, Node):
            return {"node": [value.kind, value.label, _values.encode(value.fields, extension)]}
        return None

    return _values.encode(tree, extension)


def from_json(data: object, rank: int = 0) -> Any:
    def node(payload: object) -> Node:
        parts = expect(payload, list, "a node")
        if len(parts) != 3 or expect(parts[0], str, "a node's kind") not in _NODES:
            raise Malformed("a node is of no known kind")
        fields = expect(_values.decode(parts[2], tags), dict, "a node's fields")
        return Node(parts[0], expect(parts[1], str, "a node's label"), fields)

    tags: dict[str, Any] = {
        "tensor": lambda name: Stored(expect(name, str, "a tensor's name"), False, rank),
        "array": lambda name: Stored(expect(name, str, "an array's name"), True, rank),
        "node": node,
    }
    try:
        tree = _values.decode(data, tags)
    except RecursionError:
        raise Malformed("its state is nested too deep") from None
    _limit_depth(tree, 0)
    return tree


def _limit_depth(saved: object, depth: int) -> None:
    if depth > _values.MAX_DEPTH:
        raise Malformed("its state is nested too deep")
    if isinstance(saved, Node) or kind_of(saved) in CONTAINERS:
        for member in (saved.fields if isinstance(saved, Node) else saved_members(saved)).values():
            if type(member) not in _VALUES and type(member) is not Stored:
                _limit_depth(member, depth + 1)
