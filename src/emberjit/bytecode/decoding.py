"""From a code object to its `Program`."""

from __future__ import annotations

import dis
import functools
import importlib
import platform
import sys
import sysconfig
import weakref
from types import CodeType
from typing import Any

from emberjit.bytecode.assembler import Assembler, Translations
from emberjit.bytecode.program import Program, Span, UnknownBytecodeError

VERSIONS = frozenset({(3, 11), (3, 12), (3, 13), (3, 14), (3, 15)})

# By identity: code objects from different files can be equal.
_programs: dict[int, Program] = {}


def is_supported() -> bool:
    return (
        platform.python_implementation() == "CPython"
        and sys.version_info[:2] in VERSIONS
        and not sysconfig.get_config_var("Py_GIL_DISABLED")
    )


def program_of(code: CodeType) -> Program:
    program = _programs.get(id(code))
    if program is None:
        program = _programs[id(code)] = _decode(code)
        weakref.finalize(code, _programs.pop, id(code), None).atexit = False
    return program


@functools.cache
def _translations() -> Translations:
    module = importlib.import_module(f"emberjit.bytecode.python3{sys.version_info.minor}")
    translations: Translations = module.TRANSLATIONS
    return translations


def _decode(code: CodeType) -> Program:
    translations, out = _translations(), Assembler(code)
    bytecode: Any = code.co_exceptiontable and dis.Bytecode(code)
    entries = iter(bytecode.exception_entries if bytecode else ())
    entry = next(entries, None)
    for source in dis.get_instructions(code):
        while entry is not None and entry.end <= source.offset:
            entry = next(entries, None)
        out.handler = None
        if entry is not None and entry.start <= source.offset:
            out.handler = entry.target, entry.depth, entry.lasti
        if source.positions is not None and source.positions.lineno:
            line, end_line, column, end_column = source.positions
            columns = (
                (0, 0) if column is None or end_column is None else (column + 1, end_column + 1)
            )
            out.span = Span(line or 0, end_line or line or 0, *columns)
        if source.opname not in translations:
            raise UnknownBytecodeError(f"{source.opname} in {code.co_qualname}")
        out.place(source.offset)
        translations[source.opname](out, source)
    return out.finish()
