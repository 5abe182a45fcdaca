"""Every private name of torch that emberjit uses. All of them exist from torch 2.11 on."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
import torch.utils._pytree

# The native callables: the class with the tensor methods, and the namespaces with the functions.
TENSOR_METHODS: Any = torch._C.TensorBase
FUNCTION_NAMESPACES: tuple[Any, ...] = tuple(
    getattr(torch._C, name) for name in ("_VariableFunctions", "_nn", "_linalg", "_special", "_fft")
)
share_storage: Callable[[Any, Any], bool] = vars(torch._C)["_is_alias_of"]


def operator_overloads(name: str) -> list[tuple[Any, list[torch.Tag]]]:
    """The schema and tags of each overload that the dispatcher has for `aten::name`."""
    overloads = []
    for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
        overload = schema.overload_name
        if torch._C._dispatch_has_kernel(f"{schema.name}.{overload}".rstrip(".")):
            overloads.append((schema, torch._C._get_operation_overload(schema.name, overload)[2]))
    return overloads


def has_autocast_rule(schema: Any, device_type: str) -> bool:
    name = f"{schema.name}.{schema.overload_name}".rstrip(".")
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, f"Autocast{device_type.upper()}")


# Advances the version counter of each tensor in a sequence, once for each time that it is listed.
increment_versions: Any = torch._C._increment_version
# `(sizes, strides, dtype)`, without the dispatcher. It is in the C extension and imports nothing.
empty_strided_cpu: Any = vars(torch._C._dynamo.guards)["_empty_strided_cpu"]

# Native checks for guards. They are in the C extension too. `TensorGuards` compares types, dispatch
# keys (with this thread's included and excluded ones), dtypes, devices, `requires_grad`, sizes and
# strides; `GlobalStateGuard` the grad and autocast modes, the default dtype and the like.
TensorGuards: Any = torch._C._dynamo.guards.TensorGuards
GlobalStateGuard: Any = torch._C._dynamo.guards.GlobalStateGuard
set_grad_enabled = torch._C._set_grad_enabled
InferenceMode: Any = torch._C._InferenceMode
DisableAutocast: Any = torch._C._DisableAutocast
is_function_mode_enabled = torch._C._is_torch_function_mode_enabled
dispatch_mode_count = torch._C._len_torch_dispatch_stack
is_transformed = torch._C._are_functorch_transforms_active
saved_tensor_hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks
is_tracing = torch._C._is_tracing
set_versions: Any = torch._C._autograd._unsafe_set_version_counter
log_api_usage = torch._C._log_api_usage_once
check_with = torch._check_with
OVERRIDE_TESTS = (
    torch._C._has_torch_function,
    torch._C._has_torch_function_unary,
    torch._C._has_torch_function_variadic,
)
DISABLED_OVERRIDE: Any = torch._C._disabled_torch_function_impl
# Settings that only a native call changes, and functions of their arguments alone.
STATE_READERS: tuple[Any, ...] = tuple(
    getattr(torch._C, name)
    for name in (
        *("_get_tracing_state", "_is_tracing", "_get_cudnn_enabled", "_get_mkldnn_enabled"),
        *("_get_deterministic_algorithms", "_are_functorch_transforms_active"),
        *("_len_torch_dispatch_stack", "_get_privateuse1_backend_name", "_get_default_device"),
        "_is_fwd_grad_enabled",
        "_accelerator_getAccelerator",
    )
)
# How many GPUs there are, and whether a graph is being captured. Only a build for CUDA has them.
CUDA_DEVICE_COUNT: list[Any] = [torch._C._cuda_getDeviceCount] if torch._C._has_cuda else []
CUDA_CAPTURE_QUERY: list[Any] = (
    [torch._C._cuda_isCurrentStreamCapturing] if torch._C._has_cuda else []
)
# These too. Until CUDA is in use, a process can be forked freely.
CUDA_STATE_READERS: list[Any] = [
    vars(torch._C)[name] for name in ("_cuda_getDevice", "_cuda_isInBadFork") if torch._C._has_cuda
]
is_in_bad_fork: Callable[[], bool] = vars(torch.cuda)["_is_in_bad_fork"]
# A device's index to the `CUstream` of its current stream.
current_raw_stream: Any = vars(torch._C).get("_cuda_getCurrentRawStream")
# Of a device's index and a graph pool's handle. It raises if nothing is allocating to that pool.
stop_allocating_to_pool: Any = vars(torch._C).get("_cuda_endAllocateToPool")
# As `empty_strided_cpu`, on the current GPU.
empty_strided_cuda: Any = vars(torch._C._dynamo.guards)["_empty_strided_cuda"]
# What cuBLAS, cuDNN and attention choose their kernels by, besides the precisions of float32.
CUDA_SETTING_READERS: list[Any] = [
    vars(torch._C)[f"_get_{name}"]
    for name in (
        *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "deterministic_algorithms"),
        *(f"{kind}_sdp_enabled" for kind in ("flash", "mem_efficient", "math", "cudnn")),
        *(f"cublas_allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
        *("cublas_allow_fp16_accumulation", "math_sdp_allow_fp16_bf16_reduction"),
    )
]


def cuda_library_settings() -> tuple[Any, ...]:
    """`allow_tf32` is left out: it shows in the precisions, and raises once those are set."""
    precision = torch._C._get_fp32_precision_getter
    return (
        *[read() for read in CUDA_SETTING_READERS],
        *(precision("cuda", "matmul"), precision("cuda", "conv")),
        *(torch._C._get_blas_preferred_backend(), *torch._C._get_sdp_priority_order()),
    )


PURE_FUNCTIONS: tuple[Any, ...] = (
    torch._C._is_autocast_available,
    torch._C._infer_size,
)
FORWARD_AD_LEVEL = vars(torch.autograd.forward_ad), "_current_level"
# Where the default process group is kept, or None.
DEFAULT_GROUP: tuple[dict[str, Any], str] = (
    vars(torch.distributed.distributed_c10d._world)
    if torch.distributed.is_available()
    else {"_default_pg": None},
    "_default_pg",
)


@functools.cache
def implementation_offset() -> int | None:
    """Where a tensor's Python object has the address of its `TensorImpl`."""
    with DisableOverrides():
        tensor = empty_strided_cpu((0,), (1,), torch.float32)
        wanted = tensor._cdata
    offsets = range(object.__basicsize__, TENSOR_METHODS.__basicsize__, 8)
    word = ctypes.c_size_t.from_address
    return next((offset for offset in offsets if word(id(tensor) + offset).value == wanted), None)


