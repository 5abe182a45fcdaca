"""Gradients of matrix products and of attention."""

from __future__ import annotations

import math
from typing import Any

import torch

from emberjit.ir.nodes import Operand
from emberjit.ir.tensors import Tensor
from emberjit.ops import products
from emberjit.ops.gradients.declarations import derive
from emberjit.ops.gradients.pointwise import scaled, unless
from emberjit.ops.gradients.tape import Traced
from emberjit.ops.layouts import contiguous_strides
from emberjit.ops.values import Sizes


def _rows(x: Traced) -> Any:
    return x if x.rank == 2 else x.reshape(-1, x.shape[-1])


def _flipped(x: Traced) -> Any:
    return x.transpose(-1, -2)


def _is_by_columns(strides: Sizes) -> bool:
    return strides[-2] == 1 and strides[-1] != 1


def _of_left(grad: Traced, right: Traced, left_strides: Sizes) -> Any:
    if right.rank > 2:
        return grad @ _flipped(right)
    if grad.rank == 2 and _is_by_columns(left_strides):
        return (right @ grad.t()).t()
    return (_rows(grad) @ right.t()).reshape(*grad.shape[:-1], right.shape[0])


def _of_right(grad: Traced, left: Traced, right_strides: Sizes) -> Any:
    """A matrix gets its gradient in its own layout, so that `.grad` can take it without a copy."""
    if len(right_strides) > 2:
        return _flipped(left) @ grad
    if _is_by_columns(right_strides):
        return (_rows(grad).t() @ _rows(left)).t()
    return _rows(left).t() @ _rows(grad)


def _refolded(**operands: Tensor) -> list[str]:
    """The operands that eager may copy, to fold or to broadcast their batch axes."""
    batches = {tensor.sizes[:-2] for tensor in operands.values()} - {()}
    return [
        name
        for name, tensor in operands.items()
        if len(tensor.sizes) > 2
        and (len(batches) > 1 or tensor.strides != contiguous_strides(tensor.sizes))
    ]


def _copied_by_matmul(x: Tensor, other: Tensor) -> list[str]:
    """For a matrix that is trained, eager transposes and folds a batch on its right."""
    folds = x.requires_grad and len(x.sizes) == 2 < len(other.sizes)
    return ["other"] if folds else _refolded(x=x, other=other)


def _batched(**operands: Tensor) -> list[str]:
    return [name for name, tensor in operands.items() if len(tensor.sizes) > 2]


def _are_matrices(*tensors: Tensor) -> bool:
    return all(len(t.sizes) > 1 and 0 not in t.sizes for t in tensors)


derive(
    products.matmul,
    when=lambda x, other: _are_matrices(x, other),
    copies=_copied_by_matmul,
    views=lambda x, other: _batched(x=x, other=other),
    is_product=True,
    x=lambda grad, other, x_strides: _of_left(grad, other, x_strides),
    other=lambda grad, x, other_strides: _of_right(grad, x, other_strides),
)
derive(
    products.matmul,
    when=lambda x, other: len(x.sizes) == len(other.sizes) == 1,
    x=lambda grad, other: grad * other,
    other=lambda grad, x: grad * x,
)
derive(
    products.add_product,
    when=lambda mat1, mat2: _are_matrices(mat1, mat2),
    is_product=True,
    x=lambda grad, beta: scaled(grad, beta),
    mat1=lambda grad, mat2, mat1_strides, alpha: scaled(_of_left(grad, mat2, mat1_strides), alpha),
    mat2=lambda grad, mat1, mat2_strides, alpha: scaled(_of_right(grad, mat1, mat2_strides), alpha),
)
derive(
    products.linear,
    when=lambda x, weight: len(weight.sizes) == 2 and 0 not in x.sizes,
    copies=lambda x: _refolded(x=x),
    views=lambda x: ["weight", *_batched(x=x)],
    is_product=True,
    bias=lambda grad: grad,
    x=lambda grad, weight, x_sizes: (_rows(grad) @ weight).reshape(x_sizes),
    weight=lambda grad, x: _rows(grad).t() @ _rows(x),
)
derive(
    products.outer,
    x=lambda grad, vec2: (grad * vec2).sum(1),
    vec2=lambda grad, x: (grad * x.unsqueeze(1)).sum(0),
)


def _is_short(query: Tensor, key: Tensor, value: Tensor, is_lowered: bool) -> bool:
    """Only what torch gives to its fused kernel, which saves its operands and its result.

    The lowering has guarded that all the scores fit in memory.
    """
    tensors = query, key, value
    return (
        all(len(t.sizes) == 4 and t.strides[-1] == 1 and 0 not in t.sizes for t in tensors)
        and is_lowered
        and query.sizes[:2] == key.sizes[:2] == value.sizes[:2]
        and type(query.sizes[-1]) is int
        and query.sizes[-1] == value.sizes[-1]
    )


def _attend(
    grad: Traced,
    query: Traced,
    key: Traced,
    value: Traced,
    result: Traced,
    attn_mask: Any,
    is_causal: bool,
    scale: Operand,
) -> dict[str, Any]:
    """The weights are computed again. A query that sees no key has none."""
    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = scaled(query @ _flipped(key), factor)
    if is_causal:
        places = [grad.positions(axis, scores.shape[axis], 4) for axis in (2, 3)]
        scores = scores.where(places[0] >= places[1], -math.inf)
    if attn_mask is not None:
        is_mask = attn_mask.dtype is torch.bool
        scores = scores.where(attn_mask, -math.inf) if is_mask else scores + attn_mask
    weights = scores.softmax(-1)
    if attn_mask is not None:
        weights = unless(scores.amax(-1, keepdim=True).eq(-math.inf), weights)
    shared = (grad * result).sum(-1, keepdim=True)
    slopes = scaled(weights * (grad @ _flipped(value) - shared), factor)
    return {
        "query": slopes @ key,
        "key": _flipped(slopes) @ query,
        "value": _flipped(weights) @ grad,
    }


derive(
    products.attention,
    when=_is_short,
    copies=lambda attn_mask: ("attn_mask",) if attn_mask and attn_mask.dtype is torch.bool else (),
    is_product=True,
    query=_attend,
    key=_attend,
    value=_attend,
)
