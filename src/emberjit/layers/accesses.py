"""What a torch call may do to its tensors, told from its name.

A scope must give a call a private copy of whatever it may write, directly or through a view that it
returns. So every call gets copies unless it is listed here as one that only reads: an omission
costs a copy, and never a wrong result.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any

HIDDEN_FRAMES = True


class Access(enum.Enum):
    ITSELF = "asks about the variable, and not about its value"
    READS = "reads"
    REPLACES = "gives its first argument the data of its second"
    WRITES_FIRST = "writes its first argument, and reads the others"
    WRITES = "writes some of its arguments"
    UNKNOWN = "may write or alias any argument"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ABOUT_THE_VARIABLE = _names(
    "__hash__ __dir__ requires_grad requires_grad_ grad backward is_leaf grad_fn name names "
    "register_hook register_post_accumulate_grad_hook"
)
_OPERATORS = _names("add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift")
_READERS = _names(
    "shape dtype device layout ndim is_cpu is_cuda is_meta is_sparse is_nested size dim numel "
    "stride element_size is_floating_point is_complex is_contiguous __len__ __repr__ __format__ "
    "item tolist __bool__ __int__ __float__ __index__ equal allclose clone "
    "zeros_like ones_like empty_like full_like rand_like randn_like new_zeros new_ones new_full "
    "add sub mul div true_divide pow neg __neg__ abs square sqrt rsqrt exp log tanh sigmoid "
    "softplus softmax log_softmax clamp where maximum minimum lerp addcmul "
    "eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__ sum mean norm max min any all "
    "linear bilinear matmul mm bmm mv dot addmm baddbmm einsum tensordot cat stack "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "layer_norm group_norm rms_norm prelu index_select gather lstm gru rnn_tanh rnn_relu "
    "lstm_cell gru_cell scaled_dot_product_attention multi_head_attention_forward"
) | {f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")}
_IN_PLACE = frozenset({"__setitem__", *(f"__i{name}__" for name in _OPERATORS)})
# These write only under a keyword, which `torch.nn.functional` always passes on by name.
_WRITE_IF = {
    "batch_norm": "training",
    "instance_norm": "use_input_stats",
    "embedding": "max_norm",
    "embedding_bag": "max_norm",
}


def access_of(function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Access:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(function.__self__, "__name__", "")
        if name == "__set__" and attribute == "data":
            return Access.REPLACES
        name = attribute
    if name in _ABOUT_THE_VARIABLE:
        return Access.ITSELF
    if keywords.get("out") is not None:
        return Access.WRITES
    if name in _READERS:
        return Access.READS
    if name in _WRITE_IF:
        return Access.WRITES if keywords.get(_WRITE_IF[name], True) else Access.READS
    if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
        return Access.WRITES_FIRST if args and not name.startswith("_") else Access.WRITES
    return Access.UNKNOWN
