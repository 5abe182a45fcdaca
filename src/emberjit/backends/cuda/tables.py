"""The kernels of `tables.cuh`, with the meanings of those in `cpu/tables`.

Tensors are contiguous and on the kernels' GPU. Nothing here waits for it, except the trial that
compares every kernel with the CPU's before any is used.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Iterator

import torch

from emberjit.backends.cpu.tables import buckets as host_buckets
from emberjit.backends.cpu.tables.routines import checked_address
from emberjit.backends.cuda import availability, driver, nvrtc
from emberjit.backends.cuda.kernels import read_source
from emberjit.ir.notices import warn_once

_NAMES = "find", "place", "remove", "gather", "enter", "contest", "scatter", "pool"
_THREADS, _MOST_BLOCKS = 256, 1 << 16
# In the order of the source's enumerations.
_MODES = "sum", "mean", "max"
_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


def source() -> str:
    return read_source("prelude.cuh") + read_source("tables.cuh")


def kernels_for(device: torch.device) -> Kernels | None:
    """None if they cannot be used. A capture would outlive the memory that they are given."""
    if not availability.has_kernels(device) or torch.cuda.is_current_stream_capturing():
        return None
    return _tried(driver.gpu(device.index))


@functools.cache
def _tried(gpu: driver.Gpu) -> Kernels | None:
    try:
        kernels = Kernels(gpu)
        try_out(kernels)
    except Exception as error:
        warn_once(f"DynamicEmbedding uses torch's own calls on {gpu.device}, after {error!r}")
        return None
    return kernels


class Kernels:
    def __init__(self, gpu: driver.Gpu) -> None:
        self.gpu = gpu
        module = gpu.load(nvrtc.compile_source(source(), gpu.capability))
        self._functions = {name: gpu.function(module, f"ember_table_{name}") for name in _NAMES}

    def _launch(self, name: str, items: int, *fields: torch.Tensor | int) -> None:
        if items:
            gpu = self.gpu.device
            words = (one if isinstance(one, int) else checked_address(one, gpu) for one in fields)
            block = struct.pack(f"{len(fields)}q", *words)
            blocks = min(-(-items // _THREADS), _MOST_BLOCKS)
            self.gpu.launch(self._functions[name], blocks, _THREADS, block)

    def _search(
        self, name: str, buckets: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor, *more: int
    ) -> None:
        table = buckets, len(buckets), host_buckets.SALT
        self._launch(name, len(ids), *table, ids, rows, len(ids), *more)

    def find(self, buckets: torch.Tensor, ids: torch.Tensor, padding: int | None) -> torch.Tensor:
        rows = torch.empty_like(ids)
        self._search("find", buckets, ids, rows, padding is not None, padding or 0)
        return rows

    def place(self, buckets: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> None:
        self._search("place", buckets, ids, rows)

    def remove(self, buckets: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """The ids must be distinct, and have these rows."""
        self._search("remove", buckets, ids, rows)

    def _copy(
        self, matrix: torch.Tensor, rows: torch.Tensor, values: torch.Tensor
    ) -> tuple[int, tuple[torch.Tensor | int, ...]]:
        """The units to be copied, and the fields of a `Copy` but for the last."""
        size = matrix.shape[1] * matrix.itemsize
        unit = math.gcd(16, size, matrix.data_ptr(), values.data_ptr())
        fields = matrix, len(matrix), rows, len(rows), values, size // unit, unit
        return len(rows) * size // unit, fields

    def gather(
        self, matrix: torch.Tensor, rows: torch.Tensor, shape: tuple[int, ...]
    ) -> torch.Tensor:
        result = matrix.new_empty((*shape, matrix.shape[1]))
        units, fields = self._copy(matrix, rows, result)
        self._launch("gather", units, *fields, 0)
        return result

    def scatter(self, matrix: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
        if values.shape != (len(rows), matrix.shape[1]) or values.dtype != matrix.dtype:
            raise ValueError("the values do not fit the rows of the matrix")
        winners = rows.new_empty(len(matrix))
        units, fields = self._copy(matrix, rows, values)
        for name, items in (("enter", len(rows)), ("contest", len(rows)), ("scatter", units)):
            self._launch(name, items, *fields, winners)

    def pool(
        self,
        matrix: torch.Tensor,
        rows: torch.Tensor,
        bounds: torch.Tensor,
        mode: str,
        weights: torch.Tensor | None,
    ) -> torch.Tensor:
        bags, width = len(bounds) - 1, matrix.shape[1]
        result = matrix.new_empty((bags, width))
        given = (
            matrix,
            len(matrix),
            rows,
            len(rows),
            bounds,
            bags,
            0 if weights is None else weights,
        )
        kinds = _MODES.index(mode), _DTYPES.index(matrix.dtype)
        self._launch("pool", bags * width, *given, result, width, *kinds)
        return result


def try_out(kernels: Kernels) -> None:
    """Raise unless all that the kernels do to a small table is right."""
    with torch.inference_mode(False), torch.no_grad():
        for name, expected, found in itertools.chain(_searches(kernels), _copies(kernels)):
            if not torch.equal(expected, found.cpu()):
                raise RuntimeError(f"its kernel to {name} rows gave a wrong result")


Trial = Iterator[tuple[str, torch.Tensor, torch.Tensor]]


def _searches(kernels: Kernels) -> Trial:
    """The buckets are full enough for ids to pass theirs, and the CPU must read them alike."""
    rows = torch.arange(300, device="cpu")
    ids, device = (rows - 150) << 53, kernels.gpu.device
    buckets = torch.zeros((64, host_buckets.WORDS), dtype=torch.int64, device=device)
    kernels.place(buckets, ids.to(device), rows.to(device))
    yield "place", rows, host_buckets.find(buckets.cpu(), ids, None)[0]
    kernels.remove(buckets, ids[:100].to(device), rows[:100].to(device))
    rows[:100], rows[150] = host_buckets.ABSENT, host_buckets.PADDING
    yield "remove", rows, host_buckets.find(buckets.cpu(), ids, 0)[0]
    yield "find", rows, kernels.find(buckets, ids.to(device), 0)


def _copies(kernels: Kernels) -> Trial:
    """With every unit and dtype, and small integers, whose sums are exact."""
    device = kernels.gpu.device
    rows = torch.tensor([2, 0, host_buckets.PADDING, 2, host_buckets.ABSENT], device=device)
    bounds = torch.tensor([0, 3, 5], device=device)
    for dtype, width in zip((*_DTYPES, torch.float32), (3, 2, 4, 1, 300)):
        values = (torch.arange(5 * width, device="cpu") % 7 * 2).to(dtype).view(5, width)
        zero, first, last = values[0] * 0, values[1], values[3]
        matrix = torch.zeros((3, width), dtype=dtype, device=device)
        kernels.scatter(matrix, rows, values.to(device))
        yield "write", torch.stack([first, zero, last]), matrix
        read = torch.stack([last, first, zero, last, zero])
        yield "read", read, kernels.gather(matrix, rows, (5,))
        sums, twos = torch.stack([last + first, last]), matrix.new_full((5,), 2)
        yield "pool", sums * 2, kernels.pool(matrix, rows, bounds, "sum", twos)
        yield "pool", sums / 2, kernels.pool(matrix, rows, bounds, "mean", None)
        peaks = torch.stack([last.maximum(first), last])
        yield "pool", peaks, kernels.pool(matrix, rows, bounds, "max", None)
