"""Random sequences of calls, on a DynamicEmbedding and on its reference, step for step."""

import copy
import functools
import pickle
import warnings

import hypothesis.strategies as st
import pytest
import torch
from embedding_reference import DIM, INT64, Counting, Reference, assert_same_rows, ids
from hypothesis import HealthCheck, settings
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import optim

import emberjit

POOL = [INT64.min, INT64.max, -1, *range(6), *(number << 32 for number in range(1, 9))]
batches = st.lists(st.sampled_from(POOL), max_size=5).map(lambda numbers: ids(*numbers))
ADAGRAD = functools.partial(optim.Adagrad, lr=0.1, initial_accumulator_value=0.5)
TRAININGS = [
    (True, functools.partial(optim.SGD, lr=0.1)),
    (True, functools.partial(optim.SGD, lr=0.1, momentum=0.9)),
    (True, ADAGRAD),
    (True, functools.partial(optim.SparseAdam, lr=0.1)),
    (False, ADAGRAD),
    (False, functools.partial(optim.AdamW, lr=0.1, amsgrad=True)),
]


def loss_of(rows):
    """Its gradient is never zero."""
    return (rows.sin() + 2 * rows).sum()


def plain_loss(table, given):
    return loss_of(table(given))


def pooled_loss(table, given, offsets, mode, scales):
    return loss_of(table.bag(given, offsets, mode, scales))


def update(optimizer, to_none):
    optimizer.step()
    optimizer.zero_grad(to_none)


class Tables(RuleBasedStateMachine):
    def __init__(self, jit):
        super().__init__()
        self.run = {function: jit(function) for function in (plain_loss, pooled_loss, update)}
        self.losses = []

    @initialize(
        training=st.sampled_from(TRAININGS),
        max_size=st.sampled_from([None, 4, 9]),
        padding_id=st.sampled_from([None, 0, INT64.min]),
    )
    def start(self, training, max_size, padding_id):
        sparse, self.new_optimizer = training
        self.options = {"max_size": max_size, "sparse": sparse, "padding_id": padding_id}
        self.table, self.reference = self.new_table(Counting()), Reference(**self.options)
        self.optimizer = self.new_optimizer(self.table.parameters())
        self.reference_optimizer = self.new_optimizer(self.reference.parameters())

    def new_table(self, initializer):
        options = {"initializer": initializer, "dtype": torch.float64, **self.options}
        return emberjit.DynamicEmbedding(DIM, **options)

    def both(self, function, *args):
        ours = self.run.get(function, function)
        try:
            expected = function(self.reference, *args)
        except OverflowError:
            with pytest.raises(RuntimeError, match="max_size"):
                ours(self.table, *args)
            return
        found = ours(self.table, *args)
        torch.testing.assert_close(found, expected)
        if found is not None and found.requires_grad:
            self.losses += found, expected

    @rule(given=batches)
    def look_up(self, given):
        self.both(plain_loss, given)

    @rule(given=batches, training=st.booleans())
    def look_up_without_gradient(self, given, training):
        with torch.no_grad():
            self.both(lambda table: table.train(training)(given))
        self.table.train(), self.reference.train()

    @rule(given=batches, split=st.integers(0, 5), mode=st.sampled_from(["sum", "mean", "scaled"]))
    def pool(self, given, split, mode):
        scales = torch.arange(len(given), dtype=torch.float64) + 1 if mode == "scaled" else None
        offsets = ids(0, min(split, len(given)))
        self.both(pooled_loss, given, offsets, mode.replace("scaled", "sum"), scales)

    @rule(given=batches)
    def insert(self, given):
        given = given[given != (self.options["padding_id"] or 0)]
        rows = torch.arange(len(given) * DIM, dtype=torch.float64).view(-1, DIM).cos()
        self.both(lambda table: table.insert(given, rows))

    @rule(given=batches)
    def erase(self, given):
        self.both(lambda table: table.erase(given))

    @rule()
    def backward(self):
        torch.autograd.backward(self.losses)
        self.losses.clear()

    @rule(given=batches, to_none=st.booleans())
    def step(self, given, to_none):
        self.look_up(given)
        self.backward()
        self.run[update](self.optimizer, to_none)
        update(self.reference_optimizer, to_none)
        self.reference.in_step.clear()

    @precondition(lambda self: not self.losses and self.table.weight.grad is None)
    @rule(way=st.sampled_from(["table first", "optimizer first", "pickle", "deepcopy"]))
    def resume(self, way):
        pair = self.table, self.optimizer
        if way in ("pickle", "deepcopy"):
            copied = pickle.loads(pickle.dumps(pair)) if way == "pickle" else copy.deepcopy(pair)
            self.table, self.optimizer = copied
            return
        self.table = self.new_table(self.table.initializer)
        self.optimizer = self.new_optimizer(self.table.parameters())
        loads = list(zip((self.table, self.optimizer), pair))
        for new, old in loads if way == "table first" else reversed(loads):
            new.load_state_dict(copy.deepcopy(old.state_dict()))

    @invariant()
    def agree(self):
        assert_same_rows(self.table, self.reference)
        assert sorted(self.table.keys().tolist()) == sorted(self.reference.rows)
        assert self.table.contains(ids(*POOL)).tolist() == [i in self.reference.rows for i in POOL]


def run(jit, examples):
    chosen = settings(
        max_examples=examples,
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse invariant checks")  # torch's Adagrad
        run_state_machine_as_test(lambda: Tables(jit), settings=chosen)


def test_eager():
    run(lambda function: function, 30)


def test_jitted():
    made = []

    def jit(function):
        made.append(emberjit.jit(function, strict=True))
        return made[-1]

    run(jit, 5)
    assert sum(emberjit.stats(function).replayed for function in made) > 0
