"""A program and its state in a file."""

from __future__ import annotations

import contextlib
import dataclasses
import reprlib
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from emberjit.ir.arrays import address_of, torch_dtype
from emberjit.saving import _container, _values
from emberjit.saving._atomic import PathLike
from emberjit.saving._fields import FileError, Malformed, expect, field
from emberjit.saving._programs import objects
from emberjit.saving._programs.data import Bundle, Condition, Function, Program, Step
from emberjit.saving._programs.encoding import decode_program, encode_program
from emberjit.saving._programs.validation import Unsupported, is_dense, validate, validate_values
from emberjit.saving._saveables import is_declared
from emberjit.saving._unpacking import usable

KIND, VERSION = "program", 1
# An object may hold a program of its own, as a table holds its initializer.
_MAX_NESTING = 8


def write_program(path: PathLike, bundle: Bundle) -> None:
    """Replace a file atomically. What could not be loaded again raises ValueError or TypeError."""
    tensors: dict[str, torch.Tensor] = {}
    try:
        document = _document(bundle, "", tensors)
        validate_values(bundle, tensors)
    except Malformed as error:
        raise ValueError(f"cannot save {bundle.program.name}: {error}") from None
    _container.write(path, KIND, VERSION, document, tensors)


def _document(bundle: Bundle, prefix: str, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    validate(bundle.program)
    values = {}
    for name, value in bundle.values.items():
        try:
            values[name] = _encode_value(value, prefix + name, tensors)
        except _values.Unencodable as error:
            raise TypeError(f"cannot save {name!r} of {bundle.program.name}: {error}") from None
    return {"program": encode_program(bundle.program), "values": values}


def _encode_value(value: object, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    def keep(tensor: torch.Tensor) -> str:
        key = f"{name}#{len(tensors)}" if name in tensors else name
        tensors[key] = tensor
        return key

    def extension(part: Any) -> dict[str, Any] | None:
        if isinstance(part, torch.Tensor):
            return {"tensor": keep(part)}
        if type(part) is np.ndarray:
            if torch_dtype(part.dtype) is None:
                raise _values.Unencodable(f"a program cannot hold an array of {part.dtype}")
            return {"array": keep(_as_tensor(part))}
        if isinstance(part, torch.Generator):
            state = None if part is torch.default_generator else keep(part.get_state())
            return {"generator": {"device": str(part.device), "state": state}}
        if type(part) is Bundle:
            return {"program": _document(part, f"{name}#{len(tensors)}.", tensors)}
        if (kind := objects.kind_of_object(part)) is not None:
            dumped = objects.KINDS[kind].dump(part).items()
            parts = {key: _encode_value(one, f"{name}.{key}", tensors) for key, one in dumped}
            return {"object": {"kind": kind, "parts": parts}}
        return None

    return _values.encode(value, extension)


def _as_tensor(array: Any) -> torch.Tensor:
    """Views of one array become views of one storage, so that they come back as such."""
    size, base = array.itemsize, array.base
    if not array.flags.writeable or any(step < 0 or step % size for step in array.strides):
        return torch.from_numpy(array.copy(order="K"))
    tensor = torch.from_numpy(array)
    if isinstance(base, torch.Tensor):  # as when it was loaded
        offset, rest = divmod(address_of(array) - base.untyped_storage().data_ptr(), size)
        if base.dtype == tensor.dtype and array.size and not rest:
            return base.as_strided(tensor.shape, tensor.stride(), offset)
    if type(base) is np.ndarray and base.dtype == array.dtype and base.flags.forc and array.size:
        offset, rest = divmod(address_of(array) - address_of(base), size)
        if base.flags.writeable and not rest:
            return torch.from_numpy(base).as_strided(tensor.shape, tensor.stride(), offset)
    return tensor


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[tuple[_container.Reader, Program]]:
    with _container.Reader(path, {KIND: VERSION}) as file:
        try:
            yield file, _program(file.document)
        except Unsupported as error:
            writer = f"it was saved with torch {reprlib.repr(file.torch_version)}"
            raise FileError(file.path, f"{error} ({writer})") from None


def read_program(path: PathLike, target: torch.device | None = None) -> Bundle:
    """Tensors are on their saved devices, or on the CPU where the machine lacks those.

    Those of the program's own accelerator go straight to `target`, since that one may have no room.
    """
    with _opened(path) as (file, program):
        home = torch.device(program.device)

        def place(saved: torch.device) -> torch.device:
            if target is None or target.type == "meta" or saved != home or home.type == "cpu":
                return usable(saved)
            return target

        return _bundle(program, file.document, file.load(device=place), 0)


def _program(document: Any) -> Program:
    program = decode_program(field(document, "program", dict))
    validate(program)
    return program


def _bundle(
    program: Program, document: Any, tensors: Mapping[str, torch.Tensor], depth: int
) -> Bundle:
    stored = field(document, "values", dict).items()
    bundle = Bundle(program, {name: _decode_value(one, tensors, depth) for name, one in stored})
    validate_values(bundle, {} if depth else tensors)
    return bundle


def _decode_value(json: Any, tensors: Mapping[str, torch.Tensor], depth: int) -> Any:
    if depth > _MAX_NESTING:
        raise Malformed(f"its objects are nested over {_MAX_NESTING} deep")

    def tensor(key: Any) -> torch.Tensor:
        if expect(key, str, "a tensor's name") not in tensors:
            raise Malformed(f"it lacks the tensor {reprlib.repr(key)}")
        found = tensors[key]
        # What is not dense is safe only as a piece of state of its own that nothing reads.
        if (depth or json != {"tensor": key}) and not is_dense(found):
            raise Malformed(f"{reprlib.repr(key)} must be dense")
        return found

    def array(key: Any) -> Any:
        return tensor(key).numpy(force=True)

    def generator(record: Any) -> torch.Generator:
        device = torch.device(field(record, "device", str))
        if record.get("state") is None:
            return torch.default_generator
        state = tensor(record["state"])
        if device.type != "cpu" and usable(device).type == "cpu":
            return torch.Generator().manual_seed(zlib.crc32(state.numpy().tobytes()))
        return torch.Generator(device).set_state(state)

    def program(document: Any) -> Bundle:
        if not depth:
            raise Malformed("only an object can hold a program")
        return _bundle(_program(document), document, tensors, depth + 1)

    def instance(record: Any) -> Any:
        kind, parts = field(record, "kind", str), field(record, "parts", dict).items()
        if not is_declared(kind, objects.KINDS):
            raise Unsupported(f"it has an object of the unknown kind {reprlib.repr(kind)}")
        return objects.KINDS[kind].build(
            {key: _decode_value(one, tensors, depth + 1) for key, one in parts}
        )

    def spelt_out(parts: Any) -> None:
        raise Malformed("a program's arrays are stored as tensors")

    tags = {"tensor": tensor, "array": array, "generator": generator, "program": program}
    try:
        return _values.decode(json, tags | {"object": instance, "numpy.array": spelt_out})
    except (Malformed, torch.OutOfMemoryError):
        raise
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError) as error:
        raise Malformed(f"a piece of its state cannot be made: {error}") from error


def summarize(path: PathLike) -> dict[str, Any]:
    """What a program's file holds, as plain data. No tensor is read."""
    with _opened(path) as (file, program):
        pass
    return {
        "name": program.name,
        "version": file.version,
        "device": program.device,
        "training": program.training,
        "functions": {name: _outline(one) for name, one in program.functions.items()},
        "state": {entry.name: entry.kind for entry in program.state},
        "tensors": {name: (one.dtype, one.shape) for name, one in file.records.items()},
        "saveables": [f"{one.owner}.{one.attribute}".lstrip(".") for one in program.saveables],
        "untaken_branches": list(map(dataclasses.astuple, program.untaken_branches)),
        "fixed_sizes": list(map(dataclasses.astuple, program.fixed_sizes)),
    }


def _outline(function: Function) -> dict[str, Any]:
    """`accepts` has, for each way into the function, what it expects of a call."""
    alternatives = [one for block in function.blocks for one in block.alternatives]
    parts = [part for one in alternatives for part in (*one.tests, *one.steps)]
    return {
        "positional": function.positional,
        "blocks": len(function.blocks),
        "alternatives": len(alternatives),
        "operations": dict(Counter(p.operation for p in parts if type(p) is Step).most_common()),
        "accepts": [
            list(dict.fromkeys(test.expected for test in one.tests if type(test) is Condition))
            for one in function.blocks[0].alternatives
        ],
    }
