"""`trace_save_restore_function_map`, and saveables in programs that are loaded without them."""

import collections
import copy
import os

import numpy as np
import pytest
import torch
from saved_objects import Counts, Partitioned
from torch import nn

import emberjit
from emberjit.saving import SaveableObject, SaveSpec, trace_save_restore_function_map

FactoryData = collections.namedtuple("FactoryData", "name factory")


class Attributes(SaveableObject):
    """Saves attributes as they are, and restores them by assignment."""

    def __init__(self, owner, fields, name, spell=lambda name, field: f"{name}-{field}"):
        specs = [
            SaveSpec(lambda field=field: getattr(owner, field), "", spell(name, field))
            for field in fields
        ]
        super().__init__(owner, specs, name)
        self.fields = fields

    def restore(self, restored_tensors, restored_shapes):
        for field, tensor in zip(self.fields, restored_tensors):
            setattr(self.op, field, tensor.clone())


class Log:
    """Ids with their rows, which grow."""

    def __init__(self, count):
        self.ids, self.rows = torch.arange(count), torch.rand(count, 3)

    def add(self, ids, rows):
        self.ids, self.rows = torch.cat([self.ids, ids]), torch.cat([self.rows, rows])

    def saveable_factories(self):
        return {"log": lambda name: Attributes(self, ("ids", "rows"), name)}


class Converted(SaveableObject):
    def __init__(self, read, write, name):
        super().__init__(None, [SaveSpec(read, "", name)], name)
        self.write = write

    def restore(self, restored_tensors, restored_shapes):
        self.write(restored_tensors[0])


def tensors_of(saved):
    return [record.tensor.detach().clone() for record in saved]


def plainly(owner, attribute, key):
    made = owner.saveable_factories()[attribute](name=key)
    saveables = made if isinstance(made, list) else [made]
    return [(spec.name, spec.tensor, spec.slice_spec) for one in saveables for spec in one.specs]


def assert_saves(save, owner, attribute, key="some/key"):
    found, expected = save(key), plainly(owner, attribute, key)
    assert [(one.name, one.slice_spec) for one in found] == [one[::2] for one in expected]
    torch.testing.assert_close([one.tensor for one in found], [one[1] for one in expected])


def assert_only_replayed(*functions):
    for function in functions:
        counts = emberjit.stats(function)
        assert counts.replayed == counts.calls > 0, emberjit.explain(function)


def reloaded(folder, model, *examples):
    emberjit.save(emberjit.jit(model), folder / "model.safetensors", examples=examples)
    return emberjit.load(folder / "model.safetensors")


def test_slices_are_listed_flat_and_regrouped():
    boxes = [(0, 2, 0, 4), (2, 3, 0, 4), (5, 1, 0, 4)]
    variable, other = Partitioned(boxes, fill=1.0), Partitioned(boxes)
    ((name, (save, restore)),) = trace_save_restore_function_map(variable).items()
    assert name == "variable"
    for key in "a", "ünï/cödé {0} %s", "":
        assert_saves(save, variable, name, key)
    restore(*(block.clone() for block in other.blocks.values()))
    torch.testing.assert_close(variable.blocks, other.blocks)
    assert_only_replayed(save, restore)


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        ((torch.ones(2, 4),), ValueError, "Partitioned.variable is restored from 2 tensors, not 1"),
        ((torch.ones(2, 4), torch.ones(4, 4).double()), TypeError, "float32, not torch.float64"),
        ((torch.ones(2, 4), torch.ones(4)), ValueError, "must have rank 2, not 1"),
        ((torch.ones(2, 4), torch.ones(1, 4)), ValueError, r"shape \(4, 4\), not \(1, 4\)"),
        ((torch.ones(2, 4), [1.0]), TypeError, "must be a tensor, not a list"),
    ],
)
def test_restore_checks_before_it_changes_anything(tensors, error, message):
    variable = Partitioned([(0, 2, 0, 4), (2, 4, 0, 4)])
    before = copy.deepcopy(variable.blocks)
    with pytest.raises(error, match=message):
        trace_save_restore_function_map(variable)["variable"].restore(*tensors)
    torch.testing.assert_close(variable.blocks, before)


