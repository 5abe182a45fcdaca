"""Random histories of a TensorMap, held to plain dicts and to `gradcheck`."""

import pickle

import hypothesis
import pytest
import torch
from hypothesis import stateful
from hypothesis import strategies as st

import emberjit
from emberjit import TensorMap

NAN, GRID = float("nan"), torch.arange(6).view(2, 3)
# The keys in one row are equal, and differ from those of every other row.
SPELLINGS = [
    [1, torch.tensor(1), GRID[0, 1]],
    [2, torch.tensor(2)],
    [True, torch.tensor(True)],
    [1.0, torch.tensor(1.0, dtype=torch.float64)],
    [torch.tensor(1, dtype=torch.int32)],
    [torch.tensor([1]), GRID[:1, 1]],
    [0.0],
    [-0.0, -torch.zeros((), dtype=torch.float64)],
    [NAN, torch.tensor(NAN, dtype=torch.float64)],
    [torch.tensor([NAN, 1], dtype=torch.bfloat16)],
    [GRID, GRID.t().contiguous().t()],
    [GRID.view(3, 2)],
    [torch.tensor([1 - 2j]), torch.tensor([1 + 2j]).conj()],
    [torch.empty(0, 2)],
    [torch.empty(2, 0)],
    ["1"],
    [""],
]
KEYS = st.sampled_from([(row, key) for row, keys in enumerate(SPELLINGS) for key in keys])
SHAPES = st.sampled_from([(), (2,), (2, 2), (0,)])


def bits(key):
    if isinstance(key, str):
        return key
    if not isinstance(key, torch.Tensor):
        key = torch.tensor(key, dtype=torch.float64 if isinstance(key, float) else None)
    return key.dtype, key.shape, repr(key.tolist())


def insert(table, key, value):
    return table.insert(key, value * 2)


def erase(table, key):
    return table.erase(key)


def square(table, key):
    return table.lookup(key).square().sum()


class History(stateful.RuleBasedStateMachine):
    """Each version is a map, a dict from a key's row to an input's number, and all that it held."""

    versions = stateful.Bundle("versions")
    calls = insert, erase, square

    def __init__(self):
        super().__init__()
        self.maps, self.dicts, self.held = [TensorMap()], [{}], [set()]
        self.inputs, self.steps, self.reads = [], [], []

    def add(self, table, entries, held, step):
        self.maps.append(table)
        self.dicts.append(entries)
        self.held.append(held)
        self.steps.append(step)
        return len(self.maps) - 1

    def present_key(self, data, version):
        row = data.draw(st.sampled_from(list(self.dicts[version])))
        return row, data.draw(st.sampled_from(SPELLINGS[row]))

    @stateful.initialize(target=versions)
    def start(self):
        return 0

    @stateful.rule(target=versions, version=versions, key=KEYS, shape=SHAPES)
    def insert(self, version, key, shape):
        (row, key), number = key, len(self.inputs)
        value = torch.linspace(number, number + 1, torch.Size(shape).numel(), dtype=torch.float64)
        self.inputs.append(value.view(shape).requires_grad_())
        table = self.calls[0](self.maps[version], key, self.inputs[-1])
        entries, held = self.dicts[version] | {row: number}, self.held[version] | {number}
        return self.add(table, entries, held, (version, key, number))

    @stateful.rule(target=versions, version=versions, data=st.data(), shape=SHAPES)
    def replace(self, version, data, shape):
        if not self.dicts[version]:
            return stateful.multiple()
        return self.insert(version, self.present_key(data, version), shape)

    @stateful.rule(target=versions, version=versions, data=st.data())
    def erase(self, version, data):
        if not self.dicts[version]:
            return stateful.multiple()
        row, key = self.present_key(data, version)
        entries = {other: n for other, n in self.dicts[version].items() if other != row}
        table = self.calls[1](self.maps[version], key)
        return self.add(table, entries, self.held[version], (version, key, None))

    @stateful.rule(version=versions, data=st.data())
    def read(self, version, data):
        if self.dicts[version]:
            self.reads.append((version, *self.present_key(data, version)))

    @stateful.rule(version=versions, key=KEYS)
    def ask(self, version, key):
        (row, key), table = key, self.maps[version]
        assert (key in table) is table.has_key(key).item() is (row in self.dicts[version])
        for call in self.calls[1:] if key not in table else ():
            with pytest.raises(KeyError):
                call(table, key)

    def teardown(self):
        """Last of all, so that every old version has outlived its successors."""
        for table, entries in zip(self.maps, self.dicts):
            assert len(table) == table.size() == len(entries)
            assert list(map(bits, table)) == [bits(SPELLINGS[row][0]) for row in entries]
            for value, number in zip(table.values(), entries.values()):
                assert torch.equal(value, self.inputs[number] * 2)
        assert pickle.loads(pickle.dumps(self.maps[-1])) == self.maps[-1]
        if self.reads:
            self.check_gradients()

    def loss(self, *inputs):
        tables = [TensorMap()]
        for version, key, number in self.steps:
            args = () if number is None else (inputs[number],)
            tables.append(self.calls[number is None](tables[version], key, *args))
        return sum(self.calls[2](tables[version], key) for version, _, key in self.reads)

    def check_gradients(self):
        gradients = torch.autograd.grad(self.loss(*self.inputs), self.inputs, allow_unused=True)
        read = [self.dicts[version][row] for version, row, _ in self.reads]
        held = set().union(*(self.held[version] for version, _, _ in self.reads))
        for number, (value, gradient) in enumerate(zip(self.inputs, gradients)):
            assert (gradient is not None) == (number in held)
            if number in held:
                torch.testing.assert_close(gradient, 8 * read.count(number) * value)
        assert torch.autograd.gradcheck(self.loss, self.inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(self.loss, self.inputs, fast_mode=True)


def run(machine, examples):
    settings = hypothesis.settings(
        max_examples=examples,
        stateful_step_count=25,
        deadline=None,
        derandomize=True,
        phases=[hypothesis.Phase.generate],  # shrinking through gradcheck takes minutes
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    stateful.run_state_machine_as_test(machine, settings=settings)


def test_histories():
    run(History, 30)


def test_jitted_histories():
    class Jitted(History):
        calls = tuple(emberjit.jit(call, strict=True) for call in History.calls)

    run(Jitted, 15)
    for counts in map(emberjit.stats, Jitted.calls):
        assert counts.replayed > counts.calls / 2
