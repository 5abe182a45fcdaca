"""`functools.lru_cache`: a hit is read by the guards and counted by an effect. A miss is a cut.

The cache has no way to look at an entry without counting it and moving it to the front, so its
memory is read. Where things lie is found by experiment, and without that every call is a cut.
"""

from __future__ import annotations

import ctypes
import functools
import gc
from collections.abc import Callable
from typing import Any, NamedTuple

from emberjit.ir.nodes import Operand, nodes_in
from emberjit.recorder.keys import key_of
from emberjit.recorder.mappings import new_dict
from emberjit.recorder.plain_data import TUPLES, data_of
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.sequences import all_items, new_tuple
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import ATOMS, Value

UNCACHED = object()
_WORD = ctypes.sizeof(ctypes.c_void_p)
_WRAPPER: Any = type(functools.cache(len))


class _Layout(NamedTuple):
    """Offsets in a wrapper, and in the `link` that holds a result in a cache with a bound."""

    entries: int
    typed: int
    link: type
    result: int
    keyword_mark: object


def _offset_of(part: object, owner: object) -> int:
    offsets = range(0, type(owner).__basicsize__, _WORD)
    words = [ctypes.c_size_t.from_address(id(owner) + at).value for at in offsets]
    return offsets[words.index(id(part))]


def _find_layout() -> _Layout | None:
    result = object()
    plain, typed = (functools.lru_cache(2, flag)(lambda key: result) for flag in (False, True))
    plain(key=None)
    try:
        dicts = [part for part in gc.get_referents(plain) if type(part) is dict]
        (entries,) = [part for part in dicts if any(type(key) is tuple for key in part)]
        (((keyword_mark, _, _), link),) = entries.items()
        at = _offset_of(entries, plain)
        layout = _Layout(at, at - _WORD, type(link), _offset_of(result, link), keyword_mark)
    except ValueError:
        return None
    flags = [ctypes.c_int.from_address(id(each) + layout.typed).value for each in (plain, typed)]
    return layout if flags == [0, 1] else None


_LAYOUT = _find_layout()


def cached(wrapper: object, names: tuple[str, ...], *values: Any) -> Any:
    """What a call would find, or UNCACHED. The last values are those of the keywords `names`."""
    layout, address = _LAYOUT, id(wrapper)
    assert layout is not None
    key: Any = values
    if names:
        count = len(values) - len(names)
        pairs = (part for pair in zip(names, values[count:]) for part in pair)
        key = (*values[:count], layout.keyword_mark, *pairs)
    if ctypes.c_int.from_address(address + layout.typed).value:
        key += tuple(map(type, values))
    elif len(key) == 1 and type(key[0]) in (int, str):
        key = key[0]
    entries: Any = ctypes.py_object.from_address(address + layout.entries).value
    found = entries.get(key, UNCACHED)
    if type(found) is layout.link:
        return ctypes.py_object.from_address(id(found) + layout.result).value
    return found


def count_hit(wrapper: Callable[..., Any], args: Any, keywords: Any) -> None:
    wrapper(*args, **keywords)


def _key_part(tracer: Tracer, value: Value) -> tuple[Operand, Any]:
    """An argument as an operand and as it really is, if guards can hash it."""
    if value.cls is tuple:
        pairs = [_key_part(tracer, item) for item in all_items(tracer, value)]
        return tuple(operand for operand, _ in pairs), tuple(real for _, real in pairs)
    # A NaN is found only by its identity.
    if value.late or (value.cls in ATOMS and value.real != value.real):
        raise Unmodelled
    if value.cls in ATOMS or value.cls in TUPLES or value.cls is frozenset:
        return data_of(tracer, value)
    if value.unbuilt:
        raise Unmodelled
    key_of(tracer, value)
    return value.operand, value.real


@models(_WRAPPER.__call__)
def call_cached(tracer: Tracer, wrapper: Value, /, *args: Value, **keywords: Value) -> Value:
    if _LAYOUT is None:
        raise Unmodelled
    parts = [_key_part(tracer, value) for value in (*args, *keywords.values())]
    operands, names = [operand for operand, _ in parts], tuple(keywords)
    if any(node.late for node in nodes_in(operands)):
        raise Unmodelled
    real = cached(wrapper.real, names, *(real for _, real in parts))
    result = tracer.load(real, cached, wrapper.operand, names, *operands)
    # A miss is guarded too, so that the hits that follow it get a segment with no cut.
    if tracer.is_object(result, UNCACHED):
        raise Unmodelled
    tracer.effects.append((count_hit, (wrapper, new_tuple(args), new_dict(keywords))))
    return result
