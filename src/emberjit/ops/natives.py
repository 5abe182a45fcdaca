"""torch's native callables, and what the dispatcher's schemas say about each of them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MethodWrapperType
from typing import Any, NamedTuple

import torch

from emberjit.ir import torch_private
from emberjit.ir.modes import AUTOCAST_DEVICES

_ATEN = "aten::"
_ATTRIBUTES = ("T", "mT", "H", "mH", "real", "imag", "data")
_BINARY_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "div": "div",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_OPERATORS = {
    **{f"__{symbol}__": name for symbol, name in _BINARY_OPERATORS.items()},
    **{f"__i{symbol}__": f"{name}_" for symbol, name in _BINARY_OPERATORS.items()},
    # Only operators that commute have a native reflected form.
    **{
        f"__r{symbol}__": _BINARY_OPERATORS[symbol] for symbol in ("add", "mul", "and", "or", "xor")
    },
    **{f"__{name}__": name for name in ("eq", "ne", "lt", "le", "gt", "ge", "matmul")},
    "__invert__": "bitwise_not",
    "__getitem__": "getitem",
    "__setitem__": "setitem",
}

CONVERSIONS = (
    *("bfloat16", "half", "float", "double", "cfloat", "cdouble"),
    *("bool", "byte", "char", "short", "int", "long", "cpu", "cuda", "type"),
)
CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")
# These are written in torch's Python bindings, so they have no schema of their own.
_BINDINGS = frozenset((*_ATTRIBUTES, *CONVERSIONS, *CONSTRUCTORS, "new", "getitem", "setitem"))

# These change more than elements, reach outside their argument's elements, or keep global state.
_REFUSED = frozenset(
    (
        *("detach_", "requires_grad_", "retain_grad", "record_stream", "pin_memory", "rename_"),
        *("from_file", "fused_moving_avg_obs_fake_quant", "backward", "set_data"),
    )
)
_REFUSED_PREFIXES = (
    *("_", "as_strided", "resize", "sparse_", "sym_", "batch_norm_"),
    *("cudnn_", "miopen_", "mkldnn_", "fbgemm_", "quantize"),
)
# The private operations that torch's own Python calls, and whose schemas tell the whole truth.
_TRUSTED_PREFIXES = (
    *("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_", "_unique", "_is_a"),
    *("_softmax", "_log_softmax", "_safe_softmax", "_weight_norm", "_addmm_activation"),
    *("_native_multi_head_attention", "_transformer_encoder_layer_fwd", "_grouped_mm", "_int_mm"),
    *("_standard_gamma", "_sample_dirichlet", "_pack_padded_sequence", "_pad_packed_sequence"),
    *("_upsample_", "_adaptive_avg_pool", "_assert_async", "_linalg_check_errors", "_trilinear"),
)

# Operations whose sizes follow the elements of an argument, although no tag says so.
_SIZED_BY_DATA = frozenset(("_pack_padded_sequence", "_pad_packed_sequence"))
# For these that holds only when an argument after the first is a tensor.
_SIZED_BY_ARGUMENT = ("narrow", "tensor_split", "repeat_interleave")

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


class Parameter(NamedTuple):
    name: str
    type: str
    written: bool


class Overload(NamedTuple):
    positional: tuple[Parameter, ...]
    named: Mapping[str, Parameter]


class Reading(enum.Enum):
    """What the elements of a call's tensor arguments decide, besides its result's elements."""

    NOTHING = enum.auto()
    NUMBERS = enum.auto()  # a tensor stands for a Python number that affects only elements
    METADATA = enum.auto()


@dataclass(frozen=True, slots=True)
class Native:
    """An operation that can replay. `family` is its name without the in-place underscore."""

    name: str
    family: str
    overloads: tuple[Overload, ...]
    written: tuple[tuple[int, str], ...]
    seeded: bool
    pointwise: bool
    sized_by_data: bool
    autocasts: frozenset[str]  # the types of device on which autocast has a rule for it


@functools.cache
def _names() -> dict[int, str]:
    """The name of each native callable by its `id`; they all live as long as torch does."""
    names = {}
    for namespace in (torch_private.TENSOR_METHODS, *torch_private.FUNCTION_NAMESPACES):
        for name in dir(namespace):
            is_special = name.startswith("__")
            if (not is_special or name in _OPERATORS) and callable(getattr(namespace, name)):
                names[id(getattr(namespace, name))] = _OPERATORS.get(name, name)
    return names


@functools.cache
def _attribute_names() -> dict[int, str]:
    return {id(getattr(torch_private.TENSOR_METHODS, name)): name for name in _ATTRIBUTES}


def _name_of(function: object) -> str | None:
    if type(function) is MethodWrapperType:
        is_getter = function.__name__ == "__get__"
        return _attribute_names().get(id(function.__self__)) if is_getter else None
    if type(function) in (torch_private.OperatorPacket, torch_private.OperatorOverload):
        return None if (name := torch_private.aten_name(function)) is None else _ATEN + name
    return _names().get(id(function))


def is_operation(function: object) -> bool:
    """Whether this is one of torch's built-in callables that may be a tensor operation."""
    return _name_of(function) is not None


def native_of(function: object) -> Native | None:
    """The operation behind a callable, or None if a segment cannot replay it."""
    name = _name_of(function)
    return None if name is None else _native(name)


