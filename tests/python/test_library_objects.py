"""The standard library's containers and descriptors, which need no cut."""

import collections
import copy
import functools
import operator
import types
import typing
import weakref
from collections.abc import Callable

from programs import Programs, attempt, jit, since

T = typing.TypeVar("T")
NAMES, NUMBERS = {"a", "b", "c"}, set(range(0, 160, 8))
RECENT = collections.OrderedDict(a=1, b=2)
WAITING = collections.deque([1, 2, 3])
SCRATCH = {}


class Base:
    __slots__ = ("slot", "__dict__")

    @property
    def value(self):
        return self.slot

    @value.setter
    def value(self, value):
        self.slot = value

    @value.deleter
    def value(self):
        del self.slot

    @functools.cached_property
    def cached(self):
        self.slot += 1
        return self.slot


class Derived(Base):
    pass


class Plain:
    pass


class Attributes(dict):
    def __init__(self, **named):
        super().__init__(**named)
        self.__dict__ = self


class Doubling(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value * 2)


class Lists(collections.defaultdict):
    def __init__(self, *args):
        super().__init__(*args)
        self.given = len(args)


class Name(str):
    pass


class Count(int):
    pass


FIRST, SECOND = Plain(), Plain()


@functools.singledispatch
def kind_of(value):
    return "anything"


@kind_of.register
def _(value: int):
    return "an int"


class WithoutCuts(Programs, uncut=True):
    def test_descriptors_called_by_name():
        made = Derived()
        Base.value.__set__(made, 1)
        Base.slot.__set__(made, Base.value.__get__(made) + 1)
        found = Base.slot.__get__(made, Derived)
        Base.value.__delete__(made)
        return found, hasattr(made, "slot")

    def test_cached_property_of_a_new_object():
        made = Base()
        made.slot = 0
        return made.cached, made.cached, vars(made)

    def test_instance_dict_is_replaced():
        one, other, named = Plain(), Plain(), Attributes(a=1)
        one.__dict__ = other.__dict__ = {"a": 1}
        other.b = named.b = 2
        return one.b, vars(one), named, named.a

    def test_class_hierarchy():
        return Base.__subclasses__(), Derived.mro(), kind_of(1), kind_of("")

    def test_namespace():
        one, other = types.SimpleNamespace(a=1), types.SimpleNamespace(a=1)
        one.b = other
        del other.a
        return one, one is other

    def test_subclasses_of_atoms():
        one, other = Name("ab"), Name("ab")
        one.note = Count("3") + 1
        return one.upper(), vars(one), vars(other), one is other, one == other

    def test_getters_and_partials():
        inner = functools.partial(dict, [(1, 2)], a=1, b=2)
        outer = functools.partial(inner, b=3)
        upper = operator.methodcaller("upper")
        return outer(), outer.func, outer.args, operator.itemgetter(1, 0)("ab"), upper("a")

    def test_shallow_copy():
        original = Plain()
        empty = copy.copy(original)
        original.items = []
        return vars(empty), copy.copy(original).items is original.items

    def test_callable_annotation():
        return Callable[[T], list[T]]

    def test_order_of_a_new_dict():
        ordered = collections.OrderedDict({1: "a", 2: "b", 3: "c", 4: "d"})
        ordered.move_to_end(1.0)
        ordered.move_to_end(3, last=False)
        backwards = reversed(ordered.items())
        plain = {"a": 1, "b": 2}
        return next(backwards), list(reversed(plain)), plain.popitem(), plain, ordered

    def test_ends_of_an_ordered_dict():
        ordered = collections.OrderedDict(a=1, b=2, c=3)
        return ordered.popitem(last=False), ordered.popitem(), ordered

    def test_methods_of_dicts_call_a_subclass():
        doubling = Doubling(a=1)
        defaults = doubling.setdefault("a", 5), doubling.setdefault("b", 5)
        return defaults, doubling.copy(), Lists(list).copy(), Lists().copy().given

    def test_lasting_containers_are_changed():
        RECENT.move_to_end("a")
        SCRATCH.clear()
        SCRATCH["a"] = RECENT["a"]
        for _ in range(3):
            WAITING.append(WAITING.popleft())
        return RECENT, SCRATCH, "b" in SCRATCH, WAITING, len(WAITING)

    def test_new_deque():
        queue = collections.deque([1, 2], maxlen=4)
        queue.extendleft((3, 4, 5))
        queue.rotate(1)
        queue[0] = queue.pop()
        queue.append(queue)
        return queue.popleft(), len(queue), queue[1], list(queue), queue.maxlen, queue

    def test_sets_of_atoms_keep_cpythons_order():
        members = {1, 9, 17, 25}
        members -= {9}
        members ^= {33}
        return members, NUMBERS - {8}, list({8, 1} | NUMBERS), NAMES & {"a"}, NAMES >= {"a"}

    def test_sets_of_objects_are_compared():
        both, one = {FIRST, SECOND}, {FIRST}
        return both == one, one < both, both.issubset(one), one.isdisjoint({SECOND})

    def test_keys_are_sets():
        table = {"a": 1, "b": 2}
        return table.keys() == NAMES, table.keys() - {"a"}, RECENT.keys() == table.keys()


