"""Comparing gradients, and telling whether a backward is ours."""

import contextlib
from unittest import mock

import torch

from emberjit.recorder.reasons import LIMITS

TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-9, torch.bfloat16: 4e-2}


@contextlib.contextmanager
def small_nodes():
    with mock.patch.object(LIMITS, "node_operations", 1):
        yield


def fused_nodes(*tensors):
    seen, waiting = set(), [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return sum(node.name() == "FusedBackward" for node in seen)


def weights_for(tensors):
    return [torch.arange(t.numel()).remainder(5).sub(1.5).view(t.shape).to(t) for t in tensors]


def assert_close(expected, actual, least=0):
    for one, other in zip(expected, actual, strict=True):
        if one is None or other is None or one.layout is not torch.strided:
            assert (one is None) == (other is None), f"{one} and {other}"
            continue
        finite = one[one.isfinite()]
        scale = max(finite.abs().max().item(), 1) if finite.numel() else 1
        tolerance = max(TOLERANCES.get(one.dtype, 0), least)
        torch.testing.assert_close(
            other, one, rtol=tolerance, atol=tolerance * scale, equal_nan=True
        )
