"""The lists, tuples and dicts that a layer holds.

Each is a real container, and also a module whose parameters and children are views of its items, so
that `blocks.0.kernel` is a path that all of torch can follow. It pickles as the plain container.
A layer lists one among its modules only while it holds some state.
"""

from __future__ import annotations

import enum
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import nn

from emberjit.layers.nests import leaves
from emberjit.layers.weights import Lent
from emberjit.recorder.keys import HASHED_BY_IDENTITY
from emberjit.recorder.tensors.overrides import LISTS

HIDDEN_FRAMES = True
Owners: TypeAlias = tuple["weakref.ref[Any]", ...]
STATE = (nn.Parameter, nn.Module)
_MODULE_STATE = frozenset(vars(nn.Module())) - {"_parameters", "_modules"}


def state_in(value: Any) -> list[Any]:
    """The weights and modules in a value, through any containers."""
    found = leaves(value)
    for leaf in found:
        if isinstance(leaf, (set, frozenset)) and any(isinstance(one, STATE) for one in leaf):
            raise TypeError("a layer cannot track a set, which has no order: use a list or a dict")
    return [leaf for leaf in found if isinstance(leaf, STATE)]


def _name_for(key: Any) -> str:
    """A key as one step of a path. It is in `state_dict` keys, so it can never change."""
    if isinstance(key, enum.Enum):
        key = key.name
    if isinstance(key, tuple):
        return ",".join(map(_name_for, key)) or "%"
    if key is not None and not isinstance(key, (str, int, float)):
        raise TypeError(
            "the key of a weight or a sublayer must be a string, a number, an enum or a tuple of "
            f"them, which every process spells alike, not {key!r}"
        )
    return str(key).replace("%", "%25").replace(".", "%2E") or "%"


def _names_for(keys: Iterable[Any]) -> dict[str, Any]:
    names: dict[str, Any] = {}
    for key in keys:
        if names.setdefault(name := _name_for(key), key) != key:
            raise ValueError(f"the keys {names[name]!r} and {key!r} would have the same path")
    return names


class _Slots(dict[str, Any]):
    """A container's `_parameters` or `_modules`, which torch writes to directly."""

    def __init__(self, container: Container, keys: dict[str, Any]) -> None:
        self._container, self._keys = container, keys
        for name, key in keys.items():
            dict.__setitem__(self, name, container._base.__getitem__(container, key))

    def __setitem__(self, name: str, value: Any) -> None:
        dict.__setitem__(self, name, value)
        lent = value.as_subclass(Lent) if type(value) is torch.Tensor else value
        self._container._base.__setitem__(self._container, self._keys[name], lent)


