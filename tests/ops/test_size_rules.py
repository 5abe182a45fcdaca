"""One symbolic trace describes its calls at every size that its conditions admit."""

import pytest
import torch
import torch.nn.functional as F
from ops.auditing import audit, check
from ops.tracing import Cut, Varying, trace

from emberjit.ir.nodes import Step

WEIGHT, KERNEL = torch.randn(5, 4), torch.randn(3, 4, 3, 3)


def rows(n):
    return (torch.randn(n, 4),)


def columns(n):
    return (torch.randn(4, n).t(),)


def counted(n):
    return torch.randn(40, 4), Varying(n)


def heads(n):
    return torch.randn(2, n, 6, 8).transpose(1, 2), *torch.randn(2, 2, 3, n + 30, 8)


def images(n):
    return (torch.randn(2, 4, n, n + 30),)


def last_channels(n):
    return (images(n)[0].contiguous(memory_format=torch.channels_last),)


def tokens(n):
    return (torch.randint(5, (2, n)),)


SETTLE = {
    "pointwise": (rows, lambda x: (x * x[0] + x[:, :1]).exp().half().clamp(0, 1)),
    "transposed": (columns, lambda x: (x + 1, x.contiguous(), x.clone(), x.t().contiguous())),
    "reductions": (rows, lambda x: (x.sum(0), x.var(0), x.max(1), x.norm(), x.argmin(), x.any(1))),
    "views": (
        rows,
        lambda x: (x.view(-1, 2), x.T[None].expand(3, -1, -1), x.unsqueeze(1).squeeze()),
    ),
    "copies": (columns, lambda x: (x.reshape(-1), x.flatten(), x.ravel(), x.repeat(2, 3))),
    "slices": (rows, lambda x: (x[1:], x[2::3], x[-3:], x[:99], x[-1], x[..., None, 1], x[3:-1])),
    "pieces": (rows, lambda x: (x.chunk(2), x.split(2, 1), x.unbind(1), x.split([1, 3], 1))),
    "windows": (rows, lambda x: (x.unfold(0, 3, 2), x.diagonal(), x.narrow(0, -3, 2))),
    "joins": (rows, lambda x: (torch.cat([torch.tensor([]), x, x[:1]]), torch.stack([x, x], 1))),
    "moves": (rows, lambda x: (x.flip(0), x.roll(3, 0), x.tril(-1), F.pad(x, (1, -1, 2, 0)))),
    "products": (rows, lambda x: (x @ x.t(), F.linear(x, WEIGHT), x[:, 0] @ x[:, 1], x @ x[0])),
    "einsum": (rows, lambda x: torch.einsum("ik,jk->ij", x, x)),
    "norms": (rows, lambda x: (F.layer_norm(x, (4,)), F.rms_norm(x, (4,)), x.softmax(0))),
    "scans": (rows, lambda x: (x.cumsum(0), x.sort(0), x.topk(2, 0), F.dropout(x, 0.0))),
    "likes": (columns, lambda x: (torch.zeros_like(x), torch.full_like(x, 2), x.new_ones(3))),
    "special": (rows, lambda x: torch.special.ndtri(x.sigmoid()).digamma()),
    "attention": (heads, lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)),
    "convolution": (images, lambda x: F.max_pool2d(F.conv2d(x, KERNEL, None, 1, 1), 3, 2, 1)),
    "channels last": (last_channels, lambda x: F.avg_pool2d(F.conv2d(x, KERNEL, padding=1), 2)),
    "groups": (images, lambda x: (F.group_norm(x, 2), F.adaptive_avg_pool2d(x, 1))),
    "lookups": (tokens, lambda i: (F.embedding(i, WEIGHT), WEIGHT[i], WEIGHT[i, i % 4 - 4])),
    "gathers": (tokens, lambda i: (WEIGHT[:2].gather(1, i % 4), WEIGHT.index_select(0, i[0]))),
    "factories": (counted, lambda x, n: (torch.arange(n), torch.ones(n, n), torch.eye(n))),
    "numbers": (counted, lambda x, n: (torch.tensor(n), torch.tensor([n, 2]), x.new_full((n,), n))),
    "amounts": (counted, lambda x, n: (x.topk(n, 0), F.pad(x, (n, 0)), x.roll(n, 0), x[n], x / n)),
}


@pytest.mark.parametrize("name", SETTLE)
def test_one_trace_serves_all_large_sizes(name):
    make, function = SETTLE[name]
    traced = trace(function, *make(9), symbolic=True)
    assert not any(isinstance(step, Step) for step in traced.graph)
    for size in 9, 10, 13, 24:
        assert audit(traced, *make(size))


