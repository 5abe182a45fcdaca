"""`jit`, `seal`, `disable` and `reset`."""

from __future__ import annotations

import functools
import inspect
import os
import platform
import reprlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, overload

import torch

import emberjit.recorder.arrays
import emberjit.recorder.tensors  # noqa: F401  (importing fills the recorder's tables)
from emberjit import bytecode
from emberjit.ir.devices import KERNEL_TESTS
from emberjit.ir.nodes import Node, Step
from emberjit.ir.tensors import Call
from emberjit.recorder.table import opaque
from emberjit.runtime.dispatch import DISABLED, Dispatcher
from emberjit.runtime.entries import JittedObject, compiled_of, coroutine_entry, function_entry
from emberjit.runtime.modules import jit_module
from emberjit.runtime.recordings import reset_all
from emberjit.runtime.sketches import sketch_call
from emberjit.runtime.watchers import is_watched

F = TypeVar("F", bound=Callable[..., Any])
_NOTHING: Any = object()
_DISPATCHER = "_emberjit_dispatcher"


@overload
def jit(target: F, *, strict: bool = False, verify: bool = False) -> F: ...
@overload
def jit(*, strict: bool = False, verify: bool = False) -> Callable[[F], F]: ...
@opaque
def jit(target: Any = _NOTHING, *, strict: bool = False, verify: bool = False) -> Any:
    """Return a callable that behaves like `target`, and is faster from its second or third call.

    A module gives a module of the same class that shares all state with it. What cannot be
    compiled runs as plain Python, or with `strict=True` raises a `RuntimeError` that says why.
    With `verify=True`, all compiled code is checked against eager each time that it runs.

    >>> import emberjit, torch
    >>> @emberjit.jit
    ... def swish(x):
    ...     return x * x.sigmoid()
    >>> swish(torch.zeros(2))
    tensor([0., 0.])
    """
    for option, value in (("strict", strict), ("verify", verify)):
        if type(value) is not bool:
            raise TypeError(f"jit's {option} must be True or False, not {value!r}")
    if target is _NOTHING:
        return functools.partial(jit, strict=strict, verify=verify)
    if isinstance(target, type) and issubclass(target, torch.nn.Module):
        raise TypeError(f"jit takes a module, not its class: use jit({target.__name__}(...))")
    if isinstance(target, staticmethod | classmethod):
        return type(target)(jit(target.__func__, strict=strict, verify=verify))
    if not callable(target):
        raise TypeError(f"jit needs something that can be called, not {reprlib.repr(target)}")
    name = getattr(target, "__qualname__", None) or type(target).__qualname__
    dispatcher = new_dispatcher(name, strict=strict, verify=verify)
    is_bypassed = bypass()
    if isinstance(target, torch.nn.Module) and not isinstance(target, torch.jit.ScriptModule):
        if is_bypassed is _always:
            return target
        return jit_module(target, dispatcher, is_bypassed, _jit_again)
    entry = function_entry(target, dispatcher, is_bypassed)
    if inspect.iscoroutinefunction(target):
        entry = coroutine_entry(entry)
    elif inspect.ismethod(target) or not hasattr(type(target), "__get__"):
        entry = JittedObject(entry, _jit_again, dispatcher.options)
    jitted = functools.update_wrapper(entry, target, updated=())
    if not hasattr(target, "__name__"):
        jitted.__name__, jitted.__qualname__ = type(target).__name__, name
    if inspect.isfunction(target):
        vars(jitted).update(vars(target), __wrapped__=target)
    setattr(jitted, _DISPATCHER, dispatcher)
    return jitted


def _jit_again(target: Any, strict: bool, verify: bool = False) -> Any:
    """Users' pickles name this function, so it keeps its module, name and parameters."""
    return jit(target, strict=strict, verify=verify)


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Sequence[object], **settings: Any
) -> Callable[..., Any]:
    """torch.compile's back end "emberjit". It takes `jit`'s `options`, and ignores a `mode`."""
    _ = graph.code  # until then, a lazy graph's `forward` is a stand-in that writes the real one
    jitted: Callable[..., Any] = jit(graph.forward, **settings.get("options") or {})
    return jitted


def new_dispatcher(
    name: str, *, strict: bool = False, verify: bool = False, cls: type[Dispatcher] = Dispatcher
) -> Dispatcher:
    dispatcher = cls(name, _plan, strict=strict)
    dispatcher.sketcher = sketch_call
    dispatcher.options = strict, verify
    dispatcher.verifies = verify or _is_set("EMBERJIT_VERIFY")
    return dispatcher


def bypass() -> Callable[[], bool]:
    """What says whether a call must be plain Python."""
    return is_watched if _is_usable() else _always


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no")


