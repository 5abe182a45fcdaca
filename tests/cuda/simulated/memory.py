"""A caching allocator whose tensors say `cuda` and lie in host memory.

As in torch's own, a freed block is used again only on its stream and in its pool, and a pool's
blocks stay until its last graph dies. Memory that nobody may read is filled with NaNs.
"""

import collections
import ctypes
import threading
from typing import NamedTuple

import torch

from simulated.native import machine

ALIGNMENT = 512
CAPACITY = 1 << 30
_DL_CUDA = 2


class _Managed(ctypes.Structure):
    """DLPack's `DLManagedTensor` of one dimension, followed by its size."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("kind", "index", "rank")),
        *((name, ctypes.c_uint8) for name in ("code", "bits")),
        ("lanes", ctypes.c_uint16),
        *((name, ctypes.c_void_p) for name in ("shape", "strides", "offset", "owner", "deleter")),
        ("size", ctypes.c_int64),
    )


class Home(NamedTuple):
    device: int
    stream: int
    pool: object
    size: int


class Block:
    def __init__(self, home):
        self.home = home
        self._bytes = ctypes.create_string_buffer(home.size + ALIGNMENT)
        self.address = -(-ctypes.addressof(self._bytes) // ALIGNMENT) * ALIGNMENT
        self.used = 0

    def spoil(self):
        ctypes.memset(self.address, 0xFF, self.home.size)


_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_NAME = b"dltensor"
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_lock = threading.RLock()
_live = {}
_idle = collections.defaultdict(list)
# The pool that each capturing stream allocates from.
routes = {}


def live_blocks():
    with _lock:
        while managed := machine.next_freed():
            _, block = _live.pop(managed)
            block.spoil()
            _idle[block.home].append(block)
        return [block for _, block in _live.values()]


def idle_blocks(pool):
    live_blocks()
    return [block for home, blocks in _idle.items() if home.pool == pool for block in blocks]


def allocated(device):
    return sum(block.home.size for block in live_blocks() if block.home.device == device)


def reserved(device):
    idle = (home for home in _idle if home.device == device)
    return allocated(device) + sum(home.size * len(_idle[home]) for home in idle)


def end_routing(device, pool):
    streams = [stream for stream, its in routes.items() if its == pool]
    if not streams:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    del routes[streams[0]]


def empty_cache():
    assert not routes, "the allocator believes that a capture is under way"


def release_pool(pool):
    live_blocks()
    for home in [home for home in _idle if home.pool == pool]:
        _idle[home._replace(pool=None, stream=-1)] += _idle.pop(home)


def empty(sizes, strides, dtype, device):
    span = 0 if 0 in sizes else 1 + sum((n - 1) * step for n, step in zip(sizes, strides))
    used, stream = span * dtype.itemsize, machine.current_stream(device)
    home = Home(device, stream, routes.get(stream), -(-max(used, 1) // ALIGNMENT) * ALIGNMENT)
    with _lock:
        live_blocks()
        if home.size > CAPACITY:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {used} bytes.")
        block = _idle[home].pop() if _idle[home] else Block(home)
        block.used = used
        block.spoil()
        managed = _Managed(block.address, _DL_CUDA, device, 1, 1, 8, 1, size=used)
        managed.shape = ctypes.addressof(managed) + _Managed.size.offset
        managed.deleter = ctypes.cast(machine.free_block, ctypes.c_void_p)
        _live[ctypes.addressof(managed)] = managed, block
    flat = torch._C._from_dlpack(_capsule(ctypes.addressof(managed), _NAME, None))
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return torch.ops.aten.as_strided.default.redispatch(_CPU, flat.view(dtype), sizes, strides)


def on_host(tensor):
    """A CPU tensor at the same address, which does not keep the memory alive."""
    storage = tensor.untyped_storage()
    bare = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias.set_(bare, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias
