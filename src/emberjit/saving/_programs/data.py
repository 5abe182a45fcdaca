"""A stored program as plain data. `docs/file-format.md` gives its meaning.

It is for good, so it owes nothing to the recorder's IR or to a version of Python.

An *operand* is a `Ref`, a `Record`, a tuple, list or slice of operands (each stands for a new
object of that type), or a constant: None, Ellipsis, a bool, int, float, complex, str or range, a
dtype, device, layout or memory format of torch, a NumPy dtype, scalar or scalar type, or one of the
types bool, int, float, complex and str.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch

Operand: TypeAlias = Any


@dataclass(frozen=True, slots=True)
class Ref:
    """A block's parameters are numbered from 0, and each `Step` and `Read` takes the next number.

    Every alternative counts anew, through its `tests` and then its `steps`.
    """

    number: int


@dataclass(frozen=True, slots=True)
class Record:
    """A class of the user's, as `make` takes it. A "mapping" is read by key and by attribute."""

    name: str
    kind: Literal["namedtuple", "dataclass", "mapping"]
    fields: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Modes:
    """What the program itself set around a step; the rest is as its caller has it.

    `autocast` has a device type with its dtype, or with None where it was turned off.
    """

    grad: bool | None = None
    autocast: tuple[tuple[str, torch.dtype | None], ...] = ()


@dataclass(frozen=True, slots=True)
class Step:
    """A call of an operation on the allow-list. `line` is the user's, as text."""

    operation: str
    args: tuple[Operand, ...] = ()
    keywords: Mapping[str, Operand] = field(default_factory=dict)
    modes: Modes = Modes()
    line: str = ""


@dataclass(frozen=True, slots=True)
class Read:
    """What a piece of state holds now."""

    state: str


@dataclass(frozen=True, slots=True)
class Write:
    """Give a piece of state another object. A tensor's elements are changed by steps instead."""

    state: str
    value: Operand


@dataclass(frozen=True, slots=True)
class Condition:
    """`test` must be true. `expected` says so in words: "`x` to have 2 dimensions"."""

    test: Operand
    expected: str
    line: str = ""


Instruction: TypeAlias = Step | Read | Write | Condition


@dataclass(frozen=True, slots=True)
class Return:
    value: Operand


@dataclass(frozen=True, slots=True)
class Jump:
    block: int
    args: tuple[Operand, ...] = ()


@dataclass(frozen=True, slots=True)
class Raise:
    """`error` is one of `operations.ERRORS`."""

    error: str
    args: tuple[Operand, ...] = ()
    line: str = ""


@dataclass(frozen=True, slots=True)
class Alternative:
    """It is taken if none of its `tests` is false or raises, so those must change nothing.

    After that there is no way back: a false condition among the `steps` is an error.
    """

    tests: tuple[Instruction, ...]
    steps: tuple[Instruction, ...]
    exit: Return | Jump | Raise


@dataclass(frozen=True, slots=True)
class Block:
    """The first alternative that fits is run."""

    parameters: int
    alternatives: tuple[Alternative, ...]


@dataclass(frozen=True, slots=True)
class Function:
    """Block 0 takes one dict, of the call's arguments by name.

    Positional arguments get the names in `positional`, and further ones their index ("2", "3").
    `defaults` has constants for arguments that were not passed.
    """

    blocks: tuple[Block, ...]
    positional: tuple[str, ...] = ()
    defaults: Mapping[str, Operand] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class State:
    """A dotted name in the loaded module, and what is there.

    Kinds are "parameter", "buffer" and "value", or one that `objects.KINDS` has. A value is a
    tensor, an array, a generator, a map or plain data, and is in no `state_dict`. An entry that is
    `same_as` an earlier one holds that very object, and has no data of its own.
    """

    name: str
    kind: str
    same_as: str | None = None


@dataclass(frozen=True, slots=True)
class Saveable:
    """The functions that save and restore one attribute of the object at a dotted path."""

    owner: str
    attribute: str
    save: str
    restore: str


@dataclass(frozen=True, slots=True)
class Note:
    text: str
    line: str = ""


@dataclass(frozen=True, slots=True)
class Program:
    """A call of the loaded module runs the function named "forward".

    The constant `device` stands for wherever the module has been moved to. A program is
    `training` if it was recorded with a `training` flag that it read and that was set.
    """

    name: str
    functions: Mapping[str, Function]
    state: tuple[State, ...] = ()
    saveables: tuple[Saveable, ...] = ()
    device: str = "cpu"
    training: bool = False
    untaken_branches: tuple[Note, ...] = ()
    fixed_sizes: tuple[Note, ...] = ()


@dataclass(frozen=True, slots=True)
class Bundle:
    """What a file holds. `values` has the object of each piece of state that is no other's."""

    program: Program
    values: Mapping[str, Any]


def leaves_of(operands: Iterable[Operand]) -> Iterator[Operand]:
    for operand in operands:
        if type(operand) is tuple or type(operand) is list:
            yield from leaves_of(operand)
        elif type(operand) is slice:
            yield from leaves_of((operand.start, operand.stop, operand.step))
        else:
            yield operand


def operands_of(part: Instruction | Return | Jump | Raise) -> tuple[Operand, ...]:
    if isinstance(part, Step):
        return (*part.args, *part.keywords.values())
    if isinstance(part, Write | Return):
        return (part.value,)
    if isinstance(part, Condition):
        return (part.test,)
    return () if isinstance(part, Read) else part.args
