"""Short attention as two products around a softmax. Longer attention stays with torch, whose
kernel works in tiles and never holds all the scores."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

import torch

from emberjit.ir.nodes import Operand
from emberjit.ir.sizes import hint
from emberjit.ir.tensors import Tensor
from emberjit.ops.contractions import multiply
from emberjit.ops.declarations import Use, View, require
from emberjit.ops.layouts import numel
from emberjit.ops.values import Sizes, Value, exp, iota, maximum, number, read, where

MOST_SCORES = 1 << 21
# Up to here torch visits every key of a causal row too. Past it, a NaN in a later value differs.
MOST_CAUSAL_KEYS = 512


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
        keys = self.key.sizes[2]
        require(not use.assume.less(MOST_SCORES, numel((*self.query.sizes[:3], keys))))
        query, key, value = map(self._read, self[:3])
        rank = len(key.sizes)
        scale = self.scale
        if scale is None:
            scale = 1 / math.sqrt(max(1, use.constant(query.sizes[-1])))
        scores = multiply(use, query, key.arrange([*range(rank - 2), rank - 1, rank - 2]))
        scores = scores * number(use.scalar(scale, torch.float64), torch.float32)
        if self.is_causal:
            require(self.mask is None and not use.assume.less(MOST_CAUSAL_KEYS, keys))
            require(use.assume.holds(operator.lt, 0, scale))  # torch scales its minus infinities
            row, column = (iota(scores.sizes, rank - k).to(torch.int32) for k in (2, 1))
            scores = where(column <= row, scores, -math.inf)
        if self.mask is not None:
            mask = self._read(self.mask)
            if mask.dtype is torch.bool:
                mask = where(mask, number(0, torch.float32), -math.inf)
            require(mask.dtype is torch.float32)
            scores = scores + mask
        return multiply(use, _weights(scores), value)

    def _read(self, tensor: Tensor) -> Value:
        missing = 4 - len(tensor.sizes)
        sizes = self.grouped((1,) * missing + tensor.sizes)
        batch, head, *rest = (0,) * missing + tensor.strides
        heads = (head * sizes[2], head) if self.group > 1 else (head,)
        return read(View(tensor, sizes, (batch, *heads, *rest)).tensor())


def _weights(scores: Value) -> Value:
    """A softmax, except that a query that sees no key gives none any weight."""
    last = (len(scores.sizes) - 1,)
    powers = exp(scores - maximum(scores.reduce("maximum", last), torch.finfo(scores.dtype).min))
    return powers * (1 / maximum(powers.reduce("add", last), 1))
