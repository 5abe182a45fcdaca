"""The product kernel's entry, which picks a form and shares its units among threads."""

from __future__ import annotations

from emberjit.backends.cpu import threads
from emberjit.backends.cpu.builder import Function, Module
from emberjit.backends.cpu.products import dots, panels, tiles, windows
from emberjit.backends.cpu.products.forms import Blocks, Dots, Form, Streams, Windows
from emberjit.backends.cpu.products.matrices import Problem, counting, integer, least, most, pieces
from emberjit.ir.products import ProductKernel

PARALLEL_WORK = 1 << 18  # the multiplications that are worth waking other threads for
FETCH = 8  # multiplications that take as long as fetching an element that is used only once


def emit_product(module: Module, name: str, kernel: ProductKernel) -> None:
    """`void name(ptr block)`."""
    tiles.emit_tiles(module)
    f = module.function(name, "void", [("ptr", "%block")])
    problem = Problem(f)
    if kernel.convolves:
        windows.emit_windows(module)
        _share_out(f, Windows(problem))
        return
    dots.emit_dots(module)
    panels.emit_pack(module)
    for form in Dots, Streams:
        with f.when(form.suits(problem).name):
            _share_out(f, form(problem))
            f.ret()
    _share_out(f, Blocks(problem))


def _share_out(f: Function, form: Form) -> None:
    problem, name = form.problem, f"product.{type(form).__name__}"
    _emit_part(threads.range_function(f.module, name), type(form))
    units = form.bands * form.units
    work = most(problem.rows, FETCH) * most(problem.columns, FETCH) * problem.depth
    grain = pieces(units * PARALLEL_WORK, work)
    threads.parallel_for(f, name, 0, (problem.batches() * units).name, grain.name, "%block")


def _emit_part(f: Function, kind: type[Form]) -> None:
    problem, begin, end = Problem(f), integer(f, "%begin"), integer(f, "%end")
    form = kind(problem)
    bands = begin.binary("udiv", form.units), pieces(end, form.units)
    with form.working(), counting(f, *bands) as band:
        passed = band * form.units
        first, last = most(begin - passed, 0), least(end - passed, form.units)
        operands = problem.operands(band.binary("udiv", form.bands))
        form.emit(operands, band.binary("urem", form.bands), first, last)
