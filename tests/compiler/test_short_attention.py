"""Attention as products and a softmax, against torch's fused kernel."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from planning import Compiled, agree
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


def test_special_values():
    query, key, value = (heads(1, 2, 20, 8) for _ in range(3))
    mask = torch.rand(20, 20) < 0.5
    mask[3] = False
    assert not lowered(attention(), query, key, value, mask)(query, key, value, mask)[0, :, 3].any()
    key[0, 0, 9, 1], value[0, 1, 19, 2], value[0, 1, 0, 3] = math.nan, math.nan, math.inf
    lowered(attention(is_causal=True), query, key, value)
    lowered(attention(), query, key, value, mask)
    lowered(attention(), query, key, value, torch.full((20, 20), torch.finfo().min))


def test_a_growing_cache_needs_one_plan_until_it_is_long():
    def arguments(length):
        return heads(1, 6, 1, 8), heads(1, 2, length, 8), heads(1, 2, length, 8)

    compiled = lowered(attention(enable_gqa=True), *arguments(11), symbolic=True)
    compiled.check(*arguments(300))
    endless = torch.empty(1, 400_000, 2, 8).transpose(1, 2)
    assert not compiled.fits(heads(1, 6, 1, 8), endless, endless)


def test_what_stays_with_torch():
    x, long = heads(1, 2, 9, 8), heads(1, 1, 600, 4)
    for function, args in [
        (attention(), [x[0]] * 3),
        (attention(), [x.double()] * 3),
        (attention(), [x, x, x[..., :4]]),
        (attention(dropout_p=0.5), [x] * 3),
        (attention(is_causal=True), [long] * 3),
    ]:
        assert Compiled(function, *args).torch_calls == ["scaled_dot_product_attention"]


def test_the_choice_of_torchs_kernel_is_followed(check):
    x = heads(2, 3, 9, 8)
    jitted = check(attention(), x, x, x)
    assert emberjit.stats(jitted).kernels == 2
    with sdpa_kernel(SDPBackend.MATH):
        for _ in range(3):
            assert jitted(x, x, x).stride() == attention()(x, x, x).stride() != x.stride()
