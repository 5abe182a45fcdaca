"""Attention as one term, or for very few queries as two products around a softmax."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

import torch

from emberjit.ir import terms
from emberjit.ir.nodes import Operand
from emberjit.ir.products import CAUSAL_BLOCK
from emberjit.ir.sizes import hint
from emberjit.ir.tensors import Tensor
from emberjit.ops.contractions import multiply, require_factors
from emberjit.ops.declarations import Use, View, require
from emberjit.ops.layouts import numel
from emberjit.ops.values import Sizes, Value, exp, maximum, number, read, where

MOST_SCORES = 1 << 21
FEW_QUERIES = 3  # which would leave most lanes of the attention kernel idle


class Attention(NamedTuple):
    """Operands of rank 4. Each head of the keys and values serves `group` heads of the queries.

    If that is more than one, the rule has fixed the numbers of heads.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    is_causal: bool
    scale: Operand
    group: int

    def grouped(self, sizes: Sizes) -> Sizes:
        """Sizes with the heads on two axes, of which the second is within a group."""
        if self.group == 1:
            return sizes
        batch, heads, *rest = sizes
        within = self.group if hint(heads) == hint(self.query.sizes[1]) else 1
        return (batch, hint(heads) // within, within, *rest)

    def formula(self, use: Use) -> Value:
        """The result, with its heads `grouped`."""
        queries, keys = self.query.sizes[2], self.key.sizes[2]
        query, key, value = map(self._read, self[:3])
        mask = None if self.mask is None else self._read(self.mask)
        require_factors(use, "matmul", query, key, value)
        require(mask is None or mask.dtype in (torch.bool, query.dtype))
        if use.result.requires_grad:  # the rule for the gradient holds all the scores
            require(not use.assume.less(MOST_SCORES, numel((*self.query.sizes[:3], keys))))
            require(not (self.is_causal and use.assume.less(CAUSAL_BLOCK, keys)))
            require(query.dtype is torch.float32)
        scale = self.scale
        if scale is None:
            scale = 1 / math.sqrt(max(1, use.constant(query.sizes[-1])))
        scale = use.scalar(scale, torch.float64)
        if self.is_causal:  # torch scales its minus infinities
            require(mask is None and use.assume.holds(operator.lt, 0, scale))
        elif type(queries) is int and queries <= FEW_QUERIES:
            return _spelled_out(use, query, key, value, mask, scale).to(query.dtype)
        operands = query.term, key.term, value.term, None if mask is None else mask.term
        term = terms.Attention(torch.float32, query.sizes, *operands, scale, self.is_causal)
        return Value(term).to(query.dtype)

    def _read(self, tensor: Tensor) -> Value:
        missing = 4 - len(tensor.sizes)
        sizes = self.grouped((1,) * missing + tensor.sizes)
        batch, head, *rest = (0,) * missing + tensor.strides
        heads = (head * sizes[2], head) if self.group > 1 else (head,)
        return read(View(tensor, sizes, (batch, *heads, *rest)).tensor())


def _spelled_out(
    use: Use, query: Value, key: Value, value: Value, mask: Value | None, scale: Operand
) -> Value:
    """As in torch, weights are rounded before their total divides them, and a query that sees no
    key gives none any weight."""
    last = len(key.sizes) - 1
    scores = multiply(use, query, key.arrange([*range(last - 1), last, last - 1]))
    scores = scores * number(scale, torch.float32)
    if mask is not None:
        is_bools = mask.dtype is torch.bool
        scores += where(mask, number(0, torch.float32), -math.inf) if is_bools else mask.widen()
    powers = exp(scores - maximum(scores.reduce("maximum", (last,)), torch.finfo(scores.dtype).min))
    share: Value = 1 / maximum(powers.reduce("add", (last,)), 1)
    if value.dtype is torch.float32:
        return multiply(use, powers * share, value)
    result: Value = multiply(use, powers.to(value.dtype), value) * share
    return result
