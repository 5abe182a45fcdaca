"""Audit `emberjit.ops` on the samples of torch's OpInfo database.

Each sample is traced with constant and with symbolic sizes and numbers, and each trace is audited
on the same arguments, on other elements, and at other sizes and numbers. The tests take a few
samples; `PYTHONPATH=tests python -m ops.opinfo_audit [samples] [name...]` takes more.
"""

from __future__ import annotations

import random
import sys
import warnings
from collections import Counter
from typing import Any

import torch
from ops.auditing import audit, duplicate, varying
from ops.tracing import Cut, Varying, trace
from torch.utils import _pytree as pytree

DTYPES = torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float16, torch.float64

# These trust their indices or sizes, so that changed arguments can crash eager itself.
_UNCHECKED = (
    *("unpool", "ctc_loss", "embedding_bag", "segment_reduce", "lu_", "ldl_", "_unsafe", "sparse"),
    *("grid_sampl", "fractional", "_backward", "jiterator", "ormqr", "batch_norm", "as_strided"),
)


def operations() -> list[Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def _shuffled(value: Any, chance: random.Random) -> Any:
    if not isinstance(value, torch.Tensor) or 0 in value.stride() or not value.numel():
        return duplicate(value)
    picks = torch.tensor([chance.randrange(value.numel()) for _ in range(value.numel())])
    copy = duplicate(value)
    if value.numel() == 1 and value.dtype is torch.int64:
        return copy.add_(chance.choice((-1, 1)))
    return copy.copy_(value.flatten()[picks].view(value.shape))


def _resized(value: Any, sizes: dict[int, int], chance: random.Random) -> Any:
    """A tensor with other sizes in the same order of axes, or another number."""
    if isinstance(value, Varying):
        number = value.value
        if isinstance(number, float):
            return Varying(chance.choice((number, number, number * 0.5, -number, 0.0, 2.0)))
        return Varying(sizes.get(number, chance.choice((number,) * 4 + (number + 1, number - 1))))
    if not isinstance(value, torch.Tensor) or not value.numel():
        return duplicate(value)
    grown = value
    for axis, size in enumerate(value.shape):
        grown = grown.index_select(axis, torch.arange(sizes.get(size, size)) % size)
    order = sorted(range(value.dim()), key=lambda a: (-value.stride(a), value.size(a) == 1))
    return torch.empty_permuted(grown.shape, order, dtype=value.dtype).copy_(grown)


def _transposed(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.dim() < 2:
        return value
    order = [0, *range(2, value.dim()), 1] if value.dim() > 3 else list(range(value.dim()))[::-1]
    return torch.empty_permuted(value.shape, order, dtype=value.dtype).copy_(value)


def audit_sample(
    function: Any, sample: Any, chance: random.Random, tally: Counter[str], perturb: bool
) -> None:
    leaves, layout = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if any(t.layout is not torch.strided or t.numel() > 5000 for t in tensors):
        return
    if chance.random() < 0.3:
        leaves = list(map(_transposed, leaves))

    def call(*flat: Any) -> Any:
        first, args, keywords = pytree.tree_unflatten(flat, layout)
        return function(first, *args, **keywords)

    try:
        result = call(*map(duplicate, leaves))
        if isinstance(result, torch.Tensor) and chance.random() < 0.15:
            keywords = {**sample.kwargs, "out": torch.zeros_like(result)}
            leaves, layout = pytree.tree_flatten((sample.input, sample.args, keywords))
            call(*map(duplicate, leaves))
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
        return
    for symbolic, numbers in (False, False), (True, False), (True, True):
        args = list(map(varying, leaves)) if numbers else leaves
        try:
            traced = trace(call, *map(duplicate, args), symbolic=symbolic)
        except Cut:
            tally["cut"] += 1
            continue
        tally["calls"] += len(traced.calls)
        tally["lowered"] += sum(call.lowering is not None for call in traced.calls)
        assert audit(traced, *map(duplicate, args)), "its own arguments are turned away"
        if not perturb:
            continue
        audit(traced, *(_shuffled(arg, chance) for arg in args))
        for _ in range(3 * symbolic):
            found = {size for tensor in tensors for size in tensor.shape if size > 1}
            sizes = {n: max(2, n + chance.choice((0, 0, -2, -1, 1, 2, 3, n))) for n in found}
            tally["resized"] += audit(traced, *(_resized(arg, sizes, chance) for arg in args))


def audit_operation(info: Any, dtype: torch.dtype, count: int, tally: Counter[str]) -> None:
    if dtype not in info.supported_dtypes("cpu"):
        return
    chance = random.Random(f"{info.name} {info.variant_test_name} {dtype}")
    torch.manual_seed(0)
    perturb = not any(part in info.name for part in _UNCHECKED)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = list(info.sample_inputs("cpu", dtype))
        for sample in chance.sample(samples, min(count, len(samples))):
            variants = [info.op, info.op, info.method_variant, info.inplace_variant]
            function = chance.choice(variants) or info.op
            try:
                audit_sample(function, sample, chance, tally, perturb)
            except Exception as error:
                error.add_note(f"{info.name} in {dtype} on {sample.summary()}")
                raise


def main(count: int = 8, *names: str) -> int:
    torch.set_num_threads(1)
    tally: Counter[str] = Counter()
    for info in operations():
        for dtype in DTYPES if not names or info.name in names else ():
            try:
                audit_operation(info, dtype, int(count), tally)
            except Exception as error:
                tally["wrong"] += 1
                print(repr(error)[:300], *getattr(error, "__notes__", ()), sep="\n  ", flush=True)
    print(dict(tally))
    return int(tally["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
