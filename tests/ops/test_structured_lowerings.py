"""Reductions, norms, indexing and data movement are lowered, and to eager's values."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from ops.auditing import audit, check, check_lowered
from ops.tracing import trace


def assign(x):
    x[0] = x[1]
    x[1:, ::2] = 7
    x[..., -1] *= 2
    x[None, 2, 1:3] = x[0, :1]
    x[x < 0] = 0
    x[2].zero_()
    x[:, 0].fill_(x.sum())


def normalise(x):
    weight, bias = x[0, :, 0], x[1, :, 1]
    # In 16 bits, `batch_norm` is left to torch unless its parameters are packed.
    scale, shift = (weight, bias) if x.dtype.itemsize > 2 else (weight.clone(), bias.clone())
    per_channel = (
        F.group_norm(x, 2, weight, bias),
        F.batch_norm(x, shift, scale.abs(), scale, shift),
    )
    return per_channel, F.layer_norm(x, (4, 5), x[0], x[1]), F.rms_norm(x, (5,), x[0, 0])


INDEX = torch.tensor([[2, 0], [-1, 1]])
LOWERED = {
    "sums": lambda x: (x.sum(), x.sum((0, 2), True), x.mean(1), x.nansum(0), x.count_nonzero()),
    "extrema": lambda x: (x.max(), x.amin((0, 1)), x.max(1), x.argmin(), x.min(x[0])),
    "moments": lambda x: (x.var(), x.std(1, False), torch.var_mean(x, 0, correction=2)),
    "truths": lambda x: (x.all(), (x > 1).any(1), (x > 0).sum(0)),
    "norms": lambda x: (x.norm(), x.norm(1, 0), x.norm(inf, -1), x[0, 0] @ x[1, 1]),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(1), x.softmax(0, torch.float64)),
    "rowwise log_softmax": lambda x: x.float().log_softmax(-1),
    "layers": normalise,
    "joins": lambda x: (torch.cat([x, x[:0], x.double()]), torch.stack([x, -x], -1)),
    "padding": lambda x: (F.pad(x, (1, 2, -1, 1), value=3), F.pad(x, (-5, 2))),
    "moves": lambda x: (x.flip(0, 2), x.roll((1, -7), (0, 2)), x.tril(), x.triu(2)),
    "repeats": lambda x: (x.repeat(2, 1, 2, 3), x.repeat_interleave(2, 1), x.tile(2)),
    "copies": lambda x: (x.mT.reshape(3, -1), x.mT.contiguous(), x.clone(), x.float()),
    "subscripts": lambda x: (x[INDEX], x[:, INDEX], x[INDEX, :, INDEX[0]], x[0, None, INDEX]),
    "lookups": lambda x: (F.embedding(INDEX.abs(), x[0]), x.index_select(2, INDEX[0].int())),
    "assignment": assign,
    "factories": lambda x: (x.new_zeros(2), torch.ones_like(x), torch.arange(9, 2, -2) * x.sum()),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LOWERED)
def test_lowered(name, dtype):
    torch.manual_seed(0)
    check_lowered(LOWERED[name], torch.randn(3, 4, 5).to(dtype))


def test_reductions_on_hard_rows():
    x = torch.tensor(
        [[-inf] * 3, [-inf, 0, 1], [inf, 1, 2], [1, nan, nan], [2, 2, 2], [1e30, 0, 9]]
    )

    def reduce(x):
        peaks = x.max(1), x.min(1), x.argmax(), x.amax(1)
        return peaks, x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.std(1), x.prod(1)

    check_lowered(reduce, x)


def test_integer_reductions_widen_and_wrap():
    x = torch.full((40,), 100, dtype=torch.int8)
    check_lowered(lambda x: (x.sum(), x.sum(dtype=torch.int8), x.prod(), x.max(0), x @ x), x)


def test_empty_tensors_are_left_to_torch():
    calls = check(lambda x: (x.sum(), x + 1, x.logsumexp(0)), torch.ones(0, 3)).calls
    assert all(call.lowering is None and not call.fallible for call in calls)


@pytest.mark.parametrize(
    ("lookup", "wraps"),
    [
        (lambda x, index: x[index], True),
        (lambda x, index: F.embedding(index, x), False),
        (lambda x, index: x.index_select(0, index), False),
        (lambda x, index: x.gather(0, index[:, None]), False),
    ],
)
def test_indices_are_checked_as_in_eager(lookup, wraps):
    x = torch.randn(5, 3)
    traced = trace(lookup, x, torch.tensor([0, 4]))
    assert traced.calls[-1].lowering is not None
    assert audit(traced, x, torch.tensor([0, -5])) == wraps
    assert not audit(traced, x, torch.tensor([0, 5]))
    assert not audit(traced, x, torch.tensor([-6, 0]))
