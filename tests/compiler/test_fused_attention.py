"""Attention against torch's fused kernel."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from planning import Compiled, agree, tilings
from torch.nn.attention import SDPBackend, sdpa_kernel

import emberjit


def attention(**options):
    return lambda *tensors: F.scaled_dot_product_attention(*tensors, **options)


def lowered(function, *args, **options):
    compiled = agree(function, *args, **options)
    assert not compiled.torch_calls
    return compiled


def heads(batch, count, length, width, interleaved=True):
    x = torch.randn(batch, length, count, width).transpose(1, 2)
    return x if interleaved else x.contiguous()


@pytest.mark.parametrize("seed", range(24))
def test_random_attention(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    batch, count, group = chance.choice((1, 2)), chance.choice((1, 3)), chance.choice((1, 1, 2))
    queries, keys, width = chance.choice((1, 5, 33)), chance.choice((2, 7, 40)), 4 * (seed % 5 + 1)
    sizes = [(count * group, queries), (count, keys), (count, keys)]
    args = [heads(batch, *own, width, chance.random() < 0.5) for own in sizes]
    options = {"enable_gqa": group > 1, "scale": chance.choice((None, 0.3))}
    shape = [chance.choice((1, size)) for size in (batch, count * group, queries)] + [keys]
    shape = shape[chance.choice((0, 2)) :]
    if seed % 4 == 1:
        options["is_causal"] = True
    elif seed % 4 == 2:
        args.append(torch.rand(shape) < 0.5)
    elif seed % 4 == 3:
        args.append(torch.randn(shape).masked_fill(torch.rand(shape) < 0.3, -math.inf))
    lowered(attention(**options), *args, symbolic=seed % 3 == 0)


@pytest.mark.parametrize("target", tilings(), ids=str)
def test_many_blocks_of_queries_and_keys(target):
    torch.manual_seed(0)
    for queries, keys, width in (101, 101, 20), (50, 333, 3), (160, 150, 64), (2, 170, 33):
        args = heads(1, 2, queries, width), heads(1, 2, keys, width), heads(1, 2, keys, width)
        visible = torch.rand(queries, keys) < 0.5
        visible[0], visible[1, :-1] = False, False
        for mask in [visible], [torch.randn(1, 1, 1, keys)], [torch.randn(keys, queries).t()]:
            lowered(attention(), *args, *mask, target=target)
        lowered(attention(is_causal=True), *args, target=target)


def test_long_attention_is_one_kernel_with_no_scores_in_memory():
    args = [heads(1, 1, 20, 4) for _ in range(3)]
    compiled = lowered(attention(is_causal=True), *args, launches=1, symbolic=True)
    assert len(compiled.plan.steps) == 2  # the result, and the call
    query, key, value = (heads(1, 1, 1500, 4) for _ in range(3))
    compiled.check(query, key, value)
    value[0, 0, 700, 1], value[0, 0, 1499, 2], key[0, 0, 1200, 0] = math.nan, math.inf, math.nan
    compiled.check(query, key, value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("queries", [1, 21])
def test_half_precision(dtype, queries):
    torch.manual_seed(0)
    args = [heads(2, *own, 24).to(dtype) for own in [(4, queries), (2, 37), (2, 37)]]
    for mask in [], [torch.rand(queries, 37) < 0.7], [torch.randn(2, 1, 1, 37).to(dtype)]:
        function = attention(enable_gqa=True)
        ours = lowered(function, *args, *mask)(*args, *mask)
        exact = function(*(x.float() if x.is_floating_point() else x for x in (*args, *mask)))
        assert (ours - exact).norm() < 1.1 * (function(*args, *mask) - exact).norm()


def test_special_values():
    query, key, value = (heads(1, 2, 20, 8) for _ in range(3))
    mask = torch.rand(20, 20) < 0.5
    mask[3] = False
    assert not lowered(attention(), query, key, value, mask)(query, key, value, mask)[0, :, 3].any()
    key[0, 0, 9, 1], value[0, 1, 19, 2], value[0, 1, 0, 3] = math.nan, math.nan, math.inf
    lowered(attention(is_causal=True), query, key, value)
    lowered(attention(), query, key, value, mask)
    lowered(attention(), query, key, value, torch.full((20, 20), torch.finfo().min))


def test_a_growing_cache_needs_one_plan():
    def arguments(length):
        return heads(1, 6, 1, 8), heads(1, 2, length, 8), heads(1, 2, length, 8)

    compiled = lowered(attention(enable_gqa=True), *arguments(11), symbolic=True)
    compiled.check(*arguments(300))


def test_what_stays_with_torch():
    x = heads(1, 2, 9, 8)
    for function, args in [
        (attention(), [x[0]] * 3),
        (attention(), [x.double()] * 3),
        (attention(), [x, x, x[..., :4]]),
        (attention(dropout_p=0.5), [x] * 3),
        (attention(), [x.half()] * 3 + [torch.zeros(9, 9)]),
    ]:
        assert Compiled(function, *args).torch_calls == ["scaled_dot_product_attention"]


def test_the_choice_of_torchs_kernel_is_followed(check):
    x = heads(2, 3, 9, 8)
    jitted = check(attention(), x, x, x)
    assert emberjit.stats(jitted).kernels == 1
    with sdpa_kernel(SDPBackend.MATH):
        for _ in range(3):
            assert jitted(x, x, x).stride() == attention()(x, x, x).stride() != x.stride()
