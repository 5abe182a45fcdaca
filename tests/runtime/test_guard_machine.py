"""The native guard machine answers as the evaluator does, and keeps every count of references."""

import operator
import random
import sys

import pytest

from emberjit.ir.evaluation import Evaluator
from emberjit.ir.nodes import Constant, Guard, Slot, Step
from emberjit.ir.predicates import has_type, lacks
from emberjit.ir.sizes import symbolic
from emberjit.runtime.guards import assemble_guards

TABLE, NUMBER = Slot(0, "table"), Slot(1, "number")


class Box:
    __slots__ = ("item",)


def boxed(item):
    box = Box()
    box.item = item
    return box


def program():
    box = Step(operator.getitem, (TABLE, "box"))
    item = Step(Box.item.__get__, (box,))
    function = Step(operator.getitem, (TABLE, "function"))
    code = Step(getattr, (function, "__code__"))
    size = symbolic(NUMBER, 5, None)
    ordered = Step(sorted, ([3 * size * size + size // 2 - 1, 20],), {"reverse": True})
    part = Step(operator.getitem, (ordered, slice(None, size)))
    guards = [
        *(Guard(has_type, (TABLE, dict)), Guard(lacks, (TABLE, "absent")), box, item),
        *(Guard(operator.is_not, (item, None)), Guard(operator.truth, (item,)), function),
        *(Guard(has_type, (function, type(boxed))), code),
        Guard(operator.is_, (code, Constant(boxed.__code__))),
        *(Guard(operator.contains, (TABLE, NUMBER)), ordered, part),
        Guard(operator.lt, (size, 7)),
    ]
    return guards, [item, part, NUMBER]


@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_the_evaluator_while_dicts_change(seed):
    chance, (guards, wanted) = random.Random(seed), program()
    check, outcomes = assemble_guards(guards, wanted), set()
    good = {"box": boxed([1]), "function": boxed, 1: 0, 5: 0, 9: 0}
    bad = [("absent", 0), ("function", len), ("function", program), ("box", Box())]
    bad += [("box", boxed(None)), ("box", boxed([]))]
    table = {}
    for _ in range(400):
        move = chance.randrange(6)
        if move < 2:
            table.pop("absent", None)
            table.update(good, box=boxed([chance.random()]))
        elif move == 2:
            table.update([chance.choice(bad)])
        elif move == 3:
            table.pop(chance.choice(list(good)), None)
        elif move == 4:
            table = dict(table)
        state = table if chance.random() < 0.9 else [], chance.choice([1, 5, 5, 6, 9])
        evaluator = Evaluator({}, state)
        failed = evaluator.first_failure(guards)
        answer = check(state)
        assert answer == evaluator.value(tuple(wanted)) if failed is None else answer >= failed
        outcomes.add(failed)
    assert len(outcomes) == 12, "every way to fail, and success"


@pytest.mark.parametrize("number", [5, 6, 9])
def test_holds_nothing_afterwards(number):
    check, table = assemble_guards(*program()), {"box": boxed([1]), "function": boxed, 5: 0, 9: 0}
    watched = table, table["box"], table["box"].item, boxed.__code__
    check((table, number))  # a dict with other keys than strings gets a second table
    before = list(map(sys.getrefcount, watched))
    for _ in range(50):
        check((table, number))
    assert list(map(sys.getrefcount, watched)) == before


def test_an_interrupt_is_no_failed_guard():
    def interrupted(table):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        assemble_guards([Guard(interrupted, (TABLE,))], [])(({},))
