"""What a stored program means, shown on programs that are written out here."""

import copy
import dataclasses
import pickle
import warnings

import numpy as np
import pytest
import torch
from assembling import Path, bundle, either, reloaded
from stored_state import assert_same
from torch import nn

import emberjit
from emberjit.saving._programs import checked, operations
from emberjit.saving._programs.data import Modes, Raise, Record, State

CALLS = 4


def compiled_results(loaded, *args, **keywords):
    """Of calls that run plainly, that record, and that replay."""
    before = emberjit.stats(loaded).replayed
    results = [loaded(*args, **keywords) for _ in range(CALLS)]
    counts = emberjit.stats(loaded)
    assert counts.replayed > before and not counts.fallbacks, emberjit.explain(loaded)
    return results


def linear():
    path = Path()
    result = path("nn.linear", path.argument("x"), path.read("layer.weight"))
    state = [("layer.weight", "parameter", nn.Parameter(torch.eye(3) * 2))]
    return bundle(path.give(path("torch.tanh", result)), state=state)


def test_a_loop_on_data_with_state(tmp_path):
    start, again, done = Path(), Path(1), Path(1)
    again.require(again("gt", again("Tensor.item", again("Tensor.sum", again.parameters[0])), 1))
    again.commit()
    again.write("halvings", again("add", again.read("halvings"), 1))
    halved = again("Tensor.__truediv__", again.parameters[0], 2)
    body = either(again.jump(1, halved), done.give(done.parameters[0]))
    stored = bundle(start.jump(1, start.argument("x")), body, state=[("halvings", "value", 0)])
    loaded = reloaded(tmp_path, stored)
    for result in compiled_results(loaded, torch.tensor([4.0, 4.0])):
        assert result.tolist() == [0.5, 0.5]
    assert loaded(x=torch.tensor([0.25])).item() == 0.25 and loaded.halvings == 3 * CALLS


def test_a_call_that_fits_nothing_says_what_came_nearest(tmp_path):
    far, near = Path(), Path()
    far.require(False, "something else")
    near.require(True)
    near.require(near("eq", near("Tensor.ndim", near.argument("x")), 2), "a matrix", "net.py:7")
    for path in far, near:
        path.commit()
    loaded = reloaded(tmp_path, bundle(either(far.give(0), near.give(1))))
    assert compiled_results(loaded, torch.eye(2)) == [1] * CALLS
    with pytest.raises(ValueError, match=r"call: expected a matrix, and found 1 \(net.py:7\)\. "):
        loaded(torch.ones(2))


def test_errors_name_the_originals_line(tmp_path):
    path = Path()
    path("torch.mm", path.argument("x"), path.argument("x"), line="net.py:3")
    loaded = reloaded(tmp_path, bundle(path.end(Raise("KeyError", ("gone",), "net.py:4"))))
    for _ in range(CALLS):
        with pytest.raises(RuntimeError, match=r"saved from net\.py:3"):
            loaded(torch.ones(2))
        with pytest.raises(KeyError, match=r"(?s)gone.*saved from net.py:4"):
            loaded(torch.eye(2))


def test_a_programs_own_modes_hold_for_one_step(tmp_path):
    path = Path()
    x = path.argument("x")
    modes = Modes(False), Modes(None, (("cpu", torch.bfloat16),)), None
    stored = bundle(path.give([path("torch.mm", x, x, modes=one) for one in modes]))
    for results in compiled_results(reloaded(tmp_path, stored), torch.eye(2).requires_grad_()):
        assert [one.requires_grad for one in results] == [False, True, True]
        assert [one.dtype for one in results] == [torch.float32, torch.bfloat16, torch.float32]