def is_checkpointing() -> bool:
    """Whether saved tensors go to the hook of `torch.utils.checkpoint`'s first forward pass."""
    hooks = saved_tensor_hooks(True)
    if not hooks or type(pack := hooks[0]) is not FunctionType:
        return False
    return (pack.__module__, pack.__code__.co_qualname) == _CHECKPOINT_HOOK


def current_checkpoint() -> object:
    """An object of the innermost checkpoint's own, or None if there is no such first pass."""
    return saved_tensor_hooks(True)[0] if is_checkpointing() else None


_CHECKPOINT_HOOK = "torch.utils.checkpoint", "_checkpoint_hook.__init__.<locals>.pack_hook"


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


# What decides where `__torch_function__` sends a call: a stack of modes, and one of three levels.
ALL_ENABLED, SUBCLASSES_DISABLED, ALL_DISABLED = range(3)
DisableOverrides: Any = torch._C.DisableTorchFunction
DisableSubclassOverrides: Any = torch._C.DisableTorchFunctionSubclass
are_subclasses_enabled = torch._C._is_torch_function_enabled
are_all_disabled = torch._C._is_torch_function_all_disabled
function_mode_count = torch._C._len_torch_function_stack
function_mode_at: Any = torch._C._get_function_stack_at
push_function_mode: Any = torch._C._push_on_torch_function_stack
pop_function_mode: Any = torch._C._pop_torch_function_stack
DEVICE_MODE = "torch.utils._device", "DeviceContext"
parse_to: Any = torch._C._nn._parse_to


