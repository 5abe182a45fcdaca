"""What a checkpoint holds, from its document alone."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from emberjit.saving import _trees
from emberjit.saving._atomic import PathLike, locate
from emberjit.saving._sources import Source
from emberjit.saving._transfers import opened
from emberjit.saving._trees import Node, Stored


class Item(NamedTuple):
    """A tensor has a dtype and a shape. `text` describes it, or an object, or shows a value."""

    key: str
    text: str
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] | None = None


class Summary(NamedTuple):
    version: int
    ranks: int
    items: list[Item]

    def __str__(self) -> str:
        saved_by = f", saved by {self.ranks} ranks" if self.ranks > 1 else ""
        keys = [item.key if item.key.isprintable() else ascii(item.key) for item in self.items]
        width = min(max(map(len, keys), default=0), 60)
        lines = [f"{key:{width}}  {item.text}" for key, item in zip(keys, self.items)]
        return "\n".join([f"checkpoint, format version {self.version}{saved_by}", *lines])


def summarise(path: PathLike) -> Summary:
    """Of a file or a folder. No tensor is read, so damage to one goes unseen."""
    with opened(locate(path)) as (version, source):
        tree, _ = source.merged_tree()
        return Summary(version, source.world_size, list(_members(source, tree, "")))


def _members(source: Source, members: dict[Any, Any], key: str) -> Iterator[Item]:
    for name, saved in members.items():
        yield from _items(source, saved, _trees.child_key(key, name))


def _items(source: Source, saved: Any, key: str) -> Iterator[Item]:
    kind = _trees.saved_kind(saved)
    if isinstance(saved, Stored):
        tensor = source.saved(saved)
        yield Item(key, str(tensor), tensor.dtype, tensor.shape)
    elif kind in _trees.CONTAINERS:
        members = _trees.saved_members(saved)
        if kind in _trees.SEQUENCES and all(type(one) in _trees.ATOMS for one in members.values()):
            yield Item(key, _shown(saved))
        elif members:
            yield from _members(source, members, key)
        else:
            yield Item(key, "{}")
    elif isinstance(saved, Node):
        label = saved.label.rpartition(":")[2]
        yield Item(key, label if label.isprintable() else ascii(label))
        if kind in ("module", "optimizer", "object"):
            for part in (saved.fields.get(name) for name in ("state", "saveables")):
                yield from _items(source, part, key) if part is not None else ()
        elif kind != "generator":
            yield from _members(source, saved.fields, key)
    else:
        yield Item(key, _shown(saved))


def _shown(value: object) -> str:
    try:
        return " ".join(reprlib.repr(value).split())
    except ValueError:  # an int of more digits than Python prints
        return f"a long {type(value).__name__}"
