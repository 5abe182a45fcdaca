"""Each CPython version's bytecode, translated to one small instruction set."""

from emberjit.bytecode.decoding import is_supported, program_of
from emberjit.bytecode.program import Fixed, Handler, Instruction, Program, UnknownBytecodeError

__all__ = [
    "Fixed",
    "Handler",
    "Instruction",
    "Program",
    "UnknownBytecodeError",
    "is_supported",
    "program_of",
]
