"""Descriptors' own methods, when the program calls them by name."""

from __future__ import annotations

import functools
import sys
import types

from emberjit.bytecode.primitives import is_subtype
from emberjit.interpreter.twins import protocols
from emberjit.recorder import fields
from emberjit.recorder.attributes import bind, finish
from emberjit.recorder.calls import inline
from emberjit.recorder.reasons import Unmodelled
from emberjit.recorder.table import models
from emberjit.recorder.tracer import Tracer
from emberjit.recorder.values import EMPTY, NONE, Value


def _accessor(tracer: Tracer, attribute: Value, name: str) -> Value:
    function = fields.get(tracer, attribute, name, property)
    if tracer.is_object(function, None):
        raise Unmodelled
    return function


@models(property.__get__)
def get_property(tracer: Tracer, attribute: Value, instance: Value, owner: Value = NONE) -> Value:
    if tracer.is_object(instance, None):
        raise Unmodelled
    return tracer.call(_accessor(tracer, attribute, "fget"), [instance], {})


@models(property.__set__)
def set_property(tracer: Tracer, attribute: Value, instance: Value, value: Value) -> Value:
    return tracer.apply(protocols.discard, [_accessor(tracer, attribute, "fset"), instance, value])


@models(property.__delete__)
def delete_property(tracer: Tracer, attribute: Value, instance: Value) -> Value:
    return tracer.apply(protocols.discard, [_accessor(tracer, attribute, "fdel"), instance])


@models(types.MemberDescriptorType.__get__)
def get_member(tracer: Tracer, member: Value, instance: Value, owner: Value = NONE) -> Value:
    if tracer.is_object(instance, None):
        raise Unmodelled
    found = bind(tracer, member, instance, tracer.type_of(instance))
    if found is EMPTY:
        raise Unmodelled
    return finish(tracer, found)


@models(types.MemberDescriptorType.__set__)
def set_member(tracer: Tracer, member: Value, instance: Value, value: Value) -> Value:
    if not is_subtype(tracer.type_of(instance), tracer.fix(member).__objclass__):
        raise Unmodelled
    fields.write(tracer, instance, member.real, value)
    return NONE


if sys.version_info < (3, 12):

    @models(functools.cached_property.__get__)
    def get_cached(tracer: Tracer, attribute: Value, instance: Value, owner: Value = NONE) -> Value:
        """It takes a lock, which an object that no other thread can see does not need."""
        original, args = Value(functools.cached_property.__get__), [attribute, instance, owner]
        if instance.unbuilt:
            return tracer.apply(protocols.cache_unshared, [original, *args])
        return inline(tracer, original, args, {})
