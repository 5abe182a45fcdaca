"""A program as JSON, and back. Decoding checks types, and leaves meaning to `validation`."""

from __future__ import annotations

import dataclasses
import reprlib
from typing import Any

from emberjit.saving import _values
from emberjit.saving._fields import Malformed, dtype_name, dtype_named, expect, field, natural
from emberjit.saving._programs import validation
from emberjit.saving._programs.data import (
    Alternative,
    Block,
    Condition,
    Function,
    Instruction,
    Jump,
    Modes,
    Note,
    Operand,
    Program,
    Raise,
    Read,
    Record,
    Ref,
    Return,
    Saveable,
    State,
    Step,
    Write,
)

_TYPE_NAMES = {cls: name for name, cls in validation.TYPES.items()}
_CALLERS = Modes()


def encode_program(program: Program) -> dict[str, Any]:
    return {
        "name": program.name,
        "device": program.device,
        "training": program.training,
        "state": [_present(dataclasses.asdict(entry)) for entry in program.state],
        "saveables": list(map(dataclasses.asdict, program.saveables)),
        "untaken_branches": list(map(dataclasses.asdict, program.untaken_branches)),
        "fixed_sizes": list(map(dataclasses.asdict, program.fixed_sizes)),
        "functions": {name: _function_json(one) for name, one in program.functions.items()},
    }


def _present(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value not in (None, "", [], {})}


def _function_json(function: Function) -> dict[str, Any]:
    return {
        "positional": list(function.positional),
        "defaults": {name: _json(value) for name, value in function.defaults.items()},
        "blocks": [
            {
                "parameters": block.parameters,
                "alternatives": [
                    {
                        "tests": list(map(_part_json, one.tests)),
                        "steps": list(map(_part_json, one.steps)),
                        "exit": _part_json(one.exit),
                    }
                    for one in block.alternatives
                ],
            }
            for block in function.blocks
        ],
    }


def _part_json(part: Instruction | Return | Jump | Raise) -> dict[str, Any]:
    match part:
        case Step(operation, args, keywords, Modes(grad, autocast), line):
            named = {name: _json(value) for name, value in keywords.items()}
            casts = {device: dtype and dtype_name(dtype) for device, dtype in autocast}
            rest = {"keywords": named, "grad": grad, "autocast": casts, "line": line}
            return {"call": operation, "args": _json(list(args))} | _present(rest)
        case Read(state):
            return {"read": state}
        case Write(state, value):
            return {"write": state, "value": _json(value)}
        case Condition(test, expected, line):
            return {"require": _json(test), "expected": expected} | _present({"line": line})
        case Return(value):
            return {"return": _json(value)}
        case Jump(block, args):
            return {"jump": block, "args": _json(list(args))}
        case Raise(error, args, line):
            return {"raise": error, "args": _json(list(args))} | _present({"line": line})


def _json(operand: Operand) -> Any:
    return _values.encode(operand, _extension)


def _extension(part: Any) -> dict[str, Any] | None:
    if type(part) is Ref:
        return {"ref": part.number}
    if type(part) is Record:
        return {"record": {"name": part.name, "kind": part.kind, "fields": list(part.fields)}}
    return {"type": _TYPE_NAMES[part]} if type(part) is type else None


def decode_program(json: Any) -> Program:
    functions = field(json, "functions", dict)
    _require_small(functions, field(json, "state", list))
    return Program(
        field(json, "name", str),
        {name: _function(function) for name, function in functions.items()},
        tuple(map(_state, json["state"])),
        _texts(Saveable, json, "saveables"),
        field(json, "device", str),
        field(json, "training", bool),
        _texts(Note, json, "untaken_branches"),
        _texts(Note, json, "fixed_sizes"),
    )


def _require_small(functions: dict[str, Any], state: list[Any]) -> None:
    """Before anything is built."""
    validation.require_at_most(len(state), validation.MAX_STATE, "pieces of state")
    blocks = [block for one in functions.values() for block in field(one, "blocks", list)]
    validation.require_at_most(len(blocks), validation.MAX_BLOCKS, "blocks")
    count = 0
    for block in blocks:
        for one in field(block, "alternatives", list):
            count += 1 + len(field(one, "tests", list)) + len(field(one, "steps", list))
            validation.require_at_most(count, validation.MAX_INSTRUCTIONS, "instructions")


def _texts(cls: Any, json: Any, key: str) -> tuple[Any, ...]:
    """Records whose fields are all strings."""
    names, listed = [one.name for one in dataclasses.fields(cls)], field(json, key, list)
    validation.require_at_most(len(listed), validation.MAX_STATE, key.replace("_", " "))
    return tuple(cls(*(field(record, name, str) for name in names)) for record in listed)


def _names(json: Any, key: str) -> tuple[str, ...]:
    return tuple(expect(name, str, "a name") for name in field(json, key, list))


def _state(json: Any) -> State:
    tie = field(json, "same_as", str, "")
    return State(field(json, "name", str), field(json, "kind", str), tie or None)


def _function(json: Any) -> Function:
    blocks = tuple(
        Block(
            natural(block.get("parameters"), "a count of parameters"),
            tuple(map(_alternative, block["alternatives"])),
        )
        for block in json["blocks"]
    )
    return Function(blocks, _names(json, "positional"), _named(field(json, "defaults", dict)))


def _alternative(json: dict[str, Any]) -> Alternative:
    tests, steps = (tuple(map(_instruction, json[key])) for key in ("tests", "steps"))
    return Alternative(tests, steps, _exit(field(json, "exit", dict)))


def _instruction(json: Any) -> Instruction:
    line = field(json, "line", str, "")
    if "call" in json:
        keywords = _named(field(json, "keywords", dict, {}))
        return Step(field(json, "call", str), _args(json), keywords, _modes(json), line)
    if "read" in json:
        return Read(field(json, "read", str))
    if "write" in json and "value" in json:
        return Write(field(json, "write", str), _operand(json["value"]))
    if "require" in json:
        return Condition(_operand(json["require"]), field(json, "expected", str), line)
    raise Malformed(f"{reprlib.repr(json)} is no instruction")


def _exit(json: dict[str, Any]) -> Return | Jump | Raise:
    if "return" in json:
        return Return(_operand(json["return"]))
    if "jump" in json:
        return Jump(natural(json["jump"], "a block's number"), _args(json))
    return Raise(field(json, "raise", str), _args(json), field(json, "line", str, ""))


def _modes(json: dict[str, Any]) -> Modes:
    if "grad" not in json and "autocast" not in json:
        return _CALLERS
    casts = field(json, "autocast", dict, {}).items()
    return Modes(
        field(json, "grad", bool) if "grad" in json else None,
        tuple((device, None if name is None else dtype_named(name)) for device, name in casts),
    )


def _args(json: dict[str, Any]) -> tuple[Operand, ...]:
    return tuple(_operand(field(json, "args", list)))


def _named(json: dict[str, Any]) -> dict[str, Operand]:
    return {name: _operand(value) for name, value in json.items()}


def _operand(json: Any) -> Operand:
    return _values.decode(json, _TAGS)


def _record(json: Any) -> Record:
    kind: Any = field(json, "kind", str)
    return Record(field(json, "name", str), kind, _names(json, "fields"))


def _type(name: Any) -> type:
    if expect(name, str, "a type") not in validation.TYPES:
        raise Malformed(f"{reprlib.repr(name)} is not among the types that a program can name")
    return validation.TYPES[name]


_TAGS = {
    "ref": lambda number: Ref(natural(number, "a value's number")),
    "record": _record,
    "type": _type,
}
