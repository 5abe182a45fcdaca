"""The product kernel against eager: sizes, layouts, special values, and what stays with torch."""

import ctypes
import dataclasses
import math
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from planning import Compiled, Varying, agree, tilings
from targets import FOREIGN_TARGETS, runnable_targets

import emberjit
from emberjit.backends.cpu import loader
from emberjit.backends.cpu.cache import module_text
from emberjit.backends.cpu.target import host_target
from emberjit.ir.products import MULTIPLY, ProductKernel
from emberjit.ops.contractions import SHORT_SUM

KERNEL = ProductKernel(torch.float32)
# Around the edges of tiles, vectors, panels and blocks.
SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 24, 31, 32, 33, 49, 64, 65, 100, 129, 260)


def products(compiled):
    return sum(kernel.launches for kernel in compiled.plan.kernels if kernel.loops[1] == MULTIPLY)


def multiplied(function, *args, count=1, **options):
    compiled = agree(function, *args, **options)
    assert products(compiled) == count
    return compiled


def whole_numbers(*sizes):
    """Sums of their products are exact in any order."""
    return torch.randint(-4, 5, sizes).float()


def laid_out(chance, *sizes):
    """Axes in any order, perhaps with gaps or broadcast. A NaN lies in every gap."""
    order = chance.sample(range(len(sizes)), len(sizes))
    steps = [chance.choice((1, 1, 1, 1, 1, 2)) for _ in sizes]
    margins = [chance.choice((0, 0, 1, 3)) for _ in sizes]
    room = torch.full([sizes[k] * steps[k] + margins[k] for k in order], math.nan)
    x = room.permute([order.index(axis) for axis in range(len(sizes))])
    x = x[tuple(slice(margin, None, step) for margin, step in zip(margins, steps))]
    x.copy_(whole_numbers(*sizes))
    if chance.random() < 0.1:
        x = x.narrow(chance.randrange(len(sizes)), 0, 1).expand(sizes)
    return x


@pytest.mark.parametrize("target", tilings(), ids=str)
def test_random_sizes_and_layouts(target):
    chance = random.Random(target.vector_bytes + target.vector_registers)
    torch.manual_seed(0)
    for _ in range(120):
        rows, columns, depth = map(chance.choice, (SIZES, SIZES[1:], SIZES[1:]))
        if chance.random() < 0.25:
            rows, columns, depth = rows % 12 + 1, min(columns, 65), chance.choice((513, 1030, 2049))
        args = [laid_out(chance, rows, depth), laid_out(chance, depth, columns)]
        function = torch.mm
        if chance.random() < 0.5:
            function = torch.addmm
            args.insert(0, whole_numbers(*chance.choice([(columns,), (rows, columns)])))
        if rows * columns * depth <= 1 << 21:
            multiplied(function, *args, target=target, exact=True, symbolic=depth <= SHORT_SUM)


@pytest.mark.parametrize("target", FOREIGN_TARGETS, ids=str)
def test_it_compiles_for_other_processors(target):
    code = loader.assembly(module_text([KERNEL], target, with_runner=False), target)
    assert ("fmla" if target.is_arm else "zmm" if target.vector_bytes == 64 else "vfmadd") in code


@pytest.mark.parametrize(("rows", "columns"), [(257, 300), (1031, 257), (2050, 511)])
def test_many_blocks(rows, columns):
    depth = (1 << 21) // (rows * columns)
    args = whole_numbers(columns), whole_numbers(rows, depth), whole_numbers(depth, columns)
    multiplied(torch.addmm, *args, exact=True)


@pytest.mark.parametrize("target", tilings(), ids=str)
def test_deep_and_wide_operands(target):
    """Several blocks, runs, slabs and bands of each form."""
    for rows, columns, depth in (3, 1400, 300), (2, 50, 4200), (31, 60, 4500), (200, 9, 1600):
        left, right = whole_numbers(rows, depth), whole_numbers(depth, columns)
        for layout in right, right.t().contiguous().t():
            multiplied(torch.addmm, whole_numbers(columns), left, layout, target=target, exact=True)


def test_a_transposed_left_operand_with_distant_columns():
    left = whole_numbers(130, 600)[:, :45].t()
    multiplied(torch.mm, left, whole_numbers(130, 70), exact=True)


