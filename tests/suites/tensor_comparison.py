"""Calling a function plainly and jitted on equal arguments, and comparing all that can be seen."""

from __future__ import annotations

import argparse
import copy
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from conformance.harness import difference, snapshot
from torch.utils import _pytree as pytree

import emberjit
from emberjit.runtime.errors import Refusal

# A call records, or replays; one after a cut, or after a size has changed, may record again.
MOST_CALLS = 5


class Setting:
    """Where arguments are put, and how many calls on them must replay."""

    device = "cpu"
    replays = 1


class Mismatch(AssertionError):
    pass


def duplicate(tree: Any, device: str | None = None) -> Any:
    """A copy that keeps strides, offsets, identity and shared memory."""
    storages: dict[int, torch.UntypedStorage] = {}
    copies: dict[int, Any] = {}

    def tensor(original: torch.Tensor) -> torch.Tensor:
        if original.layout is not torch.strided or original.is_quantized or original.is_meta:
            return original.detach().clone()
        storage = original.untyped_storage()
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        copied = whole.to(device or whole.device, copy=True).untyped_storage()
        storage = storages.setdefault(storage.data_ptr(), copied)
        made = torch.empty(0, dtype=original.dtype, device=storage.device)
        made.set_(storage, original.storage_offset(), original.shape, original.stride())
        made = made.conj() if original.is_conj() else made
        return made.requires_grad_(original.requires_grad)

    def leaf(value: Any) -> Any:
        if id(value) not in copies:
            is_module = isinstance(value, torch.nn.Module)
            make = tensor if isinstance(value, torch.Tensor) else copy.deepcopy
            copies[id(value)] = make(value) if is_module or make is tensor else value
        return copies[id(value)]

    return pytree.tree_map(leaf, tree, is_leaf=lambda value: isinstance(value, torch.Size))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _shown(tree: Any) -> Any:
    """NumPy, through which values are compared, cannot hold some of torch's tensors."""

    def plainer(tensor: torch.Tensor) -> Any:
        if not _is_unusual(tensor):
            return tensor
        values = None if tensor.is_meta else tensor.flatten().to(torch.complex64)
        return tensor.dtype, tensor.shape, values

    unusual = any(map(_is_unusual, tensors_in(tree)))
    return pytree.tree_map_only(torch.Tensor, plainer, tree) if unusual else tree


def _is_unusual(tensor: torch.Tensor) -> bool:
    is_tiny_float = tensor.is_floating_point() and tensor.itemsize == 1
    return is_tiny_float or tensor.dtype is torch.complex32 or tensor.is_meta or tensor.dim() > 64


def observe(function: Callable[..., Any], args: Sequence[Any], seed: int) -> dict[str, Any]:
    """The result or the error, the arguments afterwards, and the state of the random stream."""
    torch.default_generator.manual_seed(seed)
    if Setting.device == "cuda":
        torch.cuda.manual_seed(seed)
    given = tensors_in(args)
    try:
        result = function(*args)
    except Refusal:
        raise
    except Exception as error:
        result = f"{type(error).__name__}: {error}"
    strided = [t for t in tensors_in(result) if t.layout is torch.strided and t.numel()]
    # How often torch has written a result that is new says nothing about the program.
    memories = {t.untyped_storage().data_ptr() for t in given if t.layout is torch.strided}
    views = [t for t in strided if t.untyped_storage().data_ptr() in memories]
    return {
        "seen": snapshot(_shown({"result": result, "args": args})).tree,
        "offsets": [tensor.storage_offset() for tensor in strided],
        "versions": [t._version for t in (*given, *views) if not t.is_inference()],
        "next draws": [
            torch.randint(1 << 62, (), device=d).item() for d in ("cpu", Setting.device)
        ],
        "grad mode": torch.is_grad_enabled(),
    }


def with_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    """Backpropagate unequal weights from whatever the function returns."""

    def step(*args: Any) -> Any:
        result = function(*args)
        outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
        weights = [torch.arange(t.numel()).remainder(3).add(1).view(t.shape).to(t) for t in outputs]
        if outputs:
            torch.autograd.backward(outputs, weights)
        return result

    return step


def compare(
    plain: Callable[..., Any],
    jitted: Callable[..., Any],
    args: Sequence[Any],
    *,
    through: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function,
    differ: Callable[[Any, Any], str | None] = lambda *pair: difference(*pair, exact=False),
) -> bool:
    """Call until a call replays, and say whether one did. `through` wraps both functions."""
    with warnings.catch_warnings(action="ignore"):
        expected = observe(through(plain), duplicate(args), seed=0)
        replays = 0
        for number in range(MOST_CALLS + Setting.replays - 1):
            before = emberjit.stats(jitted).replayed
            actual = observe(through(jitted), duplicate(args), seed=0)
            replayed = emberjit.stats(jitted).replayed > before
            if found := differ(expected, actual):
                kind = "replay" if replayed else "recording"
                raise Mismatch(f"call {number + 1}, a {kind}: {' '.join(found.split())}")
            replays += replayed
            if replays == Setting.replays:
                return True
    return False


def suite_options(description: str | None, samples: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-k", default="", help="beginnings of names, separated by commas")
    parser.add_argument("--samples", type=int, default=samples, help="how many of each; 0 for all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", default="1/1", help="which part to run, as in 2/4")
    return parser


def chosen(entries: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    part, parts = map(int, options.shard.split("/"))
    names = [name for name in entries if name.startswith(tuple(options.k.split(",")))]
    return {name: entries[name] for name in names[part - 1 :: parts]}


class Tally(Counter[str]):
    """Counts of outcomes. `wrong` has a line for each comparison that failed."""

    def __init__(self) -> None:
        super().__init__()
        self.wrong: list[str] = []

    def judge(self, label: str, comparison: Callable[[], bool]) -> None:
        try:
            self["replayed" if comparison() else "right but not replayed"] += 1
        except (Mismatch, Refusal) as error:
            self["wrong"] += 1
            self.wrong.append(f"{label}: {str(error)[:400]}")
            print(self.wrong[-1], flush=True)

    def report(self) -> int:
        print(", ".join(f"{count} {outcome}" for outcome, count in sorted(self.items())))
        compared = self["replayed"] + self["right but not replayed"]
        print(f"{compared} passed, {len(self.wrong)} failed")
        return int(bool(self.wrong) or not compared)
