"""Stored programs written by hand, so that the reader is tested apart from the writer."""

import emberjit
from emberjit.saving._programs.data import (
    Alternative,
    Block,
    Bundle,
    Condition,
    Function,
    Jump,
    Program,
    Read,
    Ref,
    Return,
    State,
    Step,
    Write,
)
from emberjit.saving._programs.files import write_program


class Path:
    """One alternative. What comes before `commit` are its tests."""

    def __init__(self, parameters=1):
        self.parameters = [Ref(number) for number in range(parameters)]
        self.count, self.tests, self.parts = parameters, (), []

    def _add(self, instruction):
        self.parts.append(instruction)
        self.count += 1
        return Ref(self.count - 1)

    def __call__(self, operation, /, *args, modes=None, line="", **keywords):
        return self._add(Step(operation, args, keywords, *[modes] * bool(modes), line=line))

    def argument(self, name):
        return self("getitem", self.parameters[0], name)

    def read(self, state):
        return self._add(Read(state))

    def write(self, state, value):
        self.parts.append(Write(state, value))

    def require(self, test, expected="it", line=""):
        self.parts.append(Condition(test, expected, line))

    def commit(self):
        self.tests, self.parts = tuple(self.parts), []

    def end(self, exit):
        return Block(len(self.parameters), (Alternative(self.tests, tuple(self.parts), exit),))

    def give(self, value):
        return self.end(Return(value))

    def jump(self, block, *args):
        return self.end(Jump(block, args))


def either(*blocks):
    return Block(blocks[0].parameters, tuple(one for b in blocks for one in b.alternatives))


def bundle(*blocks, positional=("x",), state=(), name="sample", **more):
    """`state` has rows of a name, a kind and a value."""
    entries = tuple(State(name, kind) for name, kind, _ in state)
    program = Program(name, {"forward": Function(blocks, positional)}, entries, **more)
    return Bundle(program, {name: value for name, _, value in state})


def reloaded(folder, stored):
    write_program(folder / "sample.safetensors", stored)
    return emberjit.load(folder / "sample.safetensors")
