"""A function of tensors as a CUDA graph, captured by torch, which sees to memory and generators.

A graph reads most inputs where they lie. Others are copied in just before each replay, and all
outputs are copied out to new tensors just after it. So nothing in a graph's own memory matters
between replays: all the graphs of one stream share a pool, as large as the largest of them needs,
and replay in any order.
"""

from __future__ import annotations

import contextlib
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from emberjit.backends.cuda import copies, driver
from emberjit.backends.cuda.backend import allocator
from emberjit.ir import torch_private

SHARE = 8  # pools may hold this part of a GPU's memory
_address = torch_private.TENSOR_METHODS.data_ptr
_capturing = threading.Lock()
# torch's allocators may go on pointing at a graph whose capture has failed.
_spoiled: list[torch.cuda.CUDAGraph] = []


class TooLarge(Exception):
    """The graph took the pools past their share. Its pool's other graphs were dropped with it."""


def budget(gpu: driver.Gpu) -> int:
    return int(torch.cuda.get_device_properties(gpu.index).total_memory) // SHARE


def span_of(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


class _Pool:
    """cuBLAS keeps a workspace for each stream, in the pool that first captures on it.

    So a pool has a stream of its own to capture on. It keeps its first graph, because torch does
    not let a pool be used again once that has had none.
    """

    def __init__(self, gpu: driver.Gpu) -> None:
        self.gpu = gpu
        self.handle = torch.cuda.graph_pool_handle()
        self.stream = gpu.new_stream()
        self.first: torch.cuda.CUDAGraph | None = None
        self.size = 0
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        # Held from the copies in to the copies out, since threads may share a stream.
        self.lock = threading.Lock()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Unlike `torch.cuda.graph`, this neither waits for the device nor empties the cache."""
        graph, outer = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.gpu.device)
        reserved, collecting = torch.cuda.memory_reserved(self.gpu.device), gc.isenabled()
        # Beginning a capture resets, on its stream, a seed that replays on the other one read.
        self.stream.wait_stream(outer)
        gc.disable()  # a finalizer may do what a capture forbids
        try:
            with torch.cuda.device(self.gpu.device), torch.cuda.stream(self.stream):
                self._begin(graph)
                self.first = self.first or graph
                try:
                    yield graph
                finally:
                    self._end(graph)
        finally:
            if collecting:
                gc.enable()
            outer.wait_stream(self.stream)
            self.size += max(0, torch.cuda.memory_reserved(self.gpu.device) - reserved)

    def _begin(self, graph: torch.cuda.CUDAGraph) -> None:
        # The generator's seed is a tensor that is made here, and later written in any mode.
        with torch.inference_mode(False):
            graph.capture_begin(pool=self.handle, capture_error_mode="thread_local")

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _spoiled.append(graph)
            # Some versions of torch leave the allocator capturing, after which `empty_cache` fails.
            with contextlib.suppress(RuntimeError):
                torch_private.stop_allocating_to_pool(self.gpu.index, self.handle)
            # They also leave the generator capturing, until a capture succeeds.
            with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                with torch.inference_mode(False):
                    (empty := torch.cuda.CUDAGraph()).capture_begin(None, "thread_local")
                empty.capture_end()
            raise

    def retire(self) -> None:
        for key in [key for key, pool in _pools.items() if pool is self]:
            del _pools[key]
        with self.lock:
            self.first = None
            for graph in self.graphs:
                graph.native = None


_pools: weakref.WeakValueDictionary[tuple[int, int], _Pool] = weakref.WeakValueDictionary()


class Graph:
    """`function(*values)`, for the current stream, and for values with these layouts and numbers.

    `roots` has, for the index of each tensor on the GPU, that of the one whose memory it is in.
    Of those, the `copied` may lie anywhere. The function must return tensors in new memories.
    """

    def __init__(
        self,
        gpu: driver.Gpu,
        function: Callable[..., Sequence[torch.Tensor]],
        values: Sequence[Any],
        roots: Mapping[int, int],
        copied: Collection[int],
        written: Collection[int],
    ) -> None:
        self.gpu, self._allocate = gpu, allocator(gpu)
        copies.prepare(gpu)
        self.native: torch.cuda.CUDAGraph | None = None
        self._in_place = [n for n, root in roots.items() if n == root and n not in copied]
        self._addresses = [_address(values[number]) for number in self._in_place]
        counted = [
            n for n, root in roots.items() if root in written and not values[n].is_inference()
        ]
        key = gpu.index, torch_private.current_raw_stream(gpu.index)
        with _capturing:
            pool = self._pool = _pools.get(key) or _pools.setdefault(key, _Pool(gpu))
            try:
                with pool.capturing() as native:
                    self._trace(function, _with_stand_ins(values, roots, copied), copied, counted)
            except BaseException:
                pool.retire()
                raise
            if sum(one.size for one in _pools.values() if one.gpu is gpu) > budget(gpu):
                pool.retire()
                raise TooLarge
            self._returned = [entry for entry in self._copied if entry[0] in written]
            self.native = native
            pool.graphs.add(self)

    def _trace(
        self,
        function: Callable[..., Sequence[torch.Tensor]],
        values: list[Any],
        copied: Collection[int],
        counted: Sequence[int],
    ) -> None:
        """Only addresses are kept, so all that is allocated here goes back to the pool."""
        outputs = function(*values)
        self._copied = [(n, _address(values[n]), span_of(values[n])) for n in copied]
        self._layouts = [(tuple(one.shape), one.stride(), one.dtype) for one in outputs]
        self._outputs = [(_address(one), span_of(one)) for one in outputs]
        self._changes = [n for n in counted for _ in range(torch_private.version_of(values[n]))]

    @property
    def output_sizes(self) -> list[int]:
        return [size for _, size in self._outputs]

    def replay(self, values: Sequence[Any]) -> list[torch.Tensor] | None:
        """None if an input that is read in place has moved, or if the graph has been dropped."""
        if [_address(values[number]) for number in self._in_place] != self._addresses:
            return None
        outputs = [self._allocate(*layout) for layout in self._layouts]
        before = [(own, _address(values[n]), size) for n, own, size in self._copied]
        after = [(_address(values[n]), own, size) for n, own, size in self._returned]
        after += [(_address(one), *own) for one, own in zip(outputs, self._outputs)]
        with self._pool.lock:
            if self.native is None:
                return None
            copies.copy(self.gpu, before)
            self.native.replay()
            copies.copy(self.gpu, after)
        if self._changes:
            torch_private.increment_versions([values[number] for number in self._changes])
        return outputs


def _with_stand_ins(
    values: Sequence[Any], roots: Mapping[int, int], copied: Collection[int]
) -> list[Any]:
    """The values with an alias of each tensor, in new memory if its root is copied.

    Each alias has a version counter of its own, from 0, which shows how often it is written.
    """
    memories = {}
    for number in copied:
        real = values[number]
        layout = real.shape, real.stride()
        memories[number] = torch.empty_strided(*layout, dtype=real.dtype, device=real.device)
    result = list(values)
    for number, root in roots.items():
        real = alias = values[number]
        with torch.inference_mode(False):
            if root in copied:
                offset = real.storage_offset() - values[root].storage_offset()
                storage = memories[root].untyped_storage()
                alias = real.new_empty(0).set_(storage, offset, real.shape, real.stride())
            result[number] = alias = alias.data
            if real.requires_grad and not alias.is_inference():
                alias.requires_grad_()  # `matmul` picks its method by this, in any mode
    return result
