"""A restore that happens whole or not at all.

Planning changes nothing, and collects problems. Then checksums are verified, new tensors are
filled, and the *attempts* run: other people's code, each with a way to undo it. Only when all have
succeeded are tensors and containers overwritten, which cannot fail and so needs no copies.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from emberjit.saving import _sources, _trees
from emberjit.saving._shards import inner_tensors, is_sharded, sharded_like, shards_of
from emberjit.saving._slices import Slice
from emberjit.saving._sources import Copy, Saved, Source, tensor_text
from emberjit.saving._trees import Node, Stored
from emberjit.saving._unpacking import SUB_BYTE, overwrite, usable

Undo = Callable[[], object]


class Problem(NamedTuple):
    """`kind` is "missing", "unexpected" or "mismatched"."""

    kind: str
    key: str
    detail: str = ""


class Attempt(NamedTuple):
    """`remember` runs just before `run`, and returns what undoes it."""

    key: str
    remember: Callable[[], Undo]
    run: Callable[[], object]


class Plan:
    def __init__(self, source: Source, partial: bool) -> None:
        self.source, self.partial = source, partial
        self.problems: list[Problem] = []
        # Differences that an object's own code may allow for. They explain its failure.
        self.doubts: list[Problem] = []
        self.attempts: list[Attempt] = []
        self.assignments: list[Callable[[], object]] = []
        # What can be planned only when all modules have been, and the tensors that those resize.
        self.postponed: list[Callable[[], object]] = []
        self.resizable: set[int] = set()
        self._fills: list[Copy] = []
        self._overwrites: dict[object, tuple[str, Copy]] = {}
        self._made: dict[object, torch.Tensor] = {}
        self._memories: dict[object, dict[int, torch.Tensor]] = {}

    def report(self, kind: str, key: str, detail: str = "") -> None:
        self.problems.append(Problem(kind, key, detail))

    def mismatch(self, key: str, saved: object, here: str) -> None:
        text = str(saved) if isinstance(saved, Saved) else _trees.described(saved)
        self.report("mismatched", key, f"{text} was saved, and here is {here}")

    def doubt(self, key: str, saved: Saved, here: str) -> None:
        self.doubts.append(Problem("mismatched", key, f"{saved} was saved, and here is {here}"))

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """What is overwritten in here is new, and must be ready for the attempts."""
        kept, self._overwrites = self._overwrites, {}
        yield
        self._fills += [one for _, one in self._overwrites.values()]
        self._overwrites = kept

    def attempt_setting(
        self, key: str, get: Callable[[], Any], put: Callable[[Any], object], value: object
    ) -> None:
        def remember() -> Undo:
            old = copied(get())
            return lambda: put(old)

        self.attempts.append(Attempt(key, remember, lambda: put(value)))

    def lookup(self, saved: object, key: str, here: str = "a tensor") -> Saved | None:
        if isinstance(saved, Stored):
            return self.source.saved(saved)
        self.mismatch(key, saved, here)
        return None

    def covers(self, saved: Saved, box: Slice, key: str) -> bool:
        if gaps := saved.gaps(box):
            self.report("missing", key, f"the slice '{gaps[0]}' was not saved")
        return not gaps

    def overwrite(self, target: torch.Tensor, stored: object, key: str) -> None:
        """Plan to restore a tensor in place."""
        is_subclass = type(target) not in (torch.Tensor, torch.nn.Parameter)
        if is_subclass and (inner := inner_tensors(target)) is not None:
            if not isinstance(stored, Node) or list(stored.fields) != list(inner):
                return self.mismatch(key, stored, f"a {type(target).__name__}")
            for name, one in inner.items():
                self.overwrite(one, stored.fields[name], f"{key}/{name}")
            return None
        if (saved := self.lookup(stored, key)) is None:
            return None
        if not fits(saved, target):
            return self.mismatch(key, saved, text_of(target))
        if saved.whole and saved.kind == "dense" and not is_subclass:
            self._overwrite_dense(Copy(saved, saved.whole.box, target), key)
        elif saved.kind == "dense":
            boxes = (
                shards_of(target) if is_sharded(target) else [(Slice.whole(saved.shape), target)]
            )
            if all(self.covers(saved, box, key) for box, _ in boxes):
                for box, local in boxes:
                    self._overwrite_dense(Copy(saved, box, local), key)
        elif saved.kind != "meta":
            value = self.new_tensor(stored, key, target.device)
            self.attempt_setting(key, lambda: target, lambda one: overwrite(target, one), value)
        return None

    def _overwrite_dense(self, new: Copy, key: str) -> None:
        target = new.target
        if not target.numel():
            return
        if target.untyped_storage().nbytes() == 0:
            return self.report("mismatched", key, "its memory has been freed")
        place = target.device, target.data_ptr(), target.shape, target.stride(), target.dtype
        first_key, first = self._overwrites.setdefault(
            (*place, target.is_conj(), target.is_neg()), (key, new)
        )
        if first is not new and not _are_equal(first, new):
            self.report("mismatched", key, f"it is tied to {first_key!r}, and was saved unlike it")

    def new_tensor(self, stored: Any, key: str, like: object = None) -> Any:
        """A tensor for a saved one, placed as `like` is. It may be empty until the plan runs."""
        saved = self.source.saved(stored)
        if is_sharded(like) and saved.kind == "dense" and 0 < len(saved.shape) == like.dim():  # type: ignore[attr-defined]
            made = sharded_like(like, saved.shape, saved.dtype)
            for box, local in shards_of(made):
                if self.covers(saved, box, key):
                    self._fills.append(Copy(saved, box, local))
            return made
        device = like.device if isinstance(like, torch.Tensor) else like
        if not isinstance(device, torch.device) or device.type == "meta":
            device = usable(saved.device)
        if saved.whole is None:
            return self.new_box(saved, Slice.whole(saved.shape), key, device)
        piece, identity = saved.whole, (id(saved.whole.record), device)
        if identity not in self._made:
            if piece.record.is_plain:
                made = self.new_box(saved, piece.box, key, device)
            else:
                memories = self._memories.setdefault((piece.tensors, device), {})
                made = piece.tensors.load([piece.name], device, memories)[piece.name]
            self._made[identity] = made
        return self._made[identity]

    def new_box(self, saved: Saved, box: Slice, key: str, device: torch.device) -> Any:
        if not self.covers(saved, box, key):
            return None
        made = torch.empty(box.shape, dtype=saved.dtype, device=device)
        self._fills.append(Copy(saved, box, made))
        return made

    def read_now(self, stored: Stored, key: str) -> Any:
        """A new CPU tensor that has its elements already."""
        saved, count = self.source.saved(stored), len(self._fills)
        if saved.whole is not None:
            return saved.whole.tensors.load([saved.whole.name])[saved.whole.name]
        made = self.new_box(saved, Slice.whole(saved.shape), key, torch.device("cpu"))
        _sources.perform(self._fills[count:])
        del self._fills[count:]
        return made

    def prepare(self) -> None:
        """All that can fail for the file's sake."""
        _sources.verify([*self._fills, *(one for _, one in self._overwrites.values())])
        _sources.perform(self._fills)

    @contextlib.contextmanager
    def undoing(self) -> Iterator[Callable[[], None]]:
        """Gives what runs the attempts, and undoes those if the block fails."""
        with contextlib.ExitStack() as undos:

            def run() -> None:
                for attempt in self.attempts:
                    undo = attempt.remember()
                    undos.callback(undo)
                    try:
                        attempt.run()
                    except Exception as error:
                        is_explained = any(one.key.startswith(attempt.key) for one in self.doubts)
                        if not (self.partial and is_explained):
                            raise Refusal(attempt.key, error) from error
                        undo()

            yield run
            undos.pop_all()

    def commit(self) -> None:
        _sources.perform(one for _, one in self._overwrites.values())
        for assign in self.assignments:
            assign()


class Refusal(Exception):
    """An attempt failed. The arguments are its key and its error."""


def kind_of_tensor(tensor: torch.Tensor) -> str:
    if tensor.is_meta or tensor.is_quantized:
        return "meta" if tensor.is_meta else "quantized"
    if tensor.layout is torch.strided:
        return "nested" if tensor.is_nested else "dense"
    return str(tensor.layout).removeprefix("torch.").lstrip("_")


def text_of(tensor: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor):
        return "an uninitialised tensor"
    shape = () if tensor.is_nested else tensor.shape
    return tensor_text(kind_of_tensor(tensor), tensor.dtype, shape)


def fits(saved: Saved, tensor: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor):
        return False
    shape = () if tensor.is_nested else tensor.shape
    return (saved.kind, saved.dtype, saved.shape) == (kind_of_tensor(tensor), tensor.dtype, shape)


def _are_equal(one: Copy, other: Copy) -> bool:
    places = [[(piece.identity, box) for piece, box in each.parts()] for each in (one, other)]
    if places[0] == places[1]:
        return True
    blanks = [torch.empty(one.box.shape, dtype=one.saved.dtype, device="cpu") for _ in range(2)]
    _sources.perform([one._replace(target=blanks[0]), other._replace(target=blanks[1])])
    return torch.equal(*(blank.view(-1).view(torch.uint8) for blank in blanks))


def copied(state: object) -> Any:
    """A copy of containers, tensors and arrays, which shares the objects that are in them."""
    memo: dict[int, Any] = {}
    for leaf, kind in _trees.leaves_of(state):
        if kind == "tensor" and leaf.dtype in SUB_BYTE:
            memo[id(leaf)] = leaf.detach()
        elif kind == "tensor" and not torch.nn.parameter.is_lazy(leaf):
            memo[id(leaf)] = made = leaf.detach().clone().requires_grad_(leaf.requires_grad)
            if type(leaf) is torch.nn.Parameter:
                memo[id(leaf)] = torch.nn.Parameter(made, leaf.requires_grad)
        elif kind not in ("array", "value"):
            memo[id(leaf)] = leaf
    return copy.deepcopy(state, memo)
