"""torch's operations on lists of tensors.

On the CPU a `_foreach_` operation is a loop over the ordinary one. It is recorded as that loop, so
that the calls on each tensor fuse. So it is on a GPU, where an optimizer's step then passes over
its tensors once. Any other form of it stays one call.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from emberjit.ir import torch_private
from emberjit.ir.tensors import Tensor
from emberjit.recorder.mappings import entries_of, new_dict, new_mapping
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import all_items, new_list, new_tuple
from emberjit.recorder.table import models
from emberjit.recorder.tensors import twins
from emberjit.recorder.tensors.operations import operate
from emberjit.recorder.tensors.state import PLAIN_TYPES, node_of, state_of
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import FALSE, NONE, Value

# The arguments after the first, a letter each: Tensors, Numbers, one `n`umber, one `t`ensor of
# rank 0. A name after a colon is a keyword of the ordinary operation.
_BINARY = ("T", "N", "n")
_TERNARY = ("T T", "T T n:value", "T T t:value", "T T N:value")
_FORMS = {
    **dict.fromkeys(("abs", "neg", "sign", "sqrt", "rsqrt", "reciprocal", "exp", "expm1"), ("",)),
    **dict.fromkeys(("log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "zero"), ("",)),
    **dict.fromkeys(("floor", "ceil", "round", "trunc", "frac"), ("",)),
    **dict.fromkeys(("clamp_min", "clamp_max", "maximum", "minimum", "pow"), _BINARY),
    **dict.fromkeys(("mul", "div"), (*_BINARY, "t")),
    **dict.fromkeys(("addcmul", "addcdiv"), _TERNARY),
    "add": (*_BINARY, "t", "T n:alpha", "T t:alpha", "t n:alpha"),
    "sub": (*_BINARY, "T n:alpha"),
    "lerp": ("T T", "T N", "T n"),
    "copy": ("T",),
    "norm": ("", "n"),
}
_ONLY_BY_KEYWORD = ("n:alpha", "t:alpha", "t:value")
_ORDINARY = {"maximum": "clamp_min", "minimum": "clamp_max"}
_SEQUENCES = (list, tuple)


def _is_simple(tracer: Tracer, value: Value) -> bool:
    """A tensor for which the loop's errors, type promotion and autograd nodes cannot differ."""
    if tracer.type_of(value) not in PLAIN_TYPES:
        return False
    node = node_of(tracer, value)
    namespace, name = torch_private.DEFAULT_GROUP
    if node.device.type == "cuda" and namespace[name] is not None:
        return False  # replicas need the bits of torch's kernel for lists
    is_tracked = node.requires_grad and state_of(tracer).modes.grad
    return node.plain and node.dtype.is_floating_point and not is_tracked and 0 not in node.sizes


def _letter(tracer: Tracer, value: Value, first: list[Tensor]) -> str:
    cls = tracer.type_of(value)
    if cls in (int, float):
        return "n"
    if cls in _SEQUENCES:
        items = all_items(tracer, value)
        if len(items) == len(first):
            if all(tracer.type_of(item) in (int, float) for item in items):
                return "N"
            if all(_is_simple(tracer, item) for item in items):
                return "T"
    elif _is_simple(tracer, value) and _is_like_number(node_of(tracer, value), first):
        return "t"
    return "?"


def _is_like_number(one: Tensor, others: list[Tensor]) -> bool:
    """torch may take it for a number, which it reads once and which promotes no type."""
    return not (one.sizes or one.requires_grad) and all(
        other.memory is not one.memory
        and other.device == one.device
        and (other.sizes or other.dtype is one.dtype)
        for other in others
    )


def _rows(
    tracer: Tracer, forms: Sequence[str], args: Sequence[Value], keywords: Mapping[str, Value]
) -> list[Value] | None:
    """The arguments and the keywords of each ordinary call."""
    watchers = state_of(tracer).watchers
    if watchers.intercepted or watchers.has_mode or tracer.type_of(args[0]) not in _SEQUENCES:
        return None
    tensors = all_items(tracer, args[0])
    if not tensors or not all(_is_simple(tracer, tensor) for tensor in tensors):
        return None
    first = [node_of(tracer, tensor) for tensor in tensors]
    given = [*args[1:], *keywords.values()]
    letters = [_letter(tracer, value, first) for value in given]
    form = next((f.split() for f in forms if [part[0] for part in f.split()] == letters), None)
    if form is None:
        return None
    names = [part[2:] for part in form]
    must_be_named = bool(form) and form[-1] in _ONLY_BY_KEYWORD
    if list(keywords) != names[len(args) - 1 :] or (must_be_named and not keywords):
        return None
    if keywords and letters[-1] == "N":
        return None
    columns = [
        all_items(tracer, value) if letter.isupper() else [value] * len(tensors)
        for value, letter in zip(given, letters)
    ]
    rows = []
    for tensor, *others in zip(tensors, *columns):
        positional = [value for name, value in zip(names, others) if not name]
        named = {name: value for name, value in zip(names, others) if name}
        rows.append(new_tuple([new_tuple([tensor, *positional]), new_dict(named)]))
    return rows


def _declare(native: Any, ordinary: Any, forms: Sequence[str], *, in_place: bool) -> None:
    @models(native)
    def expand(tracer: Tracer, first: Value, /, *others: Value, **keywords: Value) -> Value | None:
        args = first, *others
        rows = _rows(tracer, forms, args, keywords)
        if rows is None:
            return operate(tracer, native, args, keywords)
        if not in_place:
            return tracer.apply(twins.call_each, [Value(ordinary), new_tuple(rows)])
        result = first if torch_private.foreach_returns_list() else NONE
        return tracer.apply(twins.change_each, [Value(ordinary), new_tuple(rows), result])


for _name, _forms in _FORMS.items():
    for _suffix in ("", "_"):
        if (_native := torch_private.foreach_operation(_name + _suffix)) is not None:
            _method = getattr(torch_private.TENSOR_METHODS, _ORDINARY.get(_name, _name) + _suffix)
            _ordinary = torch.linalg.vector_norm if _name == "norm" else _method
            _declare(_native, _ordinary, _forms, in_place=bool(_suffix))


@models(torch_private.group_tensors)
def group_tensors(tracer: Tracer, lists: Value, with_indices: Value = FALSE) -> Value:
    """The guards on the tensors decide the groups, and their order, which only torch knows."""
    if tracer.type_of(lists) not in _SEQUENCES or with_indices.cls is not bool:
        raise Unmodelled
    columns = []
    for column in all_items(tracer, lists):
        if tracer.type_of(column) not in _SEQUENCES:
            raise Unmodelled
        columns.append(all_items(tracer, column))
        for item in columns[-1]:
            if not tracer.is_object(item, None):
                node_of(tracer, item)
    try:
        found = torch_private.group_tensors([[item.real for item in c] for c in columns], True)
    except Exception:
        raise Unmodelled from None
    groups = new_mapping()
    for key, (_, indices) in found.items():
        picked = new_list(new_list(c[i] for i in indices if c) for c in columns)
        places = new_list(map(Value, indices if tracer.fix(with_indices) else ()))
        entries_of(tracer, groups).put(
            tracer, new_tuple(map(Value, key)), new_tuple([picked, places])
        )
    return groups
