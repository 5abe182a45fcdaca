"""What the tensor suites have found."""

import pytest
import torch


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_log_softmax_rounds_as_eager_does(check, dtype):
    def program(x):
        return (x * 2).log_softmax(-1)

    x = torch.tensor([[0, -3, -3.5], [4, 0.25, 0]], dtype=dtype)
    assert torch.equal(check(program, x)(x), program(x))


def test_kernel_reads_a_view_whose_offset_is_data(check):
    check(lambda x, start: (x * 2).narrow(0, start, 2) * 3, torch.randn(5, 5), torch.tensor(1))


def test_error_from_a_written_view_reaches_the_programs_handler(check):
    def program(x):
        with torch.no_grad():
            x.mul_(2)
        try:
            return x * 3
        except RuntimeError:
            return None

    jitted = check(program, torch.randn(4, requires_grad=True))
    assert jitted(torch.randn(4, requires_grad=True).chunk(1)[0]) is None


@pytest.mark.parametrize(
    "layout", ["contiguous", "channels last", "transposed", "stepped variance"]
)
def test_narrow_batch_norm_rounds_as_eager_does_in_each_layout(check, layout):
    def program(x, variance):
        variance = variance[::2] if layout == "stepped variance" else variance[:4]
        return torch.nn.functional.batch_norm(x * 2, variance * 0, variance) * 2

    x, variance = torch.linspace(-9, 9, 144).view(2, 4, 3, 6), torch.linspace(0.1, 3, 8)
    x = x.mT if layout == "transposed" else x
    x = x.to(memory_format=torch.channels_last) if layout == "channels last" else x
    args = x.bfloat16(), variance.bfloat16()
    assert torch.equal(check(program, *args)(*args), program(*args))


def test_assignment_to_a_tensor_that_tracks_gradients(check):
    def program(x):
        y = -x
        y[1:] = x[:-1] * 2
        return torch.autograd.grad((y * y).sum(), x)

    check(program, torch.randn(5, requires_grad=True))
