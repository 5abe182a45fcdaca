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


def test_calling_a_weak_reference_is_a_cut_only_if_its_object_may_have_died():
    @jit(strict=True)
    def look(holder, reference, drop):
        holder.box.seen = True
        if drop:
            del holder.box
        return reference() is None

    for drop, cuts in (False, 0), (True, 1):
        for _ in range(3):
            holder = Box()
            holder.box = Box()
            reference = weakref.ref(holder.box)
            assert look(holder, reference, drop) is drop
        assert stats(look).cuts == cuts


def test_a_weak_reference_to_what_a_frame_holds_follows_its_object():
    @jit(strict=True)
    def is_its(tensor, reference):
        return reference() is tensor

    one, other = X.clone(), X.clone()
    for _ in range(2):
        assert is_its(one, weakref.ref(one)) and is_its(other, weakref.ref(other))
    assert stats(is_its).replayed == 3 and not stats(is_its).cuts
    assert not is_its(one, weakref.ref(other))
    assert not is_its(one, weakref.ref(X.clone()))


def test_recurrent_layers_notice_a_new_weight_with_no_cut():
    layer, x = torch.nn.LSTM(3, 4), torch.randn(5, 2, 3)
    jitted = jit(layer, strict=True)
    for _ in range(3):
        torch.testing.assert_close(jitted(x), layer(x))
    assert stats(jitted).replayed == 2 and not stats(jitted).cuts
    layer._parameters["bias_ih_l0"] = torch.nn.Parameter(torch.ones(16))
    torch.testing.assert_close(jitted(x), layer(x))