def override_level() -> int:
    if are_all_disabled():
        return ALL_DISABLED
    return ALL_ENABLED if are_subclasses_enabled() else SUBCLASSES_DISABLED


def set_override_level(level: int) -> None:
    native: Any = torch._C
    native._set_torch_function_state(native._TorchFunctionState(level))


# The native base of custom autograd functions and of their contexts.
FunctionBase: Any = torch._C._FunctionBase
CONTEXT_CLASS = "_backward_cls"
unwrap_if_dead: Any = torch._C._functorch.unwrap_if_dead

pytree: Any = torch.utils._pytree

# A block in which `torch.func`'s transforms see nothing.
DisableTransforms: Any = torch._C._DisableFuncTorch


def is_in_custom_forward() -> bool:
    """A custom function's `forward` runs with forward-mode AD off, as inference mode does too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


# What `torch.ops` is made of: a name with all its overloads, and one of those.
OperatorPacket: Any = torch._ops.OpOverloadPacket
OperatorOverload: Any = torch._ops.OpOverload
ScriptObjectOverload: Any = torch._ops.TorchBindOpOverload


def operator_name(operator: Any) -> str:
    """Of a packet or an overload, as `namespace::name`."""
    packet = operator if isinstance(operator, OperatorPacket) else operator.overloadpacket
    return str(packet._qualified_op_name)


def aten_name(operator: Any) -> str | None:
    """The name of a packet or an overload, if it is one of the built-in ones."""
    namespace, _, name = operator_name(operator).partition("::")
    return name if namespace == "aten" else None


# What `record_function` calls on the way in and on the way out.
RANGE_OPERATORS = "profiler::_record_function_enter_new", "profiler::_record_function_exit"


def open_range(name: str) -> Any:
    return torch.ops.profiler._record_function_enter_new(name, None)


def close_range(record: Any) -> None:
    torch.ops.profiler._record_function_exit._RecordFunction(record)


# The namespace and the name of the flag that torch's profilers set, for all threads.
PROFILER_FLAG = vars(torch.autograd.profiler), "_is_profiler_enabled"
# A range that shows as an operation. It goes through no dispatch, so no mode sees it.
named_range: Callable[[str], Any] = torch._C._profiler._RecordFunctionFast


def is_profiling() -> bool:
    """The flag covers a profiler that another thread has started for all of them."""
    return torch.autograd.profiler._is_profiler_enabled or torch._C._autograd._profiler_enabled()


group_tensors: Any = torch._C._group_tensors_by_device_and_dtype


def foreach_operation(name: str) -> Any:
    return getattr(torch, f"_foreach_{name}", None)


@functools.cache
def foreach_returns_list() -> bool:
    """Whether an in-place one returns its first argument, or None."""
    with DisableOverrides():
        return foreach_operation("zero_")([torch.empty(1, device="cpu")]) is not None


# What a compiled autograd node needs of tensors and of the engine.
negative_log_likelihood: Any = torch._C._nn.nll_loss_nd
is_view: Callable[[torch.Tensor], bool] = TENSOR_METHODS._is_view
keeps_graph: Callable[[], bool] = vars(torch._C._autograd)["_get_current_graph_task_keep_graph"]
_runs_every_node: Callable[[], bool] = torch.autograd._is_checkpoint_valid


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, unless it is a view."""
    return tensor if tensor._base is None else tensor._base


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def has_hooked_leaf(tensors: Sequence[Any]) -> bool:
    for tensor in tensors:
        if tensor._post_accumulate_grad_hooks or (tensor._backward_hooks and tensor.is_leaf):
            return True
    return False


def anchor(tensor: torch.Tensor) -> torch.Tensor:
    """Something that keeps a tensor's present place in the graph, but not its memory."""
    if tensor.is_leaf:
        return tensor
    alias: torch.Tensor = torch.ops.aten._unsafe_view.default(tensor, tensor.shape)
    alias.data = tensor.new_empty(0)
    return alias