def test_random_batches():
    chance = random.Random(1)
    torch.manual_seed(1)
    for number in range(80):
        batch = [chance.choice((1, 2, 3)) for _ in range(chance.randrange(4))]
        rows, columns, depth = (chance.choice(SIZES[1:17]) for _ in range(3))
        left, right = (
            [chance.choice((1, size, size)) for size in batch[chance.randrange(2) :]] for _ in "lr"
        )
        left, right = chance.choice(
            [([*left, rows, depth], [*right, depth, columns])] * 4
            + [([depth], [*right, depth, columns]), ([*left, rows, depth], [depth])]
        )
        args = laid_out(chance, *left), laid_out(chance, *right)
        multiplied(torch.matmul, *args, exact=True, symbolic=number % 2 or depth <= SHORT_SUM)


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("abc,cde->abde", (2, 7, 9), (9, 3, 5)),
        ("abcd,cde->abe", (2, 7, 3, 5), (3, 5, 9)),
        ("acbd,dce->abe", (2, 3, 7, 5), (5, 3, 9)),
        ("aecd,abcd->acbe", (2, 7, 3, 5), (2, 6, 3, 5)),
        ("ik,kj->ji", (7, 33), (33, 9)),
        ("bik,bk->ib", (3, 7, 40), (3, 40)),
    ],
)
def test_einsum(equation, left, right):
    for symbolic in False, True:
        args = whole_numbers(*left), whole_numbers(*right)
        multiplied(lambda a, b: torch.einsum(equation, a, b), *args, exact=True, symbolic=symbolic)


def test_rows_times_rows_is_a_reduction():
    args = whole_numbers(5, 1, 9), whole_numbers(5, 9, 1)
    multiplied(lambda a, b: torch.bmm(a, b) + 1, *args, count=0, exact=True)


@pytest.mark.parametrize(
    ("left", "right"), [((9, 2, 2), (9, 2, 1)), ((9, 3), (3,)), ((4,), (4, 9)), ((7, 1), (1, 9))]
)
def test_short_sums_fuse_with_their_neighbours(left, right):
    args = whole_numbers(*left), whole_numbers(*right)
    multiplied(lambda a, b: (a @ b).relu(), *args, count=0, launches=1, exact=True)


@pytest.mark.parametrize("bias", [(), (1,), (9,), (7, 1), (7, 9), (1, 9)], ids=str)
def test_any_addend(bias):
    args = whole_numbers(*bias), whole_numbers(7, 5), whole_numbers(5, 9)
    multiplied(torch.addmm, *args, exact=True)
    multiplied(torch.baddbmm, args[0], args[1].expand(2, 7, 5), whole_numbers(2, 5, 9), exact=True)


def test_linear_and_vectors():
    x, weight, bias = whole_numbers(2, 7, 40), whole_numbers(9, 40), whole_numbers(9)
    multiplied(F.linear, x, weight, bias, launches=1, exact=True)
    multiplied(F.linear, x[0, 0], weight, bias, launches=1, exact=True)
    multiplied(F.linear, x, weight[0], launches=1, exact=True)
    multiplied(F.linear, x, weight[:1], bias[:1], exact=True)
    multiplied(F.linear, x.transpose(0, 1), weight, exact=True)
    multiplied(torch.addmv, bias, weight, x[0, 0], launches=1, exact=True)


def test_a_factor_of_zero_leaves_its_operand_unread():
    def scaled(x, a, b, beta, alpha):
        return torch.addmm(x, a, b, beta=beta, alpha=alpha)

    x, a, b = torch.randn(7, 9), torch.randn(7, 5), torch.randn(5, 9)
    x[0, 0] = a[1, 1] = math.nan
    for beta, alpha in (1, 2), (0.5, 1), (0, 1), (0.0, -1.5):
        multiplied(scaled, x, a, b, beta, alpha)
    assert Compiled(scaled, x, a, b, 1, 0).torch_calls == ["addmm"]
    varying = multiplied(scaled, x, a, b, Varying(0.5), Varying(2.5))
    varying.check(x, a, b, Varying(-3.0), Varying(1.0))
    assert not varying.fits(x, a, b, Varying(0.0), Varying(2.5))
    assert not varying.fits(x, a, b, Varying(0.5), Varying(0.0))


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_infinities_and_nans_stay_in_their_rows_and_columns(rows):
    a, b = whole_numbers(rows, 77), whole_numbers(77, 21)
    a[-1, 70], b[76, 20], b[3, 0], b[69, 5] = math.inf, math.nan, -math.inf, math.inf
    multiplied(torch.mm, a, b, exact=True)
    multiplied(F.linear, a, b.t().contiguous(), exact=True)


def test_one_plan_serves_all_sizes():
    def layer(x, weight, bias):
        return F.linear(F.linear(x, weight, bias).relu(), weight.t())[1:] @ weight.t()

    def arguments(rows, columns, depth):
        return whole_numbers(rows, depth), whole_numbers(columns, depth) / 4, whole_numbers(columns)

    compiled = multiplied(layer, *arguments(5, 9, 12), count=3, symbolic=True)
    for sizes in (3, 2, 70), (50, 17, 3), (7, 140, 33):
        compiled.check(*arguments(*sizes), exact=True)