def test_tracing_changes_no_state():
    class Noisy:
        def __init__(self):
            self.value, self.reads, self.restores = torch.ones(3), 0, torch.zeros(())

        def read(self):
            self.reads += 1
            return self.value + torch.rand(3)

        def write(self, tensor):
            self.value.copy_(tensor)
            self.restores += 1

        def saveable_factories(self):
            return {"value": lambda name: Converted(self.read, self.write, name)}

    noisy, stream = Noisy(), torch.get_rng_state()
    save, restore = trace_save_restore_function_map(noisy)["value"]
    assert (noisy.value.tolist(), noisy.reads, noisy.restores) == ([1, 1, 1], 0, 0)
    assert torch.equal(torch.get_rng_state(), stream)
    restore(save("key")[0].tensor)
    assert (noisy.reads, noisy.restores) == (1, 1)
    torch.set_rng_state(stream)
    torch.testing.assert_close(noisy.value, 1 + torch.rand(3))


@pytest.mark.parametrize(
    "spell",
    [
        lambda name, field: name + "/" + field,
        lambda name, field: f"{field!r}:{name!s:>12}",
        lambda name, field: "{}.{part}".format(name, part=field),  # noqa: UP032
        lambda name, field: "%s_%s" % (name, field),  # noqa: UP031
        lambda name, field: "/".join([name, field]),
    ],
)
def test_the_key_is_a_run_time_string_after_loading_too(tmp_path, spell):
    model = nn.Linear(2, 2)
    model.saveable_factories = lambda: {"b": lambda name: Attributes(model, ["scale"], name, spell)}
    model.scale = torch.ones(2)
    loaded = reloaded(tmp_path, model, (torch.ones(2),))
    for key in "b", "other/key", "third":
        assert_saves(trace_save_restore_function_map(loaded)["b"].save, model, "b", key)


def test_given_factories_replace_the_objects_own_and_empty_ones_are_skipped():
    log = Log(2)
    given = [
        FactoryData("rows", lambda name: [torch.ones(1), Attributes(log, ["rows"], name)]),
        FactoryData("tensor", torch.ones(2)),
        FactoryData("made tensor", lambda name: torch.ones(2)),
        FactoryData("nothing", lambda name: []),
        FactoryData("none", lambda name: None),
    ]
    pairs = trace_save_restore_function_map(log, given)
    assert list(pairs) == ["rows"]
    assert [one.name for one in pairs["rows"].save("k")] == ["k-rows"]
    assert trace_save_restore_function_map(log, []) == trace_save_restore_function_map(3) == {}
    with pytest.raises(TypeError, match="records with a `name` and a `factory`, not a str"):
        trace_save_restore_function_map(log, ["rows"])
    with pytest.raises(TypeError, match="key is a str, not a int"):
        pairs["rows"].save(3)


class Bytes:
    def __init__(self):
        self.data = bytearray(b"abc")

    def write(self, tensor):
        self.data[:] = bytes(tensor.tolist())

    def saveable_factories(self):
        return {"raw": lambda name: Converted(lambda: torch.tensor([*self.data]), self.write, name)}


class Relative(Log):
    def saveable_factories(self):
        return {"log": lambda name: Attributes(self, ["ids"], os.path.basename(name))}


@pytest.mark.parametrize(
    ("owner", "label"),
    [(Bytes(), "Bytes.raw"), (Relative(2), "Relative.log"), (Counts({1: 2.0}), "Counts.table")],
)
def test_what_a_trace_cannot_capture_is_refused_by_name(tmp_path, owner, label):
    before = repr(vars(owner))
    with pytest.raises(ValueError, match=f"cannot trace {label}: .*the saveable `{label}`"):
        trace_save_restore_function_map(owner)
    model = nn.Identity()
    model.part = owner
    with pytest.raises(ValueError, match=f"cannot save Identity: .*the saveable `{label}`"):
        reloaded(tmp_path, model, (torch.ones(1),))
    assert repr(vars(owner)) == before
    assert not os.listdir(tmp_path)