def with_place_of(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """What was once the original's data, at the original's place in the graph."""
    if original.is_set_to(data):
        return original
    alias: torch.Tensor = torch.ops.aten._unsafe_view.default(original, original.shape)
    alias.data = data
    return alias


def wanted_edges(node: Any) -> tuple[bool, ...] | None:
    """Which of its inputs the running backward needs the gradient of; None for all."""
    return None if _runs_every_node() else tuple(_will_run(one) for one, _ in node.next_functions)


def _will_run(node: Any) -> bool:
    try:
        return node is not None and bool(vars(torch._C)["_will_engine_execute_node"](node))
    except RuntimeError:  # a leaf that `autograd.grad` was asked for
        return True


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is dense and on the CPU or a GPU, with nothing lazy or batched about it."""
    keys = torch._C._dispatch_keys(tensor)
    return bool(keys == (_ORDINARY_CUDA_KEYS if tensor.is_cuda else _ORDINARY_KEYS))


with torch.inference_mode(False):
    _ORDINARY_KEYS = torch._C._dispatch_keys(empty_strided_cpu((0,), (1,), torch.float32))
_ORDINARY_CUDA_KEYS = functools.reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))
        for name in ("CUDA", "ADInplaceOrView", "AutogradCUDA", "AutocastCUDA")
    ),
)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor, whether or not it is coalesced."""
    return tensor._indices(), tensor._values()


# The number of the backward pass that is running, or -1, and a way to be called at its end.
current_backward: Callable[[], int] = torch._C._current_graph_task_id
after_backward: Any = torch.autograd.Variable._execution_engine.queue_callback


Accumulator: Any = vars(torch._C)["_functions"].AccumulateGrad


def wrap_engine(wrapper: Callable[..., Any]) -> None:
    """Send each backward pass to `wrapper(run, ...)`, where `run(...)` is the engine's own."""
    holder: Any = torch.autograd.Variable
    run = staticmethod(functools.partial(wrapper, holder._execution_engine.run_backward))
    engine = type("Engine", (torch._C._ImperativeEngine,), {"run_backward": run})
    holder._execution_engine = engine()


# Where LBFGS keeps the size of its parameters, and how FSDP marks the modules that it manages.
LBFGS_SIZE = "_numel_cache"
FSDP_MARK = "_is_fsdp_managed_module"


def active_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


def is_joining(ddp: Any) -> bool:
    return bool(ddp._join_config.enable)


def timeout_of(group: Any) -> Any:
    return group._get_backend(group._device_types[0]).options._timeout


negated_view: Callable[[torch.Tensor], torch.Tensor] = torch._neg_view


def empty_quantized(
    shape: Sequence[int],
    dtype: torch.dtype,
    scales: torch.Tensor,
    zero_points: torch.Tensor,
    axis: int | None,
) -> torch.Tensor:
    """With one scale and zero point, or with one for each index along an axis."""
    options: dict[str, Any] = {"dtype": dtype, "device": scales.device}
    if axis is None:
        scale, zero_point = float(scales), int(zero_points)
        return torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, **options)
    return torch._empty_per_channel_affine_quantized(
        shape, scales=scales, zero_points=zero_points, axis=axis, **options
    )


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside one that torch.compile returned."""
    return module._modules.get("_orig_mod") if "_orig_mod" in module._modules else None


def loading_code(module: Any) -> list[object]:
    """The methods and hooks that take part in a module's own `state_dict` and its loading."""
    names = "state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict"
    hooks = (
        module._state_dict_hooks,
        module._load_state_dict_pre_hooks,
        module._load_state_dict_post_hooks,
    )
    methods = [getattr(module, name) for name in (*names, "set_extra_state")]
    return methods + [hook for table in hooks for hook in table.values()]


def has_own_loading(optimizer: Any) -> bool:
    """Whether anything but torch's own code takes part in loading an optimizer's state."""
    tables = ("state_dict_post", "load_state_dict_pre", "load_state_dict_post")
    return any(
        getattr(getattr(optimizer, name), "__func__", None) is not vars(torch.optim.Optimizer)[name]
        for name in ("state_dict", "load_state_dict")
    ) or any(getattr(optimizer, f"_optimizer_{table}_hooks", None) for table in tables)
