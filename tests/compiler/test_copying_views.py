"""Calls that copy into a new shape fuse with their neighbours."""

import pytest
import torch

from emberjit import explain, jit


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("mul_exp", lambda x: (x * 2).t().reshape(-1).exp()),
        ("reshape", lambda x: (x + 1)[:, None].expand(-1, 3, -1).reshape(-1, 8)),
        ("flatten", lambda x: (x * 2).t().flatten()),
        ("repeat", lambda x: x.sin().repeat(2, 3)),
        ("repeat_interleave", lambda x: x.sin().repeat_interleave(2, 1).add_(1)),
    ],
)
def test_it_fuses_at_fixed_and_changing_sizes(name, function):
    jitted = jit(function, strict=True)
    for rows in (5, 5, 5, 6, 7, 19):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(jitted(x), function(x), check_stride=True)
    kernels = [line for line in str(explain(jitted)).splitlines() if line.startswith("  kernel")]
    assert sum(name in line for line in kernels) >= 2
