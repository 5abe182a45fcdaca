"""Runs that replay as CUDA graphs. `make test-simulated` runs these without a GPU."""

import concurrent.futures
import copy
import gc

import pytest
import torch
from checking import assert_same
from devices import agree, logged, needs_gpu, needs_simulation, never_waiting, randn, report, tf32
from torch import nn

import emberjit
from emberjit.backends.cuda import capture, copies, driver
from emberjit.runtime.cuda import replays

pytestmark = needs_gpu
WARM = 8


@pytest.fixture(autouse=True)
def graphs_on(monkeypatch):
    monkeypatch.setenv("EMBERJIT_CUDA_GRAPHS", "1")
    monkeypatch.setattr(replays.Replayer, "is_broken", False)


@pytest.fixture
def model():
    blocks = [layer for _ in range(5) for layer in (nn.Linear(8, 8), nn.SiLU(), nn.LayerNorm(8))]
    return nn.Sequential(*blocks).cuda().requires_grad_(False)


def graphed(function, make=lambda call: [randn(4, 8)], jitted=None):
    """Every call's inputs stay alive, so they all lie at different addresses."""
    kept = []
    jitted = agree(function, lambda call: kept.append(make(call)) or kept[-1], WARM, jitted=jitted)
    assert "CUDA graph, " in report(jitted) or "CUDA graphs, " in report(jitted), report(jitted)
    return jitted


def test_outputs_belong_to_the_caller(model):
    def program(x):
        y = model(x)
        return y, y[1:].t()

    jitted, inputs = graphed(program), [randn(4, 8) for _ in range(3)]
    with never_waiting():
        results = list(map(jitted, inputs))
    assert_same(list(map(program, inputs)), results)
    assert all(view._base is y for y, view in results)


@needs_simulation
def test_a_replay_is_one_launch_between_copies(model):
    jitted, x = graphed(lambda x: model(x)), randn(4, 8)
    with logged() as log:
        jitted(x)
    assert [entry.kind for entry in log] == ["copy", "graph", "copy"]


def test_parameters_that_change_move_or_are_replaced(model):
    def program(x):
        return model(x)

    jitted, first, old = graphed(program), model[0], []
    first.weight.data.mul_(2)
    graphed(program, jitted=jitted)
    old.append(first.weight.data)
    first.weight.data = randn(8, 8)
    graphed(program, jitted=jitted)
    old.append(first.bias)
    first.bias = nn.Parameter(randn(8), requires_grad=False)
    graphed(program, jitted=jitted)
    assert emberjit.stats(jitted).recordings == 1


def test_inputs_that_are_written_or_strided(model):
    def program(x, wide, total):
        total.add_(model(x + wide)[0]).mul_(0.5)
        return total * 2

    def make(call):
        return [randn(8, 8)[::2], randn(8).expand(4, 8), randn(8)]

    jitted, total = graphed(program, make), randn(8)
    jitted(*make(0)[:2], total)
    assert total._version == 2


def test_versions_count_as_in_eager(model):
    def program(x, left, right, other):
        y = model(x)
        left.add_(y[0]), right.add_(y[1])
        return other.data.add_(y[2])

    flat, other = randn(16), randn(8)
    jitted = emberjit.jit(program, strict=True)
    for call in range(1, WARM):
        data = jitted(randn(4, 8), flat[:8], flat[8:], other)
        assert (flat._version, other._version, data._version) == (2 * call, 0, 1)
    assert "replay as 1 CUDA graph" in report(jitted)


def test_a_write_between_other_elements_is_not_copied_back(model):
    def program(x, column):
        return column.add_(model(x)[:, 0])

    kept = [[randn(4, 8), randn(4, 3)[:, 1]] for _ in range(WARM)]
    assert "copying their inputs" in report(agree(program, kept.__getitem__, WARM))


def test_random_streams_are_eagers(model):
    graphed(lambda x: model(nn.functional.dropout(x, 0.5)) + torch.rand_like(x))


def test_numbers_and_sizes_are_not_baked_in(model):
    def program(x, scale):
        return model(x) * scale

    cases = [(4, 0.0), (4, -0.0), (6, 2.5)]
    jitted = emberjit.jit(program, strict=True)
    for rows, scale in cases * WARM:
        x = randn(rows, 8)
        expected, found = program(x, scale), jitted(x, scale)
        assert_same((expected, expected.signbit()), (found, found.signbit()))
    assert "replay as 3 CUDA graphs" in report(jitted)


def test_sizes_that_keep_changing_use_the_launch_loop(model):
    jitted = agree(lambda x: model(x), lambda call: [randn(2 + call, 8)], replays.MOST_CASES + 4)
    assert "one by one: their sizes or numbers keep changing" in report(jitted)


def test_host_reads_and_unknown_calls_lie_between_graphs(model):
    def program(x):
        y = model(x)
        top = y.max().item()
        return model(y.median(0).values + x).add(1), top

    text = report(graphed(program))
    assert text.count("replay as 1 CUDA graph") == 2
    assert "median is launched plainly, outside CUDA graphs: it is not known never to" in text


