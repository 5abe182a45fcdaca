"""Sums of products as terms, for the lowerings of matrix products and attention."""

from __future__ import annotations

from typing import Any

import torch

from emberjit.ir import terms
from emberjit.ir.assumptions import Condition
from emberjit.ir.products import BATCH_LOOPS
from emberjit.ops.declarations import Use, require
from emberjit.ops.values import Sizes, Value


def products_are_exact() -> bool:
    """False once the user has allowed torch to round the factors of float32 products."""
    settings: Any = torch.backends.mkldnn
    return settings.matmul.fp32_precision in ("none", "ieee")


def contract(
    use: Use, left: Value, right: Value, sizes: Sizes, addend: Value | None = None
) -> Value:
    """The sum of `left * right` over the axes after `sizes`, plus the addend."""
    rank = len(sizes)
    operands = [left, right] if addend is None else [left, right, addend]
    require(all(one.dtype is torch.float32 and 0 not in one.sizes for one in operands))
    require(use.result.dtype is torch.float32 and products_are_exact())
    use.assume.conditions.append(Condition(products_are_exact, ()))
    pairs = list(zip(left.sizes, right.sizes))
    require(all((a == 1) == (b == 1) for a, b in pairs[rank:]))
    if all((a == 1) == (b == 1) for a, b in pairs):
        total = (left * right).reduce("add", range(rank, len(pairs))).arrange(range(rank))
        return total if addend is None else total + addend
    require(sum(size != 1 for size in sizes) <= BATCH_LOOPS + 1)
    added = None if addend is None else addend.term
    return Value(terms.Product(left.dtype, sizes, left.term, right.term, added))


def multiply(use: Use, left: Value, right: Value, addend: Value | None = None) -> Value:
    """As `torch.matmul`, of operands whose sizes the rule has assumed to fit."""
    batch = use.broadcast(left.sizes[:-2], right.sizes[:-2])
    rows, columns = left.sizes[-2:-1], right.sizes[1:][-1:]

    def axes(x: Value, *last: int | None) -> list[int | None]:
        own = range(len(x.sizes) - 2)
        return [*[None] * (len(batch) - len(own)), *own, *last]

    a, b = len(left.sizes) - 1, len(right.sizes) - 1
    left = left.arrange(axes(left, *[a - 1] * len(rows), *[None] * len(columns), a))
    right = right.arrange(axes(right, *[None] * len(rows), *[b] * len(columns), b - len(columns)))
    return contract(use, left, right, (*batch, *rows, *columns), addend)
