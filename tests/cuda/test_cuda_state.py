"""Tables, checkpoints and saved programs on a GPU, beside their twins on the CPU."""

import copy

import pytest
import torch
from devices import is_fused, needs_gpu, never_waiting, report
from torch import nn

import emberjit
from emberjit.backends.cuda import tables

pytestmark = [needs_gpu, pytest.mark.filterwarnings("error:DynamicEmbedding uses torch's own")]


def twins(**options):
    host = emberjit.DynamicEmbedding(6, **options)
    return host, copy.deepcopy(host).cuda()


def assert_close(found, expected):
    assert found.is_cuda
    torch.testing.assert_close(found.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("max_size", [None, 40])
def test_a_table_follows_the_cpus_through_growth_and_eviction(dtype, max_size):
    host, table = twins(max_size=max_size, padding_id=0, dtype=dtype)
    draw = torch.Generator().manual_seed(0)
    for turn in range(12):
        ids = torch.randint(-30, 30, (3, 4), generator=draw) << 40
        given = ids[ids != 0].repeat(2)
        rows = torch.randn(len(given), 6, generator=draw)
        for one, device in (host, "cpu"), (table, "cuda"):
            if turn % 3 == 0:
                one.insert(given.to(device), rows.to(device))
            elif turn % 3 == 1:
                one.train()(ids.to(device))
            else:
                one.erase(ids.to(device))
        every = torch.arange(-30, 30) << 40
        assert_close(table.eval()(every.cuda()), host.eval()(every))
        assert_close(table.contains(every.cuda()), host.contains(every))
    assert table._table.index._mirror is not None


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_and_gradients(mode, training):
    ids, offsets, results = torch.tensor([5, 0, 9, 5, 7, 3]), torch.tensor([0, 3, 3]), []
    for one, device in zip(twins(padding_id=0), ("cpu", "cuda")):
        one(ids[:4].to(device))
        pooled = one.train(training).bag(ids.to(device), offsets.to(device), mode)
        (pooled.square().sum() + one(ids.to(device)).sum()).backward()
        results.append((pooled, one.weight.grad))
    for expected, found in zip(*results):
        assert_close(found, expected)


@torch.no_grad()
def test_serving_never_waits_for_the_gpu():
    _, table = twins()
    ids = torch.arange(8, device="cuda")
    expected = table(ids)
    table.eval()(ids)
    with never_waiting():
        found = table(ids)
    assert torch.equal(found, expected)


def test_a_wrong_kernel_of_the_table_is_caught(monkeypatch):
    source = tables.source().replace("values[item] = found;", "values[item] = {};")
    monkeypatch.setattr(tables, "source", lambda: source)
    monkeypatch.setattr(tables, "_tried", tables._tried.__wrapped__)
    host, table = twins()
    with pytest.warns(RuntimeWarning, match="kernel to read rows gave a wrong result"):
        assert_close(table(torch.arange(3).cuda()), host(torch.arange(3)))


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh() + torch.arange(3, device=x.device)


@torch.no_grad()
@pytest.mark.parametrize(("saved_on", "device"), [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", None)])
def test_a_program_loads_on_another_device(tmp_path, saved_on, device):
    model, x = Shifted(4, 3).to(saved_on), torch.randn(5, 4)
    emberjit.save(emberjit.jit(model), tmp_path / "model", examples=[(x.to(saved_on),)])
    loaded, device = emberjit.load(tmp_path / "model", device=device), device or saved_on
    for _ in range(4):
        torch.testing.assert_close(loaded(x.to(device)), model.to(device)(x.to(device)))
    assert is_fused(loaded) if device == "cuda" else emberjit.stats(loaded).kernels, report(loaded)


def test_a_checkpoint_passes_between_devices(tmp_path):
    first, host, last = nn.Linear(4, 3).cuda(), nn.Linear(4, 3), nn.Linear(4, 3).cuda()
    for source, target in (first, host), (host, last):
        emberjit.Checkpoint({"model": source}).save(tmp_path / "model")
        emberjit.Checkpoint({"model": target}).restore(tmp_path / "model")
    torch.testing.assert_close(last.state_dict(), first.state_dict())
