"""Two GPUs in host memory, for a CPU build of torch. Import this before torch.

Tensors really have the device `cuda`, so autocast, autograd's threads and torch's Python take their
CUDA paths, and emberjit runs unchanged, down to its calls into the driver. torch's operators are
its CPU kernels, and ours are the generated CUDA C under the shim. As a plugin
(`pytest -p simulated`) it lets the tests that need a GPU run anywhere.
"""

from simulated.native import machine  # isort: skip

import importlib
import types

import torch

from simulated import memory, operators, queues

__all__ = ["driver", "memory", "queues"]


class _Stream(torch.Stream):
    def __new__(cls, priority=0, stream_id=None, device_index=None, stream_ptr=None, **_):
        number = machine.new_stream() if stream_id is None and not stream_ptr else stream_id
        index = machine.current_device() if device_index is None else device_index
        return super().__new__(cls, stream_ptr or number, index, 1)

    cuda_stream = torch.Stream.stream_id

    def synchronize(self):
        queues.wait(self.device_index)


class _Event(torch.Event):
    def __new__(cls, enable_timing, **_):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


def _exchange_device(index):
    before = machine.current_device()
    if index < 0:
        return -1
    machine.set_device(index)
    return before


def _set_stream(stream_id, device_index, device_type):
    machine.set_device(device_index)
    machine.set_stream(device_index, stream_id)


def _empty_strided(sizes, strides, dtype):
    assert type(sizes) is type(strides) is tuple
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cuda")


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """A CPU build cannot make a storage on a GPU by itself."""
    if storage.device.type != "cuda":
        return clone(storage)
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return whole.set_(storage, 0, (storage.nbytes(),), (1,)).clone().untyped_storage()


def _install():
    torch.UntypedStorage.clone = _clone_storage
    vars(torch._C).update(
        _has_cuda=True,
        _CudaStreamBase=_Stream,
        _CudaEventBase=_Event,
        _CUDAGraph=queues.Graph,
        _graph_pool_handle=queues.pool_handle,
        _host_emptyCache=lambda: None,
        _cuda_emptyCache=memory.empty_cache,
        _cuda_endAllocateToPool=memory.end_routing,
        _cuda_getAllocatorBackend=lambda: "native",
        _cuda_getDeviceCount=lambda: 2,
        _cuda_getDevice=lambda: machine.current_device(),
        _cuda_setDevice=lambda index: machine.set_device(index),
        _cuda_getCurrentRawStream=lambda index: machine.current_stream(index),
        _cuda_getCurrentStream=lambda index: (machine.current_stream(index), index, 1),
        _cuda_getDefaultStream=lambda index: (0, index, 1),
        _cuda_setStream=_set_stream,
        _cuda_synchronize=lambda: queues.wait(machine.current_device()),
        _cuda_isCurrentStreamCapturing=lambda: queues.current_capture() is not None,
        _cuda_isInBadFork=lambda: False,
    )
    torch._C._dynamo.guards._empty_strided_cuda = _empty_strided
    for module in (torch.cuda.streams, torch.cuda.graphs):
        before = dict(vars(module))
        for name, value in vars(importlib.reload(module)).items():
            if not name.startswith("_") and vars(torch.cuda).get(name, ...) is before.get(name):
                setattr(torch.cuda, name, value)
    properties = types.SimpleNamespace(major=8, minor=0, total_memory=memory.CAPACITY)
    vars(torch.cuda).update(
        _initialized=True,
        _is_in_bad_fork=torch._C._cuda_isInBadFork,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        _get_device_properties=lambda index: properties,
        default_generators=queues.generators,
        memory_allocated=lambda device=0: memory.allocated(torch.device(device).index or 0),
        memory_reserved=lambda device=0: memory.reserved(torch.device(device).index or 0),
    )
    operators.install()


_install()

# emberjit looks at torch when it is imported.
from emberjit.backends.cuda import nvrtc  # noqa: E402
from emberjit.recorder.table import OPAQUE  # noqa: E402
from simulated import driver  # noqa: E402

nvrtc.compile_source = driver.compile_source
OPAQUE.add(__name__)  # all of this stands for native code