@functools.cache
def _native(name: str) -> Native | None:
    if name.startswith(_ATEN):
        # Declarations follow torch's Python signatures, which only pointwise schemas share.
        name = name.removeprefix(_ATEN)
        found_native = None if name in _BINDINGS else _native(name)
        if found_native is None or found_native.pointwise:
            return found_native
        return replace(found_native, family=_ATEN + name)
    if name in _BINDINGS:
        written = ((0, "input"),) if name == "setitem" else ()
        return Native(name, name, (), written, False, False, False, frozenset())
    if name in _REFUSED:
        return None
    if name.startswith(_REFUSED_PREFIXES) and not name.startswith(_TRUSTED_PREFIXES):
        return None
    found = torch_private.operator_overloads(name)
    tags = {tag for _, own in found for tag in own}
    returns = {str(result.type) for schema, _ in found for result in schema.returns}
    if not found or torch.Tag.inplace_view in tags or any("Tensor" not in r for r in returns):
        return None
    overloads = tuple(_overload(schema) for schema, _ in found)
    return Native(
        name,
        name.removesuffix("_"),
        overloads,
        tuple(
            {
                (position, parameter.name): None
                for overload in overloads
                for position, parameter in enumerate(overload.positional)
                if parameter.written
            }
        ),
        seeded=torch.Tag.nondeterministic_seeded in tags,
        pointwise=torch.Tag.pointwise in tags,
        sized_by_data=torch.Tag.dynamic_output_shape in tags or name in _SIZED_BY_DATA,
        autocasts=frozenset(
            device
            for device in AUTOCAST_DEVICES
            for schema, _ in found
            if torch_private.has_autocast_rule(schema, device)
        ),
    )


def _overload(schema: Any) -> Overload:
    positional, named = [], {}
    for argument in schema.arguments:
        name = "input" if argument.name == "self" else argument.name
        written = argument.alias_info is not None and argument.alias_info.is_write
        named[name] = parameter = Parameter(name, str(argument.type), written)
        if not argument.kwarg_only:
            positional.append(parameter)
    return Overload(tuple(positional), named)


def argument(args: Sequence[Any], keywords: Mapping[str, Any], position: int, name: str) -> Any:
    """An argument that may be given either way, or None."""
    return args[position] if position < len(args) else keywords.get(name)


def holds_tensor(value: object) -> bool:
    if isinstance(value, tuple | list):
        return any(map(holds_tensor, value))
    if type(value) is slice:
        return holds_tensor((value.start, value.stop, value.step))
    return isinstance(value, torch.Tensor)


def reading(
    native: Native, args: Sequence[Any], keywords: Mapping[str, Any], has_single: bool
) -> Reading:
    """How a call reads its real arguments; `has_single` if some tensor has just one element."""
    name = native.name
    if name in ("getitem", "setitem"):
        return Reading.METADATA if _index_is_data(args[1]) else Reading.NOTHING
    if name in _SIZED_BY_ARGUMENT:
        others = (*args[1:], *(value for key, value in keywords.items() if key != "input"))
        lone = name == "repeat_interleave" and argument(args, keywords, 1, "repeats") is None
        return Reading.METADATA if lone or holds_tensor(others) else Reading.NOTHING
    if name == "one_hot":
        classes = argument(args, keywords, 1, "num_classes")
        return Reading.NOTHING if type(classes) is int and classes >= 0 else Reading.METADATA
    if native.sized_by_data or (name == "where" and len(args) + len(keywords) == 1):
        return Reading.METADATA
    if name in RECURRENT and is_packed(args):
        return Reading.METADATA
    if not has_single or name in CONSTRUCTORS or name in _ATTRIBUTES:
        return Reading.NOTHING
    if name == "new":
        return Reading.METADATA if holds_tensor(args[1:]) else Reading.NOTHING
    if name in CONVERSIONS:
        return Reading.NOTHING
    if _some_overload_takes(native, args, keywords, ("Tensor",)):
        return Reading.NOTHING
    if name not in ("arange", "range") and _some_overload_takes(
        native, args, keywords, ("Tensor", "number")
    ):
        return Reading.NUMBERS
    return Reading.METADATA


def is_packed(args: Sequence[Any]) -> bool:
    """Whether a recurrent layer is called on a packed sequence, which shifts its arguments."""
    return len(args) < 4 or not isinstance(args[3], bool)


def _index_is_data(index: object) -> bool:
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, torch.Tensor):
            if item.dim() == 0 or item.dtype in (torch.bool, torch.uint8):
                return True
        elif holds_tensor(item):
            return True
    return False


def _some_overload_takes(
    native: Native, args: Sequence[Any], keywords: Mapping[str, Any], kinds: tuple[str, ...]
) -> bool:
    """Whether an overload has a parameter of one of these kinds for each tensor that is passed."""
    positions = [position for position, value in enumerate(args) if holds_tensor(value)]
    names = [name for name, value in keywords.items() if name != "out" and holds_tensor(value)]
    for overload in native.overloads:
        positional = overload.positional
        # Sizes may be passed one by one, where the schema has a single list.
        spreads = bool(positional) and positional[-1].type == "List[int]"
        if len(args) > len(positional) and not spreads:
            continue
        if any(position >= len(positional) for position in positions):
            continue
        if any(name not in overload.named for name in names):
            continue
        if "keepdim" in keywords and "keepdim" not in overload.named:
            continue
        taken = [positional[p] for p in positions] + [overload.named[name] for name in names]
        if all(any(kind in parameter.type for kind in kinds) for parameter in taken):
            return True
    return False
