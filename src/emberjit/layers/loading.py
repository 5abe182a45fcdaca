"""Loading a `state_dict`. What is for weights that do not exist yet waits for the build."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from emberjit.layers.nests import replaced
from emberjit.layers.state import LayerState, Listing, describe, modules_in, slots, unbuilt
from emberjit.layers.weights import declare
from emberjit.saving._owners import WAITING, deliver

# The `strict` of the load in progress, which torch tells no submodule. None if a plain module is
# the one that was asked.
_STRICT: contextvars.ContextVar[bool | None] = contextvars.ContextVar("strict", default=None)
_EXTRA_STATE = "_extra_state"

WAITING.append(lambda module: unbuilt(module) is not None)


class StateError(ValueError, RuntimeError):
    """A layer's errors about weights are the one, and `load_state_dict`'s the other."""


@contextlib.contextmanager
def quietly(layer: LayerState) -> Iterator[None]:
    """For torch's code that goes over the weights that there are, and gives them to nobody."""
    weights = layer._parameters
    if not isinstance(weights, Listing) or weights.is_quiet:
        yield
        return
    weights.is_quiet = True
    try:
        yield
    finally:
        weights.is_quiet = False


def _places(layer: LayerState) -> tuple[dict[str, Any], tuple[str, ...]]:
    """What the layer has now by key, and the prefixes of the unbuilt layers inside it."""
    waiting = [
        prefix for prefix, inner in modules_in(layer) if prefix and unbuilt(inner) is not None
    ]
    kept = layer._layer_waiting
    vars(layer)["_layer_waiting"] = None
    try:
        return layer.state_dict(keep_vars=True), tuple(waiting)
    finally:
        vars(layer)["_layer_waiting"] = kept


def load(layer: LayerState, state: Mapping[str, Any], strict: bool, assign: bool) -> Any:
    if isinstance(state, Mapping) and all(_loads_plainly(one) for _, one in modules_in(layer)):
        present, waiting = _places(layer)
        waiting += ("",) if unbuilt(layer) is not None else ()
        problems = _mismatches(present, state)
        if strict:
            problems += _key_problems(
                [key for key in present if key not in state and not key.startswith(waiting)],
                [key for key in state if key not in present and not key.startswith(waiting)],
            )
        if problems:
            raise _error(layer, problems)
    for _, module in modules_in(layer):
        if strict and isinstance(module, LayerState):
            vars(module)["_layer_waiting"] = None
    result = _load(layer, state, strict, assign, strict)
    if strict and layer._layer_waiting is not None:
        layer._layer_waiting["strict"] = True
    return result


def _load(layer: LayerState, state: Any, strict: bool, assign: bool, later: bool | None) -> Any:
    token = _STRICT.set(later)
    try:
        return nn.Module.load_state_dict(layer, state, strict, assign)
    except RuntimeError as error:
        raise _error(layer, [str(error)]) from None
    finally:
        _STRICT.reset(token)


def _loads_plainly(module: nn.Module) -> bool:
    """Otherwise only loading can tell whether a state fits: a hook may rename keys, say."""
    home = type(module)._load_from_state_dict.__module__
    is_known = home in (nn.Module.__module__, nn.BatchNorm1d.__module__, "emberjit.layers.layer")
    return is_known and not (
        module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    )


def _mismatches(present: Mapping[str, Any], state: Mapping[str, Any]) -> list[str]:
    return [
        f"size mismatch for {key}: the weight has shape {tuple(weight.shape)}, "
        f"and the value {tuple(state[key].shape)}"
        for key, weight in present.items()
        if isinstance(weight, Tensor) and isinstance(state.get(key), Tensor)
        if not key.endswith(_EXTRA_STATE) and not nn.parameter.is_lazy(weight)
        if weight.shape != state[key].shape and (weight.ndim or state[key].shape != (1,))
    ]


def _key_problems(missing: list[str], unexpected: list[str]) -> list[str]:
    return [
        f"{kind} key(s) in state_dict: {', '.join(map(repr, keys))}"
        for kind, keys in (("Missing", missing), ("Unexpected", unexpected))
        if keys
    ]


def _error(layer: LayerState, problems: list[str]) -> StateError:
    return StateError(f"the state does not fit {describe(layer)}: {'; '.join(problems)}")


def set_aside(layer: LayerState, state: dict[str, Any], prefix: str, assign: bool) -> None:
    """Take out of `state`, which is torch's copy, all that only the build can give a place."""
    present, inner = _places(layer)
    paths = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    taken = {
        path: state.pop(prefix + path)
        for path in paths
        if path not in present and not path.startswith(inner)
    }
    strict, earlier = _STRICT.get(), layer._layer_waiting
    if not taken and earlier is not None:
        return
    vars(layer)["_layer_waiting"] = {
        "state": (earlier["state"] if earlier else {}) | (taken if assign else _copied(taken)),
        # With no keys at all, it may be a part that the saved model had never used either.
        "strict": None if strict and not taken else strict,
        "assign": assign,
    }


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        for key, value in state.items()
    }


def convert_waiting(layer: LayerState, convert: Callable[[Tensor], Tensor]) -> None:
    if (waiting := layer._layer_waiting) is not None:
        vars(layer)["_layer_waiting"] = waiting | {"state": replaced(convert, waiting["state"])}


def declare_incoming(layer: LayerState, state: dict[str, Any], prefix: str) -> None:
    """With `assign=True` the values become the weights, so they need the weights' options."""
    if layer.device.type == "meta":
        values = (one for key, one in state.items() if key.startswith(prefix))
        layer.device = next((one.device for one in values if isinstance(one, Tensor)), layer.device)
    for path, weight in slots(layer):
        options, value = layer._layer_members.get(path), state.get(prefix + path)
        if options is not None and isinstance(value, Tensor):
            state[prefix + path] = value = nn.Parameter(value.detach(), weight.requires_grad)
            declare(value, options)


@contextlib.contextmanager
def delivering(layer: LayerState) -> Iterator[None]:
    """Around a build: gives the weights that it makes their waiting values, or raises."""
    waiting = layer._layer_waiting
    if waiting is None:
        yield
        return
    before, served = _places(layer)
    vars(layer)["_layer_waiting"] = None
    yield
    state, strict = deliver(layer, waiting["state"]), waiting["strict"]
    present, inner = _places(layer)
    is_plain = all(_loads_plainly(one) for _, one in modules_in(layer))
    if is_plain and (problems := _mismatches(present, state)):
        raise _error(layer, problems)
    result = _load(layer, state, False, waiting["assign"], strict)
    missing = [key for key in result.missing_keys if key not in before]
    missing = [key for key in missing if not key.startswith(served + inner)]
    problems = _key_problems(missing, result.unexpected_keys)
    if problems and strict:
        raise _error(layer, problems)
    if problems and strict is None:
        warnings.warn(str(_error(layer, problems)), stacklevel=1)
