"""Each kind of CUDA kernel, run on the shim and compared with eager on the CPU."""

import contextlib
import math
from unittest import mock

import hosted
import planning
import pytest
import shim
import torch
import torch.nn.functional as F
from planning import Compiled, Varying

from emberjit.backends.cuda.kernels import render
from emberjit.backends.cuda.layout import COLUMNS, POINTWISE, ROWS, lay_out
from emberjit.ir.loops import Argument, Instruction, Kernel, Pass, Position

_generator = torch.Generator().manual_seed(0)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=_generator).to(dtype)


def whole(*shape, below=4, dtype=torch.float32):
    """Their sums are exact in any order."""
    return torch.randint(below, shape, generator=_generator).to(dtype)


def scores(rows, length):
    """With rows that are partly and wholly masked, and with an infinity and a NaN."""
    x = random(rows, length) * 4
    x[0, : length - 3] = x[1] = -math.inf
    x[2, 5], x[3, length - 1] = math.inf, math.nan
    return x


def adam(weight, gradient, mean, variance, rate):
    mean.lerp_(gradient, 0.1)
    variance.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
    weight.addcdiv_(mean, variance.sqrt().add_(1e-8), value=rate)


def running_mean(x, mean):
    centred = x - mean
    mean.add_(centred.mean(1, keepdim=True))
    return centred * mean


def reversed_rows(x):
    shifted = (x - x.amax(1, keepdim=True)).exp()
    return torch.cat([shifted[:, 50:], shifted[:, :50]], 1) * shifted.sum(1, keepdim=True)


def residual_norm(x, y, weight):
    return (total := x + y), F.layer_norm(total, weight.shape, weight, weight)


def every_reduction(x):
    odd = x * 2 - 3
    return odd.sum(1), odd.prod(1), odd.amax(1), odd.amin(1), (x > 2).any(1), (x > 0).all(1)


def chain(x, y):
    return (x * y + 1).relu()


def softmax(x):
    return (x * 2).softmax(-1)


def loss(x, classes):
    return F.cross_entropy(x * 2, classes)


def embed(table, ids):
    return F.embedding(ids, table) * 2


BRAIN, HALF = torch.bfloat16, torch.float16
# The scheme of the first kernel that stores, the program, and its arguments.
EXACT = {
    "vectors and a remainder": (POINTWISE, chain, random(33003), random(33003)),
    "views that are not aligned": (POINTWISE, chain, random(33004)[1:], random(33006)[3:]),
    "bfloat16": (POINTWISE, chain, random(130, 264, dtype=BRAIN), random(264, dtype=BRAIN)),
    "float16": (POINTWISE, chain, random(130, 264, dtype=HALF), random(130, 1, dtype=HALF)),
    "bytes": (
        POINTWISE,
        lambda x, y: (z := x * 77 - y, z > y),
        *(whole(40001, below=256, dtype=torch.int8) for _ in range(2)),
    ),
    "a short last loop": (POINTWISE, chain, random(11000, 3), random(3)),
    "a transpose": (POINTWISE, chain, random(171, 204), random(204, 171).t()),
    "positions": (POINTWISE, lambda x: x.tril(2) * 2, random(200, 200)),
    "a gather": (POINTWISE, embed, random(9, 256), whole(140, below=9, dtype=torch.int64)),
    "short rows": (ROWS, lambda x: (x * 2).sum(1), whole(701, 5)),
    "two inner loops": (ROWS, lambda x: (x * 2).sum((0, 2)), whole(7, 3, 300)),
    "every reduction": (
        ROWS,
        every_reduction,
        whole(9, 70, dtype=torch.int64),
    ),
    "the first maximum": (ROWS, lambda x: (x * 2).argmax(1), scores(6, 700).round()),
    "a whole tensor in chunks": (ROWS, lambda x: (x * x).sum(), whole(70001)),
    "columns": (COLUMNS, lambda x: (x * 2).sum(0), whole(50, 77, dtype=torch.float64)),
    "columns in vectors": (COLUMNS, lambda x: (x * 2).amax(0), random(9, 33000, dtype=BRAIN)),
    "columns in chunks": (COLUMNS, lambda x: (x * 2).sum(0), whole(5001, 53)),
}
CLOSE = {
    "a held softmax": (ROWS, softmax, scores(5, 1000)),
    "a long softmax": (ROWS, softmax, scores(5, 17001)),
    "a softmax down columns": (
        COLUMNS,
        lambda x: (x * 2).softmax(0),
        scores(37, 700).t().contiguous(),
    ),
    "a norm": (ROWS, residual_norm, *(random(*s, 768, dtype=BRAIN) for s in ([9], [9], []))),
    "cross-entropy": (ROWS, loss, random(3, 17001), torch.tensor([17000, -100, 0])),
    "a row that others read": (ROWS, reversed_rows, random(5, 100)),
    "a row's value in place": (ROWS, running_mean, random(5, 100), random(5, 1)),
    "an optimizer": (POINTWISE, adam, *(random(33000).abs() for _ in range(4)), Varying(-0.1)),
}
VARYING = {
    "pointwise": (POINTWISE, chain, random(37, 50), random(50)),
    "softmax": (ROWS, softmax, random(6, 50)),
    "sums of columns": (COLUMNS, lambda x: (x * 2).sum(0), whole(6, 50)),
}
CASES = EXACT | CLOSE | VARYING


