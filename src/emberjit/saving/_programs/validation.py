"""Whether a program is well formed, which is checked when it is written and when it is read.

No size, stride or dtype is taken on trust, so none is checked here: torch sees each call with its
real arguments before any kernel is made for it.
"""

from __future__ import annotations

import keyword
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch

from emberjit.ir.arrays import NUMPY_DTYPES, TORCH_DTYPES
from emberjit.saving._fields import Malformed
from emberjit.saving._programs import objects
from emberjit.saving._programs.data import (
    Alternative,
    Bundle,
    Function,
    Instruction,
    Jump,
    Operand,
    Program,
    Raise,
    Read,
    Record,
    Ref,
    State,
    Step,
    Write,
    leaves_of,
    operands_of,
)
from emberjit.saving._programs.operations import ERRORS, function_of
from emberjit.saving._saveables import is_declared

MAX_INSTRUCTIONS = 500_000
MAX_BLOCKS = 20_000
MAX_STATE = 100_000
MAX_NAME_PARTS = 64

_ATOMS = (NoneType, EllipsisType, bool, int, float, complex, str, range)
_TORCH_ATOMS = (torch.device, torch.memory_format)
_DTYPE_NAMES = """
bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
"""
_DTYPES = frozenset(getattr(torch, name) for name in _DTYPE_NAMES.split())
TYPES: dict[str, type] = {
    **{cls.__name__: cls for cls in (bool, int, float, complex, str)},
    **{f"numpy.{np.dtype(cls).name}": cls for cls in TORCH_DTYPES},
}


class Unsupported(Malformed):
    """A sound file may have this, if a later emberjit or another torch wrote it."""


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Unsupported(f"it has over {limit:,} {what}, which is the limit")


def validate(program: Program) -> None:
    """Raise `Malformed` unless every name, number and constant in the program means something."""
    blocks = [block for function in program.functions.values() for block in function.blocks]
    require_at_most(len(blocks), MAX_BLOCKS, "blocks")
    count = sum(1 + len(one.tests) + len(one.steps) for b in blocks for one in b.alternatives)
    require_at_most(count, MAX_INSTRUCTIONS, "instructions")
    _check_state(program)
    state = {entry.name for entry in program.state}
    for name, function in program.functions.items():
        try:
            _check_function(function, state)
        except Malformed as error:
            raise type(error)(f"in its function {reprlib.repr(name)}, {error}") from None
    for saveable in program.saveables:
        if not {saveable.save, saveable.restore} <= program.functions.keys():
            raise Malformed(f"the saveable {reprlib.repr(saveable.attribute)} lacks a function")
    try:
        torch.device(program.device)
    except (RuntimeError, ValueError) as error:
        raise Malformed(f"{reprlib.repr(program.device)} is no device") from error


