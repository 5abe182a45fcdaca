"""Convolutions as products with an image's windows, and pooling, against eager."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from planning import Compiled, agree, tilings
from targets import FOREIGN_TARGETS

import emberjit
from emberjit.backends.cpu import loader
from emberjit.backends.cpu.cache import module_text
from emberjit.ir.products import CONVOLVE, ProductKernel

KERNEL = ProductKernel(torch.float32, CONVOLVE)


def whole_numbers(*sizes):
    return torch.randint(-4, 5, sizes).float()


def convolved(function, *args, **options):
    compiled = agree(function, *args, exact=True, **options)
    assert KERNEL[:2] in [kernel.loops[:2] for kernel in compiled.plan.kernels]
    return compiled


def framed(x):
    """The same elements, with NaN all around each channel."""
    return F.pad(x, (1, 2), value=math.nan)[..., 1:-2]


@pytest.mark.parametrize("target", tilings(), ids=str)
def test_random_convolutions(target):
    chance = random.Random(target.vector_bytes + target.vector_registers)
    torch.manual_seed(0)
    for number in range(30):
        rank, groups = chance.choice((1, 2, 2)), chance.choice((1, 1, 2))
        taps, steps, paddings, dilations = (
            [chance.choice(choices) for _ in range(rank)]
            for choices in ((1, 2, 3, 3, 5), (1, 1, 1, 2, 3), (0, 1, 1, 4), (1, 1, 1, 2))
        )
        sizes = [(k - 1) * d + chance.choice((1, 2, 5, 7, 18)) for k, d in zip(taps, dilations)]
        channels, filters = chance.choice((1, 3, 8, 33, 70)), chance.choice((8, 9, 13, 24))
        x = whole_numbers(*chance.choice(([], [1], [3])), groups * channels, *sizes)
        args = [
            framed(x) if number % 3 == 0 else x,
            whole_numbers(groups * filters, channels, *taps),
        ]
        args.append(whole_numbers(groups * filters) if number % 15 == 0 else None)
        function = (F.conv1d, F.conv2d)[rank - 1]
        convolved(function, *args, steps, paddings, dilations, groups, target=target)


@pytest.mark.parametrize("target", tilings(), ids=str)
def test_large_images_on_several_threads(target):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for image, taps, *options in [
            ((1, 300, 7, 7), (3, 3), 1, 1),
            ((2, 5, 45, 50), (3, 3), 1, 1),
            ((1, 3, 60, 61), (7, 7), 2, 3),
            ((1, 2, 48, 120), (4, 6), (4, 6), 0),
            ((1, 2, 30, 30), (3, 3), 1, 9, 9),
            ((1, 3, 4, 1700), (3, 2), (1, 2), 1),
            ((1, 400, 3, 110), (2, 3), 1, 1),
        ]:
            args = whole_numbers(*image), whole_numbers(17, image[1], *taps), whole_numbers(17)
            convolved(F.conv2d, *args, *options, target=target)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("target", FOREIGN_TARGETS, ids=str)
def test_it_compiles_for_other_processors(target):
    assert loader.compile_object(module_text([KERNEL], target, with_runner=False), target)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("taps", [(3, 3), (2, 4), (1, 5)])
def test_padding_that_keeps_the_size(taps):
    def same(x, weight):
        return F.conv2d(x, weight, padding="same", dilation=(1, 3))

    convolved(same, whole_numbers(2, 3, 9, 11), whole_numbers(8, 3, *taps))


def test_one_plan_serves_all_sizes_of_images():
    first, second, mix = whole_numbers(8, 3, 3, 3), whole_numbers(9, 8, 3, 3), whole_numbers(9, 4)

    def network(x):
        hidden = F.conv2d(x, first, padding=1).relu()
        return F.conv2d(hidden, second, stride=2).flatten(2).transpose(1, 2) @ mix

    compiled = convolved(network, whole_numbers(2, 3, 11, 14), symbolic=True)
    compiled.check(whole_numbers(5, 3, 40, 23), exact=True)


def test_special_values_reach_only_their_windows():
    x = whole_numbers(1, 2, 9, 9)
    x[0, 0, 0, 0], x[0, 1, 4, 8], x[0, 0, 8, 3] = math.nan, math.inf, -math.inf
    for stride in 1, 2:
        convolved(F.conv2d, x, whole_numbers(8, 2, 3, 3), None, stride, 1)


@pytest.mark.parametrize("seed", range(10))
def test_maximum_pooling(seed):
    chance = random.Random(seed)
    rank = chance.choice((1, 2, 2))
    taps, step, dilation = chance.choice((2, 3)), chance.choice((1, 2, 3)), chance.choice((1, 1, 2))
    options = taps, step, chance.randrange(2), dilation, seed % 2 == 0
    x = torch.randn(2, 3, *chance.sample(range(7, 24), rank))
    x[0, 1, 4], x[1, 2, :3] = math.nan, -math.inf
    pool = (F.max_pool1d, F.max_pool2d)[rank - 1]
    compiled = agree(lambda x: pool(x * 2 - 1, *options), x, exact=True, symbolic=seed % 3 == 0)
    assert not compiled.torch_calls


def test_what_stays_with_torch():
    x, weight = torch.randn(2, 8, 20, 20), torch.randn(8, 8, 3, 3)
    for args in [
        (x.double(), weight.double()),
        (x.contiguous(memory_format=torch.channels_last), weight),
        (x, weight.transpose(0, 1)),
        (x, weight[:, :1].contiguous(), None, 1, 0, 1, 8),
        (x, torch.randn(8, 8, 17, 17)),
        (x[:0], weight),
        (torch.randn(4, 8, 4, 4), weight),
    ]:
        assert Compiled(F.conv2d, *args).torch_calls == ["conv2d"]


def test_lower_precision_is_left_to_torch(check):
    x, weight = torch.randn(2, 8, 20, 20), torch.randn(8, 8, 3, 3)
    jitted = check(lambda x, weight: F.conv2d(x, weight), x, weight)
    assert emberjit.stats(jitted).kernels == 1
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    try:
        for _ in range(3):
            assert torch.equal(jitted(x, weight), F.conv2d(x, weight))
    finally:
        torch.backends.mkldnn.conv.fp32_precision = "none"
