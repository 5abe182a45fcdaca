import copy
import doctest
import io
import pickle
import pickletools
from collections.abc import Mapping

import pytest
import torch
from torch.utils import _pytree as pytree

import emberjit
from emberjit import TensorMap, maps

ONE, TWO = torch.ones(2), torch.full((2,), 2.0)


def leaves(count, dtype=torch.float32):
    return [torch.full((2,), n + 1, dtype=dtype, requires_grad=True) for n in range(count)]


def test_examples_in_docstrings():
    runner, finder = doctest.DocTestRunner(), doctest.DocTestFinder(recurse=False)
    for name in maps.__all__:
        if name == "TensorMap" or name.islower():
            (test,) = finder.find(getattr(maps, name), globs=dict(vars(maps)))
            results = runner.run(test)
            assert results.attempted and not results.failed


def test_is_a_mapping():
    table = TensorMap([("b", ONE), (3, ONE), ("b", TWO)])
    assert isinstance(table, Mapping) and table and not TensorMap()
    assert list(table) == ["b", torch.tensor(3)] and 3 in table.keys()  # noqa: SIM118
    assert [value.tolist() for _, value in table.items()] == [[2, 2], [1, 1]]
    assert table.get("c") is None and torch.equal(table["b"], TWO)
    assert TensorMap(table) == table
    with pytest.raises(TypeError):
        table["c"] = ONE


def test_nothing_outside_changes_a_map():
    key, value = torch.tensor([1, 2]), torch.ones(2)
    table = TensorMap().insert(key, value)
    for tensor in (key, value, table[key], next(iter(table)), table.stack_keys()):
        tensor.add_(5)
    assert table == TensorMap({torch.tensor([1, 2]): ONE})


def test_equality_is_of_contents():
    table = TensorMap({1: ONE, "a": TWO / 0 * 0})
    assert table == TensorMap({"a": TWO / 0 * 0, torch.tensor(1): ONE.clone()})
    for value in (TWO, ONE.double(), ONE[None], ONE[:1]):
        assert table != table.insert(1, value)
    assert table != table.erase(1) and table != table.erase(1).insert(1.0, ONE)
    assert TensorMap() != {}


def test_scalars_have_tensorflows_dtypes():
    table = TensorMap({1: ONE})
    size, found = maps.tensor_map_size(table), maps.tensor_map_has_key(table, 1)
    assert (size.dtype, size.shape, found.dtype, found.shape) == (torch.int32, (), torch.bool, ())


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.half, torch.float8_e5m2])
@pytest.mark.parametrize("shape", [(), (1, 2)])
def test_stacked_keys_keep_their_order(dtype, shape):
    keys = [torch.full(shape, n).to(dtype) for n in (1, 0)]
    table = TensorMap().insert(keys[0], ONE).insert(keys[1], ONE).insert(keys[0], TWO)
    stacked = maps.tensor_map_stack_keys(table, dtype)
    assert stacked.dtype is dtype and stacked.tolist() == [key.tolist() for key in keys]
    again = table.erase(keys[0]).insert(keys[0], ONE)
    assert again.stack_keys().tolist() == stacked.tolist()[::-1]


def test_strings_stack_as_a_list():
    assert maps.tensor_map_stack_keys(TensorMap({"b": ONE, "a": ONE}), str) == ["b", "a"]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda m: m.lookup("absent"), KeyError, "absent"),
        (lambda m: m.erase(torch.tensor([4, 5])), KeyError, r"\[4, 5\]"),
        (lambda m: m[1.0], KeyError, r"1\..*float64"),
        (lambda m: maps.tensor_map_erase(m, 2, torch.float32), KeyError, "2"),
        (lambda m: maps.tensor_map_lookup(m, 1, torch.int32), TypeError, "int32.*float32"),
        (lambda m: maps.tensor_map_erase(m, 1, torch.int32), TypeError, "int32.*float32"),
        (lambda m: maps.tensor_map_stack_keys(m, str), TypeError, "str.*int64"),
        (lambda m: maps.tensor_map_size({}), TypeError, "TensorMap, not a dict"),
        (lambda m: m.erase(1).stack_keys(), ValueError, "empty"),
        (lambda m: m.insert(torch.tensor([1]), ONE).stack_keys(), ValueError, r"\(\) and \(1,\)"),
        (lambda m: m.insert("a", ONE).stack_keys(), TypeError, "str, torch.int64"),
        (lambda m: m.insert((1, 2), ONE), TypeError, "key .* not the tuple"),
        (lambda m: m.insert(1 << 63, ONE), OverflowError, "int64"),
        (lambda m: m.insert(ONE.to_sparse(), ONE), TypeError, "key must be dense"),
        (lambda m: m.insert(ONE.to("meta"), ONE), TypeError, "meta"),
        (lambda m: m.insert(1, 2.0), TypeError, "value must be a tensor"),
        (lambda m: m.insert(1, ONE.to_sparse()), TypeError, "value must be dense"),
    ],
)
def test_errors_say_what_is_wrong(call, error, text):
    with pytest.raises(error, match=text):
        call(TensorMap({1: ONE}))