@pytest.mark.parametrize("kind", ["namedtuple", "dataclass", "mapping"])
def test_records_keep_their_fields(tmp_path, kind):
    path = Path()
    made = path("make", Record("Output", kind, ("logits", "loss")), path.argument("x"), None)
    for result in compiled_results(reloaded(tmp_path, bundle(path.give(made))), 3):
        assert repr(pickle.loads(pickle.dumps(result))) == "Output(logits=3, loss=None)"
        assert dataclasses.is_dataclass(result) if kind == "dataclass" else result[0] == 3


def test_state_may_have_any_name(tmp_path):
    names = ["forward", "_code", "_modules", "__class__", "training", "a b.0.é", "keys.items"]
    path = Path()
    for name in names:
        path.write(name, path("add", path.read(name), 1))
    state = [(name, "value", 10 * n) for n, name in enumerate(names)]
    loaded = reloaded(tmp_path, bundle(path.give([path.read(one) for one in names]), state=state))
    assert compiled_results(loaded)[-1] == [10 * n + CALLS for n in range(len(names))]


def test_ties_and_views_outlast_copying_and_saving_again(tmp_path):
    stored, array = linear(), np.arange(4.0)
    more = State("tied", "parameter", "layer.weight"), State("a", "value"), State("b", "value")
    program = dataclasses.replace(stored.program, state=stored.program.state + more)
    values = {**stored.values, "a": array, "b": array[2:]}
    loaded = reloaded(tmp_path, dataclasses.replace(stored, program=program, values=values))
    emberjit.save(loaded, tmp_path / "again")
    again = emberjit.load(tmp_path / "again")
    assert np.shares_memory(again.a, again.b)
    for one in copy.deepcopy(loaded), again:
        assert one.tied is one.layer.weight and one.tied is not loaded.tied
        one.tied.detach().zero_()
        assert not one(torch.ones(3)).any() and loaded(torch.ones(3)).all()


def test_fine_tuning_and_checkpoints(tmp_path):
    loaded, eager = reloaded(tmp_path, linear()), nn.Linear(3, 3, bias=False)
    eager.load_state_dict(loaded.layer.state_dict())
    checkpoint = emberjit.Checkpoint({"model": loaded})
    checkpoint.save(tmp_path / "before")
    x = torch.linspace(-1, 1, 6).view(2, 3)
    for model, forward in (loaded, loaded), (eager, lambda x: eager(x).tanh()):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(CALLS):
            optimizer.zero_grad()
            forward(x).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(loaded.layer.weight, eager.weight)
    assert emberjit.stats(loaded).replayed
    checkpoint.restore(tmp_path / "before")
    torch.testing.assert_close(loaded(x), (2 * x).tanh())


@pytest.mark.parametrize("saved_on", ["cpu", "cuda:0"])
@pytest.mark.parametrize("device", ["cpu", "meta", torch.device("meta")])
def test_load_moves_the_state_and_every_spelling_of_the_device(tmp_path, saved_on, device):
    path, home = Path(), torch.device(saved_on)
    zero = path("torch.zeros", 1, device=home)
    made = [zero, path.read("weight"), path.read("plain"), path("Tensor.to", zero, home.type)]
    made += [path("torch.ones", 1, device=one) for one in (saved_on, torch.device(home.type))]
    made += [path("Tensor.cuda", zero)] if home.type == "cuda" else []
    state = [("weight", "buffer", torch.ones(1)), ("plain", "value", torch.ones(1))]
    if home.type == "cuda" and torch.cuda.is_available():
        state = [(name, kind, value.to(home)) for name, kind, value in state]
    reloaded(tmp_path, bundle(path.give(made), state=state, device=saved_on))
    loaded = emberjit.load(tmp_path / "sample.safetensors", device=device)
    assert {one.device for one in loaded()} == {torch.device(device)}


