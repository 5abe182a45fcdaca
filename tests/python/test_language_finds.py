"""What CPython's own tests have found, one short program for each kind of fault."""

import abc
import functools
import gc
import operator
import sys
import traceback
import unittest
import warnings
import weakref

from programs import Programs, attempt, jit
from test_language_generators import ticks


class Borrower(int):
    __add__ = int.__sub__
    __eq__ = str.__eq__

    def __index__(self):
        return 0

    def __str__(self):
        return "borrower"


class Agreeable:
    def __eq__(self, other):
        return True


class Spy:
    seen = []

    def __getattribute__(self, name):
        Spy.seen.append(name)
        return 1


class Forgetful:
    def __getattribute__(self, name):
        del Forgetful.__getattr__
        raise AttributeError(name)


class Hooked(abc.ABC):
    accepts = False

    @classmethod
    def __subclasshook__(cls, other):
        return cls.accepts


class Endless:
    __repr__ = object.__str__


class Measured:
    asked = 0

    def __len__(self):
        self.asked += 1
        return 3

    def __getitem__(self, index):
        return index


class Lonely:
    def method(self):
        return super()


class Unclosable:
    def __iter__(self):
        return self

    def __next__(self):
        return 1

    def __getattr__(self, name):
        raise KeyError(name)


class Counted(int):
    hashes = 0

    def __hash__(self):
        Counted.hashes += 1
        return 0


class Hollow(set):
    def __iter__(self):
        return iter(())


class Clearing:
    def __init__(self, items):
        self.items = items

    def __eq__(self, other):
        self.items.clear()
        return False


class Slotted(abc.ABC):
    __slots__ = ("slot",)


@Slotted.register
class Claimant:
    slot = Slotted.slot


class Chained:
    twice = classmethod(classmethod(lambda cls: cls.__name__))
    static = classmethod(staticmethod(lambda *args: args))


class WithDict(type, Lonely):
    pass


class Finds(Programs):
    def test_key_that_changes_across_a_native_call():
        table, found = {"a": 1, "b": 2, "c": 3, "d": 4}, []
        for key in table:
            gc.isenabled()
            found.append(table[key])
        return found

    def test_builtin_method_under_another_name():
        return Borrower(5) + 2, attempt(lambda: Borrower(5) == "a")[0].partition("(")[0]

    def test_getattr_is_found_before_getattribute_runs():
        Forgetful.__getattr__ = lambda self, name: name
        return Forgetful().missing

    def test_instance_escapes_with_its_own_dict():
        made = Lonely()
        made.itself, made.namespace = made, vars(made)
        sys.getsizeof(made)
        return made.itself is made, made.namespace is vars(made)

    def test_deeply_nested_tuples_escape():
        nested = ()
        for _ in range(400):
            nested = (nested,)
        return sys.getsizeof(nested)

    def test_reversed_asks_for_the_length_once():
        sequence = Measured()
        backwards = reversed(sequence)
        return next(backwards), sorted(frozenset(backwards)), sequence.asked

    def test_index_of_an_int_is_its_value():
        return operator.index(Borrower(1)), ["first", "second"][Borrower(1)]

    def test_inherited_inequality_asks_for_equality():
        return Agreeable() != Agreeable(), {1} != Agreeable()

    def test_empty_format_of_an_int_subclass_is_its_text():
        return f"{Borrower(1)} {Borrower(1):d} {True}"

    def test_class_that_cannot_be_instantiated():
        return attempt(type(sys.flags)), attempt(type(iter([])))

    def test_tuple_repeated_once_is_itself():
        pair = ([], [])
        return pair * 1 is pair

    def test_items_are_looked_up_by_key():
        items = {1: "a"}.items()
        return [pair in items for pair in ((1, "a"), (1, "b"), [1, "a"])], attempt(
            operator.contains, items, ([], 1)
        )

    def test_super_of_a_stranger():
        return attempt(Lonely.method, 1)

    def test_cycle_in_a_context_chain():
        def loop():
            try:
                raise KeyError(1)
            except KeyError as error:
                error.__context__ = error
                raise ValueError(2)

        try:
            loop()
        except ValueError as error:
            return error.__context__.__context__ is error.__context__

    def test_raising_again_breaks_the_cycle_of_real_exceptions():
        try:
            try:
                int("first")
            except ValueError as first:
                try:
                    1 / 0
                except ZeroDivisionError:
                    raise first
        except ValueError as error:
            return error.__context__.__context__

    def test_tracebacks_have_columns():
        try:
            [1, 2][0] + 1 / 0
        except ZeroDivisionError as error:
            (entry,) = traceback.extract_tb(error.__traceback__)
        return entry.lineno, entry.colno, entry.end_colno

    def test_code_that_inspects_a_generator_gets_a_real_one(self):
        def inspecting():
            generator = (x for x in "ab")
            next(generator)
            return generator.gi_frame.f_code.co_name, generator.gi_frame.f_locals["x"]

        jitted, dispatcher = jit(lambda: inspecting())
        self.assertEqual([jitted(), jitted()], [inspecting()] * 2)
        self.assertEqual(dispatcher.replayed, 1)

    def test_steps_of_an_async_generator():
        generator = ticks([])
        first = anext(generator)
        first.send(None)
        overlaps = [attempt(step.send, None) for step in (anext(generator), generator.aclose())]
        results = overlaps, attempt(first.send, None), attempt(first.send, None)
        closing = generator.aclose()
        return results, closing.send(None), attempt(closing.send, None)

    def test_repetition_method_of_bytes_takes_an_index():
        return b"ab".__mul__(Borrower(2)), attempt(b"ab".__mul__, None)

    def test_slot_refuses_a_registered_class():
        calls = [(Slotted.slot.__set__, 1), (setattr, "slot", 1), (getattr, "slot", None)]
        return [attempt(function, Claimant(), *args) for function, *args in calls]

    def test_class_method_around_another_descriptor():
        return attempt(Chained.twice), attempt(Chained().static)

    def test_dict_of_a_class_is_not_replaced():
        return attempt(vars(Lonely)["__dict__"].__set__, WithDict("Made", (), {}), {})

    def test_operators_on_atoms_that_warn():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = operator.invert(True), attempt(bool, NotImplemented)
        return results, [warning.category for warning in caught]

    def test_list_is_empty_while_it_is_sorted():
        items, seen = [2, 1], []
        items.sort(key=lambda item: seen.append(len(items)) or item)
        return seen, attempt(items.sort, key=lambda item: items.append(0) or -item), items

    def test_comparison_that_empties_a_list():
        left, right = [], [1]
        left.append(Clearing(right))
        return left > right

    def test_sets_take_keys_as_they_are_stored():
        table = {Counted(1): None}
        Counted.hashes = 0
        return set(table), dict.fromkeys(table), Counted.hashes, {*Hollow([1])}


