"""Native objects of torch's that programs make anew on every call."""

from __future__ import annotations

from typing import Any

import torch
from torch.backends import cuda

from emberjit.interpreter.twins.table import StandIn
from emberjit.ir.nodes import Step
from emberjit.recorder import fields
from emberjit.recorder.ordering import SEEDING
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import all_items, new_tuple
from emberjit.recorder.table import models
from emberjit.recorder.tensors.state import node_of
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import FALSE, Value, new_object


@models(torch.Generator)
def make_generator(tracer: Tracer, *given: Value, **named: Value) -> Value:
    """It is made in the graph, so its draws need no undoing."""
    devices = [*given, *named.values()]
    if len(devices) > 1 or not named.keys() <= {"device"}:
        raise Unmodelled
    if any(device.cls not in (str, torch.device) for device in devices):
        raise Unmodelled
    args = [tracer.fix(device) for device in devices]
    try:
        real = torch.Generator(*args)
    except RuntimeError:
        raise Unmodelled from None
    tracer.trace.append(step := Step(torch.Generator, tuple(args), late=True))
    return Value(real, step, typed=True)


@models(torch.Generator.manual_seed)
def seed_generator(tracer: Tracer, generator: Value, seed: Value) -> Value:
    if not generator.late or seed.cls is not int or not -(2**63) <= seed.real < 2**64:
        raise Unmodelled
    args = generator.node, tracer.scalar(seed)
    tracer.trace.append(Step(torch.Generator.manual_seed, args, late=True, required=True))
    generator.real.manual_seed(seed.real)
    return generator


SEEDING.add(torch.Generator.manual_seed)


class AttentionParameters(StandIn):
    __slots__ = ("arguments",)
    stands_for = cuda.SDPAParams
    arguments: tuple[Any, ...]

    def native(self) -> Any:
        return self.stands_for(*self.arguments)


_ATTENTION_OPTIONS = [float, bool, bool]


@models(type(cuda.SDPAParams).__call__)
def call_bound_class(tracer: Tracer, cls: Value, *args: Value) -> Value:
    """The metaclass is that of all of torch's pybind11 classes."""
    if cls.real is not AttentionParameters.stands_for:
        raise Unmodelled
    if [tracer.type_of(option) for option in args[4:]] != _ATTENTION_OPTIONS:
        raise Unmodelled
    tracer.fix(cls)
    for tensor in args[: 3 if tracer.is_object(args[3], None) else 4]:
        node_of(tracer, tensor)
    return new_object(AttentionParameters, arguments=new_tuple(args))


# The test for cuDNN is left out: it asks the driver first, and raises if there is none.
@models(cuda.can_use_flash_attention, cuda.can_use_efficient_attention)
def can_use_cuda_attention(tracer: Tracer, parameters: Value, debug: Value = FALSE) -> Value:
    """None of CUDA's kernels takes a query that is on the CPU. With `debug` the test warns."""
    if parameters.cls is not AttentionParameters or not tracer.is_object(debug, False):
        raise Unmodelled
    query = all_items(tracer, fields.get(tracer, parameters, "arguments"))[0]
    if node_of(tracer, query).device.type != "cpu":
        raise Unmodelled
    return FALSE
