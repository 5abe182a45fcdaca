"""Planning the restore of a module.

Loading a weight is a copy, so it goes straight from the file to its place. Whatever a module's own
code takes part in goes through `load_state_dict`: hooks, overrides, extra state, lazy weights.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from emberjit.ir import torch_private
from emberjit.saving import _trees
from emberjit.saving._fields import Malformed
from emberjit.saving._objects import New, plan_saveables
from emberjit.saving._owners import WAITING, extras_of, submodules, unwrapped
from emberjit.saving._plans import Attempt, Plan, Problem, Undo, copied, fits, text_of
from emberjit.saving._trees import Node, Stored

# Packages whose hooks and overrides leave the loading of a weight a copy.
_PLAIN = (
    "torch.nn.modules.",
    "torch.distributed.fsdp._fully_shard.",
    "emberjit.layers.",
    "emberjit.maps.",
)


def plan_module(plan: Plan, new: New, module: nn.Module, node: Node, key: str) -> None:
    module, saved = unwrapped(module), _trees.part(node, "state")
    if not all(isinstance(name, str) for name in saved):
        raise Malformed(f"the keys of the module {key!r} are not all strings")
    owned, held = extras_of(module, key)
    plan_saveables(plan, owned, saved, key)
    for name, (holder, attribute) in held.items():
        if name not in saved:
            plan.report("missing", f"{key}/{name}")
        elif _trees.saved_kind(saved[name]) == "immutable":
            value = new(saved[name], f"{key}/{name}", None)
            plan.assignments.append(lambda h=holder, a=attribute, v=value: setattr(h, a, v))  # type: ignore[misc]
        else:
            plan.mismatch(
                f"{key}/{name}", saved[name], f"a {type(getattr(holder, attribute)).__name__}"
            )
    elsewhere = {name for one in owned for name in one.names} | set(held)
    _Loading(plan, new, module, key, elsewhere).plan_state(saved, _trees.part(node, "versions"))


class _Loading:
    def __init__(
        self, plan: Plan, new: New, module: nn.Module, key: str, elsewhere: Collection[str]
    ) -> None:
        self.plan, self.new, self.module, self.key = plan, new, module, key
        self.elsewhere = elsewhere
        self.modules = submodules(module)
        self.special = {prefix for prefix, one in self.modules.items() if _is_special(one)}
        self.waiting = {p for p, one in self.modules.items() if any(test(one) for test in WAITING)}
        # What `load_state_dict` is given in place of the module's own state, and is not given.
        self.values: dict[str, Any] = {}
        self.dropped: set[str] = set()
        self.doubted: set[str] = set()

    def _owner(self, name: str) -> str:
        """The prefix of the innermost module that a key can belong to."""
        while (name := name[: name.rfind(".", 0, len(name) - 1) + 1]) not in self.modules:
            pass
        return name

    def _is_own(self, name: str, value: object) -> bool:
        prefix = self._owner(name)
        if not isinstance(value, torch.Tensor) or "." in (leaf := name.removeprefix(prefix)):
            return False
        return getattr(self.modules[prefix], leaf, None) is value

    def _state(self) -> Any:
        is_plain = _is_plain(type(self.module).state_dict)
        return self.module.state_dict(keep_vars=True) if is_plain else self.module.state_dict()

    def plan_state(self, saved: Mapping[Any, Any], versions: Mapping[Any, Any]) -> None:
        current, inside_special = self._state(), tuple(self.special)
        strays = [name for name in saved if name not in current and name not in self.elsewhere]
        renaming = {self._owner(name) for name in strays} & self.special
        for name, value in current.items():
            full_name, owner = f"{self.key}/{name}", self._owner(name)
            if name in self.elsewhere:
                continue
            is_own = self._is_own(name, value)
            if name in saved:
                if (
                    is_own
                    and not name.startswith(inside_special)
                    and not nn.parameter.is_lazy(value)
                ):
                    self.plan.overwrite(value, saved[name], full_name)
                else:
                    self._give(name, saved[name], value, is_own)
            elif owner in self.waiting and not is_own:
                self.dropped.add(name)
            elif name.startswith(tuple(renaming)) and not self.plan.partial:
                self.plan.doubts.append(Problem("missing", full_name))
                self.dropped.add(name)
            else:
                self.plan.report("missing", full_name)
        for name in strays:
            owner = self._owner(name)
            if owner in self.waiting or owner in self.special:
                if owner not in self.waiting:
                    self.plan.doubts.append(Problem("unexpected", f"{self.key}/{name}"))
                    self.doubted.add(name)
                self._give(name, saved[name], None, False)
            else:
                self.plan.report("unexpected", f"{self.key}/{name}")
        if self.values or self.special or self.waiting:
            self.plan.attempts.append(
                Attempt(self.key, self._remember, lambda: self._run(versions))
            )

    def _give(self, name: str, stored: object, value: Any, is_own: bool) -> None:
        """A module that loads a weight itself may resize it, so a difference is only a doubt."""
        plan, full_name, owner = self.plan, f"{self.key}/{name}", self._owner(name)
        count, is_tensor = len(plan.problems), isinstance(value, torch.Tensor)
        if is_tensor and nn.parameter.is_lazy(value):
            value, is_tensor, is_own = None, False, False
        if is_tensor and isinstance(stored, Stored):
            saved = plan.source.saved(stored)
            if not fits(saved, value) and (is_own or owner in self.special):
                if owner in self.special and saved.dtype == value.dtype and not value.is_meta:
                    plan.doubt(full_name, saved, text_of(value))
                    plan.resizable.add(id(value))
                    self.doubted.add(name)
                else:
                    plan.mismatch(full_name, saved, text_of(value))
        elif is_own and _trees.saved_kind(stored) != "wrapper":
            plan.mismatch(full_name, stored, "a tensor")
        made = self.new(stored, full_name, value) if len(plan.problems) == count else None
        if len(plan.problems) == count:
            self.values[name] = made

    def _remember(self) -> Undo:
        inside_special = tuple(self.special)
        current = self._state()
        old = copied(
            {
                name: value
                for name, value in current.items()
                if name in self.values or name.startswith(inside_special)
            }
        )
        attributes = {prefix: dict(vars(self.modules[prefix])) for prefix in self.waiting}

        def undo() -> None:
            lazy = [name for name, value in old.items() if nn.parameter.is_lazy(value)]
            self._load({name: old[name] for name in old if name not in lazy}, (), {}, True)
            for prefix, held in attributes.items():
                vars(self.modules[prefix]).update(held)

        self._undo = undo
        return undo

    def _run(self, versions: Mapping[Any, Any]) -> None:
        is_loose = self.plan.partial
        try:
            self._load(self.values, self.dropped, versions, is_loose)
        except (RuntimeError, ValueError):
            if not (is_loose and self.doubted):
                raise
            self._undo()
            sure = {name: one for name, one in self.values.items() if name not in self.doubted}
            self._load(sure, self.dropped, versions, is_loose)

    def _load(
        self,
        values: Mapping[str, Any],
        dropped: Collection[str],
        versions: Mapping[Any, Any],
        is_loose: bool,
    ) -> None:
        """The other weights are given themselves, which copies nothing."""
        current = self.module.state_dict()
        kept = {name: value for name, value in current.items() if name not in dropped}
        state: Any = collections.OrderedDict(kept | dict(values))
        state._metadata = dict(getattr(current, "_metadata", {})) | dict(versions)
        if is_loose and self.waiting:
            self.module.load_state_dict(state, strict=False)
        else:
            self.module.load_state_dict(state)


def _is_plain(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith(_PLAIN)


def _is_special(module: nn.Module) -> bool:
    has_lazy_weights = isinstance(module, nn.modules.lazy.LazyModuleMixin)
    return has_lazy_weights or not all(map(_is_plain, torch_private.loading_code(module)))
