"""Asking torch where a native call would be sent, without making it.

Which arguments count, in which order, and which function an override is handed (`a + b` arrives
as `Tensor.add`) is decided by thousands of generated bindings. Rather than restate them, we make
the call on stand-in arguments under a mode of our own, which notes what it was given and stops it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from emberjit.ir import torch_private
from emberjit.recorder.tensors.watchers import unwatched


class Route(NamedTuple):
    """What overrides are given. An operator that `declines` turns a TypeError to NotImplemented."""

    function: Any
    types: tuple[type, ...]
    has_keywords: bool
    declines: bool


class _Stopped(TypeError):
    pass


class _Probe:
    def __init__(self) -> None:
        self.seen: list[tuple[Any, ...]] = []

    def __torch_function__(self, *given: Any) -> Any:
        self.seen.append(given)
        raise _Stopped


class _Declining(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *given: Any) -> Any:
        return NotImplemented


class _DecliningMode:
    def __torch_function__(self, *given: Any) -> Any:
        return NotImplemented


def tensor_like(real: torch.Tensor, cls: type[torch.Tensor]) -> torch.Tensor:
    """As much of a tensor as decides which signature it fits. Overrides must be disabled."""
    made = torch.zeros([min(size, 2) for size in real.shape], dtype=real.dtype, device="cpu")
    return made.as_subclass(cls).requires_grad_(real.requires_grad)


def _under(mode: object, level: int, call: Callable[[], Any]) -> Any:
    before = torch_private.override_level()
    torch_private.push_function_mode(mode)
    try:
        torch_private.set_override_level(level)
        return call()
    finally:
        torch_private.set_override_level(before)
        torch_private.pop_function_mode()


def route_of(
    native: Any, args: Sequence[Any], keywords: Mapping[str, Any] | None, level: int
) -> Route | None:
    """None if the call is not handed on as it is, which includes one that fits no signature."""
    probe, declines = _Probe(), True
    try:
        _under(probe, level, lambda: _call(native, args, keywords))
    except _Stopped:
        declines = False
    except Exception:
        return None
    if len(probe.seen) != 1:
        return None
    function, types, passed, *named = probe.seen[0]
    if list(map(id, passed)) != list(map(id, args)) or list(*named) != list(keywords or ()):
        return None
    return Route(function, types, bool(named), declines)


def _call(native: Any, args: Sequence[Any], keywords: Mapping[str, Any] | None) -> Any:
    return native(*args) if keywords is None else native(*args, **keywords)


def refusal(
    native: Any, args: Any, keywords: dict[str, Any], modes: list[Any], types: tuple[type, ...]
) -> TypeError:
    """The error for a call that every override has declined, under torch's own heading."""

    def declining(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(declining, value))
        if isinstance(value, torch.Tensor):
            return unwatched(tensor_like, value, _Declining)
        return unwatched(_declining_scalar) if type(value) in types else value

    args, keywords = declining(args), {name: declining(v) for name, v in keywords.items()}
    heading = footing = ""
    try:
        with warnings.catch_warnings(action="ignore"):
            _under(_DecliningMode(), torch_private.ALL_ENABLED, lambda: native(*args, **keywords))
    except TypeError as error:
        heading, footing = str(error).partition("\n")[0], str(error).rpartition("\n")[2]
    lines = [f"  - mode object {mode!r}\n" for mode in modes]
    lines += [f"  - tensor subclass {cls!r}\n" for cls in types]
    return TypeError(f"{heading}\n\n{''.join(lines)}\n{footing}")


def _declining_scalar() -> torch.Tensor:
    return tensor_like(torch.zeros((), dtype=torch.int64, device="cpu"), _Declining)
