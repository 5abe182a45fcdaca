"""The module that `load` gives."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from emberjit.bytecode.primitives import is_interpreted
from emberjit.ir.torch_private import pytree
from emberjit.runtime.api import dispatcher_of, jit
from emberjit.runtime.entries import compiled_of
from emberjit.saving._programs import nodes
from emberjit.saving._programs.data import Bundle, Program, State
from emberjit.saving._programs.linking import Home, link
from emberjit.saving._programs.pairs import Pair, StoredFactory
from emberjit.saving._unpacking import usable

HIDDEN_FRAMES = True


class Part(nn.Module):
    """What holds the state of one of the original's submodules or objects."""

    def __init__(self) -> None:
        super().__init__()
        # State whose name cannot be an attribute's.
        self._unnamed: dict[str, Any] = {}
        self._pairs: dict[str, Pair] = {}

    def saveable_factories(self) -> dict[str, Any]:
        return {name: StoredFactory(self, pair) for name, pair in self._pairs.items()}


class _Runner:
    """Runs one function of a program. The first call is plain, so that it is ready at once."""

    def __init__(self, program: Program, name: str, homes: Mapping[str, Home]) -> None:
        self.name, self.function = program.name, program.functions[name]
        self.positional, self.defaults = self.function.positional, dict(self.function.defaults)
        self.plain = link(program, self.function, homes)
        self.plain.__qualname__ = program.name
        self.compiled = jit(self.plain)
        self.is_new = True

    def __call__(self, root: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        names = self.positional
        arguments = dict(zip(names, args))
        for index in range(len(names), len(args)):
            arguments[str(index)] = args[index]
        for name in keywords:
            if name in arguments:
                raise TypeError(f"{self.name} got multiple values for argument {name!r}")
        arguments = self.defaults | arguments | keywords
        if is_interpreted():
            return self.plain(root, arguments)
        if self.is_new:
            self.is_new = False
            dispatcher_of(self.compiled).calls += 1
            return self.plain(root, arguments)
        return self.compiled(root, arguments)


class _Code:
    """A program with its runners. It has no state, so copies of a module share it."""

    def __init__(self, program: Program, homes: dict[str, Home]) -> None:
        self.program, self.homes = program, homes
        self.runners = {name: _Runner(program, name, homes) for name in program.functions}

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise TypeError(f"the loaded {self.program.name} cannot be pickled: use emberjit.save")


class LoadedModule(Part):
    """A saved program with its state, under the original's names."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        program = bundle.program
        self._device = usable(torch.device(program.device))
        self._code: Any = None
        self.training = program.training
        values = dict(bundle.values)
        for entry in program.state:
            values[entry.name] = values[entry.same_as or entry.name]
        modules = {name: value for name, value in values.items() if isinstance(value, nn.Module)}
        for name in (*values, *(f"{one.owner}." for one in program.saveables)):
            self._part_at(name if name in modules else name.rpartition(".")[0], modules)
        homes = {entry.name: self._place(entry, values[entry.name]) for entry in program.state}
        self._code = _Code(program, homes)
        for one in program.saveables:
            pairs = vars(self._part_at(one.owner, modules)).setdefault("_pairs", {})
            calls = (functools.partial(_call, self, name) for name in (one.save, one.restore))
            pairs[one.attribute] = Pair(*calls)

    def _part_at(self, path: str, modules: Mapping[str, nn.Module]) -> Any:
        owner: Any = self
        names = path.split(".") if path else []
        for count, name in enumerate(names, 1):
            if name not in owner._modules:
                part = modules.get(".".join(names[:count]))
                owner._modules[name] = Part().train(self.training) if part is None else part
            owner = owner._modules[name]
        return owner

    def _place(self, entry: State, value: Any) -> Home:
        """Put a piece of state where the original had it, without hiding anything of ours."""
        *path, name = entry.name.split(".")
        owner = self._part_at(".".join(path), {})
        table: str | None
        if isinstance(value, nn.Module):
            table = "_modules"
        elif entry.kind != "value":
            table = "_parameters" if entry.kind == "parameter" else "_buffers"
        elif hasattr(owner, name) or name.startswith("__"):
            self._unnamed[entry.name] = value
            return (), "_unnamed", entry.name
        else:
            table = "__dict__"
        is_hidden = table != "_modules" and hasattr(owner, name)
        getattr(owner, table)[name] = value
        # As an attribute it also follows pruning, parametrizations and a replaced submodule.
        return tuple(path), table if is_hidden or table in ("_modules", "__dict__") else None, name

    def forward(self, /, *args: Any, **keywords: Any) -> Any:
        runners = self._code.runners
        if "forward" not in runners:
            raise TypeError(f"{self._code.program.name} was saved with nothing to call")
        return runners["forward"](self, args, keywords)

    @property
    def _emberjit_dispatcher(self) -> Any:
        """For `stats` and `explain`. A jitted copy has its own."""
        if compiled_of(self) or "forward" not in self._code.runners:
            raise AttributeError
        return dispatcher_of(self._code.runners["forward"].compiled)

    def _bundle(self) -> Bundle:
        """The program with its state as it is now."""
        state, values = [], {}
        first: dict[int, str] = {}
        for entry in self._code.program.state:
            value = nodes.read(self, *self._code.homes[entry.name])
            is_shared = isinstance(value, torch.Tensor | nn.Module | torch.Generator | np.ndarray)
            tie = first.setdefault(id(value), entry.name) if is_shared else entry.name
            state.append(State(entry.name, entry.kind, None if tie == entry.name else tie))
            if tie == entry.name:
                values[entry.name] = value
        return Bundle(dataclasses.replace(self._code.program, state=tuple(state)), values)

    def train(self, mode: bool = True) -> Self:
        if self._code.program.training and not mode:
            warnings.warn(
                f"{self._code.program.name} was saved in training mode, and stays in it: call"
                " eval() before emberjit.save",
                stacklevel=2,
            )
        return super().train(mode)

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Self:
        """Moves all tensors, and the device on which the program makes new ones."""
        dtypes = {one.dtype for one in self.state_dict().values()} or {torch.get_default_dtype()}
        for dtype in dtypes:
            if (probe := fn(torch.empty(0, dtype=dtype, device=self._device))).dtype is not dtype:
                raise TypeError(
                    f"the loaded {self._code.program.name} cannot change from {dtype} to"
                    f" {probe.dtype}: convert the original, and save that"
                )
        moved: dict[int, tuple[Any, Any]] = {}

        def move(tensor: torch.Tensor) -> Any:
            if id(tensor) not in moved:
                moved[id(tensor)] = tensor, fn(tensor)
            return moved[id(tensor)][1]

        def move_value(value: Any) -> Any:
            if isinstance(value, torch.Generator) and value.device == self._device:
                is_staying = probe.device == self._device or probe.is_meta
                return value if is_staying else _generator_like(value, probe.device)
            if not isinstance(value, torch.Tensor) or value.device != self._device:
                return value
            return move(value)

        super()._apply(move, recurse)  # type: ignore[no-untyped-call]
        for entry in self._code.program.state:
            path, table, name = self._code.homes[entry.name]
            if entry.kind not in ("parameter", "buffer"):
                value = nodes.read(self, path, table, name)
                leaves = pytree.tree_leaves(value)
                if any(move_value(leaf) is not leaf for leaf in leaves):
                    nodes.write(self, path, table, name, pytree.tree_map(move_value, value))
        self._device = probe.device
        return self

    def _get_name(self) -> str:
        return f"Loaded({self._code.program.name})"


def _generator_like(generator: torch.Generator, device: torch.device) -> torch.Generator:
    """Devices have different algorithms, so only the seed can go along."""
    return torch.Generator(device).manual_seed(generator.initial_seed())


def _call(root: LoadedModule, function: str, /, *args: Any, **keywords: Any) -> Any:
    return root._code.runners[function](root, args, keywords)
