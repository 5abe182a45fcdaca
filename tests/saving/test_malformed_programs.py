"""A file's program is refused unless it is well formed, and then reaches only what it is given."""

import json
import sys
import warnings

import numpy as np
import pytest
import torch
from assembling import Path, bundle, reloaded
from program_fuzzing import fuzz

import emberjit
from emberjit.saving import _container
from emberjit.saving._programs import files, validation
from emberjit.saving._programs.data import Record

ARGUMENTS = {"ref": 0}


def program(*steps, tests=(), exit=None, state=(), values=None, **more):
    """A document as JSON, which no writer has checked."""
    alternative = {"tests": list(tests), "steps": list(steps), "exit": exit or {"return": None}}
    blocks = [{"parameters": 1, "alternatives": [alternative]}]
    stored = {"name": "sample", "device": "cpu", "training": False, "state": list(state)}
    stored |= {"saveables": [], "untaken_branches": [], "fixed_sizes": []}
    stored["functions"] = {"forward": {"positional": ["x"], "defaults": {}, "blocks": blocks}}
    return {"program": stored | more, "values": values or {}}


def call(name, *args, **more):
    return {"call": name, "args": list(args)} | more


def holding(value, *steps, kind="value", name="s"):
    return program(*steps, state=[{"name": name, "kind": kind}], values={name: value})


def record(*fields, kind="dataclass"):
    made = {"record": {"name": "R", "kind": kind, "fields": list(fields)}}
    return program(call("make", made, *[0] * len(fields)))


def load_document(folder, document, tensors=None):
    bits = torch.ones(2, dtype=torch.uint8)
    given = {"t": torch.ones(2), "bits": bits, "sparse": torch.eye(2).to_sparse()}
    given["bools"] = bits.view(torch.bool)
    chosen = {name: one for name, one in given.items() if f'"{name}"' in json.dumps(document)}
    _container.write(folder / "file", "program", 1, document, tensors or chosen)
    return emberjit.load(folder / "file")


def test_the_documents_here_are_sound_but_for_their_faults(tmp_path):
    document = holding({"tensor": "t"}, {"read": "s"}, call("Tensor.add_", {"ref": 1}, 1))
    loaded = load_document(tmp_path, document)
    assert loaded() is None and loaded.s.tolist() == [2, 2]


FORBIDDEN = """
eval exec getattr __import__ open os.system torch.load torch.save torch.from_file torch.ops.aten.add
torch.as_strided Tensor.as_strided_ Tensor.set_ Tensor.resize_ Tensor.data_ptr Tensor.apply_
Tensor.untyped_storage Tensor.register_hook Tensor.__class__ Tensor.__reduce_ex__ torch.frombuffer
torch.empty_strided torch.sparse_coo_tensor numpy.load numpy.fromfile numpy.ndarray ndarray.view
ndarray.ctypes ndarray.tofile DynamicEmbedding._load
"""
PAIR = [{"name": "a", "kind": "buffer"}, {"name": "b", "kind": "buffer"}]
MALFORMED = [
    *((program(call(name)), "is not among those.*saved with torch") for name in FORBIDDEN.split()),
    (None, "should be a dict"),
    (program({"exec": "1"}), "is no instruction"),
    (program(call("neg", {"ref": 1})), "value 1 is used before it is made"),
    (program(call("neg", {"ref": -1})), "out of range"),
    (program(call("neg", {"ref": True})), "should be a int"),
    (program(exit={"return": {"ref": 1}}), "used before it is made"),
    (program(exit={"jump": 1, "args": []}), "no block 1"),
    (program(exit={"jump": 0, "args": []}), "does not take 0 values"),
    (program(exit={"raise": "SystemExit", "args": []}), "unknown error"),
    (program({"read": "_code"}), "there is no state"),
    (program(call("len", {"bytes": "AA=="})), "cannot be a constant"),
    (program(call("len", {"dtype": "qint8"})), "cannot be a constant"),
    (program(call("len", {"constant": "torch.sparse_coo"})), "cannot be a constant"),
    (program(call("len", {"numpy.dtype": ["|O"]})), "holds objects"),
    (program(call("len", {"type": "type"})), "not among the types"),
    (program(call("len", {"pickle": "gAN9"})), "unknown tag"),
    (program(call("len", json.loads("[" * 200 + "]" * 200))), "nested over 100 deep"),
    (program(call("len", autocast={"cpu": "int8"})), "autocast cannot be to"),
    (program(call("make", ARGUMENTS)), "takes a record"),
    (record("__array_interface__"), "cannot name a record or a field"),
    (record("a=print()"), "cannot name a record or a field"),
    (record("a", "a"), "a field twice"),
    (record(kind="class"), "unknown kind"),
    (program(device="nowhere"), "is no device"),
    (program(functions={"f": {"positional": [], "defaults": {}, "blocks": []}}), "first block"),
    (program(saveables=[dict(owner="", attribute="a", save="x", restore="x")]), "lacks a function"),
    (program(state=PAIR), "has no value"),
    (program(state=PAIR[:1] * 2), "two pieces of state"),
    (program(state=[PAIR[0] | {"same_as": "a"}]), "tied to nothing"),
    (program(state=[PAIR[0], {"name": "a.b", "kind": "value"}]), "also holds state"),
    (program(state=PAIR, values={"a": {"tensor": "bits"}, "b": {"tensor": "bools"}}), "bools and"),
    (program(tests=[{"write": "a", "value": 1}], state=PAIR), "written among the tests"),
    (holding(1, name="a..b"), "no dotted name"),
    (holding(1, name="a." * 70), "over 64 parts"),
    (holding(1, kind="parameter"), "is no parameter"),
    (holding(1, kind="os.system"), "unknown kind"),
    (holding({"tensor": "absent"}), "lacks the tensor"),
    (holding({"tensor": "sparse"}, {"read": "s"}), "it is not dense"),
    (holding([{"tensor": "sparse"}]), "must be dense"),
    (holding({"object": {"kind": "Popen", "parts": {}}}), "unknown kind 'Popen'"),
    (holding({"object": {"kind": "TensorMap", "parts": {}}}), "cannot be made"),
    (holding({"generator": {"device": "cpu", "state": "bits"}}), "cannot be made"),
    (holding({"program": program()}), "only an object can hold a program"),
]


