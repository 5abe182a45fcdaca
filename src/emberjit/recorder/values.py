"""What the recorder's frames hold.

A recording does not touch the heap. Objects that were there keep the state they had on entry, and
a `Shadow` holds what the segment has read from and written to each. Objects that the segment makes
exist only as shadows, until they escape.
"""

from __future__ import annotations

import types
from typing import Any

from emberjit.bytecode.primitives import has_flag, lookup
from emberjit.interpreter import frames
from emberjit.interpreter.frames import Frame
from emberjit.ir.nodes import Constant, Node, Operand
from emberjit.ir.sizes import Expression

UNBUILT: Any = type("Unbuilt", (), {})()

# Immutable values that may change from call to call without a new recording.
SCALARS = frozenset({int, float, complex, str, bytes})
# Types with one object for each value. Torch adds its own to this set and the next.
SINGLETONS: set[type] = {bool, types.NoneType, types.EllipsisType, types.NotImplementedType}
# Immutable values that hold no other object, and are constants of a segment.
ATOMS: set[type] = {*SCALARS, *SINGLETONS}
# Other types of which a computed value may be an object that was there before: NumPy's bool.
INTERNED: set[type] = set()


class Value:
    """An object, and the node that yields it when the segment runs.

    A constant has no node, and neither has an object that the segment made, whose `real` is
    UNBUILT. `typed` and `fixed` say that guards ensure the class, and the value itself. A number
    is `loaded` while it is undecided whether it becomes a constant.
    """

    __slots__ = ("__weakref__", "cls", "fixed", "loaded", "node", "real", "shadow", "typed")

    def __init__(
        self,
        real: Any,
        node: Node | Expression | None = None,
        *,
        typed: bool = False,
        loaded: bool = False,
    ) -> None:
        self.real = real
        self.cls: type = type(real)
        self.node = node
        self.fixed = node is None
        self.typed = typed or node is None
        self.loaded = loaded
        self.shadow: Shadow | None = None

    @property
    def unbuilt(self) -> bool:
        return self.real is UNBUILT

    @property
    def late(self) -> bool:
        return self.node is not None and self.node.late

    @property
    def operand(self) -> Operand:
        """For a value that exists; `escapes` builds the others."""
        return as_operand(self.real) if self.fixed else self.node

    def __repr__(self) -> str:
        return f"<unbuilt {self.cls.__name__}>" if self.unbuilt else f"<a {self.cls.__name__}>"


_STRUCTURES = (tuple, list, slice, Expression)


def as_operand(constant: object) -> Operand:
    cls = type(constant)
    if cls is dict or constant is None:
        return constant
    return Constant(constant) if cls in _STRUCTURES or _notices_isinstance(cls) else constant


def _notices_isinstance(cls: type) -> bool:
    """Whether asking for an instance's `__class__` may run the program's code."""
    return not has_flag(cls, 1 << 8) and (
        type(lookup(cls, "__getattribute__")) is not types.WrapperDescriptorType
        or lookup(cls, "__class__") is not vars(object)["__class__"]
    )


class Shadow:
    """One object's state as the segment sees it. `source` is None if the segment made it.

    `fields` has slots and native attributes, `__dict__` among them; `content` the items of a
    container, a generator's frame, or a tensor's node.
    """

    __slots__ = ("address", "cls", "content", "fields", "keyed", "source", "written")

    def __init__(self, cls: type, source: Value | None) -> None:
        self.cls = cls
        self.source = source
        self.fields: dict[Any, Value] = {}
        self.content: Any = None
        self.written = False
        self.keyed = False
        self.address: Expression | None = None


def new_object(cls: type, content: Any = None, /, **fields: Value) -> Value:
    value = Value(UNBUILT)
    value.cls, value.fixed = cls, False
    value.shadow = shadow = Shadow(cls, None)
    shadow.content = content
    shadow.fields = fields
    return value


def parts_of(shadow: Shadow) -> list[Value]:
    """The values that an unbuilt object holds, with EMPTY among them."""
    parts, content = list(shadow.fields.values()), shadow.content
    if isinstance(content, Frame):
        return parts + parts_of_frame(content)
    return parts if content is None else parts + content.parts()


def parts_of_frame(frame: Frame[Value]) -> list[Value]:
    return [*frame.variables, *frame.stack, frame.handled, frame.default]


EMPTY: Value = frames.EMPTY
NONE, TRUE, FALSE = Value(None), Value(True), Value(False)


def boolean(flag: object) -> Value:
    return TRUE if flag else FALSE
