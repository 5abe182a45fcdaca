"""What fuses into how many kernels, and what stays torch's call."""

import math

import pytest
import torch
import torch.nn.functional as F
from planning import Compiled, Varying, agree
from targets import runnable_targets
from torch import randn

both = pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])


def operations(compiled):
    kernels = [kernel.loops for kernel in compiled.plan.kernels]
    return [step.operation for k in kernels for one in k.passes for step in one.instructions]


@both
def test_pointwise_chain_with_broadcasts_is_one_kernel(symbolic):
    def chain(x, row, column):
        return ((x + row) * column).tanh() - x

    compiled = agree(chain, randn(5, 19), randn(19), randn(5, 1), launches=1, symbolic=symbolic)
    assert compiled.torch_calls == []
    assert operations(compiled).count("store") == 1


def test_outputs_that_share_work_come_from_one_kernel():
    def pair(x):
        shared = x.exp()
        return shared + 1, shared * x

    assert operations(agree(pair, randn(40), launches=1)).count("exp") == 1


@both
@pytest.mark.parametrize(
    "rowwise",
    [
        lambda x: (x * 2).softmax(-1),
        lambda x: (x * 2).log_softmax(-1),
        lambda x: F.layer_norm(x + x.sin(), (37,)),
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x: (x.softmax(-1) * x.cos().log_softmax(-1)).sum(-1),
    ],
)
def test_reductions_fuse_with_the_work_around_them(rowwise, symbolic):
    agree(rowwise, randn(3, 6, 37), launches=1, symbolic=symbolic)


def test_expensive_values_of_a_row_are_kept_not_recomputed():
    def normalise(x):
        y = x.tanh()
        return y / y.abs().sum(-1, keepdim=True)

    compiled = agree(normalise, randn(9, 50), launches=1)
    assert operations(compiled).count("tanh") == 1
    assert "cache" in str(compiled.plan.kernels[0])


def test_chunks_of_a_normalised_row_fuse_with_it():
    def cell(a, b, c):
        i, f, g, o = F.layer_norm(a + b, (40,)).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return c, o.sigmoid() * c.tanh()

    assert agree(cell, randn(3, 40), randn(3, 40), randn(3, 10), launches=1).torch_calls == []


@both
@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.transpose(0, 2),
        lambda y: y[1:, :, 1],
        lambda y: y[:, ::2],
        lambda y: y.flatten(),
        lambda y: y.flatten(1).t(),
        lambda y: y.unsqueeze(1).expand(-1, 2, -1, -1),
    ],
)
def test_views_of_computed_values_are_index_arithmetic(view, symbolic):
    compiled = agree(lambda x, b: view(x + b) * 2, randn(4, 6, 9), randn(6, 1), symbolic=symbolic)
    assert compiled.torch_calls == []
    assert symbolic or compiled.launches == 1


def test_view_that_cannot_be_inverted_reads_memory():
    agree(lambda x, b: (x + b).diagonal() * 2, randn(7, 7), randn(7), launches=2)
    agree(lambda x, b: (x + b).flatten()[3::5] * 2, randn(7, 7), randn(7), launches=2)


def test_tiny_reduction_is_unrolled():
    compiled = agree(lambda a, b: (a[:, None] - b).abs().prod(2), randn(9, 2), randn(11, 2))
    assert compiled.launches == 1 and "reduce" not in operations(compiled)


def test_concatenation_needs_no_temporary():
    def rotate(x, cos, sin):
        return x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin

    compiled = agree(rotate, randn(3, 5, 16), randn(5, 16), randn(5, 16), exact=True)
    assert operations(compiled).count("store") == 2 and compiled.torch_calls == []


@both
def test_padding_and_long_stacks(symbolic):
    def stencil(v):
        return 2 * v - F.pad(v[1:], (0, 1)) - F.pad(v[:-1], (1, 0))

    agree(stencil, randn(50), exact=True, symbolic=symbolic)
    agree(lambda x: torch.stack([x * k for k in range(30)], 1).sum(0), randn(6), symbolic=symbolic)


@both
def test_embedding_fuses_with_a_norm(symbolic):
    def embed(ids, table, places):
        return F.layer_norm(F.embedding(ids, table) + places, (20,))

    ids = torch.randint(11, (3, 5))
    compiled = agree(embed, ids, randn(11, 20), randn(5, 20), launches=1, symbolic=symbolic)
    assert "check" in operations(compiled)


def test_lone_operations_stay_torch_calls():
    def network(x, w):
        return (x @ w).relu() @ w

    compiled = agree(network, randn(80, 80).double(), torch.eye(80).double(), launches=0)
    assert compiled.torch_calls == ["matmul", "relu", "matmul"]


def test_lone_operations_that_kernels_do_more_quickly_are_lowered():
    for lone in torch.tanh, F.gelu, lambda x: x.softmax(-1):
        agree(lone, randn(80, 80), launches=1)


@pytest.mark.parametrize("target", runnable_targets(), ids=str)
def test_large_operation_stays_torchs_only_without_vector_code(target):
    compiled = agree(lambda x: torch.fmod(x * 2 + 1, x), randn(5000), launches=1, target=target)
    assert compiled.torch_calls == ([] if target.has_fma else ["fmod"])


def test_equal_layers_share_one_kernel():
    def layers(x, w):
        for _ in range(6):
            x = F.gelu(x @ w + 1)
        return x

    compiled = agree(layers, randn(4, 8), randn(8, 8) / 4, launches=6)
    assert [kernel.name for kernel in compiled.plan.kernels] == ["matmul_add_gelu"]


def test_kernels_on_different_slices_are_equal():
    def steps(x, w):
        return [(row * 2 + 1) @ w for row in x.unbind()]

    assert len(agree(steps, randn(5, 8), randn(8, 8), launches=10).plan.kernels) == 2


def test_sizes_and_numbers_that_vary_are_arguments():
    def scale(x, factor, shift):
        return (x * factor).softmax(-1) + shift

    compiled = agree(scale, randn(5, 19), Varying(0.37), Varying(1003), symbolic=True)
    for rows, length in (2, 2), (3, 8), (40, 33), (7, 2500):
        compiled.check(randn(rows, length), Varying(math.pi), Varying(-7))


def test_long_chains_are_divided():
    def chain(x):
        for _ in range(400):
            x = x * 0.5 + 1
        return x

    assert agree(chain, randn(9), exact=True).launches < 10


def test_repeated_stencil_does_not_grow_exponentially():
    def smooth(x):
        for _ in range(24):
            x = (x[1:] + x[:-1]) / 2
        return x

    assert len(operations(agree(smooth, randn(60), exact=True))) < 1000


def test_unused_work_is_dropped():
    assert Compiled(lambda x: [x.exp() + 1, x.t()][1], randn(4, 5)).launches == 0


def test_kernel_prints_as_loops():
    (kernel,) = Compiled(lambda x: (x * x).sum(1), randn(3, 9)).plan.kernels
    assert str(kernel).splitlines() == [
        "for i0 < 3:",
        "  for j0 < 9:",
        "    v0: float32 = a0[9*i0 + j0]",
        "    v1: float32 = mul(v0, v0)",
        "    v2: float32 = reduce add(v1)",
        "  a1[i0] = v2",
    ]
