"""The less usual ways to call torch, none of which needs a cut."""

import pytest
import torch

import emberjit

aten = torch.ops.aten


@pytest.mark.parametrize(
    "program",
    [
        lambda x: aten.relu(aten.add.Tensor(x, x, alpha=2)),
        lambda x: aten.add.Scalar(x * 2, 2, 3) + aten.rsub.Scalar(x * 2, 1, 2),
        lambda x: aten.slice(aten.transpose.int(x, 0, 1), 0, 1, 3).mul_(2),
        lambda x: aten.sum.dim_IntList(aten.mul_(x, 2), [0], True) + aten.rand_like(x),
        lambda x: (torch.result_type(x.long(), 0.5), torch.result_type(x.sum().double(), x)),
        lambda x: aten.max.dim(x + 1, 0),
        lambda x: (x.type(torch.int8), x.type("torch.IntTensor"), x.type(torch.DoubleTensor)),
        lambda x: (x.type(dtype=torch.float64) + 1, x.type(x.dtype) is x),
    ],
)
def test_spelling_is_recorded(check, program):
    check(program, torch.randn(4, 6) * 9, cuts=0)


def test_operator_writes_by_keyword(check):
    def program(x, top, where):
        before = top + 1
        aten.max.dim_max(x, 0, max=top, max_values=where)
        return before, top + 1

    check(program, torch.randn(4, 6), torch.zeros(6), torch.zeros(6, dtype=torch.int64))


def test_graph_break_does_nothing(check):
    import torch._dynamo

    def program(x):
        y = x * 2
        torch._dynamo.graph_break()
        return y + 1

    assert emberjit.stats(check(program, torch.randn(40), cuts=0)).kernels == 1