def test_malformed_programs_are_refused_by_name(tmp_path):
    for document, reason in MALFORMED:
        with pytest.raises(ValueError, match=f"cannot read {tmp_path}.*{reason}"):
            load_document(tmp_path, document)


@pytest.mark.parametrize("limit", ["MAX_INSTRUCTIONS", "MAX_BLOCKS", "MAX_STATE"])
def test_limits_are_met_before_anything_is_decoded(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(validation, limit, 0)
    with pytest.raises(ValueError, match=f"cannot read {tmp_path}.*over 0 .*which is the limit"):
        load_document(tmp_path, holding(1, "no instruction"))


@pytest.mark.parametrize(
    "kind, version, reason",
    [("program", 2, "version 2.*upgrade"), ("checkpoint", 1, "checkpoint, and not a program")],
)
def test_other_files_are_named(tmp_path, kind, version, reason):
    _container.write(tmp_path / "file", kind, version, program(), {})
    with pytest.raises(ValueError, match=f"cannot read {tmp_path}.*{reason}"):
        emberjit.load(tmp_path / "file")


@pytest.mark.parametrize(
    "inner, step, reason",
    [
        ("s.base", {"write": "s", "value": 1}, "the module 's' cannot be replaced"),
        ("s._table", {"read": "s"}, "cannot be inside"),
        ("s.weight", {"read": "s"}, "cannot be inside"),
    ],
)
def test_a_table_keeps_its_own_state(tmp_path, inner, step, reason):
    state = [("s", "DynamicEmbedding", emberjit.DynamicEmbedding(2))]
    tensors = {}
    values = files._document(bundle(Path().give(None), state=state), "", tensors)["values"]
    entries = [{"name": "s", "kind": "DynamicEmbedding"}, {"name": inner, "kind": "buffer"}]
    with pytest.raises(ValueError, match=reason):
        document = program(step, state=entries, values=values | {inner: None})
        load_document(tmp_path, document, tensors)


def by_interface(path, own):
    made = path("make", Record("R", "mapping", ()))
    parts = "data", (own.data_ptr(), False), "shape", (1,), "typestr", "<f4", "version", 3
    path("setitem", made, "__array_interface__", path("dict", *parts))
    path("setitem", path("numpy.asarray", made), 0, 0)


def numbers(path, *values):
    return path("torch.tensor", list(values))


def bags(path, indices, offsets):
    weight = path("torch.ones", 2, 2)
    path("torch.embedding_bag", weight, numbers(path, *indices), numbers(path, *offsets))


@pytest.mark.parametrize(
    "write, reason",
    [
        (by_interface, "cannot set the key"),
        (lambda p, own: p("Tensor.new", p.argument("x"), cdata=own._cdata), "sizes or data"),
        (lambda p, _: p("numpy.full", 2, 255, ("u1", [("b", "?")])), "hold numbers"),
        (lambda p, _: p("numpy.array", [None]), "hold numbers"),
        (lambda p, _: p("Tensor.view", p.argument("x"), torch.bool), "numbers as bools"),
        (lambda p, _: p("torch.asarray", "text", dtype=torch.uint8), "asarray takes"),
        (lambda p, _: p("torch.ones", 9, out=p.argument("x")), "`out` must have the shape"),
        (lambda p, _: p("field", p.argument("x"), "_base"), "no field"),
        (lambda p, _: p("field", p.parameters[0], "__class__"), "__dict__"),
        (lambda p, _: p("DynamicEmbedding.keys", p.argument("x")), "expected a DynamicEmbedding"),
        (lambda p, _: bags(p, [0, 1 << 40], [0]), "index out of range"),
        (lambda p, _: bags(p, [0, 1], [0, 9, 1]), "offset is out of range"),
    ],
)
def test_allowed_operations_reach_no_other_memory(tmp_path, write, reason):
    own, path = torch.ones(1), Path()
    write(path, own)
    loaded = reloaded(tmp_path, bundle(path.give(None)))
    for _ in range(3):
        with pytest.raises(Exception, match=reason), warnings.catch_warnings(action="ignore"):
            loaded(torch.ones(1))
    assert own.item() == 1


@pytest.mark.parametrize("operation", ["Tensor.__getitem__", "torch.embedding", "torch.take"])
def test_a_kernel_that_ran_with_good_indices_refuses_bad_ones(tmp_path, operation):
    path = Path()
    rows = path(operation, path.argument("x"), path("Tensor.add", path.argument("at"), 1))
    loaded = reloaded(tmp_path, bundle(path.give(path("torch.tanh", rows)), positional=("x", "at")))
    for size in 50, 60, 70, 70, 70:
        loaded(torch.ones(size, 8), torch.arange(40))
    assert emberjit.stats(loaded).kernels and emberjit.stats(loaded).replayed
    for size, first in (70, 1 << 40), (70, -(1 << 40)), (3, 0):
        with pytest.raises(IndexError):
            loaded(torch.ones(size, 8), torch.arange(40) + first)


@pytest.mark.parametrize("around", ["{}", "x\n{}\n#", "'+{}+'", '"+{}+"', '"""\n{}\n"""', "a={},b"])
def test_text_in_a_file_stays_text(tmp_path, monkeypatch, around):
    """The JIT generates Python, in which every name and string of a program may turn up."""
    monkeypatch.setattr("builtins.mark", (marks := []).append, raising=False)
    text, path = around.format("mark(1)"), Path()
    x = path("torch.tanh", path.argument(text), line=text)
    path.require(path("same", path.read(text), text), text, text)
    path.commit()
    path.write(text, path("format", path.read(text), ""))
    sizes = path("dict", text, path("Tensor.add", x, path.read(f"part {text}.{text}")))
    state = [(text, "value", text), (f"part {text}.{text}", "buffer", torch.ones(2))]
    stored = bundle(path.give((sizes, text)), positional=(text,), state=state, name=text)
    loaded = reloaded(tmp_path, stored)
    for _ in range(4):
        result, shown = loaded(torch.zeros(2))
        assert result[text].tolist() == [1, 1] and shown == text
    assert emberjit.stats(loaded).replayed and not emberjit.stats(loaded).fallbacks and not marks


def test_loading_imports_and_compiles_nothing_that_the_file_names(tmp_path):
    path = Path()
    made = path("make", Record("antigravity", "dataclass", ("colorsys",)), np.float32(1))
    reloaded(tmp_path, bundle(path.give(made), name="colorsys", state=[("this", "value", 1)]))
    events, is_watching = [], True
    sys.addaudithook(lambda *event: is_watching and events.append(event))
    try:
        emberjit.load(tmp_path / "sample.safetensors")()
    finally:
        is_watching = False
    assert any(name == "open" for name, _ in events)
    for name, args in events:
        assert not name.startswith(("pickle.", "marshal.", "ctypes.dl", "import", "os.", "subproc"))
        assert name != "compile" or b"colorsys" not in args[0]


def test_fuzzed_programs(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        outcomes = fuzz(tmp_path, 60)
    assert outcomes["refused"] > 20 and outcomes["ran"]
