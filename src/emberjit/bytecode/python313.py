"""CPython 3.13: explicit conversions to bool, paired variables, and keyword names on the stack."""

from __future__ import annotations

import operator
from dis import Instruction as Source

from emberjit.bytecode import primitives, python311, python312
from emberjit.bytecode.assembler import Assembler, Translation, Translations
from emberjit.bytecode.program import Fixed
from emberjit.bytecode.python311 import (
    CONVERSIONS,
    FUNCTION_ATTRIBUTES,
    argument,
    consuming,
    popping,
)

TRANSLATIONS = Translations(python312.TRANSLATIONS)
translates = TRANSLATIONS.of


def paired(first: str, second: str) -> Translation:
    def translate(out: Assembler, source: Source) -> None:
        out.emit(first, argument(source) >> 4)
        out.emit(second, argument(source) & 15)

    return translate


def branching_on_bool(when: bool) -> Translation:
    return lambda out, source: out.emit("BRANCH", source.argval, when)


TRANSLATIONS |= {
    "LOAD_FAST_LOAD_FAST": paired("LOAD", "LOAD"),
    "STORE_FAST_LOAD_FAST": paired("STORE", "LOAD"),
    "STORE_FAST_STORE_FAST": paired("STORE", "STORE"),
    "TO_BOOL": consuming(operator.truth, 1),
    "POP_JUMP_IF_TRUE": branching_on_bool(True),
    "POP_JUMP_IF_FALSE": branching_on_bool(False),
    "FORMAT_WITH_SPEC": consuming(format, 2),
    "END_FOR": popping(1),
}


@translates("LOAD_GLOBAL")
def load_global(out: Assembler, source: Source) -> None:
    out.emit("LOAD_GLOBAL", source.argval)
    if argument(source) & 1:
        out.emit("EMPTY")


@translates("COMPARE_OP")
def compare(out: Assembler, source: Source) -> None:
    python311.compare(out, source)
    if argument(source) & 16:
        out.consume(operator.truth, 1)


@translates("CALL_KW")
def call_with_keywords(out: Assembler, source: Source) -> None:
    (names,) = out.retract("CONSTANT") or ()
    out.emit("CALL", source.arg, names)


@translates("CONVERT_VALUE")
def convert(out: Assembler, source: Source) -> None:
    if conversion := CONVERSIONS[argument(source)]:
        out.consume(conversion, 1)


@translates("FORMAT_SIMPLE")
def format_simply(out: Assembler, source: Source) -> None:
    out.apply(format, 1, Fixed(""), drop=1)


@translates("MAKE_FUNCTION")
def make_function(out: Assembler, source: Source) -> None:
    out.emit("GLOBALS")
    out.consume(primitives.make_function, 2)


@translates("SET_FUNCTION_ATTRIBUTE")
def set_function_attribute(out: Assembler, source: Source) -> None:
    name = FUNCTION_ATTRIBUTES[argument(source)]
    out.apply(primitives.with_attribute, 1, Fixed(name), 2, drop=2)
