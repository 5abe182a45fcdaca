"""What a tensor says about itself, and changes to it, on inputs of many kinds in turn."""

import pytest
import torch
from suites.tensor_comparison import compare

import emberjit


def leaf():
    return torch.randn(3, 4, requires_grad=True)


def with_gradient():
    tensor = leaf()
    tensor.grad = torch.ones(3, 4)
    return tensor


def made_for_inference():
    with torch.inference_mode():
        return torch.randn(3, 4)


def view_without_gradients():
    with torch.no_grad():
        return leaf()[:]


KINDS = [
    lambda: torch.randn(3, 4),
    lambda: torch.randn(4, 4)[1:],
    lambda: torch.randn(1, 4).expand(3, 4),
    lambda: torch.randn(4, 1).t(),
    lambda: torch.randn(1, 4),
    lambda: torch.nn.Parameter(torch.randn(3, 4)),
    lambda: torch.randn(3, 4, dtype=torch.complex64).conj().imag,
    lambda: leaf() * 2,
    lambda: leaf().chunk(1)[0],
    lambda: torch.randn(3, 4).share_memory_(),
    leaf,
    with_gradient,
    made_for_inference,
    view_without_gradients,
]


def history(x):
    y = x[:]
    with torch.no_grad():
        z, w = x[:], x + 1
    return [(t.requires_grad, t.is_leaf, t.grad_fn is None, t._base is x) for t in (x, y, z, w)]


def write_without_gradients(x):
    with torch.no_grad():
        x.mul_(2).add_(1)
    return x * 3, x._version


def write_through_data(x):
    before = x * 2
    x.data.add_(1).mul_(2)
    return before, x * 2, x._version


def write_through_detach(x):
    x.detach()[0].zero_().add_(2)
    return x + 1, x._version


def replace_data(x):
    before = x + 1
    x.data = torch.ones(2)
    return before, x + 1, x.shape


def replace_gradient(x):
    if not x.is_leaf:
        return None
    before = x.grad
    x.grad = None
    cleared = x.grad
    x.grad = x.detach() * 2
    return before, cleared, x.grad + 1


def switch_requires_grad(x):
    y = x.detach() * 2
    y.requires_grad = True
    return y, y * 2, y.requires_grad


def reshape_in_place(x):
    y = x * 2
    z = y[0]
    y.t_().unsqueeze_(0)
    z.add_(1)
    return y + 1, y.shape


def write_out(x):
    out = torch.empty(2)
    torch.add(x.detach(), 1, out=out)
    return out * 2, out.shape


def layout(x):
    y = x * 2 + 1
    return x.stride(), y.stride(), x.storage_offset(), x.is_contiguous(), x.contiguous() is x, y


def inference_inside(x):
    with torch.inference_mode():
        y, view = x * 2 + 1, x[0]
    return y.is_inference(), view.is_inference(), (y + 1).is_inference(), (x + 1).requires_grad


def write_to_view(x):
    y = x * 2
    y[0].mul_(2).add_(1)
    x[0].add_(1).mul_(2)
    return y


def reach_outside(x):
    y = (x * 2 + 1)[1:]
    return y.as_strided((2,), (1,), 0), y.untyped_storage().nbytes(), y._base


def narrow_by_tensor(x):
    return torch.narrow(x * 2, 1, torch.tensor(1), 2) * 3


def observe(function, make):
    torch.manual_seed(0)
    x = make()
    return function(x), x, None if x.is_inference() else x._version


@pytest.mark.parametrize(
    "program",
    [
        *(history, write_without_gradients, write_through_data, write_through_detach),
        *(replace_data, replace_gradient, switch_requires_grad, reshape_in_place, write_out),
        *(layout, inference_inside, write_to_view, reach_outside, narrow_by_tensor),
    ],
)
def test_every_kind_of_input_in_turn(program):
    jitted = emberjit.jit(program, strict=True)
    for number, make in enumerate(KINDS):
        through = lambda function, make=make: lambda: observe(function, make)  # noqa: E731
        assert compare(program, jitted, (), through=through), number