def test_operands_are_read_before_they_are_overwritten():
    def update(x, w):
        y = x @ w
        x.add_(1)
        z = (x * 2) @ w
        w.copy_(w @ w)
        y.relu_()
        return y, z @ w

    multiplied(update, whole_numbers(7, 5), whole_numbers(5, 5), count=4, exact=True)


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 64, 20_000), (24, 40, 2000)])
@pytest.mark.parametrize("function", [lambda a, b: a @ b.t(), lambda a, b: a @ b.t().contiguous()])
def test_long_sums_are_accurate(function, rows, columns, depth):
    torch.manual_seed(0)
    a, b = torch.rand(rows, depth), torch.rand(columns, depth)
    compiled, exact = Compiled(function, a, b), function(a.double(), b.double())
    assert products(compiled) == 1
    # Summed one by one in float32, the error is several times this.
    assert ((compiled(a, b) - exact) / exact).square().mean().sqrt() < 4e-7


def test_results_do_not_depend_on_the_number_of_threads():
    def forms(x, w):
        batched = w.view(3, 200, 600) @ x.t()
        return x @ w, x @ w.t(), x.t() @ x[:, :20], x[:2] @ w, x[:2] @ w.t(), w @ x[:2].t(), batched

    args = torch.randn(30, 600), torch.randn(600, 600)
    compiled, threads, results = Compiled(forms, *args), torch.get_num_threads(), []
    assert not compiled.torch_calls
    try:
        for count in 1, 2, 5, 6:
            torch.set_num_threads(count)
            results.append(compiled(*args))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[0], forms(*args), atol=1e-3, rtol=1e-4)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], atol=0, rtol=0)


def test_a_thread_with_a_small_stack():
    def blocks(x, w, image, filters):
        return x @ w, F.conv2d(image, filters)

    args = [whole_numbers(*own) for own in [(20, 130), (130, 300), (1, 30, 9, 9), (8, 30, 3, 3)]]
    compiled, results = multiplied(blocks, *args), []
    assert not compiled.torch_calls
    thread = threading.Thread(target=lambda: results.extend(compiled(*args)))
    previous = threading.stack_size(1 << 17)  # the least that every platform allows
    try:
        thread.start()
    finally:
        threading.stack_size(previous)
    thread.join()
    torch.testing.assert_close(results, blocks(*args), atol=0, rtol=0)


def test_no_memory_for_a_block_is_an_error(monkeypatch):
    refuse = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(lambda size: None)
    symbols = loader._symbols() | {"malloc": ctypes.cast(refuse, ctypes.c_void_p).value}
    monkeypatch.setattr(loader, "_symbols", lambda: symbols)
    uncached = dataclasses.replace(host_target(), features=host_target().features + ",")
    args = whole_numbers(20, 9), whole_numbers(9, 20)
    with pytest.raises(MemoryError):
        Compiled(torch.mm, *args, target=uncached)(*args)


def deep(x, w):
    for _ in range(12):
        x = torch.tanh(x @ w)
    return x


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_stack_of_layers_is_one_native_call_in_little_memory(symbolic):
    compiled = multiplied(deep, torch.randn(9, 16), torch.eye(16), count=12, symbolic=symbolic)
    assert len(compiled.plan.steps) == 4


def test_what_stays_with_torch():
    a, b = torch.randn(7, 5), torch.randn(5, 9)
    for args in (a.double(), b.double()), (a.long(), b.long()), (a[:, :0], b[:0]):
        assert Compiled(torch.mm, *args).torch_calls == ["mm"]
    assert Compiled(torch.mm, a[:0], b).torch_calls == ["mm"]
    older = runnable_targets()[-1]
    assert Compiled(torch.mm, *[torch.zeros(600, 600)] * 2, target=older).torch_calls == ["mm"]
    with torch.autocast("cpu"):
        assert Compiled(torch.mm, a, b).torch_calls == ["mm"]
        assert Compiled(lambda a, b: torch.einsum("ik,kj->ij", a, b), a, b).torch_calls


def test_lower_precision_is_left_to_torch(check):
    a, b = torch.randn(40, 50), torch.randn(50, 60)
    jitted = check(lambda a, b: a @ b, a, b)
    assert emberjit.stats(jitted).kernels == 1
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        for _ in range(3):
            assert torch.equal(jitted(a, b), a @ b)
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"
    assert emberjit.stats(jitted).recordings == 2


def test_weights_are_read_in_place(check):
    layer, x = torch.nn.Linear(40, 30).requires_grad_(False), torch.randn(20, 40)
    jitted = check(lambda x: layer(x), x)
    layer.weight.data.mul_(2)
    torch.testing.assert_close(jitted(x), layer(x))
    assert (emberjit.stats(jitted).kernels, emberjit.stats(jitted).recordings) == (1, 1)
