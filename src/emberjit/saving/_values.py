"""Plain values as strict JSON, without pickle.

None, bools, lists and ordinary ints, floats and strings are themselves. Anything else is an object
with one key, its tag. Decoding builds only the types of the table at the end of this file.
"""

from __future__ import annotations

import base64
import collections
import datetime
import decimal
import fractions
import math
import pathlib
import re
import reprlib
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from emberjit.saving._fields import Malformed, dtype_name, dtype_named, expect

MAX_DEPTH = 100

Extension = Callable[[Any], "dict[str, Any] | None"]

_SURROGATE = re.compile("[\ud800-\udfff]")
_CONSTANTS: dict[str, Any] = {"Ellipsis": Ellipsis} | {
    str(one): one
    for one in vars(torch).values()
    if isinstance(one, torch.layout | torch.memory_format | torch.qscheme)
}


class Unencodable(TypeError):
    """A value is of no type that can be stored."""


def encode(value: object, extension: Extension | None = None) -> Any:
    """JSON for a value. `extension` sees each part first, and may return `{tag: JSON}` for it.

    Types are matched exactly, since a subclass would not come back.

    >>> encode({1: (float("inf"), torch.int8)})
    {'dict': [[1, {'tuple': [{'float': '7ff0000000000000'}, {'dtype': 'int8'}]}]]}
    """

    def walk(part: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise Unencodable(f"it contains itself, or is nested over {MAX_DEPTH} deep")
        if extension is not None and (extended := extension(part)) is not None:
            return extended
        if _is_native(part):
            return part
        if type(part) is list:
            return [walk(one, depth + 1) for one in part]
        tag, payload = _split(part)
        if isinstance(payload, str):
            return {tag: payload}
        if tag in _MAPPINGS:
            return {tag: [[walk(key, depth + 1), walk(one, depth + 1)] for key, one in payload]}
        return {tag: [walk(one, depth + 1) for one in payload]}

    return walk(value, 0)


def decode(data: Any, extensions: Mapping[str, Callable[[Any], Any]] | None = None) -> Any:
    """The value that `encode` was given. `extensions` has a function for each further tag."""

    def walk(part: Any, depth: int) -> Any:
        if type(part) not in (list, dict):
            return part
        if depth > MAX_DEPTH:
            raise Malformed(f"a value is nested over {MAX_DEPTH} deep")
        if type(part) is list:
            return [walk(one, depth + 1) for one in part]
        if len(part) != 1:
            raise Malformed(f"a value has {len(part)} tags")
        ((tag, payload),) = part.items()
        if extensions is not None and tag in extensions:
            return extensions[tag](payload)
        if tag in _FROM_TEXT:
            return _build(tag, _FROM_TEXT[tag], expect(payload, str, f"a {tag}"))
        if tag not in _FROM_PARTS:
            raise Malformed(f"a value has the unknown tag {reprlib.repr(tag)}")
        parts = expect(payload, list, f"a {tag}")
        if tag in _MAPPINGS:
            parts = [[walk(one, depth + 1) for one in expect(p, list, "a pair")] for p in parts]
        else:
            parts = [walk(one, depth + 1) for one in parts]
        return _build(tag, _FROM_PARTS[tag], parts)

    return walk(data, 0)


def _build(tag: str, make: Callable[[Any], Any], payload: Any) -> Any:
    try:
        return make(payload)
    except (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError, struct.error) as e:
        raise Malformed(f"{reprlib.repr(payload)} is no {tag}: {e}") from e


def _is_native(value: Any) -> bool:
    """Whether any JSON reader gets it back. Two surrogates in a row would become one letter."""
    kind = type(value)
    if kind is str:
        return value.isascii() or not _SURROGATE.search(value)
    if kind is int:
        return bool(abs(value) <= 1 << 53)
    return value is None or kind is bool or (kind is float and math.isfinite(value))


def _split(value: Any) -> tuple[str, Any]:
    """A tag, and either text or the parts to encode."""
    if (entry := _SPLITTERS.get(type(value))) is not None:
        return entry[0], entry[1](value)
    if isinstance(value, np.dtype):
        return "numpy.dtype", [_numpy_description(value)]
    if isinstance(value, np.generic) and type(value) is value.dtype.type:
        return "numpy.scalar", _array_parts(np.asarray(value))
    if isinstance(value, pathlib.PurePath):
        return "path", [value.as_posix()]
    kind = type(value)
    raise Unencodable(f"a {kind.__module__}.{kind.__qualname__} cannot be stored without pickle")


def _text(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _data(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _numpy_description(dtype: np.dtype[Any]) -> Any:
    description = np.lib.format.dtype_to_descr(dtype) if not dtype.hasobject else None
    if description is None or np.lib.format.descr_to_dtype(description) != dtype:
        raise Unencodable(f"NumPy's dtype {dtype} cannot be stored without pickle")
    return description


def _numpy_dtype(description: Any) -> np.dtype[Any]:
    try:
        dtype = np.lib.format.descr_to_dtype(description)
    except SyntaxError as error:
        raise ValueError("NumPy knows no such dtype") from error
    if dtype.hasobject:
        raise ValueError("its dtype holds objects")
    return dtype


def _array_parts(array: np.ndarray[Any, Any]) -> list[Any]:
    order: Any = "F" if np.isfortran(array) else "C"
    return [_numpy_description(array.dtype), list(array.shape), order, array.tobytes(order)]


def _array(parts: list[Any]) -> Any:
    description, shape, order, data = parts
    dtype = _numpy_dtype(description)
    count = math.prod(expect(size, int, "a size") for size in shape)
    # Elements of no bytes would let a few bytes of a file ask for any amount of work.
    if count * max(dtype.itemsize, 1) != len(expect(data, bytes, "its data")):
        raise ValueError("its bytes do not fit its shape")
    return np.ndarray(shape, dtype, bytearray(data), order=order).copy(order="K")


def _moment_parts(moment: datetime.datetime) -> str:
    if moment.tzinfo is not None and type(moment.tzinfo) is not datetime.timezone:
        raise Unencodable(f"the time zone {moment.tzinfo} cannot be stored: use a fixed offset")
    return moment.isoformat()


def _in_stable_order(members: Any) -> list[Any]:
    return sorted(members, key=lambda one: hex(one) if type(one) is int else repr(one))


_MAPPINGS = {"dict": dict, "OrderedDict": collections.OrderedDict, "Counter": collections.Counter}

_SPLITTERS: dict[type, tuple[str, Callable[[Any], Any]]] = {
    int: ("int", hex),
    float: ("float", lambda value: struct.pack(">d", value).hex()),
    str: ("str", lambda value: _text(value.encode("utf-8", "surrogatepass"))),
    bytes: ("bytes", _text),
    bytearray: ("bytearray", _text),
    complex: ("complex", lambda value: (value.real, value.imag)),
    tuple: ("tuple", tuple),
    set: ("set", _in_stable_order),
    frozenset: ("frozenset", _in_stable_order),
    range: ("range", lambda value: (value.start, value.stop, value.step)),
    slice: ("slice", lambda value: (value.start, value.stop, value.step)),
    collections.deque: ("deque", lambda value: (value.maxlen, *value)),
    decimal.Decimal: ("Decimal", str),
    fractions.Fraction: ("Fraction", fractions.Fraction.as_integer_ratio),
    datetime.datetime: ("datetime", _moment_parts),
    datetime.date: ("date", datetime.date.isoformat),
    datetime.timedelta: ("timedelta", lambda span: (span.days, span.seconds, span.microseconds)),
    torch.Size: ("Size", tuple),
    torch.dtype: ("dtype", dtype_name),
    torch.device: ("device", str),
    np.ndarray: ("numpy.array", _array_parts),
    **{type(one): ("constant", str) for one in _CONSTANTS.values()},
    **{kind: (tag, lambda value: value.items()) for tag, kind in _MAPPINGS.items()},
}

_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "int": lambda text: int(text, 16),
    "float": lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    "str": lambda text: _data(text).decode("utf-8", "surrogatepass"),
    "bytes": _data,
    "bytearray": lambda text: bytearray(_data(text)),
    "Decimal": decimal.Decimal,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "dtype": dtype_named,
    "device": torch.device,
    "constant": _CONSTANTS.__getitem__,
}

_FROM_PARTS: dict[str, Callable[[list[Any]], Any]] = {
    "complex": lambda parts: complex(*(expect(one, float, "a part") for one in parts)),
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "range": lambda parts: range(*parts),
    "slice": lambda parts: slice(*parts),
    "deque": lambda parts: collections.deque(parts[1:], parts[0]),
    "Fraction": lambda parts: fractions.Fraction(*(expect(one, int, "a part") for one in parts)),
    "timedelta": lambda parts: datetime.timedelta(*parts),
    "path": lambda parts: pathlib.Path(*parts),
    "Size": torch.Size,
    "numpy.dtype": lambda parts: _numpy_dtype(*parts),
    "numpy.array": _array,
    "numpy.scalar": lambda parts: _array(parts)[()],
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": lambda pairs: collections.Counter(dict(pairs)),
}
