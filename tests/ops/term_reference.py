"""The meaning of terms, in plain torch calls, to check lowerings without a compiler."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import torch
from ops.tracing import evaluate_operand

from emberjit.ir import terms
from emberjit.ir.nodes import Node
from emberjit.ir.tensors import Tensor


class FailedCheck(Exception):
    """An index is out of range, or an integer is divided by zero."""


def _fma(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    if a.dtype is torch.float32:
        return (a.double() * b.double() + c.double()).float()

    def exact(x: float, y: float, z: float) -> float:
        rough = x * y + z
        if not math.isfinite(rough):
            return z if math.isfinite(x) and math.isfinite(y) and math.isinf(z) else rough
        return float(Fraction(x) * Fraction(y) + Fraction(z)) or (rough if rough == 0 else 0.0)

    parts = torch.broadcast_tensors(a, b, c)
    items = list(map(exact, *(part.flatten().tolist() for part in parts)))
    return torch.tensor(items, dtype=a.dtype).view(parts[0].shape)


def _divide(operation: str, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.is_floating_point():
        return torch.fmod(a.double(), b.double()).to(a.dtype)
    if (b == 0).any():
        raise FailedCheck
    negates = (b == -1) & b.dtype.is_signed  # the smallest integer would trap
    quotient = torch.div(a, torch.where(negates, 1, b), rounding_mode="trunc")
    quotient = torch.where(negates, -a, quotient)
    return quotient if operation == "quot" else a - quotient * b


_MAPS: dict[str, Any] = {
    "quot": lambda a, b: _divide("quot", a, b),
    "rem": lambda a, b: _divide("rem", a, b),
    "fma": _fma,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
}


def _reduce(operation: str, x: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    for axis in axes:
        if operation in ("add", "mul"):
            x = (x.sum if operation == "add" else x.prod)(axis, keepdim=True, dtype=x.dtype)
        else:
            x = (x.amax if operation in ("maximum", "or") else x.amin)(axis, keepdim=True)
    return x


def view_of(tensor: Tensor, values: dict[Node, Any]) -> torch.Tensor:
    """A tensor's elements, found through its memory's root as a kernel would find them."""
    root = values[tensor.memory.root]
    sizes, strides, offset = evaluate_operand((tensor.sizes, tensor.strides, tensor.offset), values)
    return root.detach().as_strided(sizes, strides, root.storage_offset() + offset)


def evaluate_term(term: terms.Term, values: dict[Node, Any]) -> torch.Tensor:
    known: dict[terms.Term, torch.Tensor] = {}

    def visit(term: terms.Term) -> torch.Tensor:
        if term not in known:
            known[term] = result = compute(term, evaluate_operand(term.sizes, values))
            assert result.dtype is term.dtype, term
            assert result.shape == evaluate_operand(term.sizes, values), term
        return known[term]

    def compute(term: terms.Term, sizes: tuple[int, ...]) -> torch.Tensor:
        assert 0 not in sizes
        match term:
            case terms.Read():
                return view_of(term.tensor, values).clone()
            case terms.Number():
                number = evaluate_operand(term.value, values)
                source = torch.float64 if isinstance(number, float) else torch.int64
                return torch.tensor(number, dtype=source).to(term.dtype)
            case terms.Iota():
                shape = [-1 if axis == term.axis else 1 for axis in range(len(sizes))]
                return torch.arange(sizes[term.axis]).view(shape).expand(sizes)
            case terms.Map():
                function = _MAPS.get(term.operation) or getattr(torch, term.operation)
                return function(*map(visit, term.operands))
            case terms.Cast():
                return visit(term.operand).to(term.dtype)
            case terms.Reduce():
                return _reduce(term.operation, visit(term.operand), term.axes)
            case terms.Arrange():
                x = visit(term.operand)
                named = [axis for axis in term.axes if axis is not None]
                moved = x.permute([*named, *(a for a in range(x.dim()) if a not in named)])
                return moved.reshape([1 if a is None else x.size(a) for a in term.axes]).expand(
                    sizes
                )
            case terms.Gather():
                x, indices = visit(term.operand), [visit(index) for index in term.indices]
                for index, own, size in zip(indices, term.indices, x.shape, strict=True):
                    if ((index < 0) | (index >= size)).any():
                        assert not (term.trusted or isinstance(own, terms.Iota))
                        raise FailedCheck
                return x[tuple(index.expand(sizes) for index in indices)]
            case terms.Product():
                products = visit(term.left).double() * visit(term.right).double()
                total = products.reshape(*sizes, -1).sum(-1)
                return (total if term.addend is None else total + visit(term.addend)).to(term.dtype)
            case terms.Convolution():
                options = term.steps, term.paddings, term.dilations, term.groups
                return torch.conv2d(visit(term.right), visit(term.left), None, *options)
            case terms.Attention():
                query, key, value = (
                    visit(x).double() for x in (term.left, term.right, term.values)
                )
                scores = query @ key.mT * evaluate_operand(term.scale, values)
                if term.is_causal:
                    scores = scores.where(scores.new_ones(scores.shape).tril() > 0, -torch.inf)
                if term.mask is not None:
                    mask = visit(term.mask)
                    scores += mask if mask.is_floating_point() else mask.double().log()
                sees_none = (scores == -torch.inf).all(-1, keepdim=True)
                return (scores.softmax(-1).masked_fill(sees_none, 0) @ value).float()
            case terms.Concatenate():
                return torch.cat([visit(part) for part in term.operands], term.axis)
        raise TypeError(term)

    with torch.autocast("cpu", enabled=False):
        return visit(term)
