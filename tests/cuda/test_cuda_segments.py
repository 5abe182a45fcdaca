"""Jitted programs on a GPU, with graphs off. `make test-simulated` runs these without one."""

import copy
import threading

import pytest
import torch
from checking import assert_same
from devices import (
    agree,
    is_fused,
    logged,
    needs_gpu,
    needs_simulation,
    needs_two,
    never_waiting,
    randn,
    report,
    tf32,
)
from torch import nn

import emberjit

pytestmark = needs_gpu


def swish(x):
    return x * x.sigmoid() + 1


def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 8)).cuda()


def test_changing_sizes_share_one_segment_and_never_wait():
    jitted = agree(swish, lambda call: [randn(5 + 700 * call, 3)], calls=5)
    assert emberjit.stats(jitted).recordings == 2
    x = randn(9, 3)
    with never_waiting():
        jitted(x)


@needs_simulation
def test_a_replay_is_kernels_between_torchs_products():
    model = layers().requires_grad_(False)
    jitted, x = agree(lambda x: model(x), lambda call: [randn(4, 8)]), randn(4, 8)
    with logged() as log:
        jitted(x)
    assert [entry.kind for entry in log] == ["addmm", "kernel", "addmm"]


def test_views_and_writes_keep_their_aliasing():
    def program(x, cache):
        y = (x * 2).relu()
        cache[1:3] += y[:2]
        top = y.t()[1]
        top.mul_(3)
        return y, top, cache[2], float(y.sum()), top + 1

    jitted = agree(program, lambda call: [randn(4, 5), randn(6, 5)])
    cache = randn(6, 5)
    y, top, row, _, _ = jitted(randn(4, 5), cache)
    assert top._base is y and row._base is cache and cache._version == 2


def test_cpu_work_and_cpu_scalars_beside_cuda_tensors():
    def program(x, scale, host):
        host += 1
        y = x * scale + 1
        scale *= 2
        return (y * scale).tanh(), host.exp() * 2

    jitted = agree(program, lambda call: [randn(7), torch.tensor(1.5 + call), torch.randn(5)])
    assert "plainly" not in report(jitted)
    arguments = randn(7), torch.tensor(3.0), torch.randn(5)
    with never_waiting():
        jitted(*arguments)


def test_copies_between_devices():
    def program(host, x):
        y = swish(host.to("cuda", non_blocking=True)) + x
        back = y.to("cpu", non_blocking=True)
        x.sum().item()
        return back * 2 + 1, y.cpu()

    jitted = agree(program, lambda call: [torch.randn(6), randn(6)])
    assert "to is launched plainly, outside CUDA graphs: it involves the CPU" in report(jitted)


@needs_simulation
def test_a_wait_after_a_non_blocking_copy_is_not_dropped():
    def program(x):
        back = swish(x).to("cpu", non_blocking=True)
        x.max().item()
        return back + 1

    jitted, x = agree(program, lambda call: [randn(6)]), randn(6)
    with logged() as log:
        jitted(x)
    assert [entry.kind for entry in log].count("wait") == 1


def test_a_large_write_and_a_lookup_need_no_cut():
    def program(cache, places, rows):
        cache.index_copy_(0, places, swish(rows))
        return cache[places] * 2

    def make(call):
        return [randn(1100, 16), torch.tensor([call, 9], device="cuda"), randn(2, 16)]

    assert emberjit.stats(agree(program, make)).cuts == 0


def test_random_streams_are_eagers():
    def program(x, generator):
        noise = torch.rand(x.shape, device="cuda", generator=generator.manual_seed(3))
        return nn.functional.dropout(swish(x), 0.5) + torch.randn_like(x) * noise

    generator = torch.Generator("cuda")
    agree(lambda x: program(x, generator), lambda call: [randn(64)])


