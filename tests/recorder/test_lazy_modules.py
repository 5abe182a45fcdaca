"""A module whose parameters get their shapes on its first call."""

import torch

import emberjit


def test_lazy_module_is_initialized_and_then_replays():
    layer, x = torch.nn.LazyLinear(3), torch.ones(4)
    jitted = emberjit.jit(lambda x: layer(x), strict=True)
    for _ in range(3):
        torch.testing.assert_close(jitted(x), layer(x))
    assert emberjit.stats(jitted).replayed


def test_jitted_lazy_module_follows_its_change_of_class():
    layer, x = torch.nn.LazyBatchNorm1d(), torch.randn(4, 3)
    jitted = emberjit.jit(layer, strict=True)
    for _ in range(4):
        torch.testing.assert_close(jitted(x), layer(x))
    assert emberjit.stats(jitted).replayed
