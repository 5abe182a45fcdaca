"""What runs in place of the allowed operations that trust their arguments.

Each of these would read or write outside a buffer for some arguments, or would show memory that
nothing has written. Checks on elements are tensor calls, so they do not cut a segment.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from emberjit.ir.torch_private import FUNCTION_NAMESPACES, TENSOR_METHODS
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import Value

HIDDEN_FRAMES = True

_NATIVE = FUNCTION_NAMESPACES[0]
_assert = _NATIVE._assert_async
_view, _new = TENSOR_METHODS.view, TENSOR_METHODS.new
_attend = F.scaled_dot_product_attention


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


def _require_below(numbers: Tensor, limit: int, message: str) -> None:
    _assert(((numbers >= 0) & (numbers < limit)).all(), message)


def _require_bounds(offsets: Tensor, length: int) -> None:
    _require(offsets.dim() == 1, "offsets must have one dimension")
    _require_below(offsets, length + 1, "an offset is out of range")
    _assert((offsets[1:] >= offsets[:-1]).all(), "offsets must not fall")


def into(function: Callable[..., Any], /, *args: Any, out: Any, **keywords: Any) -> Any:
    """torch resizes an `out`, and where that fails it leaves sizes that pass the buffer's end."""
    if out is None:
        return function(*args, **keywords)
    targets = (out,) if isinstance(out, Tensor) else tuple(out)
    copies = tuple([target.clone() for target in targets])
    function(*args, out=copies[0] if isinstance(out, Tensor) else copies, **keywords)
    for target, copy in zip(targets, copies):
        _require(target.shape == copy.shape, "`out` must have the shape of the result")
        target.copy_(copy)
    return out if isinstance(out, Tensor) else targets


def _zeroed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make(*args: Any, **keywords: Any) -> Tensor:
        made = function(*args, **keywords)
        made.detach().zero_()
        return made

    return make


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.names is None


@models(_is_numeric)
def _(tracer: Tracer, dtype: Value) -> Value:
    """An array in a segment has a constant for its dtype."""
    if dtype.node is not None:
        raise Unmodelled
    return Value(_is_numeric(dtype.real))


def numeric(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy calls the methods of elements that are objects, and fields view bytes as any type."""

    def call(*args: Any, **keywords: Any) -> Any:
        made = function(*args, **keywords)
        if isinstance(made, (np.ndarray, np.generic)) and not _is_numeric(made.dtype):
            raise ValueError(f"a saved program's arrays hold numbers, and not {made.dtype}")
        return made

    return call


def setitem(container: Any, key: Any, value: Any, /) -> None:
    """Some mappings show their items as attributes, and `__array_interface__` gives an address."""
    if isinstance(key, str) and key.startswith("__") and key.endswith("__"):
        raise ValueError(f"a saved program cannot set the key {key!r}")
    container[key] = value


def new(tensor: Tensor, /, *args: Any, **keywords: Any) -> Tensor:
    """Its keyword `cdata` takes an address."""
    _require("cdata" not in keywords, "new takes sizes or data")
    made: Tensor = _new(tensor, *args, **keywords)
    has_data = len(args) == 1 and type(args[0]) in (list, tuple, range, np.ndarray)
    is_alias = len(args) == 1 and isinstance(args[0], Tensor)
    return made if has_data or is_alias else made.zero_()


def view(tensor: Tensor, /, *args: Any, **keywords: Any) -> Tensor:
    """torch sizes a masked selection by the sum of the mask's bytes."""
    result: Tensor = _view(tensor, *args, **keywords)
    if (result.dtype is torch.bool) is not (tensor.dtype is torch.bool):
        raise ValueError("a saved program cannot view bools as numbers, or numbers as bools")
    return result


def asarray(data: Any, /, **keywords: Any) -> Tensor:
    """Any other buffer would be taken for elements of any dtype, and be written."""
    kinds = (Tensor, np.ndarray, np.number, list, tuple, range, int, float, complex)
    _require(isinstance(data, kinds), "asarray takes a tensor, an array or numbers")
    return torch.asarray(data, **keywords)


def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    _require(weight.dim() == 2 and indices.dim() == 1, "bags need a matrix and flat indices")
    _require(mode in (0, 1, 2), "no such mode of bags")
    _require_below(indices, weight.shape[0], "index out of range in self")
    _require_bounds(offsets, indices.shape[0])
    bags = offsets.shape[0] - int(include_last_offset)
    _require(bags > 0 or indices.shape[0] == 0, "indices need at least one bag")
    if include_last_offset:
        _assert(offsets[-1] == indices.shape[0], "the last offset must be the number of indices")
    options = scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset
    return torch.embedding_bag(weight, indices, offsets, *options, padding_idx)


def ctc_loss(log_probs: Tensor, targets: Tensor, *args: Any, **keywords: Any) -> Tensor:
    """Padding may hold anything, since nothing reads it."""
    lengths = torch.as_tensor(args[1] if len(args) > 1 else keywords["target_lengths"])
    used = targets
    if targets.dim() == 2:
        places = torch.arange(targets.shape[1], device=targets.device)
        used = targets * (places < lengths.to(targets.device).reshape(-1, 1))
    _require(log_probs.numel() > 0, "log_probs must not be empty")
    _require_below(used, log_probs.shape[-1], "a target of ctc_loss is no class")
    return torch.ctc_loss(log_probs, targets, *args, **keywords)


def attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **keywords: Any) -> Tensor:
    _require(key.shape[-2] == value.shape[-2], "attention needs one value for each key")
    if keywords.get("enable_gqa"):
        heads = key.shape[-3]
        is_even = heads > 0 and heads == value.shape[-3] and query.shape[-3] % heads == 0
        _require(is_even, "the heads of keys and values must divide those of queries")
    return _attend(query, key, value, *args, **keywords)


