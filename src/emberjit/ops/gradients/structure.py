"""Gradients of views, copies, joins and indexing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from emberjit.ir.nodes import Operand
from emberjit.ir.tensors import Tensor
from emberjit.ops import indexing, movement, views
from emberjit.ops.declarations import spread
from emberjit.ops.gradients.declarations import derive
from emberjit.ops.gradients.pointwise import same, unless
from emberjit.ops.gradients.tape import Tape, Traced
from emberjit.ops.values import Sizes
from emberjit.ops.views import replaced


def axis_of(tape: Tape, dim: Operand, rank: int) -> int:
    axis: int = tape.known(dim) % max(rank, 1)
    return axis


def _reshaped(grad: Traced, x_sizes: Sizes) -> Any:
    return grad.reshape(x_sizes)


derive(views.clone, views.expand, x=same)
derive(views.convert, x=same, args=None, options=None)
derive(views.expand_as, x=same, other=None)
derive(views.reshape, views.flatten, views.ravel, views.unflatten, x=_reshaped)
derive(views.squeeze, views.unsqueeze, x=_reshaped)
derive(views.reshape_as, x=_reshaped, other=None)
derive(views.transpose, x=lambda grad, dim0, dim1: grad.transpose(dim0, dim1))
derive(views.reverse_axes, x=lambda grad: grad.permute(list(range(grad.rank))[::-1]))
derive(
    views.transpose_matrices, when=lambda x: len(x.sizes) > 1, x=lambda grad: grad.transpose(-1, -2)
)
derive(views.move_axes, x=lambda grad, source, destination: grad.movedim(destination, source))


def _unpermuted(grad: Traced, order: Sequence[Operand], dims: Operand, tape: Tape) -> Any:
    axes = [axis_of(tape, dim, grad.rank) for dim in spread(order or (dims,))]
    return grad.permute([axes.index(axis) for axis in range(grad.rank)])


derive(views.permute, x=_unpermuted)


def _among_zeros(grad: Traced, sizes: Sizes, view: Callable[[Traced], Traced]) -> Any:
    whole = grad.new_zeros(sizes)
    view(whole).copy_(grad)
    return whole


derive(
    views.select,
    x=lambda grad, x_sizes, dim, index: _among_zeros(grad, x_sizes, lambda z: z.select(dim, index)),
)
derive(
    views.narrow,
    x=lambda grad, x_sizes, dim, start, length: _among_zeros(
        grad, x_sizes, lambda z: z.narrow(dim, start, length)
    ),
)
derive(
    views.diagonal,
    x=lambda grad, x_sizes, offset, dim1, dim2: _among_zeros(
        grad, x_sizes, lambda z: z.diagonal(offset, dim1, dim2)
    ),
)
derive(
    indexing.getitem,
    when=lambda x, result: result.memory is x.memory and not _selects_all(x, result),
    x=lambda grad, x_sizes, index: _among_zeros(grad, x_sizes, lambda z: z[index]),
)
# Eager's is new memory here too, which a leaf may take for its `.grad`.
derive(
    indexing.getitem,
    when=lambda x, result: result.memory is x.memory,
    x=lambda grad, x_sizes: grad.reshape(x_sizes).clone(),
)


def _selects_all(x: Tensor, result: Tensor) -> bool:
    return [n for n in x.sizes if n != 1] == [n for n in result.sizes if n != 1]


def _filled(grads: Sequence[Traced | None], sizes: Sequence[Sizes]) -> list[Traced]:
    some = next(grad for grad in grads if grad is not None)
    return [some.new_zeros(own) if grad is None else grad for grad, own in zip(grads, sizes)]


derive(
    *(views.split, views.split_with_sizes, views.chunk),
    x=lambda grads, results_sizes, dim, tape: tape.call(
        torch.cat, _filled(grads, results_sizes), dim
    ),
)
derive(
    views.unbind,
    x=lambda grads, results_sizes, dim, tape: tape.call(
        torch.stack, _filled(grads, results_sizes), dim
    ),
)


def _parts(grad: Traced, tensors_sizes: Sequence[Sizes], dim: Operand, tape: Tape) -> list[Any]:
    axis, start, parts = axis_of(tape, dim, grad.rank), 0, []
    for sizes in tensors_sizes:
        is_skipped = sizes == (0,)
        parts.append(grad.new_zeros(sizes) if is_skipped else grad.narrow(axis, start, sizes[axis]))
        start += 0 if is_skipped else sizes[axis]  # type: ignore[assignment]
    return parts


def _unpadded(grad: Traced, pad: Sequence[Operand], tape: Tape) -> Any:
    return tape.call(torch.constant_pad_nd, grad, [-amount for amount in pad], 0)


def _rolled_back(grad: Traced, shifts: Operand, dims: Operand) -> Any:
    return grad.roll([-shift for shift in spread((shifts,))], spread((dims,)))


def _over_repeats(grad: Traced, x_sizes: Sizes, counts: Sequence[Operand]) -> Any:
    sizes = (1,) * (grad.rank - len(x_sizes)) + x_sizes
    times = (1,) * (grad.rank - len(counts)) + tuple(counts)
    split = grad.reshape([size for pair in zip(times, sizes) for size in pair])
    return split.sum(list(range(0, 2 * grad.rank, 2))).reshape(x_sizes)


def _over_neighbours(grad: Traced, x_sizes: Sizes, repeats: Any, dim: Operand, tape: Tape) -> Any:
    axis = 0 if dim is None else axis_of(tape, dim, grad.rank)
    return grad.reshape(replaced(x_sizes, axis, x_sizes[axis], repeats)).sum(axis + 1)


derive(movement.cat, tensors=_parts)
derive(movement.stack, tensors=lambda grad, dim: grad.unbind(dim))
derive(movement.pad_with_constant, x=_unpadded)
derive(movement.pad, when=lambda mode: mode == "constant", x=_unpadded)
derive(movement.flip, x=lambda grad, given, dims: grad.flip(spread(given or (dims,))))
derive(movement.roll, x=_rolled_back)
derive(
    movement.repeat,
    when=lambda result: bool(result.sizes),
    x=lambda grad, x_sizes, counts, repeats: _over_repeats(
        grad, x_sizes, spread(counts or (repeats,))
    ),
)
derive(
    movement.tile,
    when=lambda result: bool(result.sizes),
    x=lambda grad, x_sizes, given, dims: _over_repeats(grad, x_sizes, spread(given or (dims,))),
)
derive(movement.repeat_interleave, x=_over_neighbours)
derive(movement.lower_triangle, x=lambda grad, diagonal: grad.tril(diagonal))
derive(movement.upper_triangle, x=lambda grad, diagonal: grad.triu(diagonal))


def _into_rows(grad: Traced, weight_sizes: Sizes, indices: Traced, padding_idx: Operand) -> Any:
    rows, flat = grad.reshape(-1, weight_sizes[1]), indices.reshape(-1)
    if padding_idx != -1:
        rows = unless(flat.eq(padding_idx).unsqueeze(1), rows)
    return grad.new_zeros(weight_sizes).index_add_(0, flat, rows)


def _is_dense_lookup(weight: Tensor, scale_grad_by_freq: bool, sparse: bool) -> bool:
    return len(weight.sizes) == 2 and not (scale_grad_by_freq or sparse)


derive(indexing.embedding, when=_is_dense_lookup, weight=_into_rows)
derive(
    indexing.index_select,
    when=lambda index: bool(index.sizes),
    x=lambda grad, x_sizes, dim, index: grad.new_zeros(x_sizes).index_add_(dim, index, grad),
)
derive(
    indexing.gather,
    when=lambda sparse_grad: not sparse_grad,
    x=lambda grad, x_sizes, dim, index: grad.new_zeros(x_sizes).scatter_add_(dim, index, grad),
)
