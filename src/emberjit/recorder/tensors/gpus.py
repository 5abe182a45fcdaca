"""What programs ask about GPUs on every call. Whatever changes a device or a stream is a cut."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from emberjit.ir import torch_private
from emberjit.ir.devices import is_current_gpu
from emberjit.recorder.natives.library import reads_state
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import new_tuple
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, Value

reads_state(*torch_private.CUDA_STATE_READERS, *torch_private.CUDA_SETTING_READERS)


def _asked(tracer: Tracer, function: Callable[..., Any], *args: Value, **keywords: Value) -> Any:
    if any(value.cls not in ATOMS for value in (*args, *keywords.values())):
        raise Unmodelled
    given, named = map(tracer.fix, args), {k: tracer.fix(value) for k, value in keywords.items()}
    try:
        return function(*given, **named)
    except Exception:
        raise Unmodelled from None


def _property_of_device(function: Callable[..., Any]) -> None:
    """Before CUDA is in use, these are inlined like any Python."""

    @models(function)
    def ask(tracer: Tracer, /, *args: Value, **keywords: Value) -> Value | None:
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return None
        answer = _asked(tracer, function, *args, **keywords)
        tracer.trace.guard(is_current_gpu, torch.cuda.current_device())
        return new_tuple(map(Value, answer)) if type(answer) is tuple else Value(answer)


def _stream_query(function: Callable[..., Any]) -> None:
    @models(function)
    def ask(tracer: Tracer, /, *args: Value) -> Value | None:
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return None
        stream = _asked(tracer, function, *args)
        return tracer.load(stream, function, *map(tracer.fix, args))


for _function in (torch.cuda.is_bf16_supported, torch.cuda.get_device_capability):
    _property_of_device(_function)
for _query in (torch.cuda.current_stream, torch.accelerator.current_stream):
    _stream_query(_query)


# Not every version of torch has this method.
@models(*filter(None, [vars(torch.Stream).get("is_capturing")]))
def is_capturing(tracer: Tracer, stream: Value) -> Value:
    if stream.late or not issubclass(tracer.type_of(stream), torch.Stream):
        raise Unmodelled
    query = vars(torch.Stream)["is_capturing"]
    return tracer.load(query(stream.real), query, stream.operand)