class Changing(Programs):
    def test_sets_and_keys_that_change_settle(self):
        def combine(members, table):
            return members - {1}, members >= {2}, table.keys() == {"a", "2"}, table.keys() - {"a"}

        jitted, dispatcher = jit(combine)
        for n in range(8):
            args = set(range(n)), {"a": 1, str(n): 2}
            self.assertEqual(repr(jitted(*args)), repr(combine(*args)))
        self.assertEqual(dispatcher.recordings, 1)

    def test_growing_set_from_a_native_call_settles(self):
        jitted, dispatcher = jit(lambda n: sum(eval("set(range(n))")))
        for n in range(40):
            self.assertEqual(jitted(n), sum(range(n)))
        self.assertLess(dispatcher.recordings, 16)

    def test_bad_index_of_a_deque_changes_its_type(self):
        jitted, _ = jit(lambda index: WAITING[index])
        for index in (7, 7, 1.5):
            self.assertEqual(attempt(jitted, index), attempt(operator.getitem, WAITING, index))

    def test_set_that_is_written_under_another_name(self):
        def combine(written, read):
            written.add(1)
            return read - {2}, read == {1}

        jitted, shared = jit(combine)[0], set()
        for _ in range(2):
            self.assertEqual(jitted(set(), set()), (set(), False))
        self.assertEqual(jitted(shared, shared), ({1}, True))

    def test_weak_dict_whose_table_is_cleared(self):
        def look_up(weak, table):
            table.clear()
            return attempt(operator.getitem, weak, Plain) == 1

        jitted = jit(look_up)[0]
        for is_its_own in (False, False, True, True):
            weak = weakref.WeakKeyDictionary({Plain: 1})
            self.assertEqual(jitted(weak, weak.data if is_its_own else {}), not is_its_own)


class WithCuts(Programs):
    test_partials_with_placeholders = since(
        14,
        """
        from functools import Placeholder, partial

        def gather(*args, **keywords):
            return args, keywords

        OUTER = partial(gather, Placeholder, 1, Placeholder, 2, key=3)

        def program():
            inner = partial(gather, Placeholder, 1)
            filled = OUTER(4, 5, 6), inner(7, key=8), partial(inner, 9)(), partial(inner, 9).args
            refused = attempt(partial, gather, Placeholder), attempt(partial, gather, a=Placeholder)
            return filled, attempt(OUTER, 4), refused
        """,
    )

    def test_errors_are_cpythons():
        queue, ordered = collections.deque(), collections.OrderedDict()
        calls = [(queue.pop,), (queue.popleft,), (ordered.popitem,), (ordered.move_to_end, 1)]
        calls += [(collections.deque, (), -1), (Count, "x"), (Base.slot.__get__, Base())]
        calls += [(Base.slot.__set__, Plain(), 1), (setattr, Plain(), "__dict__", 1)]
        calls += [(operator.getitem, queue, 1.5), (operator.getitem, WAITING, 1 << 70)]
        calls += [(operator.setitem, queue, 1.5, 0), (operator.delitem, queue, slice(1))]
        return [attempt(*call) for call in calls]

    def test_new_deque_changes_under_its_iterator():
        queue = collections.deque([1, 2])
        items = iter(queue)
        queue.append(next(items))
        return attempt(next, items)

    def test_reversed_keys_escape_half_way():
        backwards = reversed({"a": 1, "b": 2, "c": 3}.values())
        return next(backwards), type(backwards), list(backwards)

    def test_deque_of_generators_crosses_a_cut():
        queue = collections.deque([(n for n in range(3))])
        next(queue[0])
        dir(queue[0].__class__)
        return list(queue.pop())
