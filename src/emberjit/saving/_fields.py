"""Checked access to JSON that came from a file, and the error for a file that cannot be used."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

T = TypeVar("T")

MAX_RANK = 64
_LARGEST = 1 << 62
DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


class FileError(ValueError):
    """A file is truncated, corrupt, foreign, newer than this emberjit, or past a limit."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)

    def __str__(self) -> str:
        return "cannot read {}: {}".format(*self.args)


class Malformed(ValueError):
    """Stored data breaks the format. `blaming` adds the name of the file."""


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise FileError(path, f"it is malformed: {error}") from error.__cause__


def expect(value: object, kind: type[T], what: str) -> T:
    """The value, if its type is exactly that: True is no int."""
    if type(value) is not kind:
        raise Malformed(f"{what} should be a {kind.__name__}, and is {reprlib.repr(value)}")
    return value


def field(record: object, name: str, kind: type[T], default: T | None = None) -> T:
    if type(record) is dict and type(value := record.get(name, default)) is kind:
        return value
    return expect(expect(record, dict, f"what holds {name!r}").get(name, default), kind, repr(name))


def natural(value: object, what: str) -> int:
    number = expect(value, int, what)
    if not 0 <= number < _LARGEST:
        raise Malformed(f"{what} is out of range: {reprlib.repr(number)}")
    return number


def sizes(record: object, name: str) -> tuple[int, ...]:
    """A shape or strides."""
    listed: list[Any] = field(record, name, list)
    if len(listed) > MAX_RANK:
        raise Malformed(f"{name!r} has {len(listed)} dimensions, and the limit is {MAX_RANK}")
    for one in listed:
        if type(one) is not int or not 0 <= one < _LARGEST:
            natural(one, f"a number in {name!r}")
    return tuple(listed)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: object) -> torch.dtype:
    dtype = DTYPES.get(expect(name, str, "a dtype"))
    if dtype is None:
        raise Malformed(f"torch {torch.__version__} has no dtype {reprlib.repr(name)}")
    return dtype
