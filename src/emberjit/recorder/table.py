"""The tables that say what native callables do. Whatever is in none of them is a cut."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import Value

# A model takes the tracer and the call's arguments. It gives a result, or what `Tracer.call` gave
# it, or None to leave the call to a twin; or it raises Unmodelled, to have it made natively.
Model: TypeAlias = Callable[..., Value | None]
General: TypeAlias = Callable[[Tracer, object, Sequence[Value], Mapping[str, Value]], Value | None]
M = TypeVar("M", bound=Model)
F = TypeVar("F", bound=Callable[..., object])


class Entry(NamedTuple):
    model: Model
    fewest: int
    most: float
    keywords: frozenset[str] | None

    def accepts(self, args: Sequence[Value], keywords: Mapping[str, Value]) -> bool:
        return self.fewest <= len(args) <= self.most and (
            not keywords or self.keywords is None or self.keywords.issuperset(keywords)
        )


MODELS: dict[object, Entry] = {}
# Functions of their arguments alone, when those are plain data.
PURE: set[object] = set()
# Families of natives that are told by a test rather than listed: (test, model).
FAMILIES: list[tuple[Callable[[object], bool], General]] = []

# Python code that is called natively, at a cut, since it is all input and output or loops on data.
# Each entry is a module with its submodules, or one function of a module.
OPAQUE = {
    *("dataclasses:_process_class", "collections:namedtuple", "emberjit:__getattr__"),
    *("asyncio", "concurrent", "multiprocessing", "queue", "subprocess", "threading", "socket"),
    *("importlib", "_frozen_importlib", "_frozen_importlib_external", "linecache", "traceback"),
    *("json", "pickle", "pathlib", "shutil", "tempfile", "pprint", "random", "re", "pdb", "bdb"),
    *("logging:Logger._log", "logging:getLogger", "copy:deepcopy", "tqdm"),
    # What these hold depends on when objects die, which only a cut settles.
    *("weakref", "_weakrefset"),
    *("warnings", "_py_warnings", "numpy", "triton", "unittest.mock"),
}
# Functions of those modules that are inlined all the same.
TRANSPARENT: set[str] = set()
# Code that uses one of these names looks at what only CPython's own frames have. It is opaque too.
INTERNALS = frozenset(
    {
        *("gi_frame", "gi_running", "gi_suspended", "gi_yieldfrom", "ag_frame", "ag_running"),
        *("ag_await", "cr_frame", "cr_running", "cr_suspended", "cr_await", "cr_origin"),
        *("tb_frame", "tb_lasti", "f_back", "f_lasti", "f_locals", "settrace", "setprofile"),
        *("getrefcount", "get_referrers"),
    }
)
# So is code that may start a debugger, which steps through real frames only.
DEBUGGERS = frozenset({"breakpoint", "set_trace"})
# Once torch is loaded, what notes its modes and gives the function that puts them back.
MODE_SAVERS: list[Callable[[], Callable[[], None]]] = []
# Wrappers that do nothing for us, by module and name, each with the free variable that it calls.
UNWRAPPED: dict[tuple[object, str], str] = {}


def models(*natives: object) -> Callable[[M], M]:
    """Declare a model. A call that does not fit its signature goes on to the twin, or is cut."""

    def register(model: M) -> M:
        code = model.__code__
        count = code.co_argcount
        entry = Entry(
            model,
            fewest=count - 1 - len(model.__defaults__ or ()),
            most=float("inf") if code.co_flags & inspect.CO_VARARGS else count - 1,
            keywords=None
            if code.co_flags & inspect.CO_VARKEYWORDS
            else frozenset(code.co_varnames[count : count + code.co_kwonlyargcount]),
        )
        MODELS.update(dict.fromkeys(natives, entry))
        return model

    return register


def opaque(function: F) -> F:
    """Declare one of our own functions, which programs call but which is never inlined."""
    OPAQUE.add(f"{function.__module__}:{function.__qualname__}")
    return function


def is_opaque(module: object, qualname: str) -> bool:
    if type(module) is not str or f"{module}:{qualname}" in TRANSPARENT:
        return False
    return f"{module}:{qualname}" in OPAQUE or not OPAQUE.isdisjoint(_packages_of(module))


@functools.lru_cache(maxsize=4096)
def _packages_of(module: str) -> tuple[str, ...]:
    return tuple(itertools.accumulate(module.split("."), "{}.{}".format))