def grouped_mm(left: Tensor, right: Tensor, offs: Tensor | None = None, **keywords: Any) -> Any:
    if offs is not None:
        length = right.shape[-1] if left.dim() == 3 else left.shape[0 if right.dim() == 3 else 1]
        _require_bounds(offs, length)
    return _NATIVE._grouped_mm(left, right, offs, **keywords)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _by_dimension(others: Any, last: Any, default: Any = None) -> Callable[..., Tensor]:
    """MKL's transforms to real numbers overrun the heap if they take several dimensions at once."""

    def transform(input: Tensor, s: Any = None, dim: Any = default, norm: Any = None) -> Tensor:
        if dim is None:
            dim = range(-(input.dim() if s is None else len(s)), 0)
        dims = [dim] if isinstance(dim, int) else list(dim)
        sizes = [-1] * len(dims) if s is None else [s] if isinstance(s, int) else list(s)
        _require(0 < len(dims) == len(sizes), "a transform needs one size for each dimension")
        for axis, size in zip(dims[:-1], sizes):
            input = others(input, None if size == -1 else size, axis, norm)
        result: Tensor = last(input, None if sizes[-1] == -1 else sizes[-1], dims[-1], norm)
        return result

    return transform


def _require_packed(data: Tensor, batch_sizes: Tensor) -> None:
    _require(batch_sizes.dim() == 1 and batch_sizes.shape[0] > 0, "no batch sizes")
    _require_below(batch_sizes - 1, data.shape[0], "a batch size is out of range")
    is_sorted = (batch_sizes[1:] <= batch_sizes[:-1]).all()
    _assert(is_sorted & (batch_sizes.sum() == data.shape[0]), "batch sizes do not fit the data")