def _is_usable() -> bool:
    if _is_set("EMBERJIT_DISABLE"):
        return False
    if not bytecode.is_supported():
        _warn_unsupported()
    return bytecode.is_supported()


@functools.cache
def _warn_unsupported() -> None:
    python = f"{platform.python_implementation()} {platform.python_version()}"
    warnings.warn(
        f"emberjit does not know this build of {python}: nothing is compiled", stacklevel=5
    )


def _always() -> bool:
    return True


def _plan(
    graph: list[Step | Call], outputs: set[Node]
) -> tuple[Sequence[Step | Call], Sequence[Any]]:
    from emberjit.compiler import plan  # not paid for by `import emberjit`

    kernels: list[Any] = []
    results = (
        one for call in graph if isinstance(call, Call) for one in (*call.results, *call.writes)
    )
    if gpus := {one.device for one in results if one and one.plain and one.device.type == "cuda"}:
        from emberjit.runtime.cuda import with_runs

        graph, kernels = with_runs(graph, outputs, gpus, captures=_is_set("EMBERJIT_CUDA_GRAPHS"))
    planned = plan(graph, outputs, _backend())
    return planned.steps, kernels + planned.kernels


def _has_cuda_kernels(device: torch.device) -> bool:
    from emberjit.backends.cuda.availability import has_kernels

    return has_kernels(device)


KERNEL_TESTS["cuda"] = _has_cuda_kernels


@functools.cache
def _backend() -> Any:
    from emberjit.backends.cpu import Backend

    return Backend()


@opaque
def dispatcher_of(jitted: object) -> Dispatcher:
    if isinstance(jitted, Dispatcher):
        return jitted
    owner = getattr(jitted, "__self__", None)
    for module in (jitted, owner):
        if (found := compiled_of(module)) and not hasattr(jitted, _DISPATCHER):
            return found.dispatcher
    dispatcher = getattr(jitted, _DISPATCHER, None)
    if isinstance(dispatcher, Dispatcher):
        return dispatcher
    if isinstance(jitted, torch.nn.Module) and not _is_usable():
        return Dispatcher(type(jitted).__qualname__, None, strict=False)
    name = getattr(jitted, "__qualname__", None) or f"this {type(jitted).__name__}"
    raise TypeError(f"{name} is not jitted: pass what emberjit.jit returned")


@opaque
def seal(jitted: F) -> F:
    """Compile what has been recorded, and from then on record and compile nothing more.

    No later call stalls. One that fits no recording runs as plain Python, and is counted in
    `stats(jitted).misses`. `reset` undoes this. The result is `jitted` itself.

    >>> import emberjit, torch
    >>> double = emberjit.jit(lambda x: x * 2)
    >>> _ = double(torch.ones(4))
    >>> emberjit.seal(double)(torch.ones(2))
    tensor([2., 2.])
    >>> emberjit.stats(double).misses
    1
    """
    dispatcher_of(jitted).seal()
    return jitted


class _Disabled(Protocol):
    def __enter__(self) -> None: ...
    def __exit__(self, *details: object) -> None: ...
    def __call__(self, function: F) -> F: ...


@overload
def disable() -> _Disabled: ...
@overload
def disable(function: F) -> F: ...
@opaque
def disable(function: Any = _NOTHING) -> Any:
    """Run a function, or a `with` block, as plain Python, along with all that it calls.

    >>> import emberjit, torch
    >>> double = emberjit.jit(lambda x: x * 2)
    >>> with emberjit.disable():
    ...     double(torch.ones(1))
    tensor([2.])
    >>> emberjit.stats(double).recordings
    0
    """
    if function is _NOTHING:
        return _Disabling()
    if not callable(function):
        raise TypeError(f"disable needs something that can be called, not {reprlib.repr(function)}")

    @functools.wraps(function, updated=())
    @opaque
    def disabled(*args: Any, **keywords: Any) -> Any:
        with _Disabling():
            return function(*args, **keywords)

    return disabled


class _Disabling:
    def __init__(self) -> None:
        self._tokens: list[Any] = []

    @opaque
    def __enter__(self) -> None:
        self._tokens.append(DISABLED.set(True))

    @opaque
    def __exit__(self, *details: object) -> None:
        DISABLED.reset(self._tokens.pop())

    def __call__(self, function: F) -> F:
        return disable(function)


@opaque
def reset() -> None:
    """Forget every recording and every count. Jitted functions record anew when next called.

    >>> import emberjit
    >>> double = emberjit.jit(lambda x: x * 2)
    >>> double(4)
    8
    >>> emberjit.reset()
    >>> emberjit.stats(double).segments
    0
    """
    reset_all()
