"""An open checkpoint, of one rank or of many: its tree, and tensors that may be in slices."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from emberjit.saving import _trees
from emberjit.saving._fields import Malformed, dtype_named, expect, field, sizes
from emberjit.saving._packing import QUANTIZED, may_overlap_itself
from emberjit.saving._slices import Slice, uncovered
from emberjit.saving._trees import Node, Stored
from emberjit.saving._unpacking import Record, Tensors, overwrite

KIND, VERSION = "checkpoint", 1


class Piece(NamedTuple):
    box: Slice
    tensors: Tensors
    name: str

    @property
    def record(self) -> Record:
        return self.tensors.records[self.name]

    @property
    def identity(self) -> object:
        """Equal for pieces that are the same bytes of the same file."""
        places = [
            (
                self.tensors.spans[one.memory],
                one.offset,
                one.strides,
                one.flag("conj"),
                one.flag("neg"),
            )
            for one in self.record.dense_parts()
            if one.memory is not None
        ]
        return self.box, self.record.dtype, *places


class Saved(NamedTuple):
    """A saved tensor. One that was saved `whole` is its only piece."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: list[Piece]
    whole: Piece | None = None

    @property
    def kind(self) -> str:
        if self.whole is None:
            return "dense"
        record = self.whole.record
        return "meta" if record.memory is None and record.kind == "dense" else record.kind

    @property
    def device(self) -> torch.device:
        return self.pieces[0].record.device if self.pieces else torch.device("cpu")

    def gaps(self, box: Slice) -> list[Slice]:
        return [] if self.whole else uncovered(box, [piece.box for piece in self.pieces])

    def __str__(self) -> str:
        return tensor_text(self.kind, self.dtype, self.shape)


class Copy(NamedTuple):
    """A box of a saved tensor, and the dense tensor that gets it."""

    saved: Saved
    box: Slice
    target: torch.Tensor

    def parts(self) -> list[tuple[Piece, Slice]]:
        """What each piece gives. Of replicas the first is taken."""
        if self.saved.whole and self.box.numel:
            return [(self.saved.whole, self.box)]
        parts: list[tuple[Piece, Slice]] = []
        rest = [self.box]
        for piece in self.saved.pieces:
            parts += [(piece, common) for one in rest if (common := one.overlap(piece.box))]
            rest = [left for one in rest for left in one.without(piece.box)]
        return parts


def tensor_text(kind: str, dtype: torch.dtype, shape: Sequence[int]) -> str:
    text = f"{str(dtype).removeprefix('torch.')}{list(shape)}"
    return text if kind == "dense" else f"{kind} {text}"