def test_a_cpu_scalar_is_read_on_every_call(model):
    graphed(lambda x, k: model(x) * k, lambda call: [randn(4, 8), torch.tensor(1.0 + call // 6)])


def test_autocast_casts_the_present_weights(model):
    def program(x):
        with torch.no_grad():
            return model(x).float()

    model.requires_grad_()
    jitted = emberjit.jit(program, strict=True)
    for _ in range(WARM):
        model[0].weight.data.neg_()
        with torch.autocast("cuda", torch.bfloat16):
            x = randn(4, 8)
            torch.testing.assert_close(program(x), jitted(x), rtol=0, atol=0.2)
    assert "replay as 1 CUDA graph" in report(jitted)


def test_library_settings_get_graphs_of_their_own(model):
    def program(x):
        return model(x)

    jitted = graphed(program)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert "replay as 2 CUDA graphs" in report(graphed(program, jitted=jitted))
    with tf32():
        graphed(program, jitted=jitted)


def test_inference_mode_and_back(model):
    def program(x):
        return model(x + torch.rand_like(x))

    with torch.inference_mode():
        jitted = graphed(program)
    graphed(program, jitted=jitted)


def test_a_users_capture_takes_the_launches_and_not_our_graph(model):
    jitted, x, graph = graphed(lambda x: model(x)), randn(4, 8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = jitted(x)
    x.copy_(randn(4, 8))
    graph.replay()
    assert_same(model(x), y)


def test_threads_and_streams(model):
    jitted, inputs = emberjit.jit(lambda x: model(x), strict=True), randn(3, WARM, 4, 8)
    jitted(inputs[0, 0]), jitted(inputs[0, 0])

    def work(batches, stream):
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            results = torch.stack([jitted(x) for x in batches])
        stream.synchronize()
        return results

    for batches, stream in zip(inputs, [torch.cuda.default_stream(), *[torch.cuda.Stream()] * 2]):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert_same(model(batches), pool.submit(work, batches, stream).result())
    assert "replay as 2 CUDA graphs" in report(jitted)


def test_graphs_share_a_pool_and_replay_in_any_order(model):
    programs = [lambda x: model(x), lambda x: model(-x), lambda x: model(model(x))]
    jitted = list(map(graphed, programs))
    for number in (2, 0, 1, 0, 2):
        x = randn(4, 8)
        assert_same(programs[number](x), jitted[number](x))
    assert sum(stream == 0 for _, stream in capture._pools) == 1
    del jitted
    emberjit.reset()
    gc.collect()
    assert not capture._pools


def test_pools_are_bounded(model, monkeypatch):
    def program(x):
        return model(x)

    emberjit.reset()
    gc.collect()
    monkeypatch.setattr(capture, "budget", lambda gpu: 1000)
    jitted = agree(program, lambda call: [randn(4, 8)], WARM)
    assert "a graph would hold too much memory" in report(jitted) and not capture._pools


@needs_simulation
def test_a_failed_capture_loses_nothing(model, monkeypatch):
    def program(x, total):
        return total.add_(model(x + torch.rand_like(x))[0]) * 1

    def waiting(self, function, values, *others):
        function(*values)[0].sum().item()

    monkeypatch.setattr(capture.Graph, "_trace", waiting)
    with pytest.warns(RuntimeWarning, match="no more CUDA graphs"):
        jitted = agree(program, lambda call: [randn(4, 8), randn(8)], WARM)
    assert "their capture failed" in report(jitted)
    torch.cuda.empty_cache()


def test_a_wrong_graph_is_caught_and_nothing_of_it_stays(model, monkeypatch):
    def program(x, total):
        return total.add_(model(x + torch.rand_like(x))[0]) * 1

    def doubling(self, function, *others, right=capture.Graph._trace):
        right(self, lambda *values: [one * 2 for one in function(*values)], *others)

    monkeypatch.setattr(capture.Graph, "_trace", doubling)
    with pytest.warns(RuntimeWarning, match="no more CUDA graphs.*differs from eager"):
        jitted = agree(program, lambda call: [randn(4, 8), randn(8)], WARM)
    assert "launched one by one" in report(jitted)


def test_other_allocators_get_no_graphs(model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    jitted = agree(lambda x: model(x), lambda call: [randn(4, 8)], WARM)
    assert "need torch's native allocator, not cudaMallocAsync" in report(jitted)


def test_training_keeps_what_two_forward_passes_saved(model):
    def forward(model, x):
        return model(x).square().mean()

    eager = model.requires_grad_()
    ours, jitted = copy.deepcopy(eager), emberjit.jit(forward, strict=True)
    for _ in range(WARM):
        a, b = randn(4, 8), randn(4, 8)
        for function, own in ((forward, eager), (jitted, ours)):
            own.zero_grad()
            (function(own, a) + function(own, b)).backward()
        grads = ([p.grad for p in own.parameters()] for own in (eager, ours))
        torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-4)
    assert "replay as" in report(jitted), report(jitted)


@pytest.mark.parametrize("shift", [0, 1, 16])
def test_copies_of_any_size_and_alignment(shift):
    sizes = [0, 1, 15, 16, 17, 40_000, *range(100, 170)]
    sources = [torch.randint(256, (n + shift,), dtype=torch.uint8).cuda()[shift:] for n in sizes]
    targets = [torch.zeros(n + 1, dtype=torch.uint8, device="cuda") for n in sizes]
    spans = [(to.data_ptr(), own.data_ptr(), len(own)) for to, own in zip(targets, sources)]
    copies.copy(driver.gpu(0), spans)
    for to, own in zip(targets, sources):
        assert to.tolist() == [*own.tolist(), 0]
