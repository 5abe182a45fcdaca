"""Planning the restore of saveables, of objects with a `state_dict`, and of optimizers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from emberjit.ir import torch_private
from emberjit.saving import _trees
from emberjit.saving._capture import read_spec
from emberjit.saving._fields import Malformed, expect
from emberjit.saving._owners import Owned, saveables_in
from emberjit.saving._plans import Attempt, Plan, Problem, Undo, fits, text_of
from emberjit.saving._saveables import GROWTH_MARKS, SaveSpec, StateSaveable, restore_saveable
from emberjit.saving._slices import parse_slice
from emberjit.saving._sources import tensor_text
from emberjit.saving._trees import Node, Stored, child_key
from emberjit.saving._unpacking import usable

# `(saved, key, like)`: a new value for a saved one.
New = Callable[[Any, str, Any], Any]


def plan_saveables(plan: Plan, owned: Iterable[Owned], saved: Mapping[Any, Any], key: str) -> None:
    """Each saveable gets all its tensors, or none."""
    for saveable, names in owned:
        keys, count = [f"{key}/{name}" for name in names], len(plan.problems)
        for name, full_name in zip(names, keys):
            if name not in saved:
                plan.report("missing", full_name)
        if isinstance(saveable, torch.Tensor):
            if names[0] in saved:
                plan.overwrite(saveable, saved[names[0]], keys[0])
            continue
        doubts = len(plan.doubts)
        current = [read_spec(spec, full_name) for spec, full_name in zip(saveable.specs, keys)]
        tensors = [
            _tensor_for(plan, spec, now, saved[name], full_name)
            for spec, now, name, full_name in zip(saveable.specs, current, names, keys)
            if name in saved
        ]
        if isinstance(saveable, StateSaveable):
            del plan.doubts[doubts:]
        if len(plan.problems) == count and isinstance(saveable, StateSaveable):
            if any(one is None for one in tensors):
                raise Malformed(f"{keys[0]!r} lacks some of its tensors")
            if reason := saveable.misfit([one.shape for one in tensors]):
                plan.report("mismatched", keys[0], reason)
        if len(plan.problems) == count:
            label = f"{key}/{saveable.name.removeprefix(f'{key}/')}"
            put = functools.partial(restore_saveable, saveable)
            plan.attempt_setting(label, current.copy, put, tensors)


def _tensor_for(plan: Plan, spec: SaveSpec, now: torch.Tensor | None, stored: Any, key: str) -> Any:
    """A whole tensor may have other sizes than it has now, since state such as a table's grows."""
    if stored is None or (saved := plan.lookup(stored, key)) is None:
        return None
    box, dtype = parse_slice(spec.slice_spec), spec.dtype if now is None else now.dtype
    device = now.device if now is not None else torch.device(spec.device or usable(saved.device))
    if box is not None:
        if (saved.kind, saved.dtype, saved.shape) != (
            "dense",
            dtype or saved.dtype,
            box.full_shape,
        ):
            here = tensor_text("dense", dtype or saved.dtype, box.full_shape)
            return plan.mismatch(key, saved, f"a slice of {here}")
        return plan.new_box(saved, box, key, device)
    if dtype not in (None, saved.dtype) or (now is not None and now.dim() != len(saved.shape)):
        return plan.mismatch(key, saved, str(dtype) if now is None else text_of(now))
    if now is not None:
        plan.resizable.add(id(now))
        if not fits(saved, now):
            plan.doubt(key, saved, text_of(now))
    return plan.new_tensor(stored, key, device if now is None else now)


def plan_object(plan: Plan, new: New, owner: Any, node: Node, key: str) -> None:
    owned, saved = list(saveables_in(owner, key)), _trees.part(node, "saveables")
    known = {name for one in owned for name in one.names}
    for name in saved:
        if name not in known:
            plan.report("unexpected", f"{key}/{name}")
    if _trees.has_state_dict(owner) != ("state" in node.fields):
        plan.report("unexpected" if "state" in node.fields else "missing", key, "its state_dict")
    elif "state" in node.fields:
        _plan_state(plan, new, owner, node, key)
    plan_saveables(plan, owned, saved, key)


def _plan_state(plan: Plan, new: New, owner: Any, node: Node, key: str) -> None:
    """What a state of its own class may hold is for its `load_state_dict` to judge."""
    current, saved, count = owner.state_dict(), node.fields["state"], len(plan.problems)
    is_stranger = node.label not in [cls.__name__ for cls in type(owner).__mro__]
    differences = _differences(plan, current, saved, key)
    (plan.problems if is_stranger else plan.doubts).extend(differences)
    state = new(saved, key, current)
    if len(plan.problems) == count:
        plan.attempt_setting(key, owner.state_dict, owner.load_state_dict, state)


def _differences(plan: Plan, current: object, saved: object, key: str) -> list[Problem]:
    """Of the keys of two states, and of the tensors directly under them."""
    if not isinstance(current, Mapping) or _trees.saved_kind(saved) not in _trees.MAPPINGS:
        return []
    theirs = _trees.saved_members(saved)
    found = [Problem("missing", child_key(key, name)) for name in current if name not in theirs]
    for name, one in theirs.items():
        if name not in current:
            found.append(Problem("unexpected", child_key(key, name)))
        elif isinstance(one, Stored) and isinstance(tensor := current[name], torch.Tensor):
            was = plan.source.saved(one)
            if not fits(was, tensor):
                plan.doubt(child_key(key, name), was, text_of(tensor))
    return found