@pytest.mark.parametrize("name", SETTLE)
def test_small_sizes_are_described_or_turned_away(name):
    make, function = SETTLE[name]
    for recorded in 4, 5:
        traced = trace(function, *make(recorded), symbolic=True)
        for size in 0, 1, 2, 3, 6, 41, 120:
            audit(traced, *make(size))


def test_strided_layers_keep_their_sizes_simple():
    def pool(x):
        for _ in range(4):
            x = F.max_pool2d(x, 3, 2, 1)
        return x

    traced = trace(pool, *images(70), symbolic=True)
    assert repr(traced.outputs.sizes[-1]).count("//") == 1
    assert all(audit(traced, *images(size)) for size in (33, 47, 48, 49))


def test_writes_at_a_moving_position():
    def write(x, start, stop):
        x[start:stop] = torch.ones(2, 4)
        x[start] = 3
        x[:, 0] += x[:, 1]
        return x[:stop].mean(0)

    traced = trace(write, torch.zeros(40, 4), Varying(6), Varying(8))
    assert all(call.lowering is not None and not call.fallible for call in traced.calls)
    assert audit(traced, torch.rand(40, 4), Varying(20), Varying(22))
    assert not audit(traced, torch.rand(40, 4), Varying(39), Varying(41))


def test_mismatched_sizes_fail_a_condition():
    traced = trace(lambda a, b: a[:-1] + b, torch.ones(6), torch.ones(5), symbolic=True)
    assert audit(traced, torch.ones(9), torch.ones(8))
    assert not audit(traced, torch.ones(9), torch.ones(7))


def test_a_reshape_that_viewed_is_not_trusted_where_it_copies():
    buffer = torch.randn(3, 8)
    traced = trace(lambda x, n: x[:, :n].reshape(-1), buffer, Varying(8))
    assert traced.outputs.memory is traced.inputs[0].memory
    assert not audit(traced, buffer, Varying(5))


def signs(count):
    return (torch.arange(12) < count) * 2.0 - 1


DATA_DEPENDENT = {
    "mask": lambda x: x.view(6, 2)[x[:6] > 0] * 2,
    "nonzero": lambda x: (x > 0).nonzero()[:, 0] + 1,
    "where": lambda x: torch.where(x[:6, None].expand(6, 2) > 0),
    "unique": lambda x: (x > 0).cumsum(0).unique(return_counts=True),
    "repeats": lambda x: x.repeat_interleave((x > 0).long()),
    "size": lambda x: torch.zeros((x > 0).sum()),
    "sizes": lambda x: x.new_ones(2, (x > 0).sum()),
    "arange": lambda x: torch.arange((x > 0).sum()),
    "slice": lambda x: x[: (x > 0).sum()] + 1,
    "select": lambda x: x.view(6, 2)[(x > 0).sum()] + 1,
    "narrow": lambda x: x.narrow(0, (x > 0).sum(), 3),
    "topk": lambda x: x.topk((x > 0).sum()),
    "classes": lambda x: F.one_hot((x > 0).cumsum(0)),
}


@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_sizes_that_depend_on_data_are_bound_at_run_time(name):
    traced = trace(DATA_DEPENDENT[name], signs(3))
    for count in 2, 3, 5:
        assert audit(traced, signs(count))
    for count in 0, 1:
        audit(traced, signs(count))


def test_an_undeclared_operation_settles():
    def function(x):
        return torch.fft.rfft(x, dim=0).abs() + torch.kron(x, x).sum()

    assert not any(isinstance(step, Step) for step in trace(function, *rows(6)).graph)
    traced = trace(function, *rows(6), symbolic=True)
    assert all(audit(traced, *rows(size)) for size in (3, 6, 11))


def test_a_view_of_one_of_two_overlapping_inputs_follows_its_rule():
    buffer = torch.randn(8)
    traced = trace(torch.broadcast_tensors, buffer[:4, None], buffer[2:])
    assert [t.memory for t in traced.outputs] == [t.memory for t in traced.inputs]
    with pytest.raises(Cut):
        trace(torch.atleast_3d, buffer[:4, None], buffer[2:])


def test_a_view_with_another_dtype_shares_memory_and_is_not_plain():
    traced = check(lambda x: x[1:].view(torch.int32)[1:] & 1, torch.randn(6))
    view = traced.calls[2].results[0]
    assert view.memory is traced.inputs[0].memory and not view.plain
    assert traced.calls[-1].lowering is None
