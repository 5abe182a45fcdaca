"""The forms of a product: how each divides the target, and the loops over one part of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from emberjit.backends.cpu.products import dots, tiles
from emberjit.backends.cpu.products.matrices import (
    LINE,
    Matrix,
    Operands,
    Pair,
    Problem,
    counting,
    even_size,
    integer,
    least,
    most,
    pieces,
)
from emberjit.backends.cpu.products.panels import pack, panel_on_stack, panels_on_heap
from emberjit.backends.cpu.products.windows import pack_windows
from emberjit.backends.cpu.registers import Register
from emberjit.ir.products import MOST_TAPS

CACHED = 1 << 16  # floats that stay in the second level of cache


class Form(ABC):
    """Each product of a batch is `bands` bands of `units` units, which threads share out."""

    bands: Register
    units: Register

    def __init__(self, problem: Problem) -> None:
        self.f, self.problem = problem.f, problem

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around all that one thread computes."""
        yield

    @abstractmethod
    def emit(self, whole: Operands, band: Register, first: Register, last: Register) -> None:
        """Compute the units of a band from `first` up to `last`."""


class Dots(Form):
    """A band is some rows, which stay in the second level of cache while the columns go by."""

    ROWS = 96
    DEPTH = 1024

    @staticmethod
    def suits(problem: Problem) -> Register:
        """Adding up the lanes of each sum must cost less than transposing the right operand."""
        _, left, right, _ = problem.operands()
        f, rows, depth = problem.f, problem.rows, problem.depth
        is_along = integer(f, left.across).compare("eq", 1)
        is_along &= integer(f, right.down).compare("eq", 1)
        is_thin = (most(rows, 8) * 8).compare("sle", depth)
        is_thin &= (rows * depth).compare("sle", CACHED) | rows.compare("sle", 24)
        is_narrow = problem.columns.compare("sle", dots.WIDTH) & depth.compare("sge", LINE)
        return is_along & (is_thin | is_narrow)

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.height = even_size(problem.rows, self.ROWS, dots.height_of(self.f.target))
        self.bands = pieces(problem.rows, self.height)
        self.units = pieces(problem.columns, dots.WIDTH)

    def emit(self, whole: Operands, band: Register, first: Register, last: Register) -> None:
        f, problem, height = self.f, self.problem, dots.height_of(self.f.target)
        top = band * self.height
        bottom = least(top + self.height, problem.rows)
        step = even_size(problem.depth, self.DEPTH, LINE)
        # The next columns mostly follow without a gap. The strips of rows share in fetching them.
        strips = pieces(bottom - top, height)
        pace = pieces(integer(f, dots.WIDTH), strips)
        sums = Matrix.on_stack(f, height * dots.WIDTH, dots.WIDTH)
        with counting(f, first * dots.WIDTH, last * dots.WIDTH, dots.WIDTH) as column:
            columns = least(problem.columns - column, dots.WIDTH)
            ahead = Matrix(whole.right.at(0, column + dots.WIDTH).address, pace, 1)
            with counting(f, 0, problem.depth, step) as start:
                block = whole.at(0, column).from_depth(start)
                depth = least(problem.depth - start, step)
                with counting(f, top, bottom, height) as row:
                    part, rows = block.at(row, 0), least(bottom - row, height)
                    passed = start * strips + pieces(row - top, height) * depth
                    dots.multiply(sums, part, rows, columns, depth, ahead.at(passed, 0))
                    tiles.add_rows(f, part, sums, rows, columns, dots.WIDTH)


class Streams(Form):
    """One tile has all the rows, so the right operand is read once, a few rows side by side."""

    DEPTH = 16  # rows, which the processor must follow as so many streams
    NEAR_DEPTH = 64  # for rows so short that they make one stream
    SHORT = 256

    @staticmethod
    def suits(problem: Problem) -> Register:
        is_along = integer(problem.f, problem.operands().right.across).compare("eq", 1)
        return is_along & problem.rows.compare("sle", tiles.HEIGHT)

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.width = tiles.width_of(self.f.target)
        self.bands = integer(self.f, 1)
        self.units = pieces(problem.columns, self.width)

    def emit(self, whole: Operands, band: Register, first: Register, last: Register) -> None:
        f, problem, width = self.f, self.problem, self.width
        stop = least(last * width, problem.columns)
        edge, tile = stop & -width, tiles.full_tile(problem.rows)
        panel = panel_on_stack(f, self.NEAR_DEPTH)
        is_short = integer(f, whole.right.down).compare("sle", self.SHORT)
        step = integer(f, self.DEPTH).replace(is_short, self.NEAR_DEPTH)
        with counting(f, 0, problem.depth, step) as start:
            block, depth = whole.from_depth(start), least(problem.depth - start, step)
            with counting(f, first * width, edge, width) as column:
                tiles.multiply(tile, block.at(0, column), problem.rows, depth)
            with f.when(edge.compare("ne", stop).name):
                part = block.at(0, edge)
                pack(panel, part.right, depth, stop - edge)
                tiles.multiply_edge(part._replace(right=panel), problem.rows, stop - edge, depth)


