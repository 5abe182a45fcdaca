"""Reading, writing and pooling the rows of a matrix. A row that it does not have reads as zeros."""

from __future__ import annotations

import torch

from emberjit.backends.cpu.casts import convert
from emberjit.backends.cpu.registers import HALVES, Register, splat
from emberjit.backends.cpu.tables.buckets import PADDING
from emberjit.backends.cpu.tables.routines import Array, Code, Place, routine

DTYPES = (*HALVES, torch.float32, torch.float64)

_BYTES_TO_A_THREAD = 1 << 17
_LINE, _PREFETCHED_LINES = 64, 8
# A thread of `scatter` takes some of 2 ** _SHARE_BITS shares of the matrix, made of blocks of rows.
_SHARE_BITS, _BLOCK_BITS = 6, 14
_BATCH = 1024
# From this size on, the rows that a large batch overwrites are taken not to be in the caches.
_UNCACHED_BYTES = 1 << 25
_POOLED_COLUMNS = 64


def gather(matrix: torch.Tensor, rows: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """`matrix[rows]`, with `rows` taken to have this shape."""
    count, width = rows.numel(), matrix.shape[1]
    result = matrix.new_empty((*shape, width))
    flat = result if len(shape) == 1 else result.view(count, width)
    _gather(matrix, rows, flat, over=count, grain=_rows_to_a_thread(matrix))
    return result


def scatter(matrix: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    """`matrix[rows] = values`, where the last value for a row wins."""
    if values.shape != (len(rows), matrix.shape[1]) or values.dtype != matrix.dtype:
        raise ValueError("the values do not fit the rows of the matrix")
    shares = 1 << _SHARE_BITS
    is_large = len(rows) > _rows_to_a_thread(matrix)
    has_whole_lines = not (matrix.data_ptr() | matrix.shape[1] * matrix.itemsize) % _LINE
    streams = is_large and has_whole_lines and matrix.nbytes >= _UNCACHED_BYTES
    _scatter(matrix, rows, values, over=shares, grain=1 if is_large else shares, streams=streams)


def pool(
    matrix: torch.Tensor,
    rows: torch.Tensor,
    bounds: torch.Tensor,
    mode: str,
    weights: torch.Tensor | None,
) -> torch.Tensor:
    """The sum, mean or max of the rows between each two bounds, leaving out PADDING."""
    bags = len(bounds) - 1
    result = matrix.new_empty((bags, matrix.shape[1]))
    grain = 1 + bags * _rows_to_a_thread(matrix) // (len(rows) + 1)
    weighted = () if weights is None else (weights,)
    _pool(matrix, rows, bounds, result, *weighted, over=bags, grain=grain, mode=mode)
    return result


def _rows_to_a_thread(matrix: torch.Tensor) -> int:
    return 1 + _BYTES_TO_A_THREAD // max(_LINE, matrix.shape[1] * matrix.itemsize)


def _prefetch(start: Place, size: int) -> None:
    """The processor follows a long row by itself. An odd size may straddle one more line."""
    offsets = list(range(0, size, _LINE))[:_PREFETCHED_LINES]
    for offset in offsets if size % _LINE == 0 else [*offsets, size - 1]:
        Place(start.address + offset).prefetch()


def _copy(code: Code, target: Place, source: Place, size: int) -> None:
    arguments = [("ptr", target.pointer), ("ptr", source.pointer), ("i64", str(size))]
    code.function.call("void", "llvm.memcpy.p0.p0.i64", [*arguments, ("i1", "false")])


def _stream(code: Code, target: Place, source: Place, size: int) -> None:
    """A copy of whole lines, which spares fetching what they replace."""
    with code.loop(0, size, _LINE) as offset:
        line = Place(source.address + offset, torch.int8, _LINE).get()
        Place(target.address + offset, torch.int8, _LINE).stream(line)


@routine
def _gather(code: Code, matrix: Array, rows: Array, result: Array) -> None:
    size = matrix.row_bytes
    with code.each() as i:
        _prefetch(matrix.at(rows.ahead_of(i)), size)
        row, target = rows[i], result.at(i)

        def clear() -> None:
            arguments = [("ptr", target.pointer), ("i8", "0"), ("i64", str(size)), ("i1", "false")]
            code.function.call("void", "llvm.memset.p0.i64", arguments)

        code.function.if_else(
            matrix.holds(row).name, lambda: _copy(code, target, matrix.at(row), size), clear
        )


@routine
def _scatter(code: Code, matrix: Array, rows: Array, values: Array, streams: bool) -> None:
    """Each thread goes through all the rows in order, and writes those of its own shares."""
    own, copy = code.scratch(_BATCH), _stream if streams else _copy
    with code.loop(0, rows.length, _BATCH) as first:
        count = code.variable(0)
        with code.loop(first, (first + _BATCH).intrinsic("smin", rows.length)) as i:
            share = (rows[i] >> _BLOCK_BITS) * 0x9E3779B97F4A7C15 >> 64 - _SHARE_BITS
            is_own = (share - code.begin).compare("ult", code.end - code.begin)
            own[count.get()] = i
            count.set(count.get() + is_own.convert("zext", torch.int64))
        positions = Array(own.start, count.get(), own.dtype, own.width)
        with code.loop(0, positions.length) as j:
            soon = positions.ahead_of(j)
            _prefetch(values.at(soon), matrix.row_bytes)
            if not streams:
                _prefetch(matrix.at(rows[soon]), matrix.row_bytes)
            row = rows[positions[j]]
            with code.when(matrix.holds(row)):
                copy(code, matrix.at(row), values.at(positions[j]), matrix.row_bytes)
    if streams:
        code.fence()


@routine
def _pool(
    code: Code,
    matrix: Array,
    rows: Array,
    bounds: Array,
    result: Array,
    weights: Array | None = None,
    *,
    mode: str,
) -> None:
    dtype = torch.float32 if matrix.dtype in HALVES else matrix.dtype
    limit = rows.length if weights is None else rows.length.intrinsic("smin", weights.length)

    def everywhere(value: Register, lanes: int) -> Register:
        name = splat(code.function, dtype, lanes, convert(value, dtype).name)
        return Register(code.function, dtype, lanes, name)

    def pool_columns(bag: Register, column: Register | int, lanes: int) -> None:
        zeros = Register(code.function, dtype, lanes, "").like(0)
        total, count = code.variable(zeros), code.variable(0)
        start, stop = bounds[bag].intrinsic("smax", 0), bounds[bag + 1].intrinsic("smin", limit)
        with code.loop(start, stop) as i:
            _prefetch(matrix.at(rows.ahead_of(i), column), lanes * matrix.dtype.itemsize)
            row = rows[i]
            with code.when(row.compare("ne", PADDING)):
                (name,) = code.function.if_else(
                    matrix.holds(row).name,
                    lambda: [convert(matrix.at(row, column, lanes).get(), dtype).name],
                    lambda: [zeros.name],
                    [zeros.type],
                )
                value, so_far = zeros.named(name), total.get()
                if mode == "max":
                    is_first = count.get().compare("eq", 0)
                    total.set(so_far.at_least(value).replace(is_first, value))
                elif weights is None:
                    total.set(so_far + value)
                else:
                    total.set(value.multiply_add(everywhere(weights[i], lanes), so_far))
                count.set(count.get() + 1)
        pooled = total.get()
        if mode == "mean":
            pooled = pooled / everywhere(count.get().intrinsic("smax", 1), lanes)
        result.at(bag, column, lanes).set(convert(pooled, matrix.dtype))

    rest = matrix.width % _POOLED_COLUMNS
    with code.each() as bag:
        if matrix.width > rest:
            with code.loop(0, matrix.width - rest, _POOLED_COLUMNS) as column:
                pool_columns(bag, column, _POOLED_COLUMNS)
        if rest:
            pool_columns(bag, matrix.width - rest, rest)
