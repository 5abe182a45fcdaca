"""torch's CUDA operators, done by its CPU kernels on the same memory."""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from simulated import memory, queues
from simulated.native import machine

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ONLY_METADATA = (
    *("as_strided", "view", "unfold", "_reshape_alias", "view_as_real", "view_as_complex"),
    *("is_set_to", "set_"),
)
_WAITING = ("_local_scalar_dense", "equal", "_linalg_check_errors")
_library = torch.library.Library("aten", "IMPL")


def _index(device):
    return machine.current_device() if device.index is None else device.index


def _like(result, device):
    made = memory.empty(result.shape, result.stride(), result.dtype, device)
    return made, memory.on_host(made)


def _empty(size, *stride, dtype=None, device=None, memory_format=None, **_):
    form = torch.empty(size, dtype=dtype, device="meta", memory_format=memory_format)
    return memory.empty(
        form.shape, stride[0] if stride else form.stride(), form.dtype, _index(device)
    )


def _resize(tensor, size, stride=None, memory_format=None):
    if tuple(size) != tensor.shape:
        made = _empty(size, *filter(None, [stride]), dtype=tensor.dtype, device=tensor.device)
        place = made.untyped_storage(), 0, made.shape, made.stride()
        torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, *place)
    return tensor


def _waits(operator, args, keywords):
    name = operator._opname
    if name in ("copy_", "index", "_index_put_impl_"):
        tensors = [one for one in tree_leaves(args) if isinstance(one, torch.Tensor)]
        is_blocking = not (name == "copy_" and len(args) > 2 and args[2])
        masks = name != "copy_" and any(i is not None and i.dtype is torch.bool for i in args[1])
        return masks or (is_blocking and not all(tensor.is_cuda for tensor in tensors))
    return name in _WAITING or torch.Tag.dynamic_output_shape in operator.tags


def _operate(operator, *args, **keywords):
    queues.raise_if_lost()
    leaves = [one for one in tree_leaves((args, keywords)) if isinstance(one, torch.Tensor)]
    devices = {one.device.index for one in leaves if one.is_cuda}
    strays = [one for one in leaves if one.is_cpu and one.dim()]
    if (len(devices) > 1 or strays) and operator._opname not in _MIXING:
        raise RuntimeError("Expected all tensors to be on the same device")
    if max((one.nbytes for one in leaves), default=0) > memory.CAPACITY:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    device = min(devices) if devices else _index(keywords["device"])
    if "device" in keywords:
        keywords["device"] = torch.device("cpu")
    if operator._opname in ("_softmax", "_log_softmax") and args[2]:
        args = args[0].float(), args[1], False  # only CUDA's kernels widen as they go
        leaves = [args[0]]
    if _waits(operator, args, keywords):
        queues.wait(device)
    originals, is_capturing = {}, queues.current_capture() is not None

    def convert(tensor):
        if tensor.is_cpu:
            return tensor.clone() if is_capturing and not tensor.dim() else tensor
        alias = memory.on_host(tensor) if tensor.numel() else tensor.new_empty(0, device="cpu")
        originals[id(alias)] = tensor
        return alias if tensor.numel() else alias.resize_(tensor.shape)

    args, keywords = tree_map_only(torch.Tensor, convert, (args, keywords))
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    targets = []

    def compute():
        if not is_random:
            return operator(*args, **keywords)
        own, host = queues.generators[device], torch.default_generator
        before = host.get_state()
        host.set_state(own.get_state())
        try:
            return operator(*args, **keywords)
        finally:
            own.set_state(host.get_state())
            host.set_state(before)

    def deliver(result):
        tensor = originals.get(id(result))
        if tensor is None and any(result is one for one in leaves):
            tensor = result
        elif tensor is None or tensor.shape != result.shape:
            made, place = _like(result, device)
            if tensor is not None:
                place = memory.on_host(_resize(tensor, result.shape, result.stride()))
            targets.append(place.copy_(result))
            return made if tensor is None else tensor
        targets.append(None)
        return tensor

    def again():
        found = [one for one in tree_leaves(compute()) if isinstance(one, torch.Tensor)]
        for target, result in zip(targets, found):
            if target is not None:
                target.copy_(result)

    results = tree_map_only(torch.Tensor, deliver, compute())
    queues.enqueue(operator._opname, device, again)
    return results


_MIXING = ("copy_", "index", "_index_put_impl_")


def _kernel(name):
    packet, _, overload = name.partition(".")

    def kernel(*args, **keywords):
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            if packet in _ONLY_METADATA:
                return operator.redispatch(_CPU, *args, **keywords)
            with torch._C._AutoDispatchBelowADInplaceOrView():
                special = _SPECIAL.get(packet) or functools.partial(_operate, operator)
                return special(*args, **keywords)

    return kernel


_SPECIAL = {"empty": _empty, "empty_strided": _empty, "resize_": _resize}


def install():
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in (*(name[6:] for name in names if name.startswith("aten::")), "copy_"):
        _library.m.impl(name, "CUDA", _kernel(name), False)
    _library.m.impl("record_stream", "CUDA", lambda tensor, stream: None, False)