class Container(nn.Module):
    _base: Any
    # The keys of the items that are state, by their names in paths.
    _weight_keys: dict[str, Any] = {}
    _module_keys: dict[str, Any] = {}
    # The layers that hold it, at any depth.
    _owners: Owners = ()

    def __init__(self, *args: Any, **keywords: Any) -> None:
        """Most hold plain data for life, so the state of a module is made on demand."""
        self._base.__init__(self, *args, **keywords)

    @property
    def _parameters(self) -> Any:  # type: ignore[override]
        return _Slots(self, self._weight_keys)

    @property
    def _modules(self) -> Any:  # type: ignore[override]
        return _Slots(self, self._module_keys)

    def __getattr__(self, name: str) -> Any:
        if name in _MODULE_STATE:
            for known, value in vars(nn.Module()).items():
                if known in _MODULE_STATE:
                    vars(self).setdefault(known, value)
            return vars(self)[name]
        for keys in (self._weight_keys, self._module_keys):
            if name in keys:
                return self._base.__getitem__(self, keys[name])
        raise AttributeError(f"{self._base.__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        for keys in (self._weight_keys, self._module_keys):
            if name in keys and (name not in _MODULE_STATE or isinstance(value, STATE)):
                self.__setitem__(keys[name], value)
                return
        object.__setattr__(self, name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self.__setitem__(self._module_keys[name], module)

    def __hash__(self) -> int:
        return object.__hash__(self)

    def __repr__(self) -> str:
        return super().__repr__() if self._module_keys else repr(self._plain())

    def _get_name(self) -> str:
        return str(self._base.__name__)

    def __dir__(self) -> list[str]:
        return list(object.__dir__(self))

    def _plain(self) -> Any:
        return self._base(self)

    def _pairs(self) -> Iterable[tuple[Any, Any]]:
        return enumerate(self._base.__iter__(self))

    def _holds_state(self) -> bool:
        return bool(self._weight_keys or self._module_keys)

    def _index(self, *, deep: bool) -> None:
        """A tensor that `functional_call` has lent keeps the place of its weight."""
        weights, modules = [], []
        for key, item in self._pairs():
            if isinstance(item, Container):
                if deep:
                    item._index(deep=True)
                if item._holds_state():
                    modules.append(key)
            elif isinstance(item, nn.Module):
                modules.append(key)
            elif isinstance(item, nn.Parameter) or (
                isinstance(item, Lent) and key in self._weight_keys.values()
            ):
                weights.append(key)
        if weights or modules or self._holds_state():
            vars(self).update(_weight_keys=_names_for(weights), _module_keys=_names_for(modules))

    def _changed(self, arrivals: list[Any]) -> None:
        held = self._holds_state()
        if arrivals or held:
            self._index(deep=False)
            for reference in self._owners:
                if (owner := reference()) is not None:
                    owner._layer_changed(arrivals, deep=held != self._holds_state())


HASHED_BY_IDENTITY.add(Container.__hash__)


def _rearranging(cls: type[Container], *names: str) -> None:
    """Give a class the methods of its base that change it, but bring nothing new."""

    def tracking(method: Callable[..., Any]) -> Callable[..., Any]:
        def rearrange(self: Container, /, *args: Any, **keywords: Any) -> Any:
            result = method(self, *args, **keywords)
            self._changed([])
            return result

        return rearrange

    for name in names:
        setattr(cls, name, tracking(getattr(cls._base, name)))


class TrackedTuple(Container, tuple):  # type: ignore[type-arg]
    _base = tuple
    # The named tuple that it was made from, if any.
    _named: Any = None

    def __init__(self, *args: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if self._named is not None and name in self._named._fields:
            return self[self._named._fields.index(name)]
        return super().__getattr__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (tuple, (tuple(self),)) if self._named is None else (self._named, tuple(self))

    def __setitem__(self, index: int, value: Any) -> None:
        raise TypeError("'tuple' object does not support item assignment")


class TrackedList(Container, list):  # type: ignore[misc, type-arg]
    _base = list

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (), None, iter(self)

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, slice):
            value = [tracked(item, self._owners) for item in value]
        else:
            value = tracked(value, self._owners)
        arrivals = state_in(value)
        list.__setitem__(self, index, value)
        self._changed(arrivals)

    def insert(self, index: Any, value: Any) -> None:
        arrivals = state_in(value)
        list.insert(self, index, tracked(value, self._owners))
        self._changed(arrivals)

    def extend(self, values: Iterable[Any]) -> None:
        items = [tracked(item, self._owners) for item in values]
        arrivals = state_in(items)
        list.extend(self, items)
        self._changed(arrivals)

    def append(self, value: Any) -> None:
        self.extend((value,))

    def __iadd__(self, values: Iterable[Any]) -> TrackedList:  # type: ignore[misc]
        self.extend(values)
        return self

    def __reversed__(self) -> Any:
        """The recorder follows the iterator of an exact list."""
        return reversed(list(self))

    def remove(self, value: Any) -> None:
        """A weight is found by identity, since `==` compares its elements."""
        found = [i for i, item in enumerate(self) if item is value] if state_in(value) else []
        del self[found[0] if found else self.index(value)]


LISTS.add(TrackedList)
_rearranging(TrackedList, "__delitem__", "__imul__", "pop", "clear", "sort", "reverse")


class _Mapping(Container):
    def __reduce_ex__(self, protocol: Any) -> Any:
        arguments = (self.default_factory,) if self._base is defaultdict else ()
        return self._base, arguments, None, None, iter(self._pairs())

    def _plain(self) -> Any:
        base, arguments, *_, pairs = self.__reduce_ex__(None)
        return base(*arguments, pairs)

    def copy(self) -> Any:
        return self._plain()

    __copy__ = copy

    def _pairs(self) -> Iterable[tuple[Any, Any]]:
        pairs: Iterable[tuple[Any, Any]] = self._base.items(self)
        return pairs

    def __setitem__(self, key: Any, value: Any) -> None:
        arrivals = state_in(value)
        if arrivals:
            _names_for([*self._weight_keys.values(), *self._module_keys.values(), key])
        self._base.__setitem__(self, key, tracked(value, self._owners))
        self._changed(arrivals)

    def update(self, /, *args: Any, **keywords: Any) -> None:
        for key, value in dict(*args, **keywords).items():
            self[key] = value

    def __ior__(self, other: Any) -> _Mapping:
        self.update(other)
        return self

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if not self._base.__contains__(self, key):
            self[key] = default
        return self._base.__getitem__(self, key)


class TrackedDict(_Mapping, dict):  # type: ignore[misc, type-arg]
    _base = dict


class TrackedOrderedDict(_Mapping, OrderedDict):  # type: ignore[misc, type-arg]
    _base = OrderedDict


class TrackedDefaultDict(_Mapping, defaultdict):  # type: ignore[misc, type-arg]
    _base = defaultdict

    def __missing__(self, key: Any) -> Any:
        defaultdict.__missing__(self, key)
        return self[key]


for _cls in (TrackedDict, TrackedOrderedDict, TrackedDefaultDict):
    _rearranging(_cls, "__delitem__", "pop", "popitem", "clear")
_rearranging(TrackedOrderedDict, "move_to_end")


def tracked(value: Any, owners: Owners) -> Any:
    """A container's tracked copy, or the value itself if it is none, or tracked already."""
    if not isinstance(value, (list, tuple, dict)):
        return value
    if isinstance(value, Container):
        vars(value)["_owners"] = value._owners + tuple(
            owner for owner in owners if not any(owner is known for known in value._owners)
        )
        for _, item in value._pairs():
            tracked(item, owners)
        return value
    made = _copy(value, owners)
    if made is not value:
        vars(made)["_owners"] = owners
        made._index(deep=False)
    return made


def _copy(value: Any, owners: Owners) -> Any:
    cls = type(value)
    if cls not in (list, tuple, dict, OrderedDict, defaultdict):
        if isinstance(value, nn.Module) or not state_in(value):
            return value
        if not hasattr(cls, "_fields") or any(isinstance(one, nn.Parameter) for one in value):
            raise TypeError(
                f"a layer cannot track what is in this {cls.__name__}: use a list or a dict"
            )
        named = TrackedTuple([tracked(item, owners) for item in value])
        vars(named)["_named"] = cls
        return named
    if isinstance(value, dict):
        made: Any = TrackedDict() if cls is dict else TrackedOrderedDict()
        if cls is defaultdict:
            made = TrackedDefaultDict(value.default_factory)  # type: ignore[attr-defined]
        for key, item in value.items():
            cls.__setitem__(made, key, tracked(item, owners))
        return made
    items = [tracked(item, owners) for item in value]
    # `functional_call` replaces a weight where it lies, which no tuple allows.
    if cls is list or any(isinstance(item, nn.Parameter) for item in items):
        return TrackedList(items)
    return TrackedTuple(items) if any(isinstance(item, nn.Module) for item in items) else value
