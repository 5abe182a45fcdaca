import pytest
import torch
from checking import assert_same
from torch.utils import _pytree as pytree

import emberjit
from emberjit import TensorMap, maps

KEYS = {
    "int": lambda n: n,
    "float": lambda n: n / 2,
    "str": lambda n: f"key {n}",
    "tensor": lambda n: torch.tensor([n, 1]),
    "ragged": torch.arange,
}


def accumulate(table, key, x):
    x = (x * 2 + 1).tanh()
    if table.has_key(key):
        x = x + table.lookup(key) * 0.5
    table = table.insert(key, x)
    return table, table[key] * table.size() + len(table)


def with_functions(table, key, x):
    table = maps.tensor_map_insert(maps.tensor_map_insert(table, key + 1, x * 2), -1, x)
    table = maps.tensor_map_erase(table, -1, torch.float32)
    total = maps.tensor_map_stack_keys(table, torch.int64).sum()
    return table, maps.tensor_map_lookup(table, key + 1, torch.float32) + total


def with_a_default(table, key, x):
    try:
        return table, table[key] * 2
    except KeyError:
        return table.insert(key, x), table.get(key - 1, x) + 1 if table else x


def over_items(table, key, x):
    for other, value in table.items():
        x = x + other * value / 100
    return table.insert(key, x), x


def decayed(table, key, x):
    return pytree.tree_map(lambda value: value * 0.5, table.insert(key, x)), x


def settle(step, key_of):
    """Each new key comes twice. The last 20 calls add ten keys and must all replay."""
    jitted, table, expected = emberjit.jit(step, strict=True), TensorMap(), TensorMap()
    for n in range(44):
        if n == 24:
            settled = emberjit.stats(jitted)
        args = key_of(n // 2), torch.linspace(0, n / 40, 64)
        (expected, wanted), (table, result) = step(expected, *args), jitted(table, *args)
        assert_same([wanted, *expected.items()], [result, *table.items()])
    counts = emberjit.stats(jitted)
    assert (counts.recordings, counts.replayed) == (settled.recordings, settled.replayed + 20)
    return counts


@pytest.mark.parametrize("kind", KEYS)
def test_new_keys_take_no_recording(kind):
    assert settle(accumulate, KEYS[kind]).kernels


@pytest.mark.parametrize("step", [with_functions, with_a_default, over_items, decayed])
def test_a_growing_map_takes_no_recording(step):
    settle(step, int)


class Memory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.linspace(1, 2, 3))
        self.seen = TensorMap()

    def forward(self, key, x):
        earlier = self.seen.get(key - 1, x)
        self.seen = self.seen.insert(key, (earlier * self.scale).sin() + x)
        return self.seen[key].square().sum()


def test_gradients_cross_calls_through_a_modules_map():
    def gradients(model):
        inputs = [torch.full((3,), n / 8, requires_grad=True) for n in range(9)]
        # Key 10 starts a new run, so no lookup behind the loss reads the run before it.
        for key, x in zip([0, 1, 2, 3, 10, 11, 12, 13, 14], inputs):
            loss = model(key, x)
        loss.backward()
        return [model.scale.grad, *(x.grad for x in inputs)]

    jitted = emberjit.jit(Memory(), strict=True)
    found = gradients(jitted)
    assert_same(gradients(Memory()), found)
    assert not found[1].any() and found[5].all() and emberjit.stats(jitted).replayed >= 5


def test_a_map_copies_what_a_segment_goes_on_to_overwrite():
    def step(key, x):
        value = x * 2 + 1
        with torch.no_grad():
            table = TensorMap().insert(key, value)
        value += key.add_(1)
        return table

    jitted = emberjit.jit(step, strict=True)
    for n in range(4):
        table = jitted(torch.tensor(n), torch.ones(3, requires_grad=True))
        assert table == TensorMap({n: torch.full((3,), 3.0)}) and not table[n].requires_grad
    assert emberjit.stats(jitted).replayed == 3
