"""CPython 3.12: inlined comprehensions, `super()` as an instruction, intrinsics and slices.

The hidden function that makes type parameters (`def f[T]`, `class C[T]`) is not decoded, so it is
called natively, like a class body.
"""

from __future__ import annotations

import dis
import functools
import operator
from collections.abc import Callable
from dis import Instruction as Source
from types import FunctionType
from typing import Any

from emberjit.bytecode import awaiting, patterns, primitives, python311
from emberjit.bytecode.assembler import Assembler, Translations
from emberjit.bytecode.primitives import MISSING
from emberjit.bytecode.program import Fixed, UnknownBytecodeError
from emberjit.bytecode.python311 import (
    argument,
    branching,
    branching_on_none,
    consuming,
    delegate,
    indexed,
    nothing,
    popping,
)

TRANSLATIONS = Translations(python311.TRANSLATIONS)
translates = TRANSLATIONS.of

TRANSLATIONS |= {
    "LOAD_FAST_CHECK": indexed("LOAD"),
    "LOAD_FAST_AND_CLEAR": indexed("TAKE"),
    "POP_JUMP_IF_TRUE": branching(True),
    "POP_JUMP_IF_FALSE": branching(False),
    "POP_JUMP_IF_NONE": branching_on_none(True),
    "POP_JUMP_IF_NOT_NONE": branching_on_none(False),
    "END_FOR": popping(2),
    # SEND becomes the whole loop, with a handler of its own, so this is never reached.
    "CLEANUP_THROW": nothing,
}

INTRINSICS = Translations(
    INTRINSIC_UNARY_POSITIVE=consuming(operator.pos, 1),
    INTRINSIC_LIST_TO_TUPLE=consuming(tuple, 1),
    INTRINSIC_ASYNC_GEN_WRAP=consuming(awaiting.Yielded, 1),
    INTRINSIC_PREP_RERAISE_STAR=consuming(patterns.regroup, 2),
)


@translates("CALL_INTRINSIC_1", "CALL_INTRINSIC_2")
def call_intrinsic(out: Assembler, source: Source) -> None:
    if source.argrepr not in INTRINSICS:
        raise UnknownBytecodeError(f"{source.argrepr} in {out.code.co_qualname}")
    INTRINSICS[source.argrepr](out, source)


@INTRINSICS.of("INTRINSIC_STOPITERATION_ERROR")
def convert_stop(out: Assembler, source: Source) -> None:
    """A handler around every generator's body. The machine does this as it leaves the frame."""
    out.drop_handler(source.offset)


@INTRINSICS.of("INTRINSIC_TYPEALIAS")
def make_alias(out: Assembler, source: Source) -> None:
    out.apply(primitives.natively, Fixed(_real_intrinsic(argument(source))), 1, drop=1)


@functools.cache
def _real_intrinsic(number: int) -> Callable[[Any], Any]:
    """CPython's own, as a function: nothing else makes an alias that is evaluated lazily."""
    template = (lambda operand: +operand).__code__
    code = bytearray(template.co_code)
    call = next(i for i in dis.get_instructions(template) if i.opname == "CALL_INTRINSIC_1")
    code[call.offset + 1] = number
    return FunctionType(template.replace(co_code=bytes(code)), globals())


@translates("RETURN_CONST")
def return_constant(out: Assembler, source: Source) -> None:
    out.emit("CONSTANT", source.argval)
    out.emit("RETURN")


@translates("LOAD_ATTR")
def load_attribute(out: Assembler, source: Source) -> None:
    python311.load_attribute(out, source)
    if argument(source) & 1:
        out.emit("EMPTY")


@translates("LOAD_SUPER_ATTR")
def load_super_attribute(out: Assembler, source: Source) -> None:
    """On the stack: whatever the name `super` means, the class and the instance."""
    given, made = (source.offset, "given"), (source.offset, "made")
    if not argument(source) & 2:
        out.emit("COPY", 3)
        out.emit("BRANCH_IS", given, True, super)
        out.apply(operator.call, 3, drop=3)
        out.emit("JUMP", made)
    out.place(given)
    out.consume(operator.call, 3)
    out.place(made)
    load_attribute(out, source)


@translates("BINARY_SLICE")
def load_slice(out: Assembler, source: Source) -> None:
    out.consume(slice, 2)
    out.consume(operator.getitem, 2)


@translates("STORE_SLICE")
def store_slice(out: Assembler, source: Source) -> None:
    out.consume(slice, 2)
    python311.store_item(out, source)


def advance(out: Assembler, source: Source, iterator: int) -> None:
    """At the end, MISSING is the item that END_FOR pops."""
    out.apply(next, iterator, Fixed(MISSING), drop=0)
    out.emit("COPY", 1)
    out.emit("BRANCH_IS", source.argval, True, MISSING)


@translates("FOR_ITER")
def for_iter(out: Assembler, source: Source) -> None:
    advance(out, source, iterator=1)


@translates("SEND")
def send(out: Assembler, source: Source) -> None:
    delegate(out, source, receiver=2)
    out.emit("JUMP", source.argval)


@translates("END_SEND")
def end_send(out: Assembler, source: Source) -> None:
    out.emit("SWAP", 2)
    out.emit("POP")
