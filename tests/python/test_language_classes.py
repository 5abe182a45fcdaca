"""Classes, special methods and `match`."""

import collections
import dataclasses
import enum
import operator

from programs import Programs, attempt


class Base:
    kind = "base"

    def __init__(self, value):
        self.value = value

    def describe(self):
        return [self.kind]

    @classmethod
    def make(cls):
        return cls(0)

    @property
    def double(self):
        return 2 * self.value

    def __getattr__(self, name):
        if name.startswith("auto_"):
            return name[5:]
        raise AttributeError(name)

    def __add__(self, other):
        return "add" if type(other) is Base else NotImplemented

    def __radd__(self, other):
        return "radd"


class Derived(Base):
    kind = "derived"

    def describe(self):
        return [*super().describe(), super(Derived, self).kind, super().double]

    def shadowed(self, super=lambda *args: Base(args)):
        return super().value

    @classmethod
    def make(cls):
        return super().make()

    def __radd__(self, other):
        return "derived radd"


class Slotted:
    __slots__ = ("x",)


class Wrong:
    def result(self, *args):
        return [1]

    __bool__ = __iter__ = __str__ = __repr__ = __int__ = __float__ = __format__ = result
    __index__ = __hash__ = __len__ = __contains__ = result


@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    y: int = 0


class Color(enum.Enum):
    RED = 1
    BLUE = 2


Pair = collections.namedtuple("Pair", "left right")


def classify(subject):
    match subject:
        case 0 | None:
            return "nothing"
        case Color.RED:
            return "red"
        case Point(x, y=0) if x > 0:
            return "on the axis", x
        case Pair(left, right=str(text)):
            return left, text
        case [first, *rest]:
            return first, rest
        case {"key": value, **others}:
            return value, others
        case int() | str() as atom:
            return atom
    return "unmatched"


class Classes(Programs):
    def test_attributes():
        one = Derived(3)
        one.kind, one.extra = "own", 1
        del one.extra
        return one.describe(), one.auto_x, attempt(getattr, one, "extra"), vars(one)

    def test_super():
        return type(Derived.make()), Derived(1).shadowed(), attempt(lambda: super())

    def test_slots():
        one = Slotted()
        empty = attempt(getattr, one, "x")
        one.x = 1
        return empty, one.x, attempt(setattr, one, "y", 2)

    def test_reflected_operators():
        base, derived = Base(1), Derived(2)
        return base + base, base + derived, 1 + base, attempt(operator.add, base, 1)

    def test_wrong_results_of_special_methods():
        natives = (bool, iter, str, repr, int, float, format, operator.index, hash, len)
        return [attempt(native, Wrong()) for native in natives], 1 in Wrong()

    def test_library_classes():
        point = dataclasses.replace(Point(1), y=2)
        frozen = attempt(setattr, point, "x", 0)
        return point, point == Point(1, 2), frozen, Color(2).name, Pair(1, 2)._replace(left=0)


class Match(Programs):
    def test_patterns():
        subjects = [None, Color.RED, Color.BLUE, Point(1), Point(-1), Pair(1, "a"), Pair(1, 2)]
        return [classify(subject) for subject in [*subjects, [], {"key": 1, 2: 3}, {}, "text"]]

    def test_wrong_patterns():
        def against(cls):
            match Point(1):
                case cls(_, _, _):
                    pass

        return attempt(against, Point), attempt(against, 1)
