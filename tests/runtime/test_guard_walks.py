"""Walks remember addresses and skip blocks, yet always answer for the heap as it is now."""

import gc
import operator
import random
import sys
import types
import weakref
from collections import OrderedDict

import pytest

from emberjit.bytecode.primitives import lookup
from emberjit.ir.evaluation import Evaluator
from emberjit.ir.nodes import Constant, Guard, Slot, Step
from emberjit.ir.predicates import has_type, lacks
from emberjit.runtime import guards as assembling
from emberjit.runtime.guards import assemble_guards
from emberjit.runtime.walks import Sorter

ROOT = Slot(0, "root")


class Plain:
    pass


class Other:
    pass


class Entries(OrderedDict):
    pass


class Slotted:
    __slots__ = ("item",)


def closing_over(item, default=None):
    def function(x=default):
        return item

    return function


def build(chance, depth=0):
    """A tree of objects. The same state of `chance` gives an equal one, of new objects."""

    def part():
        return build(chance, depth + 1)

    kind = chance.randrange(7) if depth < 2 else chance.randrange(13 if depth < 4 else 20)
    if depth > 4 or kind > 7:
        number = chance.randrange(1000, 1003)
        return chance.choice([None, True, number, number / 2, str(number), OrderedDict()])
    if kind < 2:
        return chance.choice([dict, dict, Entries])(a=part(), b=part())
    if kind < 4:
        made = Plain()
        made.a, made.b = part(), part()
        return made
    if kind == 4:
        return chance.choice([tuple, list])([part(), part()])
    if kind == 5:
        return closing_over(part(), part())
    if kind == 6:
        made = Slotted()
        made.item = part()
        return made
    return types.MethodType(closing_over(None), [part()])


def describe(node, value, steps, leaves):
    """Guards on all that an object holds, spelled as the recorder spells them."""

    def step(function, *args):
        steps.append(made := Step(function, args))
        return made

    def guard(function, *args):
        steps.append(Guard(function, args))

    def descend(function, *args, real):
        describe(step(function, *args), real, steps, leaves)

    cls = type(value)
    if value is None or cls is bool:
        return guard(operator.is_, node, value)
    guard(operator.is_not, node, None)
    guard(has_type, node, cls)
    leaves.append(node)
    if cls is dict:
        guard(lacks, node, "c")
        descend(operator.getitem, node, "a", real=value["a"])
        descend(dict.get, node, "b", real=value["b"])
    elif cls is Entries:
        descend(dict.get, node, "a", real=value["a"])
        descend(dict.get, node, "b", real=value["b"])
    elif cls is Plain:
        descend(lookup(Plain, "__dict__").__get__, node, real=vars(value))
    elif cls in (tuple, list):
        guard(has_type, length := step(len, node), int)
        guard(operator.eq, length, len(value))
        guard(operator.truth, node)
        descend(operator.getitem, node, 0, real=value[0])
        descend(operator.getitem, node, -1, real=value[-1])
    elif cls is types.FunctionType:
        guard(operator.is_, step(getattr, node, "__code__"), value.__code__)
        guard(operator.is_, step(getattr, node, "__globals__"), value.__globals__)
        descend(getattr, node, "__defaults__", real=value.__defaults__)
        cell = step(operator.getitem, step(getattr, node, "__closure__"), 0)
        descend(getattr, cell, "cell_contents", real=value.__closure__[0].cell_contents)
    elif cls is Slotted:
        descend(Slotted.item.__get__, node, real=value.item)
    elif cls is types.MethodType:
        descend(getattr, node, "__self__", real=value.__self__)
    elif cls is OrderedDict:
        guard(operator.not_, node)
    else:
        guard(operator.eq, node, value)


def renewed(value):
    """An equal object, which may well get the address of one that has just died."""
    if type(value) in (dict, list, tuple, OrderedDict):
        return type(value)(list(value) if type(value) is tuple else value)
    return type(value)(str(value)) if type(value) in (int, float) else value


