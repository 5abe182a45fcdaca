"""CPython 3.14: borrowed variables, `with` in small steps, lazy annotations and t-strings."""

from __future__ import annotations

import importlib
import operator
from dis import Instruction as Source
from typing import Any

from emberjit.bytecode import intrinsics, primitives, python311, python313
from emberjit.bytecode.assembler import Assembler, Translations
from emberjit.bytecode.program import Fixed
from emberjit.bytecode.python311 import argument, indexed, load_constant, nothing, peeking, popping
from emberjit.bytecode.python313 import paired

TRANSLATIONS = Translations(python313.TRANSLATIONS)
translates = TRANSLATIONS.of

COMMON_CONSTANTS: tuple[Any, ...] = (AssertionError, NotImplementedError, tuple, all, any)
SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
CONVERSION_LETTERS = (None, "s", "r", "a")

TRANSLATIONS |= {
    "LOAD_FAST_BORROW": indexed("LOAD"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": paired("LOAD", "LOAD"),
    "LOAD_SMALL_INT": load_constant,
    "NOT_TAKEN": nothing,
    "POP_ITER": popping(1),
    "WITH_EXCEPT_START": peeking(intrinsics.exit_with, 5, 1),
}


@translates("LOAD_COMMON_CONSTANT")
def load_common_constant(out: Assembler, source: Source) -> None:
    out.emit("CONSTANT", COMMON_CONSTANTS[argument(source)])


@translates("BINARY_OP")
def binary(out: Assembler, source: Source) -> None:
    if source.argrepr == "[]":
        out.consume(operator.getitem, 2)
    else:
        python311.binary(out, source)


@translates("LOAD_SPECIAL")
def load_special(out: Assembler, source: Source) -> None:
    out.apply(intrinsics.manager_method, 1, Fixed(SPECIAL_METHODS[argument(source)]), drop=1)
    out.emit("EMPTY")


@translates("CALL_FUNCTION_EX")
def call_unpacked(out: Assembler, source: Source) -> None:
    """The place of the keywords is always there, and empty if the call has none."""
    python311.call_with_tuple(out, has_keywords=out.retract("EMPTY") is None)


@translates("BUILD_INTERPOLATION")
def build_interpolation(out: Assembler, source: Source) -> None:
    if not argument(source) & 1:
        out.emit("CONSTANT", "")
    interpolation = importlib.import_module("string.templatelib").Interpolation
    out.apply(interpolation, 3, 2, Fixed(CONVERSION_LETTERS[argument(source) >> 2]), 1, drop=3)


@translates("BUILD_TEMPLATE")
def build_template(out: Assembler, source: Source) -> None:
    template = importlib.import_module("string.templatelib").Template
    out.apply(primitives.natively, Fixed(intrinsics.interleaved), Fixed(template), 2, 1, drop=2)
