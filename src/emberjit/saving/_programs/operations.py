"""The allow-list: every operation that a stored program can name."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from types import MethodWrapperType
from typing import Any

import numpy as np

from emberjit.ir import torch_private
from emberjit.ir.arrays import TORCH_DTYPES
from emberjit.ops.natives import native_of
from emberjit.saving._programs import allowed, checked, host, objects
from emberjit.saving._saveables import is_declared

ERRORS: dict[str, type[Exception]] = {
    error.__name__: error
    for error in (
        *(ValueError, TypeError, RuntimeError, IndexError, KeyError, AssertionError),
        *(NotImplementedError, ZeroDivisionError, OverflowError, FloatingPointError),
    )
}


def _libraries() -> Iterator[tuple[str, Any]]:
    """The callables that this version of each library has for the allowed names."""
    methods = torch_private.TENSOR_METHODS
    functions, nn, linalg, special, fft = torch_private.FUNCTION_NAMESPACES
    operators = " ".join(f"__{name}__" for name in allowed.OPERATORS.split())
    for title, owner, prefix, names in (
        ("torch", functions, "", allowed.TORCH + allowed.PRIVATE + " equal allclose"),
        ("Tensor", methods, "", allowed.TORCH + allowed.PRIVATE + allowed.QUERIES + operators),
        ("torch", functions, "", " ".join(f"_foreach_{n}" for n in allowed.FOREACH.split())),
        ("nn", nn, "", allowed.NN + allowed.PRIVATE_NN),
        ("linalg", linalg, "linalg_", allowed.LINALG),
        ("special", special, "special_", allowed.SPECIAL),
        ("fft", fft, "fft_", allowed.FFT),
        ("numpy", np, "", allowed.NUMPY),
        ("numpy.linalg", np.linalg, "", "norm"),
        ("ndarray", np.ndarray, "", allowed.NDARRAY + " item tolist"),
        ("math", math, "", allowed.MATH),
    ):
        for name in names.split():
            public = name if name.startswith("__") else name.lstrip("_")
            for suffix in ("", "_"):
                if callable(found := getattr(owner, prefix + name + suffix, None)):
                    yield f"{title}.{public}{suffix}", found
    for name in allowed.ATTRIBUTES.split():
        yield f"Tensor.{name}", vars(methods)[name].__get__
    for name in allowed.ARRAY_ATTRIBUTES.split():
        yield f"ndarray.{name}", vars(np.ndarray)[name].__get__
    for cls in TORCH_DTYPES:
        yield f"numpy.{np.dtype(cls).name}", cls


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    return dict(_libraries()) | host.OPERATIONS


def _identity(function: object) -> int:
    """An attribute's `__get__` is a new object each time; its descriptor is not."""
    if type(function) is MethodWrapperType and function.__name__ == "__get__":
        return id(function if callable(function.__self__) else function.__self__)
    return id(function)


@functools.cache
def _names() -> dict[int, str]:
    pairs = [
        *((function, name) for name, function in _functions().items()),
        *host.SPELLINGS.items(),
    ]
    return {_identity(function): name for function, name in reversed(pairs)}


def name_of(function: object) -> str | None:
    """What a program calls one of Python's, torch's or NumPy's functions, if it may."""
    if type(function) in (torch_private.OperatorPacket, torch_private.OperatorOverload):
        # Only pointwise operators take their arguments as torch's functions do.
        native = native_of(function)
        is_plain = native is not None and native.pointwise
        names = [f"{title}.{native.name}" for title in ("torch", "Tensor", "nn") if native]
        return next((name for name in names if is_plain and name in _functions()), None)
    declared = (name for name, one in objects.OPERATIONS.items() if one is function)
    return _names().get(_identity(function)) or next(declared, None)


def function_of(name: str) -> Callable[..., Any] | None:
    """What runs for a name, or None if it is not allowed."""
    if name in _functions():
        return _guarded(name)
    if is_declared(name, objects.OPERATIONS):
        return objects.CHECKED.get(name) or objects.OPERATIONS[name]
    return None


@functools.cache
def _guarded(name: str) -> Callable[..., Any]:
    function = checked.CHECKED.get(name) or _functions()[name]
    return checked.numeric(function) if name.startswith(("numpy.", "ndarray.")) else function
