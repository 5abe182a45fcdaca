"""The walk that sets a checkpoint's objects beside their saved state, and plans the restore."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import sys
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from emberjit.saving import _generators, _objects, _trees
from emberjit.saving._capture import FACTORIES, shares_with_torch
from emberjit.saving._fields import Malformed
from emberjit.saving._modules import plan_module
from emberjit.saving._owners import saveables_in
from emberjit.saving._plans import Plan
from emberjit.saving._saveables import IMMUTABLE, is_declared
from emberjit.saving._trees import ATOMS, CONTAINERS, OBJECTS, TENSORS, Node, Stored, child_key


class Matcher:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        # The containers of plain values that are being refilled, with what each gets.
        self._refilled: dict[int, tuple[object, object]] = {}
        self._arrays: dict[tuple[int, str], Any] = {}

    def in_place(self, target: Any, saved: Any, key: str) -> Any:
        """Plan to restore a value. The result takes its place, and is itself if it is mutable."""
        kind = _trees.kind_of(target)
        if kind == "tensor":
            self.plan.overwrite(target, saved, key)
        elif kind == "array" and target.flags.writeable:
            self._array(target, saved, key)
        elif kind in OBJECTS:
            self._object(target, kind, saved, key)
        elif kind in CONTAINERS:
            return self._container(target, kind, saved, key)
        elif type(target) in (set, bytearray) and type(saved) is type(target):
            return self._refill(target, saved, saved, key)
        else:
            return self._replacement(target, saved, key)
        return target

    def _replacement(self, target: Any, saved: Any, key: str) -> Any:
        count = len(self.plan.problems)
        value = self.new(saved, key, target)
        return value if len(self.plan.problems) == count else target

    def _array(self, target: np.ndarray[Any, Any], saved: Any, key: str) -> None:
        tensor = shares_with_torch(target)
        if tensor is not None and isinstance(saved, Stored):
            return self.plan.overwrite(tensor, saved, key)
        value = self.new(saved, key) if _trees.saved_kind(saved) == "array" else None
        if value is None or (value.dtype, value.shape) != (target.dtype, target.shape):
            return self.plan.mismatch(key, saved, f"an array of {target.dtype}{list(target.shape)}")
        return self.plan.assignments.append(functools.partial(np.copyto, target, value))

    def _object(self, target: Any, kind: str, saved: Any, key: str) -> None:
        name = _generators.name_of(target)
        if _trees.saved_kind(saved) != kind or name not in (None, getattr(saved, "label", None)):
            self.plan.mismatch(key, saved, f"a {name or type(target).__name__}")
        elif kind == "generator":
            get = functools.partial(_generators.state_of, target)
            put = functools.partial(_generators.set_state, target)
            self.plan.attempt_setting(key, get, put, self.new(saved.fields.get("state"), key))
        elif kind == "module":
            plan_module(self.plan, self.new, target, saved, key)
        elif kind == "optimizer":
            arguments = self.plan, self.new, target, saved, key
            self.plan.postponed.append(lambda: _objects.plan_optimizer(*arguments))
        else:
            _objects.plan_object(self.plan, self.new, target, saved, key)

    def _container(self, target: Any, kind: str, saved: Any, key: str) -> Any:
        """One with only plain values is data, and takes the saved contents whatever they are."""
        leaves = _trees.leaves_of(target)
        is_data = not any(inner in OBJECTS or inner in TENSORS for _, inner in leaves)
        saved_kind = _trees.saved_kind(saved)
        if saved_kind not in CONTAINERS or _family(saved_kind) != _family(kind):
            if is_data:
                return self._replacement(target, saved, key)
            self.plan.mismatch(key, saved, f"a {type(target).__name__}")
            return target
        mine, theirs = _trees.members_of(target, kind), _trees.saved_members(saved)
        if not is_data or kind in _trees.RECORDS:
            return self._with_members(target, kind, mine, self.members(mine, theirs, key))
        if kind == "deque" and target.maxlen is not None and len(theirs) > target.maxlen:
            detail = f"{len(theirs)} items were saved, and here is room for {target.maxlen}"
            self.plan.report("mismatched", key, detail)
            return target
        is_mutable = kind != "tuple" and (kind != "dict" or isinstance(target, MutableMapping))
        if not is_mutable or id(target) in self._refilled:
            return (
                self._refill(target, None, saved, key)
                if is_mutable
                else self._frozen(target, mine, saved, key)
            )
        count = len(self.plan.problems)
        members = {
            name: one
            if type(one) in ATOMS
            else self.in_place(mine.get(name), one, child_key(key, name))
            for name, one in theirs.items()
        }
        if len(self.plan.problems) > count:
            return target
        return self._refill(
            target, list(members.values()) if kind in _trees.SEQUENCES else members, saved, key
        )

    def _frozen(self, target: Any, mine: dict[Any, Any], saved: Any, key: str) -> Any:
        """A tuple of data is replaced, but the lists in it stay."""
        theirs = _trees.saved_members(saved)
        if list(mine) != list(theirs):
            return self._replacement(target, saved, key)
        return self._with_members(
            target, _trees.kind_of(target), mine, self.members(mine, theirs, key)
        )

    def _refill(self, target: Any, contents: Any, saved: Any, key: str) -> Any:
        """One container in two places, as `[[]] * 2` has, may have been two when it was saved."""
        if id(target) in self._refilled:
            is_same = _trees.to_json(self._refilled[id(target)][1]) == _trees.to_json(saved)
            return target if is_same else self._replacement(target, saved, key)
        self._refilled[id(target)] = target, saved
        self.plan.assignments.append(functools.partial(_set_contents, target, contents))
        return target

    def members(self, mine: Mapping[Any, Any], theirs: Mapping[Any, Any], key: str) -> Any:
        """The members of a container that must have the saved keys, once they are restored."""
        restored = dict(mine)
        for name, target in mine.items():
            if name in theirs:
                restored[name] = self.in_place(target, theirs[name], child_key(key, name))
            else:
                self.plan.report("missing", child_key(key, name))
        for name in theirs:
            if name not in mine:
                self.plan.report("unexpected", child_key(key, name))
        return restored

    def _with_members(self, target: Any, kind: str, mine: Any, members: dict[Any, Any]) -> Any:
        changed = {name: one for name, one in members.items() if one is not mine[name]}
        if not changed:
            return target
        if kind in ("tuple", "namedtuple"):
            return tuple.__new__(type(target) if kind == "namedtuple" else tuple, members.values())
        if kind == "dataclass" and target.__dataclass_params__.frozen:
            return _with_fields(copy.copy(target), changed)
        if kind == "dict" and not isinstance(target, MutableMapping):
            return members
        put = setattr if kind in ("dataclass", "namespace") else type(target).__setitem__
        self.plan.assignments += [functools.partial(put, target, *pair) for pair in changed.items()]
        return target

    def new(self, saved: Any, key: str, like: Any = None) -> Any:
        """A new value for a saved one. `like`, now in its place, gives devices and classes.

        Objects cannot be made, so those in `like` are restored in place.
        """
        if type(saved) in ATOMS:
            return saved
        kind, like_kind = _trees.saved_kind(saved), _trees.kind_of(like)
        if isinstance(saved, Stored):
            return (
                self._new_array(saved, key)
                if saved.is_array
                else self.plan.new_tensor(saved, key, like)
            )
        if kind in CONTAINERS:
            mine = _trees.members_of(like, like_kind) if like_kind in CONTAINERS else {}
            members = {
                name: one
                if type(one) in ATOMS
                else self.new(one, child_key(key, name), mine.get(name))
                for name, one in _trees.saved_members(saved).items()
            }
            return self._new_container(saved, kind, members, key, like)
        if not isinstance(saved, Node):
            return saved
        if kind == "immutable":
            return self._new_immutable(saved, key)
        if kind == "enum":
            cls = _class_named(saved.label, like)
            if isinstance(cls, enum.EnumType):
                with contextlib.suppress(ValueError, TypeError):
                    return cls(self.new(saved.fields.get("value"), key))
        elif like_kind == kind or (kind, like_kind) == ("wrapper", "tensor"):
            if kind == "wrapper":
                like = like.detach().clone()
                with self.plan.filling():
                    return self.in_place(like, saved, key)
            return like if kind == "code" else self.in_place(like, saved, key)
        self.plan.mismatch(key, saved, "no such thing to restore it into")
        return like

    def _new_array(self, saved: Stored, key: str) -> Any:
        if (saved.rank, saved.name) not in self._arrays:
            tensor = self.plan.new_tensor(saved, key, torch.device("cpu"))
            try:
                self._arrays[saved.rank, saved.name] = tensor.numpy()
            except (TypeError, RuntimeError, AttributeError) as error:
                raise Malformed(f"{key!r} is no array: {error}") from error
        return self._arrays[saved.rank, saved.name]

    def _new_immutable(self, saved: Node, key: str) -> Any:
        if not is_declared(saved.label, IMMUTABLE):
            raise Malformed(f"{key!r} is of the unknown class {saved.label!r}")
        ((saveable, names),) = saveables_in(IMMUTABLE[saved.label](), key)
        if not all(isinstance(saved.fields.get(name), Stored) for name in names):
            raise Malformed(f"{key!r} lacks some of its tensors")
        tensors = [self.plan.read_now(saved.fields[name], key) for name in names]
        return None if any(one is None for one in tensors) else saveable.restore(tensors, None)

    def _new_container(
        self, saved: Any, kind: str, members: dict[Any, Any], key: str, like: Any
    ) -> Any:
        if kind == "deque":
            return collections.deque(members.values(), saved.maxlen)
        if not isinstance(saved, Node):
            return type(saved)(members if kind == "dict" else members.values())
        if kind == "versioned":
            state: Any = collections.OrderedDict(members)
            state._metadata = _trees.part(saved, "versions")
            return state
        if kind == "defaultdict":
            factory = FACTORIES.get(saved.label, getattr(like, "default_factory", None))
            return collections.defaultdict(factory, members)
        cls = _class_named(saved.label, like)
        if isinstance(cls, type) and all(isinstance(name, str) for name in members):
            if kind == "namedtuple" and issubclass(cls, tuple):
                if getattr(cls, "_fields", None) == tuple(members):
                    return tuple.__new__(cls, members.values())
            elif kind == "dataclass" and dataclasses.is_dataclass(cls):
                if set(members) <= {field.name for field in dataclasses.fields(cls)}:
                    return _with_fields(cls.__new__(cls), members)
            elif kind == "namespace" and issubclass(cls, _trees.NAMESPACES):
                made = cls.__new__(cls)
                vars(made).update(members)
                return made
        self.plan.mismatch(key, saved, f"no such class with the fields {list(members)}")
        return like


def _family(kind: str) -> bool:
    """Whether the members of a container are found by position."""
    return kind in _trees.SEQUENCES


def _set_contents(target: Any, contents: Any) -> None:
    if isinstance(target, _trees.NAMESPACES):
        target = vars(target)
    target.clear()
    if isinstance(contents, dict):
        for name, value in contents.items():
            target[name] = value
    else:
        (target.update if isinstance(target, set) else target.extend)(contents)


def _with_fields(instance: Any, fields: Mapping[str, Any]) -> Any:
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def _class_named(label: str, like: object) -> object:
    """That of `like`, or one in a module that is imported already. Nothing is imported or run."""
    module, _, path = label.partition(":")
    if type(like).__name__ == path.rpartition(".")[2]:
        return type(like)
    found: object = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found