def test_a_table_is_saved_at_other_sizes_than_traced():
    table, other = emberjit.DynamicEmbedding(3), emberjit.DynamicEmbedding(3)
    table(torch.arange(2))
    save, restore = trace_save_restore_function_map(table)["table"]
    assert len(table) == 2
    for count in 50, 7:
        table(torch.arange(count) * 3)
        assert_saves(save, table, "table")
    other(torch.arange(200) - 9)
    restore(*(one[1] for one in plainly(other, "table", "")))
    torch.testing.assert_close(table.state_dict(), other.state_dict())
    assert emberjit.stats(save).replayed


def test_a_map_is_saved_at_other_sizes_than_traced():
    small = emberjit.TensorMap({1: torch.ones(2)})
    large = emberjit.TensorMap({str(n): torch.rand(n) for n in range(5)})
    save, restore = trace_save_restore_function_map(small)["entries"]
    assert_saves(save, small, "entries")
    for wanted in large, emberjit.TensorMap():
        assert restore(*(one[1] for one in plainly(wanted, "entries", ""))) == wanted
    assert len(small) == 1
    assert_only_replayed(save)


class Remembering(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.linear, self.log = nn.Linear(3, 3), Log(count)
        self.calls, self.mean, self.scale = 0, np.zeros(3, np.float32), torch.ones(3)
        self.seen = emberjit.TensorMap()

    def forward(self, ids, rows):
        self.log.add(ids, rows)
        self.calls += 1
        self.seen = self.seen.insert(ids.sum(), rows)
        self.scale *= 0.5
        total = self.linear(self.log.rows).sum(0) + self.log.ids.sum()
        return total * self.scale + self.calls + self.seen.size()

    def saveable_factories(self):
        def count(tensor):
            self.calls = int(tensor)

        return {
            "calls": lambda name: Converted(lambda: torch.tensor(self.calls), count, name),
            "scale": lambda name: self.scale,
        }


def batch(count):
    return torch.randint(1000, (count,)), torch.rand(count, 3)


@pytest.mark.parametrize("count", [0, 1, 4])
def test_a_loaded_saveable_takes_sizes_that_were_not_traced(tmp_path, count):
    loaded = reloaded(tmp_path, Remembering(count), batch(2))
    save, restore = trace_save_restore_function_map(loaded.log)["log"]
    for size in 9, 0, 1, 3:
        log = Log(size)
        restore(log.ids, log.rows)
        assert_saves(save, log, "log", f"key {size}")
    with pytest.raises(ValueError, match=r"dtype torch\.int64, and found torch\.float32"):
        restore(torch.ones(2), torch.ones(2, 3))


def test_checkpoints_pass_between_a_model_and_its_loaded_program(tmp_path):
    model, path = Remembering(2), tmp_path / "checkpoint"
    loaded = reloaded(tmp_path, model, batch(2))
    for source, target in (model, loaded), (loaded, model):
        for count in 3, 5:
            source(*batch(count))
        emberjit.Checkpoint({"model": source}).save(path)
        emberjit.Checkpoint({"model": target}).restore(path)
        for args in map(batch, (2, 4, 4)):
            torch.testing.assert_close(loaded(*args), model(*args))
    assert emberjit.stats(loaded).replayed


def test_a_loaded_object_gives_its_stored_pair_and_is_saved_anew(tmp_path):
    model = Remembering(2)
    inner = reloaded(tmp_path, model, batch(2))
    assert trace_save_restore_function_map(inner.log) == trace_save_restore_function_map(inner.log)

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, ids, rows):
            return -self.inner(ids, rows)

    outer, log = reloaded(tmp_path, Outer(), batch(2)), Log(6)
    save, restore = trace_save_restore_function_map(outer.inner.log)["log"]
    restore(log.ids, log.rows)
    assert_saves(save, log, "log")
    model.log, args = log, batch(3)
    torch.testing.assert_close(outer(*args), -model(*args))


def test_an_object_in_a_closure_keeps_its_saveables(tmp_path):
    log = Log(3)
    loaded = reloaded(tmp_path, lambda x: x + log.rows.sum(0), (torch.ones(3),))
    other = Log(5)
    trace_save_restore_function_map(loaded.log)["log"].restore(other.ids, other.rows)
    torch.testing.assert_close(loaded(torch.ones(3)), 1 + other.rows.sum(0))
