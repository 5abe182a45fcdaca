"""Every private name of torch that emberjit uses. All of them exist from torch 2.11 on."""

from __future__ import annotations

from typing import Any

import torch

# The native callables: the class with the tensor methods, and the namespaces with the functions.
TENSOR_METHODS: Any = torch._C.TensorBase
FUNCTION_NAMESPACES: tuple[Any, ...] = tuple(
    getattr(torch._C, name) for name in ("_VariableFunctions", "_nn", "_linalg", "_special", "_fft")
)
share_storage = torch._C._is_alias_of


def operator_overloads(name: str) -> list[tuple[Any, list[torch.Tag]]]:
    """The schema and tags of each overload that the dispatcher has for `aten::name`."""
    overloads = []
    for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
        overload = schema.overload_name
        if torch._C._dispatch_has_kernel(f"{schema.name}.{overload}".rstrip(".")):
            overloads.append((schema, torch._C._get_operation_overload(schema.name, overload)[2]))
    return overloads


def has_cpu_autocast_rule(schema: Any) -> bool:
    name = f"{schema.name}.{schema.overload_name}".rstrip(".")
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCPU")


# Advances the version counter of each tensor in a sequence, once for each time that it is listed.
increment_versions: Any = torch._C._increment_version
# `(sizes, strides, dtype)`, without the dispatcher. It is in the C extension and imports nothing.
empty_strided_cpu: Any = torch._C._dynamo.guards._empty_strided_cpu
