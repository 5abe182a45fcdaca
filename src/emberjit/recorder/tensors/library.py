"""The rest of torch: its value types, its settings, and the Python code that is not inlined."""

from __future__ import annotations

import math
import types
from typing import Any

import torch
from torch.distributions.utils import lazy_property

from emberjit.interpreter.twins.copying import UNCOPIED
from emberjit.ir import torch_private
from emberjit.recorder.calls import inline
from emberjit.recorder.keys import HASHED_BY_IDENTITY
from emberjit.recorder.natives import containers, operators
from emberjit.recorder.natives.library import reads_state
from emberjit.recorder.plain_data import TUPLES, compute, fresh
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import all_items, new_tuple
from emberjit.recorder.table import MODELS, OPAQUE, PURE, TRANSPARENT, UNWRAPPED, models
from emberjit.recorder.tensors import twins
from emberjit.recorder.tensors.overrides import overridable
from emberjit.recorder.tensors.state import PLAIN_TYPES, state_of
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, EMPTY, NONE, SINGLETONS, Value

SINGLETONS.update((torch.dtype, torch.layout, torch.memory_format))
ATOMS.update(SINGLETONS, (torch.device, torch.finfo, torch.iinfo))
UNCOPIED.add(torch.dtype)
TUPLES.add(torch.Size)
HASHED_BY_IDENTITY.add(torch.Tensor.__hash__)
operators.NUMERIC.update(PLAIN_TYPES)
PURE.update(torch_private.PURE_FUNCTIONS)
PURE.update((torch.iinfo, torch.Size.__repr__))
reads_state(*torch_private.STATE_READERS, *torch_private.CUDA_DEVICE_COUNT)
reads_state(torch.get_default_dtype, torch.is_inference_mode_enabled, torch.get_num_threads)

OPAQUE.update(
    (
        *(
            "torch._dynamo",
            "torch._inductor",
            "torch._functorch",
            "torch.export",
            "torch.jit._trace:trace",
        ),
        *("torch._tensor_str", "torch.serialization", "torch.random", "torch._library"),
        *("torch._tensor:Tensor.__deepcopy__", "torch._tensor:Tensor.__reduce_ex__"),
        *("torch.autograd:backward", "torch.autograd:grad", "torch.fx.graph"),
    )
)
TRANSPARENT.add("torch._dynamo.decorators:graph_break")
TRANSPARENT.add("torch._dynamo.decorators:mark_static_address")
TRANSPARENT.add("torch._functorch.utils:unwrap_dead_wrappers")
TRANSPARENT.add("torch._functorch.utils:unwrap_dead_wrappers.<locals>.<genexpr>")
UNWRAPPED["torch._dynamo.eval_frame", "DisableContext.__call__.<locals>._fn"] = "fn"
UNWRAPPED["torch._compile", "_disable_dynamo.<locals>.inner"] = "fn"
# Once torch.compile has run, it tags each new module, to know those made while it traces.
UNWRAPPED[
    "torch._dynamo.mutation_guard", "install_generation_tagging_init.<locals>.patched_init"
] = "init"


@models(torch_private.log_api_usage)
def log_api_usage(tracer: Tracer, event: Value) -> Value:
    return NONE


@models(torch_private.check_with)
def check_with(tracer: Tracer, error: Value, condition: Value, message: Value) -> Value:
    """`torch._check`, whose Python looks at frames. Only one that fails is a cut."""
    if tracer.type_of(condition) is not bool or not tracer.truth(condition):
        raise Unmodelled
    return NONE


@models(lazy_property.__get__)
def get_lazily(tracer: Tracer, attribute: Value, instance: Value, owner: Value = NONE) -> Value:
    """On a class it makes a `property`, as distributions have it do to check their arguments."""
    if attribute.unbuilt or not tracer.is_object(instance, None):
        return inline(tracer, Value(lazy_property.__get__), [attribute, instance, owner], {})
    get: Any = lazy_property.__get__
    return fresh(tracer, get(attribute.real, None), get, attribute.operand, None)


# CUDA's codes for a missing or old driver and for no device. They last as long as the process.
_NO_GPU = 35, 100


@models(*torch_private.CUDA_CAPTURE_QUERY)
def is_capturing(tracer: Tracer) -> Value | None:
    """With no GPU the query raises, and libraries that ask it catch the error."""
    (query,) = torch_private.CUDA_CAPTURE_QUERY
    try:
        return tracer.load(query(), query)
    except RuntimeError as error:
        code, message = getattr(error, "error_code", None), str(error)
    if code not in _NO_GPU:
        raise Unmodelled
    return tracer.apply(twins.raise_accelerator_error, [Value(message), Value(code)])


@models(torch.finfo)
def float_limits(tracer: Tracer, dtype: Value) -> Value:
    if dtype.cls is not torch.dtype or not (dtype.real.is_floating_point or dtype.real.is_complex):
        raise Unmodelled
    return Value(torch.finfo(tracer.fix(dtype)))


def _from_generator(tracer: Tracer, cls: type, items: Value) -> Value:
    if items.cls is not types.GeneratorType:
        raise Unmodelled
    return tracer.apply(twins.from_items, [Value(cls), items])


def _return_type(cls: Any) -> None:
    @models(cls)
    def make(tracer: Tracer, fields: Value) -> Value:
        if not containers.is_plain_sequence(tracer, fields):
            return _from_generator(tracer, cls, fields)
        items = all_items(tracer, fields)
        if len(items) != cls.n_fields:
            raise Unmodelled
        return new_tuple(items, cls)


for _cls in torch.return_types.all_return_types:
    _return_type(_cls)


@models(torch.Size)
def make_size(tracer: Tracer, sizes: Value = EMPTY) -> Value:
    if sizes is EMPTY:
        return new_tuple((), torch.Size)
    if not containers.is_plain_sequence(tracer, sizes):
        return _from_generator(tracer, torch.Size, sizes)
    items = all_items(tracer, sizes)
    if any(tracer.type_of(item) is not int for item in items):
        raise Unmodelled
    return new_tuple(items, torch.Size)


@models(torch.Size.numel)
def size_product(tracer: Tracer, size: Value) -> Value:
    return tracer.size(math.prod(map(tracer.scalar, all_items(tracer, size))))


@models(torch.Size.__add__)
def join_sizes(tracer: Tracer, size: Value, other: Value) -> Value:
    return make_size(tracer, new_tuple(all_items(tracer, size) + _tuple_items(tracer, other)))


@models(torch.Size.__radd__)
def join_sizes_reflected(tracer: Tracer, size: Value, other: Value) -> Value:
    return make_size(tracer, new_tuple(_tuple_items(tracer, other) + all_items(tracer, size)))


def _tuple_items(tracer: Tracer, value: Value) -> list[Value]:
    if not issubclass(value.cls, tuple):
        raise Unmodelled
    return all_items(tracer, value)


MODELS[torch.Size.__getitem__] = MODELS[tuple.__getitem__]
MODELS[torch.Size.__len__] = MODELS[tuple.__len__]


def _pure(function: Any) -> None:
    """A function of atoms that modes see. Under a caller's mode no guard may call it."""
    PURE.add(function)

    @overridable(function)
    def fold(tracer: Tracer, /, *args: Value, **keywords: Value) -> Value | None:
        if not state_of(tracer).watchers.on_entry:
            return None
        for value in (*args, *keywords.values()):
            if value.cls not in ATOMS:
                raise Unmodelled
            tracer.fix(value)
        return compute(tracer, function, args, keywords)


for _function in (torch.device, torch.promote_types, torch.can_cast, torch_private.parse_to):
    _pure(_function)
