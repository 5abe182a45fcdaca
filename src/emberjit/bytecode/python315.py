"""CPython 3.15: virtual iterators, and generator expressions that call `iter` themselves.

An iterator takes two places on the stack, so that a sequence and an index can stand in for it. We
always use a real iterator, and leave the second place empty.
"""

from __future__ import annotations

from dis import Instruction as Source

from emberjit.bytecode import awaiting, python311, python312, python314
from emberjit.bytecode.assembler import Assembler, Translations
from emberjit.bytecode.python311 import argument, delegate, popping

TRANSLATIONS = Translations(python314.TRANSLATIONS)
translates = TRANSLATIONS.of

COMMON_CONSTANTS = (*python314.COMMON_CONSTANTS, list, set, None, "", True, False, -1)

TRANSLATIONS["POP_ITER"] = popping(2)


@translates("LOAD_COMMON_CONSTANT")
def load_common_constant(out: Assembler, source: Source) -> None:
    out.emit("CONSTANT", COMMON_CONSTANTS[argument(source)])


@translates("GET_ITER")
def get_iterator(out: Assembler, source: Source) -> None:
    if source.arg:
        python311.get_delegate(out, source)
    elif out.in_preamble:
        out.preamble = iter
    else:
        out.consume(iter, 1)
    out.emit("EMPTY")


@translates("GET_AITER")
def get_async_iterator(out: Assembler, source: Source) -> None:
    if out.in_preamble:
        out.preamble = awaiting.async_iterator_of
    else:
        out.consume(awaiting.async_iterator_of, 1)


@translates("FOR_ITER")
def for_iter(out: Assembler, source: Source) -> None:
    python312.advance(out, source, iterator=2)


@translates("SEND")
def send(out: Assembler, source: Source) -> None:
    delegate(out, source, receiver=3)
    out.emit("JUMP", source.argval)


@translates("END_SEND")
def end_send(out: Assembler, source: Source) -> None:
    out.emit("SWAP", 3)
    out.emit("POP")
    out.emit("POP")