def test_a_change_of_dtype_or_of_mode_is_not_silent(tmp_path):
    loaded = reloaded(tmp_path, linear())
    with pytest.raises(TypeError, match=r"cannot change from torch\.float32 to torch\.float16"):
        loaded.half()
    assert loaded.layer.weight.dtype is torch.float32
    with pytest.warns(UserWarning, match="saved in training mode"):
        reloaded(tmp_path, bundle(Path().give(None), training=True)).eval()


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    emberjit.save(reloaded(tmp_path, linear()), "~/new folder/é 模型")
    for path in "~/new folder/é 模型", tmp_path / "new folder" / "é 模型":
        assert list(emberjit.load(path).state_dict()) == ["layer.weight"]


def test_numpy_calls_fuse_through_their_check(tmp_path):
    path = Path()
    stored = bundle(path.give(path("numpy.add", path("numpy.tanh", path.argument("x")), 1.0)))
    loaded, x = reloaded(tmp_path, stored), np.linspace(0, 1, 500)
    np.testing.assert_allclose(compiled_results(loaded, x)[-1], np.tanh(x) + 1)
    assert (emberjit.stats(loaded).cuts, emberjit.stats(loaded).kernels) == (0, 1)


def stand_in_calls():
    """Good calls of operations that run as other code than their library's."""
    torch.manual_seed(0)
    wave, x = torch.randn(3, 4, 5, dtype=torch.complex64), torch.randn(2, 3, 4)
    for name in "irfftn", "irfft2", "hfftn", "hfft2":
        for keywords in {}, {"s": (3, 7), "norm": "ortho"}, {"s": (-1, -1), "dim": (2, 0)}:
            yield f"fft.{name}", (wave,), keywords
    yield "torch.weight_norm", (x, torch.randn(1, 3, 1), 1), {}
    yield "torch.view_copy", (x, (6, 4)), {}
    yield "Tensor.new", (x, [1, 2]), {}
    bags = x[0], torch.tensor([0, 2, 1]), torch.tensor([0, 1, 3]), False, 2, False, None, True
    yield "torch.embedding_bag", bags, {}
    yield "torch.ctc_loss", (x.log_softmax(2), torch.tensor([[1, -1]] * 3), [2] * 3, [1] * 3), {}
    packed = nn.utils.rnn.pack_padded_sequence(x, [2, 2, 1])
    yield "torch.pack_padded_sequence", (x, torch.tensor([2, 2, 1]), False), {}
    yield "torch.pad_packed_sequence", (*packed[:2], False, 0.0, 2), {}
    weights = list(nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2).parameters())
    rest = (torch.randn(4, 3, 2), torch.randn(4, 3, 3)), weights, True, 2, 0.0, False, True
    yield "torch.lstm", (x, *rest, False), {}
    yield "torch.lstm", (*packed[:2], *rest), {}
    layer = nn.TransformerEncoderLayer(4, 2, 8)
    heads = 4, 2, *layer.self_attn.parameters()
    norms = *layer.norm1.parameters(), *layer.norm2.parameters()
    linears = *layer.linear1.parameters(), *layer.linear2.parameters()
    padding = torch.tensor([[False, False, True], [False] * 3])
    for mask, kind in (None, None), (padding, 1), (torch.ones(3, 3).triu(1).bool(), 0):
        yield "torch.native_multi_head_attention", (x, x, x, *heads, mask, True, True, kind), {}
        for first in False, True:
            options = first, first, 1e-5, *norms, *linears, mask, kind
            yield "torch.transformer_encoder_layer_fwd", (x, *heads, *options), {}


@torch.no_grad()
def test_stand_ins_give_what_their_originals_do():
    for name, args, keywords in stand_in_calls():
        with warnings.catch_warnings(action="ignore"):
            expected = operations._functions()[name](*args, **keywords)
        actual = checked.CHECKED[name](*args, **keywords)
        torch.testing.assert_close(actual, expected, msg=lambda text, n=name: f"{n}: {text}")


def test_empty_shows_no_old_memory():
    for name, args in ("torch.empty", (999,)), ("Tensor.new", (torch.ones(1), 999)):
        torch.ones(999)
        assert_same(operations.function_of(name)(*args), torch.zeros(999))
