"""Generators, attention's parameters and converted arrays, made inside a segment."""

import numpy as np
import pytest
import torch
from torch.backends import cuda

from emberjit import jit, stats

X = torch.linspace(-1, 1, 24).view(1, 2, 3, 4)


def test_a_generator_seeded_from_data_needs_no_cut():
    def noisy(x, seed):
        generator = torch.Generator(device="cpu")
        assert generator.manual_seed(int(seed + 1)) is generator
        first = torch.rand(4, generator=generator)
        generator.manual_seed(7)
        return x + first - torch.randn(4, generator=generator), generator

    jitted = jit(noisy, strict=True)
    for seed in torch.arange(5):
        (actual, ours), (expected, theirs) = jitted(X, seed), noisy(X, seed)
        torch.testing.assert_close(actual, expected)
        assert torch.equal(ours.get_state(), theirs.get_state())
    assert (stats(jitted).recordings, stats(jitted).cuts) == (1, 0)


def test_a_seed_out_of_range_raises_eagers_error():
    jitted = jit(lambda n: torch.rand(2, generator=torch.Generator().manual_seed(n)), strict=True)
    for seed in (1, 2, 3):
        jitted(seed)
    with pytest.raises(ValueError, match="Overflow"):
        jitted(2**70)


def test_asking_about_cudas_attention_on_the_cpu(check):
    def ask(x, mask):
        parameters = cuda.SDPAParams(x, x * 2, x, mask, 0.0, False, False)
        tests = cuda.can_use_flash_attention, cuda.can_use_efficient_attention
        return [test(parameters) for test in tests]

    check(ask, X, None, cuts=0)
    check(ask, X, torch.ones(3, 3), cuts=0)
    check(lambda x: cuda.SDPAParams(x, x + 1, x, None, 0.5, True, False).key, X)


def answer(query, *args):
    try:
        return query(*args)
    except RuntimeError as error:
        return type(error), error.args, getattr(error, "error_code", None)


def test_asking_about_cudnn_fails_where_it_does_in_eager(check):
    def ask(x):
        return answer(
            cuda.can_use_cudnn_attention, cuda.SDPAParams(x, x, x, None, 0.0, False, False)
        )

    check(ask, X)


@pytest.mark.parametrize("query", [torch.cuda.is_available, torch.cuda.is_current_stream_capturing])
def test_asking_about_the_gpu_needs_no_cut(check, query):
    check(lambda x: (x + 1, answer(query), x * 2), X, cuts=0)


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.tensor])
@pytest.mark.parametrize("dtype", [None, torch.float64, torch.int32])
def test_converted_arrays_share_memory_as_in_eager(check, convert, dtype):
    def change(array):
        tensor = convert(array.T, dtype=dtype)
        tensor += 1
        return tensor, convert(np.array([0, 1]), dtype=dtype, device="cpu")

    check(change, np.arange(6.0).reshape(2, 3), cuts=0)


def test_numpy_dtypes_have_names_and_are_keys(check):
    table = {np.dtype("float32"): 1, float: 2}
    for dtype in ("float32", "float64"):
        check(lambda a: (table.get(a.dtype), a.dtype.name), np.ones(2, dtype), cuts=0)


def test_a_shape_from_data_differs_from_a_shorter_tuple_without_a_cut(check):
    check(lambda x: 1 if tuple(x[x > 0].shape) == () else 2, X, cuts=0)