def test_keys_get_no_gradient():
    key, value = leaves(2)
    table = TensorMap().insert(key, value)
    table[key].sum().backward()
    assert key.grad is None and not table.stack_keys().requires_grad


@pytest.mark.parametrize("read", [torch.float16, torch.float64, torch.complex64], ids=str)
@pytest.mark.filterwarnings("error")
def test_unread_values_get_zeros_whatever_the_gradient(read):
    values = [*leaves(1, torch.bfloat16), *leaves(1, torch.complex128), *leaves(1, read)]
    with torch.autocast("cpu"):
        found = TensorMap(enumerate(values))[2]
    found.backward(torch.full_like(found, torch.inf))
    assert [value.grad.tolist() for value in values] == [[0, 0], [0, 0], [torch.inf] * 2]


def test_a_constant_lookup_uses_the_map():
    (value,) = leaves(1)
    table = TensorMap({1: value, 2: torch.tensor(-0.0), 3: torch.tensor(4)})
    assert table[2].signbit() and not table[3].requires_grad
    for _ in range(2):
        table[2].backward()
    assert value.grad.tolist() == [0, 0]


def test_grad_mode_is_followed():
    (value,) = leaves(1)
    table = TensorMap({1: value})
    with torch.no_grad():
        assert not table[1].requires_grad
        constant, longer = TensorMap({1: value}), table.insert(2, ONE)
    with torch.inference_mode():
        longer = longer.insert(3, value)
    assert not constant[1].requires_grad
    (longer[1] * longer[3]).sum().backward()
    assert value.grad.tolist() == [1, 1]


def test_a_long_chain_overflows_no_stack():
    first, other = leaves(2)
    table = TensorMap({"first": first})
    for number in range(100_000):
        table = table.insert(number, other)
    table["first"].sum().backward()
    del table
    assert (first.grad.tolist(), other.grad.tolist()) == ([1, 1], [0, 0])


def test_is_a_pytree():
    table = TensorMap({"a": ONE, torch.ones(3): TWO})
    assert pytree.tree_map(torch.add, table, table) == TensorMap({"a": TWO, torch.ones(3): TWO * 2})
    assert pytree.tree_leaves(pytree.tree_map(len, table)) == [2, 2]
    for path, leaf in pytree.tree_leaves_with_path([table]):
        assert torch.equal(pytree.key_get([table], path), leaf)
    tracked = pytree.tree_map(lambda value: value.clone().requires_grad_(), table)
    gradients = torch.autograd.grad(tracked["a"].sum(), pytree.tree_leaves(tracked))
    assert [gradient.tolist() for gradient in gradients] == [[1, 1], [0, 0]]


def test_a_lookup_copies_no_more_than_its_value():
    rows = torch.ones(2, 1000, requires_grad=True).t()
    table = pytree.tree_map(lambda _: rows[3], TensorMap({1: ONE}))
    assert table[1].untyped_storage().nbytes() == 8


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_function_transforms():
    def loss(table):
        return table.insert("b", table[ONE] * 3)["b"].square().sum()

    table = TensorMap({ONE: ONE, "a": TWO})
    assert torch.func.grad(loss)(table) == TensorMap({ONE: ONE * 18, "a": ONE * 0})
    assert torch.func.vmap(loss)(table).tolist() == [9, 9]
    assert torch.func.jvp(loss, (table,), (table,))[1] == 36


def through_torch_save(table):
    torch.save(table, file := io.BytesIO())
    with torch.serialization.safe_globals([TensorMap]):
        return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "restore", [copy.deepcopy, through_torch_save, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_copies_keep_order_and_drop_history(restore):
    (value,) = leaves(1)
    table = TensorMap({"z": value * 2, -0.0: ONE, torch.ones(2, dtype=torch.bfloat16): TWO})
    table = table.insert(torch.tensor(1 << 63, dtype=torch.uint64), ONE).insert(ONE[:0], TWO)
    restored = restore(table)
    assert restored == table and repr(list(restored)) == repr(list(table))
    restored["z"].sum().backward()
    assert value.grad is None and pytree.tree_leaves(restored)[0].grad.tolist() == [1, 1]


def test_pickles_name_public_paths():
    stored = pickle.dumps([TensorMap({1: ONE}), maps.tensor_map_size], protocol=2)
    names = [name for code, name, _ in pickletools.genops(stored) if code.name == "GLOBAL"]
    ours = [name for name in names if name.startswith("emberjit")]
    assert ours == ["emberjit TensorMap", "emberjit.maps tensor_map_size"]


def test_the_stored_layout_opens():
    table = emberjit.TensorMap.__new__(emberjit.TensorMap)
    key = torch.int16, (1, 2), bytearray([7, 0, 0, 1])
    table.__setstate__({"keys": ["a", key], "values": [ONE, TWO]})
    assert table == TensorMap({"a": ONE, torch.tensor([[7, 256]], dtype=torch.int16): TWO})
