"""Machine code as built-in functions, which cost a tenth of what a call through ctypes does."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Callable
from typing import Any

from emberjit.backends.cpu import loader
from emberjit.backends.cpu.target import host_target

# CPython's METH_O and METH_FASTCALL.
ONE_ARGUMENT, POSITIONAL = 0x08, 0x80

_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache
def api_address(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


def builtin(text: str, name: str, convention: int, own: object) -> Callable[..., Any]:
    """The function of this name in a module of LLVM IR, with `own` as its first argument.

    In the text, `$Name` stands for the address of a function or variable of CPython's C API.
    """
    function: Callable[..., Any] = _new_function(_definition(text, name, convention), own, None)
    return function


@functools.cache
def _definition(text: str, name: str, convention: int) -> int:
    """The address of a `PyMethodDef`. It and its code must outlive the last collection."""
    symbols = {f"python.{api}": api_address(api) for api in re.findall(r"\$(\w+)", text)}
    declarations = "".join(f"@{symbol} = external global i8\n" for symbol in symbols)
    library = loader.build(declarations + text.replace("$", "@python."), host_target(), symbols)
    label = ctypes.create_string_buffer(name.encode())
    fields = struct.pack("PPqP", ctypes.addressof(label), library.address(name), convention, 0)
    block = ctypes.create_string_buffer(fields)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, label, block)))
    return ctypes.addressof(block)