def _paths_to(name: str) -> Iterator[str]:
    parts = name.split(".", MAX_NAME_PARTS)
    require_at_most(len(parts), MAX_NAME_PARTS, "parts in a name")
    if not all(parts):
        raise Malformed(f"{reprlib.repr(name)} is no dotted name")
    return (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def _check_state(program: Program) -> None:
    require_at_most(len(program.state) + len(program.saveables), MAX_STATE, "pieces of state")
    entries: dict[str, State] = {}
    for entry in program.state:
        is_plain = entry.kind in ("parameter", "buffer", "value")
        if not is_plain and not is_declared(entry.kind, objects.KINDS):
            raise Unsupported(f"it has state of the unknown kind {reprlib.repr(entry.kind)}")
        if entry.name in entries:
            raise Malformed(f"two pieces of state are named {reprlib.repr(entry.name)}")
        if entry.same_as is not None and entry.same_as not in entries:
            raise Malformed(f"{reprlib.repr(entry.name)} is tied to nothing before it")
        entries[entry.name] = entry
    owners = {path for name in entries for path in list(_paths_to(name))[:-1]}
    owners.update(path for one in program.saveables if one.owner for path in _paths_to(one.owner))
    require_at_most(len(owners), MAX_STATE, "submodules")
    for name in owners & entries.keys():
        if entries[name].kind in ("parameter", "buffer"):
            raise Malformed(f"{reprlib.repr(name)} is a tensor, and also holds state")


def _check_function(function: Function, state: set[str]) -> None:
    if not function.blocks or function.blocks[0].parameters != 1:
        raise Malformed("the first block must have one parameter")
    if len(set(function.positional)) != len(function.positional):
        raise Malformed("two parameters have one name")
    _check_operands(function.defaults.values(), 0)
    for number, block in enumerate(function.blocks):
        try:
            for alternative in block.alternatives:
                _check_alternative(alternative, block.parameters, function, state)
        except Malformed as error:
            raise type(error)(f"in block {number}, {error}") from None


def _check_alternative(
    alternative: Alternative, defined: int, function: Function, state: set[str]
) -> None:
    if any(type(one) is Write for one in alternative.tests):
        raise Malformed("state is written among the tests")
    for instruction in (*alternative.tests, *alternative.steps):
        _check_instruction(instruction, defined, state)
        defined += isinstance(instruction, Step | Read)
    exit = alternative.exit
    _check_operands(operands_of(exit), defined)
    if isinstance(exit, Raise) and exit.error not in ERRORS:
        raise Unsupported(f"it raises the unknown error {reprlib.repr(exit.error)}")
    if isinstance(exit, Jump):
        if not 0 <= exit.block < len(function.blocks):
            raise Malformed(f"there is no block {exit.block} to jump to")
        if len(exit.args) != function.blocks[exit.block].parameters:
            raise Malformed(f"block {exit.block} does not take {len(exit.args)} values")


def _check_instruction(instruction: Instruction, defined: int, state: set[str]) -> None:
    operands = operands_of(instruction)
    if isinstance(instruction, Read | Write) and instruction.state not in state:
        raise Malformed(f"there is no state {reprlib.repr(instruction.state)}")
    if isinstance(instruction, Step):
        if function_of(instruction.operation) is None:
            raise Unsupported(
                f"the operation {reprlib.repr(instruction.operation)} is not among those that"
                f" this emberjit allows with torch {torch.__version__}"
            )
        for device, dtype in instruction.modes.autocast:
            if device not in ("cpu", "cuda"):
                raise Unsupported(f"it sets autocast for the unknown device {reprlib.repr(device)}")
            if dtype is not None and not dtype.is_floating_point:
                raise Malformed(f"autocast cannot be to {dtype}")
        if instruction.operation == "make":
            _check_record(instruction)
            operands = operands[1:]
    _check_operands(operands, defined)


def _check_record(step: Step) -> None:
    record = step.args[0] if step.args else None
    if type(record) is not Record or len(record.fields) != len(step.args) - 1 or step.keywords:
        raise Malformed("`make` takes a record, and a value for each of its fields")
    if record.kind not in ("namedtuple", "dataclass", "mapping"):
        raise Unsupported(f"a record has the unknown kind {reprlib.repr(record.kind)}")
    if len(set(record.fields)) != len(record.fields):
        raise Malformed("a record has a field twice")
    for name in (record.name, *record.fields):
        if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("__"):
            raise Malformed(f"{reprlib.repr(name)} cannot name a record or a field")


def _check_operands(operands: Iterable[Operand], defined: int) -> None:
    for leaf in leaves_of(operands):
        if type(leaf) is Ref:
            if not 0 <= leaf.number < defined:
                raise Malformed(f"value {leaf.number} is used before it is made")
        elif not is_constant(leaf):
            raise Malformed(f"{reprlib.repr(leaf)} cannot be a constant")


def is_constant(value: Any) -> bool:
    cls = type(value)
    if cls in _ATOMS or cls in _TORCH_ATOMS or cls in TORCH_DTYPES or value is torch.strided:
        return True
    if cls is torch.dtype:
        return value in _DTYPES
    if isinstance(value, np.dtype):
        return value in NUMPY_DTYPES.values()
    return cls is type and value in TYPES.values()


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.dtype in _DTYPES


def validate_values(bundle: Bundle, tensors: Mapping[str, torch.Tensor]) -> None:
    """Whether each piece of state is what its kind says, and can be given to a program.

    A program could break what torch assumes of a sparse tensor's indices, or of a bool's byte, by
    writing through another tensor over the same memory.
    """
    values = dict(bundle.values)
    instructions = [
        one
        for function in bundle.program.functions.values()
        for block in function.blocks
        for alternative in block.alternatives
        for one in (*alternative.tests, *alternative.steps)
    ]
    read, written = ({one.state for one in instructions if type(one) is c} for c in (Read, Write))
    reached: set[int] = set()
    held: set[int] = set()
    for entry in bundle.program.state:
        if entry.same_as is None and entry.name not in values:
            raise Malformed(f"the state {reprlib.repr(entry.name)} has no value")
        value = values[entry.name] = values[entry.same_as or entry.name]
        wanted: Any = objects.KINDS[entry.kind].cls if entry.kind in objects.KINDS else object
        if entry.kind in ("parameter", "buffer"):
            wanted = (torch.nn.Parameter if entry.kind == "parameter" else torch.Tensor, NoneType)
        if not isinstance(value, wanted):
            raise Malformed(f"the state {reprlib.repr(entry.name)} is no {entry.kind}")
        # State inside it would then be the attributes of whatever had taken its place.
        if entry.name in written and isinstance(value, torch.nn.Module):
            raise Malformed(f"the module {reprlib.repr(entry.name)} cannot be replaced")
        (reached if entry.name in read else held).add(id(value))
    _check_inside_modules(values)
    are_bools: dict[int, bool] = {}
    for name, tensor in tensors.items():
        if not is_dense(tensor):
            if id(tensor) in reached or id(tensor) not in held:
                raise Malformed(f"a program cannot use {reprlib.repr(name)}: it is not dense")
        elif address := tensor.untyped_storage().data_ptr():
            is_bool = tensor.dtype is torch.bool
            if are_bools.setdefault(address, is_bool) is not is_bool:
                raise Malformed(f"bools and numbers share the memory of {reprlib.repr(name)}")


def _check_inside_modules(values: Mapping[str, Any]) -> None:
    """A table may hold further state, as an instance of a subclass does, but its own stays."""
    for name, value in values.items():
        for path in list(_paths_to(name))[:-1]:
            if isinstance(owner := values.get(path), torch.nn.Module) and (
                isinstance(value, torch.nn.Module)
                or hasattr(owner, name[len(path) :].split(".")[1])
            ):
                raise Malformed(f"{reprlib.repr(name)} cannot be inside {reprlib.repr(path)}")
