"""The CUDA driver, through cuda-bindings, which is imported when the first GPU is asked for.

Each call pushes the device's primary context, which is torch's, and pops it again. So it works on
a thread that has no context yet, as autograd's may not, and torch's current device never changes.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from emberjit.ir.torch_private import current_raw_stream

OLDEST = 12000  # as the driver counts its versions
_OUT_OF_MEMORY = 2


def api() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def check(status: int) -> None:
    """Raise what torch would. It may be the error of any earlier launch, such as an assertion."""
    if status:
        _, text = api().cuGetErrorString(api().CUresult(status))
        kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else torch.AcceleratorError
        raise kind(f"CUDA error: {text.decode() if text else status}")


def _call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    check(int(status))
    return results[0] if results else None


def version() -> int:
    return int(_call(api().cuDriverGetVersion))


def address_of(name: str) -> int:
    """Of a function as CUDA 12.0 has it, with stream 0 the legacy default stream, as in torch."""
    legacy = api().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    address = int(_call(api().cuGetProcAddress, name.encode(), OLDEST, legacy))
    if not address:
        raise RuntimeError(f"the CUDA driver has no {name}")
    return address


class Gpu:
    """Modules stay loaded for good, since anybody's graph may hold their functions."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.device = torch.device("cuda", index)
        self.capability: tuple[int, int] = torch.cuda.get_device_capability(index)
        self._api = api()
        _call(self._api.cuInit, 0)
        handle = _call(self._api.cuDeviceGet, index)
        self.context = _call(self._api.cuDevicePrimaryCtxRetain, handle)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        _call(self._api.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent()

    @contextlib.contextmanager
    def _beside_captures(self) -> Iterator[None]:
        """For calls that put nothing on a stream, but which a capture in progress might forbid."""
        exchange = self._api.cuThreadExchangeStreamCaptureMode
        before = _call(exchange, self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            with self._current():
                yield
        finally:
            exchange(before)

    def load(self, image: bytes) -> Any:
        with self._beside_captures():
            return _call(self._api.cuModuleLoadData, image)

    def function(self, module: Any, name: str) -> int:
        with self._beside_captures():
            return int(_call(self._api.cuModuleGetFunction, module, name.encode()))

    def new_stream(self) -> torch.cuda.Stream:
        """Unlike those that torch hands out in turn, it is nobody else's."""
        with self._beside_captures():
            flags = self._api.CUstream_flags.CU_STREAM_NON_BLOCKING
            handle = int(_call(self._api.cuStreamCreate, int(flags)))
        return torch.cuda.ExternalStream(handle, self.device)  # type: ignore[no-untyped-call]

    def launch(self, function: int, blocks: int, threads: int, block: bytes) -> None:
        """A kernel whose one parameter is `block`, on the current stream."""
        parameters = (ctypes.c_char_p * 1)(block)
        shape = blocks, 1, 1, threads, 1, 1, 0
        with self._current():
            stream, address = current_raw_stream(self.index), ctypes.addressof(parameters)
            _call(self._api.cuLaunchKernel, function, *shape, stream, address, 0)


@functools.cache
def gpu(index: int) -> Gpu:
    return Gpu(index)