def change(chance, target):
    """Change an object in place, and give a function that undoes it."""
    cls = type(target)
    if cls is Plain and chance.random() < 0.3:
        target.__class__ = Other
        return lambda: setattr(target, "__class__", Plain)
    if cls is Plain and chance.random() < 0.3:
        before, target.__dict__ = vars(target), {**vars(target), chance.choice("acd"): 1}
        return lambda: setattr(target, "__dict__", chance.choice([before, dict(before)]))
    if cls is dict and chance.random() < 0.3:
        before = dict(target)
        chance.choice([target.clear, target.popitem, lambda: target.update({1: 2})])()
        return lambda: (target.clear(), target.update(before))
    access = getattr, setattr, delattr
    if cls in (dict, OrderedDict, Entries, list):
        access = operator.getitem, operator.setitem, operator.delitem
        key = 0 if cls is list else chance.choice("abcd")
    elif cls is types.FunctionType:
        places = (target, "__defaults__"), (target.__closure__[0], "cell_contents")
        target, key = chance.choice(places)
    elif cls in (Plain, Slotted):
        key = "item" if cls is Slotted else chance.choice("abcd")
    else:
        return lambda: None
    get, put, delete = access
    try:
        before = get(target, key)
    except (KeyError, AttributeError):
        put(target, key, None)
        return lambda: delete(target, key)
    if cls is not list and chance.random() < 0.2:
        delete(target, key)
    else:
        put(target, key, (1,) if key == "__defaults__" else build(chance, 4))
    return lambda: put(target, key, renewed(before))


@pytest.mark.parametrize("seed", range(12))
def test_agrees_with_the_evaluator_while_the_heap_changes(seed):
    chance, steps, nodes = random.Random(seed), [], []
    root = build(random.Random(seed))
    describe(ROOT, root, steps, nodes)
    wanted = chance.sample(nodes, min(4, len(nodes)))
    check, passed = assemble_guards(steps, wanted), []

    def agree():
        evaluator, answer = Evaluator({}, (root,)), check((root,))
        passed.append(evaluator.first_failure(steps) is None)
        assert type(answer) is (tuple if passed[-1] else int)
        if passed[-1]:
            assert all(map(operator.is_, answer, evaluator.value(wanted)))
        return evaluator

    for _ in range(60):
        undo = change(chance, agree().value(chance.choice(nodes)))
        agree()
        undo()
        if chance.random() < 0.15:
            root = None
            root = build(random.Random(seed))
    assert 10 < passed.count(False) < 61


def test_plain_reads_are_all_in_one_walk():
    holder, steps = Plain(), []
    holder.a, holder.b = closing_over({"a": 1.5, "b": OrderedDict()}), None
    describe(ROOT, vars(holder) | {"b": holder}, steps, [])
    first, *others = Sorter(steps).walks
    assert len(first.blocks) >= 3
    # Only a negative index and the lengths are left to the machine.
    assert {step.function for walk in (first, *others) for _, step in walk.steps} == {
        len,
        operator.getitem,
    }


def test_a_store_that_cpython_has_specialised_is_noticed():
    def store(holder, value):
        holder.a = value

    holder, steps = Plain(), []
    holder.a = holder.b = None
    describe(ROOT, holder, steps, [])
    check = assemble_guards(steps, [])
    for number in range(300):
        store(holder, True if number % 3 == 2 else None)
        assert (check((holder,)) == ()) is (number % 3 != 2)


def test_a_class_that_changes_is_noticed():
    class Base:
        pass

    class Derived(Base):
        pass

    namespace = gc.get_referents(vars(Derived))[0]
    order = Step(vars(type)["__mro__"].__get__, (Derived,))
    steps = [order, Guard(operator.is_, (order, Constant(Derived.__mro__)))]
    check = assemble_guards([*steps, Guard(lacks, (namespace, "method"))], [])
    assert check(()) == check(()) == ()
    Derived.method = None
    assert check(()) == 2
    del Derived.method
    assert check(()) == ()
    Derived.__bases__ = (Plain,)
    assert check(()) == 1


def test_a_key_with_its_own_equality_is_not_compared_in_a_walk():
    collecting = []

    class Text(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            collecting.append(gc.isenabled())
            return False

    check = assemble_guards([Guard(has_type, (ROOT, dict)), Guard(lacks, (ROOT, "a"))], [])
    assert check(({Text("a"): 1},)) == ()
    assert check(({Text("a"): 1, "a": 2},)) == 1
    assert collecting and all(collecting)


def test_walks_hold_nothing_and_leave_the_collector_as_it_was(monkeypatch):
    monkeypatch.setattr(assembling, "_without_walks", None)
    root, steps, nodes = {"a": Plain(), "b": 2.5}, [], []
    root["a"].a, root["a"].b = closing_over(1000), None
    describe(ROOT, root, steps, nodes)
    check, objects = assemble_guards(steps, nodes), [root, root["a"], vars(root["a"]), root["a"].a]
    before = list(map(sys.getrefcount, objects))
    for switch in gc.disable, gc.enable:
        switch()
        assert len(check((root,))) == len(nodes) and check(({},)) > 0
        assert gc.isenabled() is (switch is gc.enable)
    assert list(map(sys.getrefcount, objects)) == before
    reference = weakref.ref(root["a"])
    del objects, root["a"]
    assert reference() is None and type(check((root,))) is int
