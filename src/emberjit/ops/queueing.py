"""Which calls on a GPU only put work on its stream.

Such a call never waits for the device and reads no tensor on the host. So it cannot raise on
values (a bad index is an assertion on the device), and a CUDA graph can hold it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from emberjit.ir.tensors import Call
from emberjit.ops.natives import CONVERSIONS, DROPOUTS, Native, holds_tensor

# cuDNN and the attention kernels lay out their results as they see fit.
LAID_OUT_BY_LIBRARIES = frozenset(
    (
        *("conv1d", "conv2d", "conv3d", "convolution", "batch_norm", "instance_norm"),
        *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
        "scaled_dot_product_attention",
    )
)
_FAMILIES = LAID_OUT_BY_LIBRARIES.union(
    CONVERSIONS,
    DROPOUTS,
    [
        "linear",
        "matmul",
        "mm",
        "bmm",
        "mv",
        "addmm",
        "addmv",
        "baddbmm",
        "dot",
        "outer",
        "einsum",
        "layer_norm",
        "rms_norm",
        "group_norm",
        "native_layer_norm",
        "softmax",
        "log_softmax",
        "_softmax",
        "_log_softmax",
        "gelu",
        "silu",
        "mish",
        "glu",
        "elu",
        "leaky_relu",
        "relu6",
        "hardtanh",
        "hardswish",
        "hardsigmoid",
        "softplus",
        "log_sigmoid",
        "sum",
        "mean",
        "prod",
        "amax",
        "amin",
        "max",
        "min",
        "argmax",
        "argmin",
        "any",
        "all",
        "var",
        "std",
        "var_mean",
        "std_mean",
        "logsumexp",
        "norm",
        "linalg_vector_norm",
        "cumsum",
        "topk",
        "sort",
        "argsort",
        "tril",
        "triu",
        "cross_entropy_loss",
        "nll_loss",
        "nll_loss_nd",
        "mse_loss",
        "l1_loss",
        "smooth_l1_loss",
        "max_pool1d",
        "max_pool2d",
        "max_pool3d",
        "avg_pool1d",
        "avg_pool2d",
        "avg_pool3d",
        "adaptive_avg_pool1d",
        "adaptive_avg_pool2d",
        "upsample_nearest2d",
        "upsample_bilinear2d",
        "pixel_shuffle",
        "pad",
        "constant_pad_nd",
        "embedding",
        "gather",
        "index_select",
        "index_add",
        "index_copy",
        "scatter",
        "scatter_add",
        "getitem",
        "setitem",
        "cat",
        "concat",
        "concatenate",
        "stack",
        "repeat",
        "tile",
        "roll",
        "flip",
        "reshape",
        "flatten",
        "contiguous",
        "clone",
        "to",
        "type_as",
        "copy",
        "fill",
        "zero",
        "masked_fill",
        "where",
        "arange",
        "full",
        "ones",
        "zeros",
        "full_like",
        "ones_like",
        "zeros_like",
        "new_full",
        "new_ones",
        "new_zeros",
        "rand",
        "randn",
        "randint",
        "rand_like",
        "randn_like",
        "uniform",
        "exponential",
    ],
)
# These take a tensor for a number, and read it on the host.
_READ_THEIR_VALUE = ("masked_fill", "index_fill")


def only_enqueues(
    native: Native, call: Call, args: Sequence[Any], keywords: Mapping[str, Any]
) -> bool:
    """For a call whose sizes no data decide, and which takes no tensor for a number."""
    given = list(_flattened((*args, *keywords.values())))
    devices = {one.device for one in given if isinstance(one, torch.Tensor)}
    devices.update(result.device for result in call.results if result is not None)
    if len(devices) != 1 or devices.pop().type != "cuda":
        return False
    if any(isinstance(one, torch.Generator) for one in given):
        return False  # a graph knows only the default one
    if native.family in _READ_THEIR_VALUE:
        return native.family in _FAMILIES and not holds_tensor((*args[2:], keywords.get("value")))
    if native.family in ("getitem", "setitem"):
        return _stays_on_device(*args[1:])
    return native.pointwise or native.family in _FAMILIES


def _stays_on_device(index: Any, *value: Any) -> bool:
    """A list, or a number that goes to picked elements, is made on the host and copied over."""
    items = index if type(index) is tuple else (index,)
    if any(isinstance(item, list | tuple | range | bool) for item in items):
        return False
    is_number = bool(value) and type(value[0]) in (bool, int, float)
    return all(isinstance(one, torch.Tensor) for one in value) or (
        is_number and not holds_tensor(index)
    )


def _flattened(values: Iterable[Any]) -> Iterable[Any]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _flattened(value)
        else:
            yield value
