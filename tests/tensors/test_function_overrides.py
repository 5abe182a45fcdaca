"""`__torch_function__` of subclasses, of other objects and of modes."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from tensors.replaying import check_inlined
from torch.overrides import TorchFunctionMode

import emberjit

LOG = []


def note(func, types, kwargs):
    name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
    LOG.append((name, [cls.__name__ for cls in types], None if kwargs is None else list(kwargs)))


class Signal(torch.Tensor):
    pass


class Logged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        note(func, types, kwargs)
        return super().__torch_function__(func, types, args, kwargs)


class Declining(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return NotImplemented


class Logging(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        note(func, types, kwargs)
        return func(*args, **(kwargs or {}))


def of(cls):
    return lambda: (torch.randn(4, 6).as_subclass(cls), torch.randn(4, 6))


def under(make_mode):
    def around(call):
        def run(*args):
            with make_mode():
                return call(*args)

        return run

    return around


def assign(x, y):
    x[0] = y[1]
    y[1] = x[2]
    x += 1
    x.requires_grad = False
    return x


def with_gradient_off(x, y):
    with torch.no_grad():
        return x.to(torch.device("cpu"), torch.promote_types(x.dtype, torch.float64))


def on_data(x, y):
    return x * x.sum().item() if x.abs().sum() > 0 else y


PROGRAMS = {
    "operators": lambda x, y: (y + x, 2 - x, x**2, -x, x @ y.T, x < y, 2 * x, x == None),  # noqa: E711
    "getters": lambda x, y: (x.shape, x.dtype, x.T, x.data, x.grad, x.is_leaf, x.ndim, x._version),
    "metadata": lambda x, y: (x.size(0), x.size(dim=1), len(x), x.stride(), x.is_contiguous()),
    "lists": lambda x, y: (torch.cat([y, x], dim=1), torch.stack((y, x)), x.split(2), x.max(0)),
    "keywords": lambda x, y: (torch.add(y, other=x, alpha=2), torch.mul(y, y, out=x)),
    "python": lambda x, y: (
        F.softmax(x, -1),
        F.layer_norm(y, (6,), x[0]),
        torch.einsum("ab->b", x),
    ),
    "indexing": lambda x, y: (x[1:, None], y[x > 99], x[[0, 1]], [row for row in x]),
    "factories": lambda x, y: (torch.ones(2), torch.zeros_like(x), x.new_ones(2), torch.rand(2)),
    "operator library": lambda x, y: (torch.ops.aten.add(x, y), torch.ops.aten.sin.default(x)),
    "assignment": assign,
    "modes": with_gradient_off,
    "data": on_data,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_subclass_sees_what_it_sees_in_eager(name):
    check_inlined(PROGRAMS[name], of(Logged), log=LOG)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("cls", [torch.Tensor, Logged])
def test_callers_mode_sees_what_it_sees_in_eager(name, cls):
    check_inlined(PROGRAMS[name], of(cls), log=LOG, around=under(Logging))


def test_kernels_fuse_across_a_plain_subclass():
    jitted = check_inlined(lambda x, y: ((x + y) * 2).relu().tanh(), of(Signal), cuts=0)
    assert emberjit.stats(jitted).kernels == 1


class Choosy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (torch.add, torch.Tensor.mul) or func == torch.Tensor.shape.__get__:
            LOG.append(func.__name__)
        return super().__torch_function__(func, types, args, kwargs)


class Weight(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        note(func, types, kwargs)
        return super().__torch_function__(func, types, args, kwargs or {})


@pytest.mark.parametrize("cls", [Logged, Choosy, Weight])
def test_usual_overrides_need_no_cut(cls):
    def program(x, y):
        return torch.add(2 * x, y) / x.shape[0], x.max(0), x.T

    program(*of(Signal)())  # fills a cache of torch's
    check_inlined(program, of(cls), log=LOG, cuts=0)


def test_guards_on_changing_sizes_are_not_seen():
    sizes = itertools.count(3)
    make = lambda: (torch.ones(next(sizes) // 2 + 2).as_subclass(Logged),)  # noqa: E731
    next(sizes)
    check_inlined(lambda x: x.mul_(2)[1:] + 1, make, log=LOG, around=under(Logging))


def test_nested_modes_are_left_when_an_error_passes():
    def program(x, y):
        try:
            with Logging(), Logging():
                return x.sin() + y.t()
        except RuntimeError:
            return x.cos(), torch._C._len_torch_function_stack()

    check_inlined(program, of(torch.Tensor), log=LOG)


def test_mode_left_on_by_the_program_reaches_the_caller():
    def program(x, y):
        Logging().__enter__()
        return x + y

    def then_leave(call):
        def run(*args):
            try:
                return call(*args).exp()
            finally:
                Logging().__exit__(None, None, None)

        return run

    check_inlined(program, of(torch.Tensor), log=LOG, around=then_leave, cuts=0)


def test_disabling_lasts_across_a_cut():
    def program(x, y):
        with torch._C.DisableTorchFunctionSubclass():
            inner = x + 1 if x.abs().sum() > 0 else y
            pointer = x.data_ptr()
        return inner, x + 2, pointer == x.data_ptr()

    check_inlined(program, of(Logged), log=LOG)


def test_callers_disabling_is_followed():
    program = lambda x, y: x * y  # noqa: E731
    jitted = check_inlined(program, of(Logged), log=LOG)
    for disable in torch._C.DisableTorchFunctionSubclass, torch._C.DisableTorchFunction:
        for _ in range(3):
            args = of(Logged)()
            with disable():
                assert type(jitted(*args)) is torch.Tensor
    assert type(jitted(*args)) is Logged


@pytest.mark.parametrize(
    "program", [lambda x, y: torch.add(y, x), lambda x, y: y + x, lambda x, y: x.shape]
)
def test_error_when_every_override_declines(program):
    jitted, args = emberjit.jit(program, strict=True), of(Declining)()
    with pytest.raises(TypeError) as expected:
        program(*args)
    for _ in range(3):
        with pytest.raises(TypeError) as actual:
            jitted(*args)
        assert str(actual.value) == str(expected.value)


def test_device_context_inside():
    def program(x, y):
        with torch.device("meta"):
            made = torch.ones(3) * 2, x + 1
        return made[0].device, made[1], torch.ones(3)

    check_inlined(program, of(torch.Tensor), cuts=0)


def test_default_device_is_followed():
    program = lambda x, y: (str(torch.ones(3).device), (x + y).relu())  # noqa: E731
    jitted = check_inlined(program, of(torch.Tensor), cuts=0)
    with torch.device("cpu"):
        torch.ones(1)  # fills a cache of torch's
    args = of(torch.Tensor)()
    try:
        for device in "meta", "cpu":
            torch.set_default_device(device)
            before = emberjit.stats(jitted).replayed
            assert [jitted(*args)[0] for _ in range(3)] == [device] * 3
            assert emberjit.stats(jitted).replayed > before
    finally:
        torch.set_default_device(None)
    assert emberjit.stats(jitted).cuts == 0, emberjit.explain(jitted)


def test_gradients_flow_through_a_subclass():
    def with_backward(call):
        return lambda x: call(x).sum().backward()

    make = lambda: (torch.randn(5, requires_grad=True),)  # noqa: E731
    program = lambda x: (x.as_subclass(Signal) * 2).sin()  # noqa: E731
    check_inlined(program, make, around=with_backward, cuts=0)


def test_attribute_of_a_result_needs_no_cut():
    def program(x, y):
        z = x * y
        z.unit = "m"
        return z, z.unit, hasattr(z + 1, "unit")

    check_inlined(program, of(Signal), cuts=0)
