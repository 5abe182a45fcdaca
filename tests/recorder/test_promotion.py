"""Numbers and sizes that change settle after a few recordings."""

import torch

from emberjit import jit, stats


def recordings_after(function, sizes):
    jitted = jit(function, strict=True)
    for size in sizes:
        x = torch.rand(size, 4)
        torch.testing.assert_close(jitted(x), function(x))
    return stats(jitted)


def test_sizes_join_tuples_on_either_side():
    def apply(x):
        shapes = (-1,) + x.shape[:1], x.shape[1:] + (-1,), x.shape + x.shape
        assert all(type(shape) is torch.Size for shape in shapes)
        return x.view(shapes[0]) * 2, x.view(shapes[1]), shapes[2].numel()

    counts = recordings_after(apply, range(2, 9))
    assert (counts.recordings, counts.cuts) == (2, 0)


def test_a_branch_first_taken_late_starts_with_run_time_sizes():
    def apply(x):
        shape, rows = x.shape, len(x)
        if x.new_tensor(rows) > 4:
            return x.sin().view(shape) * rows
        return x

    assert recordings_after(apply, range(2, 12)).recordings == 4


def test_a_generator_left_by_a_native_error_is_closed(check):
    def steps(log):
        try:
            yield 5
        finally:
            log.append("closed")

    def apply(log):
        for index in steps(log):
            log[index] = None

    check(apply, [])
