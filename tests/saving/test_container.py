"""What goes into a file comes back as it was."""

import json

import pytest
import safetensors.torch
import torch
from stored_state import assert_same, awkward_tensors, awkward_values

from emberjit.saving import _container, _packing, _values


def round_trip(path, tensors, document=None):
    _container.write(path, "test", 1, document, tensors)
    with _container.Reader(path, {"test": 1}) as file:
        assert file.document == document
        return file.load()


@pytest.mark.parametrize("entries", [_packing.MAX_ENTRIES, 3])
def test_tensors_come_back_as_they_were(tmp_path, monkeypatch, entries):
    monkeypatch.setattr(_packing, "MAX_ENTRIES", entries)
    tensors = awkward_tensors()
    loaded = round_trip(tmp_path / "file", tensors, {"a": [1]})
    assert_same(loaded, tensors)
    assert len(safetensors.torch.load_file(tmp_path / "file")) <= entries + 3
    assert loaded["tied"] is loaded["weight"]
    for state in tensors, loaded:
        for name in "row", "left", "detached", "wave":
            state[name].add_(1)
    assert_same(loaded, tensors)


def test_jagged_and_mkldnn_tensors(tmp_path):
    jagged = torch.nested.nested_tensor([torch.rand(2, 3), torch.rand(1, 3)], layout=torch.jagged)
    tensors = {"jagged": jagged}
    if torch.backends.mkldnn.is_available():
        tensors["mkldnn"] = torch.rand(2, 3).to_mkldnn()
    assert_same(round_trip(tmp_path / "file", tensors), tensors)


def test_other_tools_read_the_values(tmp_path):
    tensors = awkward_tensors()
    round_trip(tmp_path / "file", tensors)
    plain = safetensors.torch.load_file(tmp_path / "file")
    for name in "base", "weight", "transposed", "channels_last", "gaps", "lone conjugate", "mask":
        assert torch.equal(plain[name], tensors[name])
    assert "transposed" in json.loads(plain["emberjit.document"].numpy().tobytes())["tensors"]


def test_a_column_does_not_cost_its_matrix(tmp_path):
    column = torch.rand(300, 1000)[:, 7]
    loaded = round_trip(tmp_path / "file", {"column": column})["column"]
    assert torch.equal(loaded, column)
    assert loaded.untyped_storage().nbytes() == 1200
    assert (tmp_path / "file").stat().st_size < 2000


def test_loaded_tensors_do_not_depend_on_the_file(tmp_path):
    loaded = round_trip(tmp_path / "file", {"x": torch.ones(3_000_000)})["x"]
    (tmp_path / "file").write_bytes(b"")
    assert loaded.resize_(3_000_001)[:-1].sum() == 3_000_000


def test_values_come_back_as_they_were():
    values = awkward_values()
    text = json.dumps(_values.encode(values), allow_nan=False)
    assert_same(_values.decode(json.loads(text)), values)


def test_values_that_would_not_come_back_are_refused():
    class Count(int):
        pass

    loop = []
    loop.append(loop)
    for value, reason in (Count(1), "Count"), ([print], "builtin"), (loop, "contains itself"):
        with pytest.raises(TypeError, match=reason):
            _values.encode(value)
