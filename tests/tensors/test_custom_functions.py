"""`torch.autograd.Function`, whose `forward` is inlined."""

import pytest
import torch
from tensors.replaying import check_inlined
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

LOG = []


class Scale(Function):
    @staticmethod
    def forward(ctx, x, factor):
        LOG.append((ctx.needs_input_grad, torch.is_grad_enabled()))
        ctx.save_for_backward(result := (x * factor).exp())
        ctx.factor = factor
        return result

    @staticmethod
    def backward(ctx, grad):
        LOG.append((ctx.needs_input_grad, ctx.name()))
        return grad * ctx.saved_tensors[0] * (ctx.factor + 1), None


class Reverse(Function):
    forward = staticmethod(lambda ctx, x, factor: x)
    backward = staticmethod(lambda ctx, grad: (-grad, None))


class InPlace(Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.mark_dirty(x)
        return x.mul_(factor)

    backward = staticmethod(lambda ctx, grad: (grad * 7, None))


class Several(Function):
    @staticmethod
    def forward(ctx, x, factor):
        values, order = x.sort()
        ctx.mark_non_differentiable(scaled := values * factor)
        ctx.set_materialize_grads(False)
        return values, order, scaled, x + 1, "text"

    @staticmethod
    def backward(ctx, *grads):
        LOG.append([grad is None for grad in grads])
        return grads[0], None


class SetUp(Function):
    @staticmethod
    def forward(x, factor, shift=1.0):
        return x * factor + shift

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx, grad):
        return grad * sum(ctx.saved_tensors), None, None


class Nested(Function):
    @staticmethod
    def forward(ctx, x, factor):
        with torch.enable_grad():
            ctx.inner = x.detach().requires_grad_()
            ctx.outer = Scale.apply(ctx.inner, factor)
        return ctx.outer.detach() if x.sum() < 1e9 else x

    @staticmethod
    def backward(ctx, grad):
        return *torch.autograd.grad(ctx.outer, ctx.inner, grad), None


class Failing(Function):
    @staticmethod
    def forward(ctx, x, factor):
        raise ValueError(factor)


class SavingText(Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward("text")
        return x * factor


def with_backward(call):
    def step(x):
        result = call(x)
        first = result[1][0] if isinstance(result[1], tuple) else result[1]
        if first.requires_grad:
            first.square().sum().backward()
        return result, first is result[0], first._version, torch.is_grad_enabled()

    return step


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize(
    "function", [Scale, Reverse, InPlace, Several, SetUp, Nested, Failing, SavingText]
)
def test_function_agrees_with_eager(function, tracked):
    def program(x):
        hidden = x.sin()
        return hidden, function.apply(hidden, 2)

    make = lambda: (torch.randn(6, requires_grad=tracked),)  # noqa: E731
    check_inlined(program, make, log=LOG, around=with_backward)


def test_function_without_gradients_needs_no_cut():
    make = lambda: (torch.randn(6),)  # noqa: E731
    check_inlined(lambda x: Scale.apply(x + 1, 2).sin(), make, log=LOG, cuts=0)


def test_view_that_is_marked_dirty():
    def program(x):
        hidden = x.sin()
        return InPlace.apply(hidden[1:4], 2), hidden

    make = lambda: (torch.randn(6, requires_grad=True),)  # noqa: E731
    check_inlined(program, make, around=with_backward)


def test_reentrant_checkpoint_repeats_its_random_draws():
    def block(x):
        return torch.nn.functional.dropout(x * 2).sin()

    def program(x):
        return x, checkpoint(block, x + 1, use_reentrant=True)

    make = lambda: (torch.randn(6, requires_grad=True),)  # noqa: E731
    check_inlined(program, make, around=with_backward)


def test_saved_output_that_is_changed_is_noticed():
    def program(x):
        return x, Scale.apply(x, 2).add_(1)

    make = lambda: (torch.randn(6, requires_grad=True),)  # noqa: E731
    check_inlined(program, make, around=with_backward)