def plan_optimizer(plan: Plan, new: New, optimizer: Any, node: Node, key: str) -> None:
    """The parameters are compared, since an optimizer that has never stepped has no state."""
    count = len(plan.problems)
    _compare_parameters(plan, optimizer, node, key)
    if len(plan.problems) > count:
        return
    saved: Any = node.fields.get("state")
    if not _is_standard(saved) or torch_private.has_own_loading(optimizer):
        plan_object(plan, new, optimizer, node, key)
        return
    groups = new(saved["param_groups"], f"{key}/param_groups", optimizer.param_groups)
    if [len(one["params"]) for one in groups] != [len(g["params"]) for g in optimizer.param_groups]:
        raise Malformed(f"the groups of {key!r} are not those of its parameters")
    lacking = {name for group in groups for name in optimizer.defaults if name not in group}
    if lacking and node.label != type(optimizer).__name__:
        plan.mismatch(key, node, f"a {type(optimizer).__name__}")
    pairs = zip(groups, optimizer.param_groups)
    parameters = {n: p for one, group in pairs for n, p in zip(one["params"], group["params"])}
    if len(plan.problems) > count:
        return
    state = {
        n: _parameter_state(plan, new, optimizer, parameters.get(n), one, f"{key}/state/{n}")
        for n, one in saved["state"].items()
    }

    def remember() -> Undo:
        return functools.partial(vars(optimizer).update, dict(vars(optimizer)))

    def run() -> None:
        optimizer.load_state_dict({"state": state, "param_groups": groups})
        for n, parameter in parameters.items():
            if isinstance(state.get(n), dict):
                _undo_casts(optimizer.state[parameter], state[n])

    if len(plan.problems) == count:
        plan.attempts.append(Attempt(key, remember, run))


def _is_standard(saved: Any) -> bool:
    return (
        type(saved) is dict
        and set(saved) == {"state", "param_groups"}
        and (type(saved["state"]), type(saved["param_groups"])) == (dict, list)
        and all(
            type(group) is dict
            and type(group.get("params")) is list
            and all(type(n) is int for n in group["params"])
            for group in saved["param_groups"]
        )
    )


def _compare_parameters(plan: Plan, optimizer: Any, node: Node, key: str) -> None:
    listed = expect(node.fields.get("parameters"), list, "an optimizer's parameters")
    theirs = [expect(group, list, "a group of parameters") for group in listed]
    mine = [group["params"] for group in optimizer.param_groups]
    if (was := list(map(len, theirs))) != (now := list(map(len, mine))):
        detail = f"groups of {was} parameters were saved, and here are {now}"
        return plan.report("mismatched", f"{key}/param_groups", detail)
    for g, (saved_group, group) in enumerate(zip(theirs, mine)):
        for n, (saved, parameter) in enumerate(zip(saved_group, group)):
            if saved is None or torch.nn.parameter.is_lazy(parameter):
                continue
            if type(saved) is not tuple or list(map(type, saved)) != [torch.dtype, torch.Size]:
                raise Malformed(f"a parameter of {key!r} has no dtype and shape")
            dtype, shape = saved
            if any(hasattr(parameter, mark) for mark in GROWTH_MARKS):
                fitting = shape[1:] == parameter.shape[1:]
            else:
                fitting = shape == parameter.shape or id(parameter) in plan.resizable
            if not fitting or dtype != parameter.dtype:
                detail = f"it was {tensor_text('dense', dtype, shape)}, and is {text_of(parameter)}"
                plan.report("mismatched", f"{key}/param_groups/{g}/params/{n}", detail)
    return None


def _parameter_state(
    plan: Plan, new: New, optimizer: Any, parameter: Any, saved: Any, key: str
) -> Any:
    """Tensors that the optimizer has already are kept, so that they are never in memory twice."""
    if parameter is None or type(saved) is not dict:
        return new(saved, key, None)
    current, state = optimizer.state.get(parameter, {}), {}
    keeps_tensors = type(optimizer).__setstate__.__module__.startswith("torch.optim.")
    for name, one in saved.items():
        now, full_name = current.get(name), child_key(key, name)
        if not isinstance(one, Stored) or one.is_array:
            state[name] = new(one, full_name, now)
            continue
        was = plan.source.saved(one)
        # A step counter is read while the optimizer loads.
        is_kept = isinstance(now, torch.Tensor) and now.device == parameter.device and was.shape
        if is_kept and keeps_tensors and fits(was, now) and was.kind == "dense":
            plan.overwrite(now, one, full_name)
            state[name] = now
        else:
            state[name] = plan.new_tensor(one, full_name, parameter if was.shape else None)
    return state


def _undo_casts(loaded: dict[Any, Any], saved: Mapping[Any, Any]) -> None:
    """torch casts all state to its parameter's dtype, and garbles strings. The run would differ."""
    for name, one in saved.items():
        now = loaded.get(name)
        if isinstance(one, torch.Tensor) and isinstance(now, torch.Tensor):
            if now.dtype != one.dtype:
                loaded[name] = one.to(now.device)
        elif isinstance(one, dict) and isinstance(now, dict):
            _undo_casts(now, one)
        elif isinstance(one, str):
            loaded[name] = one