def pack_padded(padded: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    _require(padded.dim() >= 2, "a padded sequence has at least two dimensions")
    steps = padded.shape[1 if batch_first else 0]
    _require_below(lengths - 1, steps, "a length is out of range")
    _assert((lengths[1:] <= lengths[:-1]).all(), "lengths must be sorted in decreasing order")
    return _NATIVE._pack_padded_sequence(padded, lengths, batch_first)


def pad_packed(data: Tensor, batch_sizes: Tensor, /, *args: Any) -> Any:
    _require_packed(data, batch_sizes)
    return _NATIVE._pad_packed_sequence(data, batch_sizes, *args)


def _recurrent(function: Callable[..., Any], gates: int) -> Callable[..., Any]:
    """The shapes that torch's modules check in Python."""

    def run(*args: Any) -> Any:
        _require(len(args) == 9, "a recurrent layer takes nine arguments")
        if isinstance(args[3], bool):
            data, hidden, weights, biased, layers, _, _, both_ways, batch_first = args
            _require(data.dim() == 3, "a recurrent layer's input has three dimensions")
            batch = data.shape[0 if batch_first else 1]
        else:
            data, batch_sizes, hidden, weights, biased, layers, _, _, both_ways = args
            _require(data.dim() == 2, "a packed sequence has two dimensions")
            _require_packed(data, batch_sizes)
            batch = int(batch_sizes[0])
        states = list(hidden) if gates == 4 else [hidden]
        ways, shown, width = 1 + bool(both_ways), states[0].shape[-1], states[-1].shape[-1]
        _require(0 < layers <= len(weights), "a recurrent layer lacks weights")
        shapes = [(layers * ways, batch, size) for size in (shown, width)[: len(states)]]
        wanted: list[tuple[int, ...]] = []
        for layer in range(layers * ways):
            inputs = data.shape[-1] if layer < ways else shown * ways
            wanted += [(gates * width, inputs), (gates * width, shown)]
            wanted += [(gates * width,)] * (2 * bool(biased)) + [(shown, width)] * (shown != width)
        found = [tuple(tensor.shape) for tensor in (*states, *weights)]
        _require(found == shapes + wanted, "a recurrent layer's states and weights do not fit")
        return function(*args)

    return run


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """torch's path for inference. Written out, it also fuses and has a gradient."""
    if query is key and key is value:
        parts = list(F.linear(query, weight, bias).chunk(3, -1))
    else:
        parts = [F.linear(*one) for one in zip((query, key, value), weight.chunk(3), bias.chunk(3))]
    q, k, v = [torch.unflatten(part, -1, (heads, width // heads)).transpose(1, 2) for part in parts]
    weights = None
    if mask is None and not need_weights:
        mixed = attention(q, k, v)
    else:
        scores = (q * (width // heads) ** -0.5) @ k.mT
        if mask is not None:
            hidden = mask[:, None, None] if mask_type == 1 and mask.dim() == 2 else mask
            scores = scores.masked_fill(hidden.bool(), -torch.inf)
        weights = scores.softmax(-1)
        mixed = weights @ v
        weights = None if not need_weights else weights.mean(1) if average else weights
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def encoder_layer(x: Tensor, width: int, heads: int, /, *rest: Any) -> Tensor:
    projections, (uses_gelu, norm_first, eps) = rest[:4], rest[4:7]
    scale_1, shift_1, scale_2, shift_2, weight_1, bias_1, weight_2, bias_2 = rest[7:15]
    mask, mask_type = (*rest[15:], None, None)[:2]
    h = F.layer_norm(x, (width,), scale_1, shift_1, eps) if norm_first else x
    options: Any = (*projections, mask, False, False, mask_type)
    x = x + multi_head_attention(h, h, h, width, heads, *options)[0]
    if norm_first:
        h = F.layer_norm(x, (width,), scale_2, shift_2, eps)
    else:
        h = x = F.layer_norm(x, (width,), scale_1, shift_1, eps)
    h = F.linear(h, weight_1, bias_1)
    x = x + F.linear(F.gelu(h) if uses_gelu else h.relu(), weight_2, bias_2)
    return x if norm_first else F.layer_norm(x, (width,), scale_2, shift_2, eps)


CHECKED: dict[str, Callable[..., Any]] = {
    "torch.empty": _zeroed(torch.empty),
    "torch.empty_like": _zeroed(torch.empty_like),
    "Tensor.new_empty": _zeroed(TENSOR_METHODS.new_empty),
    "numpy.empty": np.zeros,
    "numpy.empty_like": np.zeros_like,
    "setitem": setitem,
    "Tensor.new": new,
    "Tensor.view": view,
    "torch.view_copy": lambda tensor, *args, **named: view(tensor, *args, **named).clone(),
    "torch.asarray": asarray,
    "fft.irfftn": _by_dimension(torch.fft.ifft, torch.fft.irfft),
    "fft.irfft2": _by_dimension(torch.fft.ifft, torch.fft.irfft, (-2, -1)),
    "fft.hfftn": _by_dimension(torch.fft.fft, torch.fft.hfft),
    "fft.hfft2": _by_dimension(torch.fft.fft, torch.fft.hfft, (-2, -1)),
    "torch.embedding_bag": embedding_bag,
    "torch.ctc_loss": ctc_loss,
    "nn.scaled_dot_product_attention": attention,
    "torch.grouped_mm": grouped_mm,
    "torch.weight_norm": weight_norm,
    "torch.pack_padded_sequence": pack_padded,
    "torch.pad_packed_sequence": pad_packed,
    "torch.lstm": _recurrent(torch.lstm, 4),
    "torch.gru": _recurrent(torch.gru, 3),
    "torch.rnn_tanh": _recurrent(torch.rnn_tanh, 1),
    "torch.rnn_relu": _recurrent(torch.rnn_relu, 1),
    "torch.native_multi_head_attention": multi_head_attention,
    "torch.transformer_encoder_layer_fwd": encoder_layer,
}