@contextlib.contextmanager
def planning_for_the_shim():
    with (
        hosted.without_arenas(),
        mock.patch.object(planning, "Backend", lambda _: hosted.Backend()),
    ):
        yield


@pytest.fixture(scope="module")
def plans():
    with planning_for_the_shim():
        return {
            name: Compiled(function, *args, symbolic=name in VARYING)
            for name, (_, function, *args) in CASES.items()
        }


@pytest.mark.parametrize("name", CASES)
def test_kernels_agree_with_eager(plans, name):
    scheme, _, *args = CASES[name]
    assert scheme in [lay_out(kernel.loops).scheme for kernel in plans[name].plan.kernels]
    assert set(plans[name].torch_calls) <= {"__getitem__"}
    plans[name].check(*args, exact=name in EXACT)


@pytest.mark.parametrize("rows, length", [(2, 3), (67, 5), (3, 129), (5, 1031), (300, 32)])
def test_varying_sizes_share_their_kernels(plans, rows, length):
    plans["pointwise"].check(random(rows, length), random(length), exact=True)
    plans["softmax"].check(random(rows, length))
    plans["sums of columns"].check(whole(rows, length), exact=True)


@pytest.mark.parametrize(
    "name, reads, writes",
    [("a held softmax", 1, 1), ("a long softmax", 2, 1), ("cross-entropy", 1, 0), ("a norm", 3, 2)],
)
def test_passes_over_memory(plans, name, reads, writes):
    _, _, *args = CASES[name]
    hosted.LAUNCHED.clear()
    plans[name](*args)
    moved = map(sum, zip(*(traffic for _, traffic in hosted.LAUNCHED)))
    assert [round(count / args[0].nbytes, 2) for count in moved] == [reads, writes]


@pytest.mark.parametrize("name", ["a long softmax", "a softmax down columns"])
def test_any_grid_and_order_of_threads_gives_the_same_bits(plans, name):
    x = random(*CASES[name][2].shape)
    first, *others = (plans[name](x) for _ in range(3))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("bad", [9, -1, 2**40, -(2**63)])
def test_a_bad_index_asserts_and_stays_in_bounds(plans, bad):
    _, _, table, ids = CASES["a gather"]
    ids = ids.clone().index_fill_(0, torch.tensor(77), bad)
    check, gather = (kernel.loops for kernel in plans["a gather"].plan.kernels)
    with pytest.raises(shim.DeviceAssertion):
        hosted.run(check, (ids, 0))
    result = torch.empty(len(ids), 256)
    hosted.run(gather, (ids, 0), (table, 0), (result, 0))
    assert torch.equal(result, table[ids.clamp(0, 8)] * 2)
    with pytest.raises(planning.CheckFailed):
        plans["cross-entropy"](random(3, 17001), torch.tensor([0, 17000 + abs(bad) // 2 + 1, 0]))


def strided_copy(stride):
    load = Instruction("load", torch.uint8, (), Position(Argument(0), (stride,), 0))
    store = Instruction("store", torch.uint8, (0,), Position(Argument(1), (1,), 0))
    return Kernel((3,), (Pass((), (load, store)),), True, False)


def test_indices_are_wide_only_where_they_must_be():
    assert "i64" not in render(strided_copy(1 << 20)).source
    stride = (1 << 30) + 1
    untouched, result = torch.empty(2 * stride + 1, dtype=torch.uint8), torch.zeros(3).byte()
    untouched[::stride] = torch.tensor([7, 8, 9])
    hosted.run(strided_copy(stride), (untouched, 0), (result, 0))
    assert result.tolist() == [7, 8, 9]


def test_a_training_step_through_jit(check):
    def step(x, weight, classes):
        weight = weight.clone().requires_grad_()
        F.cross_entropy(F.gelu(F.layer_norm(x, (40,), weight)), classes).backward()
        return weight.grad

    hosted.LAUNCHED.clear()
    with hosted.on_the_shim():
        check(step, random(12, 40), random(40), torch.arange(12), calls=5)
    assert {name.split("_")[1] for name, _ in hosted.LAUNCHED} >= {ROWS, COLUMNS}
