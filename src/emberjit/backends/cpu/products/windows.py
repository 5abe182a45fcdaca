"""Copies the windows of an image into panels, which makes a convolution a product."""

from __future__ import annotations

import torch

from emberjit.backends.cpu import accesses
from emberjit.backends.cpu.accesses import Lanes, Spot, pick, ramp
from emberjit.backends.cpu.builder import Module
from emberjit.backends.cpu.casts import convert
from emberjit.backends.cpu.products.matrices import (
    LINE,
    Matrix,
    Pair,
    Problem,
    call,
    counting,
    integer,
    pieces,
    routine,
    shuffle,
)
from emberjit.backends.cpu.products.panels import column_of
from emberjit.backends.cpu.products.tiles import width_of
from emberjit.backends.cpu.registers import Register, splat

AHEAD = 64  # windows between those being copied and those being fetched into the cache


def pack_windows(panels: Matrix, image: Matrix, corner: Pair, sizes: Pair) -> None:
    """A block of the matrix of windows, in whole channels. The last panel is filled with zeros."""
    f = image.address.function
    block = integer(f, f.emit("ptrtoint ptr %block to i64"))
    call(
        f, "@product.windows", block, panels.address, panels.across, image.address, *corner, *sizes
    )


def emit_windows(module: Module) -> None:
    """A line's worth of windows at a time, and for each place in them all the channels."""
    f, values = routine(module, "product.windows", 8)
    block, address, spacing, base, start, first, depth, columns = values
    f.do(f"%block = inttoptr {block.typed} to ptr")
    channel, down, across = Problem(f).window()
    width, taps = width_of(f.target), down.taps * across.taps
    image = Matrix(base, channel, 1).at(start.binary("udiv", taps), 0)
    channels, panels = depth.binary("udiv", taps), Matrix(address, width, spacing)
    lanes = min(LINE, width)

    def spread(x: Register) -> Register:
        narrow = convert(x, torch.int32).name
        return Register(f, torch.int32, lanes, splat(f, torch.int32, lanes, narrow))

    numbers = convert(Register(f, torch.int64, lanes, ramp(f, lanes, 1)), torch.int32)
    with counting(f, 0, pieces(columns, width) * width, lanes) as column:
        is_used = numbers.compare("slt", spread(columns - column))
        place = spread(first + column) + numbers
        row = place.binary("udiv", spread(across.windows))
        top = row * spread(down.step) - spread(down.padding)
        side = (place - row * spread(across.windows)) * spread(across.step) - spread(across.padding)
        corners = top * spread(down.stride) + side * spread(across.stride)
        corner = convert(pick(corners, range(1)), torch.int64)
        are_apart = [
            ((corners - numbers * gap).compare("eq", spread(corner)) | ~is_used).reduce("and")
            for gap in (1, 2)
        ]
        copy = column_of(panels, column)
        with counting(f, 0, down.taps) as i, counting(f, 0, across.taps) as j:
            y, x = i * down.dilation, j * across.dilation
            inside = is_used & (top + spread(y)).compare("ult", spread(down.size))
            inside &= (side + spread(x)).compare("ult", spread(across.size))
            shift, done = y * down.stride + x * across.stride, f.label("copied")
            rows = copy.at(i * across.taps + j, 0)._replace(down=taps * width)
            for gap, holds in enumerate(are_apart, start=1):
                with f.when(holds.name):
                    _copy_runs(rows, image.at(0, corner + shift), channels, inside, gap)
                    f.jump(done)
            _gather(rows, image, channels, inside, (corners + spread(shift)).replace(~inside, 0))
            f.start(done)


def _copy_runs(rows: Matrix, image: Matrix, channels: Register, inside: Register, gap: int) -> None:
    lanes = inside.lanes
    order = [lanes if lane % gap else lane // gap for lane in range(lanes * gap)]
    mask = shuffle(inside, inside.like(False), order)
    with counting(inside.function, 0, channels) as channel:
        run = image.at(channel, 0).load(mask.lanes, mask.name)
        image.at(channel, AHEAD * gap).prefetch(near=False)
        rows.at(channel, 0).store(pick(run, range(0, mask.lanes, gap)))


def _gather(
    rows: Matrix, image: Matrix, channels: Register, inside: Register, offsets: Register
) -> None:
    """Lanes in the padding have an offset of 0, so that every lane may be loaded."""
    f, wide = inside.function, convert(offsets, torch.int64).name
    with counting(f, 0, channels) as channel:
        spot = Spot(image.at(channel, 0).pointer, 0, wide)
        loaded = accesses.load(f, torch.float32, Lanes(inside.lanes), spot)
        rows.at(channel, 0).store(loaded.replace(~inside, 0.0))
