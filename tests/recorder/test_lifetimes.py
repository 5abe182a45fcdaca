"""Objects die when they do in eager, in recordings too, with no help from the collector."""

import gc
import weakref

import pytest
import torch

from emberjit import jit, stats

X = torch.ones(4)


class Box:
    pass


@pytest.fixture(autouse=True)
def no_collections():
    gc.disable()
    yield
    gc.enable()


def test_a_weak_reference_is_dead_right_after_del(check):
    def program():
        box, table = Box(), weakref.WeakKeyDictionary()
        reference, table[box] = weakref.ref(box), 1
        alive = reference() is box, len(table)
        del box
        return alive, reference(), len(table)

    check(program)


def test_the_program_sees_what_a_finalizer_did():
    log = []

    class Lease:
        def __del__(self):
            log.append("released")

    @jit(strict=True)
    def borrow():
        lease = Lease()
        before = len(log)
        del lease
        return len(log) - before

    assert [borrow() for _ in range(6)] == [1] * 6
    assert stats(borrow).replayed


def test_no_call_keeps_its_arguments_or_results():
    @jit(strict=True)
    def apply(box):
        y = box.x * 2 + 1
        return y.sin() if y.sum() > 0 else y

    for _ in range(3):
        box = Box()
        box.x = X.clone()
        references = [weakref.ref(value) for value in (box, box.x, apply(box))]
        del box
        assert [reference() for reference in references] == [None] * 3
    assert stats(apply).replayed == 2
