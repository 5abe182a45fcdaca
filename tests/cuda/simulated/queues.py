"""Streams and their capture. Work is done at once, and a graph is a list of work to do again.

A capture really runs its work, which gives the results' shapes, and then puts all memory back. What
a graph holds has raw addresses, so it goes wrong in the ways that a real one would.
"""

import collections
import ctypes
import itertools
import threading
import weakref
from typing import NamedTuple

import torch

from simulated import memory
from simulated.native import machine


class Entry(NamedTuple):
    """`kind` is "kernel", "copy", "graph", "wait", or the name of one of torch's operators."""

    kind: str
    device: int
    stream: int
    thread: int


class Device:
    """An `error` is sticky, until a test clears it."""

    error = 0


log = []
generators = torch.Generator(), torch.Generator()
_captures = {}
_users = collections.Counter()
_pools = itertools.count(1)
_released = set()


def current_capture():
    return _captures.get(machine.current_stream(machine.current_device()))


def enqueue(kind, device, work, stream=None):
    stream = machine.current_stream(device) if stream is None else stream
    if stream in _captures:
        _captures[stream].work.append(work)
    else:
        if stream == 0 and any(one.thread == threading.get_ident() for one in _captures.values()):
            forbid("work on the default stream")
        log.append(Entry(kind, device, stream, threading.get_ident()))


def forbid(what):
    """Fail, and spoil the capture, if this thread has one."""
    for graph in _captures.values():
        if graph.thread == threading.get_ident():
            graph.is_spoiled = True
            raise torch.AcceleratorError(f"CUDA error: {what} not permitted when capturing")


def raise_if_lost():
    if Device.error:
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")


def wait(device):
    raise_if_lost()
    forbid("waiting")
    log.append(Entry("wait", device, machine.current_stream(device), threading.get_ident()))


def pool_handle():
    return 0, next(_pools)


def _leave(pool):
    _users[pool] -= 1
    if not _users[pool]:
        _released.add(pool)
        memory.release_pool(pool)


class Graph:
    """Stands for `torch._C._CUDAGraph`."""

    running = threading.local()

    def __new__(cls, keep_graph=False):
        return super().__new__(cls)

    def __init__(self, keep_graph=False):
        self.work, self.is_spoiled, self.is_complete = [], False, False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert capture_error_mode in ("global", "thread_local", "relaxed")
        self.device, self.thread = machine.current_device(), threading.get_ident()
        self.stream = machine.current_stream(self.device)
        if self.stream == 0:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self.home = pool or pool_handle()
        assert self.home not in _released, "a pool is used after its last graph has died"
        assert self.stream not in _captures and self.home not in memory.routes.values()
        _users[self.home] += 1
        weakref.finalize(self, _leave, self.home)
        self._before = {b: ctypes.string_at(b.address, b.used) for b in memory.live_blocks()}
        self._random = generators[self.device].get_state()
        _captures[self.stream], memory.routes[self.stream] = self, self.home

    def capture_end(self):
        if machine.current_stream(machine.current_device()) != self.stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        del _captures[self.stream]
        for block in memory.live_blocks():
            if block in self._before:
                ctypes.memmove(block.address, self._before[block], len(self._before[block]))
            else:
                block.spoil()
        generators[self.device].set_state(self._random)
        if self.is_spoiled:
            raise torch.AcceleratorError("CUDA error: operation failed due to a previous error")
        memory.end_routing(self.device, self.home)  # not after an error, up to torch 2.12
        self.is_complete = True

    def replay(self):
        assert self.is_complete
        forbid("replaying a graph")
        enqueue("graph", self.device, None)
        Graph.running.pool = self.home
        try:
            with torch._C._DisableAutocast(), torch.inference_mode():
                for work in self.work:
                    work()
        finally:
            Graph.running.pool = None

    def pool(self):
        return self.home


def regions(device, is_copy):
    """The memory that a kernel may touch. Only a graph, or a copy, may reach into a pool."""
    pools = +_users if is_copy else filter(None, [getattr(Graph.running, "pool", None)])
    found = [(b.address, b.used) for b in memory.live_blocks() if b.home.device == device]
    return found + [(b.address, b.home.size) for pool in pools for b in memory.idle_blocks(pool)]