def test_a_failed_check_puts_back_the_generator_and_writes():
    def program(x, counter):
        counter += 1
        y = torch.rand_like(x) * 1e-3 + x * counter
        try:
            return torch.linalg.cholesky(y)
        except RuntimeError:
            return y

    def make(call):
        sign = -1 if call == 3 else 1
        return [torch.eye(3, device="cuda") * sign, torch.zeros((), device="cuda")]

    agree(program, make, calls=5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(dtype):
    model = layers().requires_grad_(False)

    def program(x):
        with torch.autocast("cuda", dtype):
            y = model(x)
            return y.exp(), (y * 2).relu(), y.softmax(-1), y.square(), y.sum()

    assert emberjit.stats(agree(program, lambda call: [randn(4, 8)])).cuts == 0


def test_tf32_is_torchs_setting():
    def program(x):
        return (x @ x).tanh() * 2

    jitted = agree(program, lambda call: [randn(64, 64)])
    with tf32():
        agree(program, lambda call: [randn(64, 64)], jitted=jitted)


def test_attention_follows_the_choice_of_its_kernel():
    def program(q):
        return nn.functional.scaled_dot_product_attention(q, q, q).mul(2).tanh()

    def make(call):
        return [randn(2, 5 + call, 2, 8).transpose(1, 2)]

    jitted = agree(program, make)
    recordings = emberjit.stats(jitted).recordings
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        agree(program, make, jitted=jitted)
    assert emberjit.stats(jitted).recordings > recordings


def test_streams_and_events_made_inside():
    def program(x):
        main, side, done = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Event()
        y = swish(x)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            z = swish(y)
            done.record()
        main.wait_event(done)
        z.record_stream(main)
        return swish(z), torch.cuda.current_stream() == main

    agree(program, lambda call: [randn(33)], calls=6)


@needs_simulation
def test_kernels_go_on_the_current_stream_of_any_thread():
    side, x = torch.cuda.Stream(), randn(33)

    def program(x):
        y = swish(x)
        with torch.cuda.stream(side):
            return swish(y)

    jitted = agree(program, lambda call: [x])
    with logged() as log:
        thread = threading.Thread(target=jitted, args=(x,))
        thread.start()
        thread.join()
    assert log == [("kernel", 0, stream, thread.ident) for stream in (0, side.cuda_stream)]


@pytest.mark.parametrize("warm_calls", [0, 1, 4])
def test_a_users_own_capture(warm_calls):
    jitted, x = emberjit.jit(lambda x: swish(x) * warm_calls, strict=True), randn(40)
    for _ in range(warm_calls):
        jitted(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = jitted(jitted(x))
    x.copy_(randn(40))
    graph.replay()
    assert_same(swish(swish(x) * warm_calls) * warm_calls, y)
    assert is_fused(jitted)


@needs_two
def test_two_gpus_in_one_segment():
    def program(x, y):
        return swish(swish(x).to(y.device) + y), swish(x * 3)

    jitted = agree(program, lambda call: [randn(9), randn(9, device="cuda:1")])
    assert emberjit.stats(jitted).cuts == 0 and torch.cuda.current_device() == 0


@needs_two
def test_cuda_without_an_index_is_the_current_gpu():
    jitted = agree(lambda: swish(torch.ones(4, device="cuda")), lambda call: [])
    with torch.cuda.device(1):
        assert [jitted().device.index for _ in range(3)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("optimizer", "autocast"), [(torch.optim.AdamW, False), (torch.optim.SGD, True)]
)
def test_training(optimizer, autocast):
    def step(model, optimizer, x):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = (model(x).float() - x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    eager = layers()
    ours, jitted = copy.deepcopy(eager), emberjit.jit(step, strict=True)
    pairs = [
        (model, optimizer(model.parameters(), 0.01, weight_decay=0.1)) for model in (eager, ours)
    ]
    tolerance = 2e-2 if autocast else 1e-4
    for _ in range(6):
        x = randn(512, 8)
        losses = step(*pairs[0], x), jitted(*pairs[1], x)
        torch.testing.assert_close(*losses, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(eager.state_dict(), ours.state_dict(), rtol=0, atol=tolerance)
    text = report(jitted)
    assert is_fused(jitted) and text.count("cut: ") == text.count("cut: a native call of backward")
    assert "plainly" not in text and ("addcdiv" in text or optimizer is torch.optim.SGD)
    with never_waiting():
        jitted(*pairs[1], x)


def test_gradients_reach_the_cpu():
    def program(host, scale):
        return (swish(host * 2).cuda().tanh() * scale).sin().sum()

    jitted = emberjit.jit(program, strict=True)
    for _ in range(4):
        leaves = torch.randn(70000, requires_grad=True), torch.randn((), requires_grad=True)
        assert_same(*(torch.autograd.grad(f(*leaves), leaves) for f in (program, jitted)))