class Blocks(Form):
    """A band is some columns of a slab of rows. Its part of the right operand is copied a block at
    a time, which stays in the second level of cache while strips of a tile's height go by."""

    TALL = 256  # rows from which threads share out rows first, as the kernels around them do
    ROWS = 512
    COLUMNS = 256
    DEPTH = 128  # also the longest run of additions, which keeps sums accurate
    FAR_APART = 512  # floats

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.width = tiles.width_of(self.f.target)
        self.panels = pieces(problem.columns, self.width)
        # An even number of bands spares two threads from copying the same one.
        bands = pieces(problem.columns, self.COLUMNS)
        self.across = ((bands + 1) & -2).replace(bands.compare("eq", 1), 1)
        self.strips = pieces(problem.rows, tiles.HEIGHT)
        is_tall = problem.rows.compare("sge", self.TALL) & bands.compare("ne", 1)
        slabs = integer(self.f, 1).replace(is_tall, pieces(problem.rows, 2 * self.ROWS) * 2)
        self.bands, self.units = slabs * self.across, pieces(self.strips, slabs)

    @contextmanager
    def working(self) -> Iterator[None]:
        with panels_on_heap(self.DEPTH, least(self.panels * self.width, self.COLUMNS)) as self.room:
            yield

    def emit(self, whole: Operands, band: Register, first: Register, last: Register) -> None:
        f, problem, width = self.f, self.problem, self.width
        above, band = (
            band.binary("udiv", self.across) * self.units,
            band.binary("urem", self.across),
        )
        first, last = first + above, least(last + above, self.strips)
        side, end = (
            (one * self.panels).binary("udiv", self.across) * width for one in (band, band + 1)
        )
        whole, columns = whole.at(0, side), least(end, problem.columns) - side
        edge, step, panels = columns & -width, self._step(), self.room
        with counting(f, 0, problem.depth, step) as start:
            block, depth = whole.from_depth(start), least(problem.depth - start, step)
            self._pack(panels, block.right, (start, side), (depth, columns))
            is_last = (start + step).compare("sge", problem.depth)
            following = block.right.at(step, 0).unless(is_last, whole.right.at(0, columns))
            full = pieces(edge, width)
            ahead = _Prefetcher(following, step, columns, (last - first) * full)
            ahead.skip_if((problem.depth * problem.columns).compare("sle", CACHED))
            with counting(f, first, last) as unit:
                row = unit * tiles.HEIGHT
                strip = block._replace(right=panels).at(row, 0)
                rows = least(problem.rows - row, tiles.HEIGHT)
                strip = strip._replace(left=self._near(strip.left, row, depth, columns))
                tile = tiles.full_tile(rows)
                with counting(f, 0, full) as panel:
                    ahead.advance((unit - first) * full + panel)
                    tiles.multiply(tile, strip.at(0, panel * width), rows, depth)
                with f.when(edge.compare("ne", columns).name):
                    tiles.multiply_edge(strip.at(0, edge), rows, columns - edge, depth)

    def _step(self) -> Register:
        """The depth of a block."""
        return even_size(self.problem.depth, self.DEPTH, 4)

    def _pack(self, panels: Matrix, right: Matrix, corner: Pair, sizes: Pair) -> None:
        pack(panels, right, *sizes)

    def _near(self, left: Matrix, row: Register, depth: Register, columns: Register) -> Matrix:
        """A strip of a transposed left operand is copied: its lines would evict each other."""
        f, lanes = self.f, 8
        copy = Matrix.on_stack(f, self.DEPTH * lanes, 1, lanes)
        pays = integer(f, left.down).compare("eq", 1)
        pays &= integer(f, left.across).compare("sge", self.FAR_APART)
        pays &= columns.compare("sgt", self.width)
        pays &= (row + lanes).compare("sle", self.problem.rows)
        with f.when(pays.name), counting(f, 0, depth) as step:
            copy.at(0, step).store(left.at(0, step).load(lanes))
            left.at(LINE, step).prefetch(near=False)
        return left.unless(pays, copy)


class Windows(Blocks):
    """Blocks of a convolution, which hold whole channels."""

    COLUMNS = 64
    DEPTH = MOST_TAPS

    def _step(self) -> Register:
        _, down, across = self.problem.window()
        taps: Register = down.taps * across.taps
        channels = self.problem.depth.binary("udiv", taps)
        return even_size(channels, integer(self.f, self.DEPTH).binary("udiv", taps), 1) * taps

    def _pack(self, panels: Matrix, right: Matrix, corner: Pair, sizes: Pair) -> None:
        pack_windows(panels, right, corner, sizes)

    def _near(self, left: Matrix, row: Register, depth: Register, columns: Register) -> Matrix:
        return left


class _Prefetcher:
    """Fetches a matrix into the cache in portions, one with each of some tiles."""

    def __init__(self, matrix: Matrix, rows: Register, columns: Register, tiles: Register) -> None:
        f = rows.function
        by_columns = integer(f, matrix.down).compare("eq", 1)
        stride = integer(f, matrix.down).replace(by_columns, matrix.across)
        self.runs = Matrix(matrix.address, stride, 1)
        self.count = rows.replace(by_columns, columns).replace(stride.compare("eq", 0), 0)
        self.length = columns.replace(by_columns, rows)
        self.portion = pieces(self.count, most(tiles, 1))

    def skip_if(self, condition: Register) -> None:
        self.count = self.count.replace(condition, 0)

    def advance(self, tile: Register) -> None:
        f, first = tile.function, tile * self.portion
        with (
            counting(f, first, least(first + self.portion, self.count)) as run,
            counting(f, 0, self.length, LINE) as position,
        ):
            self.runs.at(run, position).prefetch(near=False)