class Source:
    """`ranks` has each saving rank's document and tensors. This process reads as rank `rank`."""

    def __init__(self, ranks: Sequence[tuple[object, Tensors]], rank: int = 0) -> None:
        self._ranks = ranks
        first = rank % len(ranks)
        self._order = [first, *(n for n in range(len(ranks)) if n != first)]
        self._sliced: dict[str, Saved] = {}
        for document, tensors in (ranks[n] for n in self._order):
            for name, record in field(document, "slices", dict).items():
                self._add_slices(name, record, tensors)

    def _add_slices(self, name: str, json: object, tensors: Tensors) -> None:
        dtype, shape = dtype_named(field(json, "dtype", str)), sizes(json, "shape")
        saved = self._sliced.setdefault(name, Saved(dtype, shape, []))
        if (saved.dtype, saved.shape) != (dtype, shape) or dtype in QUANTIZED:
            raise Malformed(f"the slices of {name!r} differ in dtype or in full shape")
        if math.prod(max(size, 1) for size in shape) >> 58:
            raise Malformed(f"the shape of {name!r} is too large")
        for listed in field(json, "pieces", list):
            pair = dict(zip(("starts", "name"), expect(listed, list, "a piece")))
            starts, record = sizes(pair, "starts"), tensors.records.get(field(pair, "name", str))
            if record is None or record.memory is None or record.dtype != dtype:
                raise Malformed(f"a slice of {name!r} is missing")
            if may_overlap_itself(record.shape, record.strides):
                raise Malformed(f"a slice of {name!r} has more elements than bytes")
            if not len(starts) == len(record.shape) == len(shape) or any(
                start + size > full for start, size, full in zip(starts, record.shape, shape)
            ):
                raise Malformed(f"a slice of {name!r} leaves its shape")
            saved.pieces.append(Piece(Slice(shape, starts, record.shape), tensors, pair["name"]))

    @property
    def world_size(self) -> int:
        return len(self._ranks)

    def tree(self) -> dict[Any, Any]:
        return self._tree_of(self._order[0])

    def _tree_of(self, rank: int) -> dict[Any, Any]:
        document = expect(self._ranks[rank][0], dict, "a rank's document")
        return expect(_trees.from_json(document.get("state"), rank), dict, "the state")

    def merged_tree(self) -> tuple[dict[Any, Any], list[str]]:
        """With what only other ranks saved, and the keys of which they saved other values."""
        tree, differing = self.tree(), dict[str, None]()

        def merge(mine: Any, other: Any, key: str) -> None:
            if isinstance(mine, Node) and isinstance(other, Node) and mine.kind == other.kind:
                if mine.kind == "module":
                    merge(_trees.part(mine, "state"), _trees.part(other, "state"), key)
                    return
            elif isinstance(mine, dict) and isinstance(other, dict):
                for name, one in other.items():
                    if mine.setdefault(name, one) is not one:
                        merge(mine[name], one, _trees.child_key(key, name))
                return
            if self._content(mine) != self._content(other):
                differing[key] = None

        for rank in self._order[1:]:
            merge(tree, self._tree_of(rank), "")
        return tree, list(differing)

    def _content(self, saved: Any) -> object:
        """Equal for equal values, since ranks store equal bytes once."""
        if isinstance(saved, Stored):
            whole = self.saved(saved).whole
            return saved.name if whole is None else whole.identity
        if isinstance(saved, Node):
            return saved.kind, self._content(saved.fields)
        if _trees.kind_of(saved) in _trees.CONTAINERS:
            return [(name, self._content(one)) for name, one in _trees.saved_members(saved).items()]
        return _trees.to_json(saved)

    def saved(self, stored: Stored) -> Saved:
        tensors = self._ranks[stored.rank][1]
        if (record := tensors.records.get(stored.name)) is not None:
            piece = Piece(Slice.whole(record.shape), tensors, stored.name)
            return Saved(record.dtype, record.shape, [piece], piece)
        if stored.name not in self._sliced:
            raise Malformed(f"the tensor {stored.name!r} is missing")
        return self._sliced[stored.name]

    def incomplete(self) -> dict[str, Slice]:
        """For each sliced tensor that has one, a part that no rank saved."""
        gaps = {name: one.gaps(Slice.whole(one.shape)) for name, one in self._sliced.items()}
        return {name: boxes[0] for name, boxes in gaps.items() if boxes}


def verify(copies: Iterable[Copy]) -> None:
    names: dict[Tensors, list[str]] = collections.defaultdict(list)
    for copy in copies:
        for piece, _ in copy.parts():
            names[piece.tensors].append(piece.name)
    for tensors, listed in names.items():
        tensors.verify(listed)


def perform(copies: Iterable[Copy]) -> None:
    whole: dict[Tensors, list[tuple[str, torch.Tensor]]] = collections.defaultdict(list)
    with torch.inference_mode():
        for copy in copies:
            for piece, box in copy.parts():
                target = copy.target if box == copy.box else copy.target[box.index_in(copy.box)]
                if box == piece.box:
                    whole[piece.tensors].append((piece.name, target))
                else:
                    overwrite(target, piece.tensors.load_part(piece.name, box.index_in(piece.box)))
    for tensors, targets in whole.items():
        tensors.copy_into(targets)