class Effects(unittest.TestCase):
    def test_coroutine_that_is_never_awaited_warns(self):
        async def forgotten():
            pass

        jitted, _ = jit(lambda: forgotten() and None)
        for _ in range(3):
            with self.assertWarnsRegex(RuntimeWarning, "forgotten' was never awaited"):
                jitted()

    def test_failure_to_find_close_is_only_reported(self):
        def delegating():
            yield from Unclosable()

        def run():
            generator = delegating()
            next(generator)
            generator.close()

        seen, (jitted, _) = [], jit(run)
        self.addCleanup(setattr, sys, "unraisablehook", sys.unraisablehook)
        sys.unraisablehook = lambda report: seen.append(report.exc_type)
        jitted(), jitted()
        self.assertEqual(seen, [KeyError, KeyError])

    def test_recording_asks_an_object_nothing(self):
        spy = Spy()
        jitted, _ = jit(lambda: (spy.asked, [spy])[0])
        Spy.seen.clear()
        jitted(), jitted()
        self.assertEqual(Spy.seen, ["asked", "asked"])

    def test_subclass_hook_sees_earlier_writes(self):
        def run():
            Hooked.accepts = True
            return issubclass(Lonely, Hooked)

        self.assertTrue(jit(run)[0]())

    def test_call_at_which_a_recording_is_given_up_sees_the_handled_exception(self):
        def escaping():
            def running():
                try:
                    raise KeyError
                except KeyError:
                    yield eval("__import__('sys').exception(), generator", None, vars(holder))[0]

            holder = Lonely()
            generator = holder.generator = running()
            return repr(next(generator))

        self.assertEqual(jit(escaping, strict=False)[0](), "KeyError()")

    def test_escaping_objects_nest_to_any_depth(self):
        wrappers = [
            lambda inner: inner.__call__,
            lambda inner: lambda inner=inner: inner,
            lambda inner: functools.partial(len, inner),
            slice,
        ]

        def nested(wrap):
            made = len
            for _ in range(400):
                made = wrap(made)
            return made

        for wrap in wrappers:
            self.assertIs(type(jit(nested)[0](wrap)), type(nested(wrap)))

    def test_exhausted_reversed_iterator_lets_go_of_its_sequence(self):
        def run(box):
            items, reference = reversed(box[0]), weakref.ref(box.pop())
            return list(items), reference()

        items = type("Items", (list,), {})
        for jitted in [jit(run)[0]] * 3:
            self.assertEqual(jitted([items([1])]), run([items([1])]))  # from 3.14 on, it keeps it

    def test_long_dict_is_not_taken_apart_to_be_copied_or_sorted(self):
        jitted, dispatcher = jit(
            lambda table: table.copy() == table and sorted(table, key=abs) > []
        )
        self.assertTrue(jitted(dict.fromkeys(range(2000))))
        self.assertLess(sum(len(replay.segment.guards) for replay in dispatcher.replays), 100)

    def test_object_of_a_native_class_that_was_never_used(self):
        lines = jit(lambda code: code.co_lines())[0](attempt.__code__)
        self.assertEqual(list(lines), list(attempt.__code__.co_lines()))

    def test_endless_recursion_of_natives(self):
        with self.assertRaises(RecursionError):
            jit(lambda: repr(Endless()), strict=False)[0]()

    def test_recording_keeps_no_argument_alive(self):
        def run(box):
            try:
                raise KeyError(box)
            except KeyError as error:
                gc.isenabled()
                return len(error.args)

        gc.disable()
        self.addCleanup(gc.enable)
        jitted, _ = jit(run)
        for _ in range(3):
            box = Lonely()
            reference = weakref.ref(box)
            jitted(box)
            del box
            self.assertIsNone(reference())
