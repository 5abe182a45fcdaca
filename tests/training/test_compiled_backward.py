"""What programs do with autograd, on graphs that are large enough to become our own nodes."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from checking import assert_same
from suites.gradient_checks import fused_nodes
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import emberjit
from emberjit.recorder.reasons import LIMITS


def network():
    return nn.Sequential(
        *(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.25)),
        *(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)),
    )


def wave(x, w):
    return ((x * 2).sin() * w + x).tanh() * 3


def leaves(rows=5):
    return torch.randn(rows, 6, requires_grad=True), torch.randn(6, requires_grad=True)


def agree(scenario, *, fused=True, calls=3):
    """`scenario(jit)` gives a function of a call's number, whose results must be eager's."""
    made, counts = [], []

    def jit(target):
        made.append(emberjit.jit(target, strict=True))

        def counting(*args):
            result = made[0](*args)
            results = result if isinstance(result, tuple) else (result,)
            counts.append(fused_nodes(*results))
            return result

        return counting

    outcomes = []
    for wrap in (lambda target: target), jit:
        torch.default_generator.manual_seed(0)
        step = scenario(wrap)
        outcomes.append([step(number) for number in range(calls)])
    assert_same(*outcomes)
    assert emberjit.stats(made[0]).replayed
    assert fused is None or bool(counts[-1]) == fused
    return made[0]


def on_wave(use, function=wave, **options):
    def scenario(jit):
        compiled = jit(function)
        return lambda number: use(compiled, *leaves())

    return agree(scenario, **options)


def error_of(action):
    with pytest.raises(RuntimeError) as raised:
        action()
    return str(raised.value)


def test_training_follows_eager_through_dropout_and_changing_batches():
    def scenario(jit):
        model = network()
        loss_of = jit(lambda x, y: F.cross_entropy(model(x), y, ignore_index=2))

        def step(number):
            loss = loss_of(torch.randn(4 + number, 6), torch.arange(4 + number) % 3)
            loss.backward()
            return loss.item(), [p.grad.clone() for p in model.parameters()], torch.rand(1)

        return step

    jitted = agree(scenario, calls=6)
    assert emberjit.stats(jitted).recordings == 2


def test_cheap_values_are_computed_again_instead_of_saved():
    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))

    jitted, x = emberjit.jit(gelu, strict=True), torch.randn(50, requires_grad=True)
    jitted(x)
    (saved,) = jitted(x).grad_fn.state[1]
    assert saved is x


def test_saved_tensors_are_freed_by_the_backward():
    model = network()
    jitted = emberjit.jit(lambda x: model(x).sum(), strict=True)
    jitted(torch.randn(4, 6))
    x = torch.randn(4, 6)
    loss, alive = jitted(x), weakref.ref(x)
    del x
    assert alive() is not None and fused_nodes(loss)
    loss.backward()
    assert alive() is None


def test_an_input_that_eager_does_not_save_is_not_kept():
    jitted, (x, w) = emberjit.jit(wave, strict=True), leaves()
    jitted(x + 1, w)
    hidden = x + 1
    memory = torch.multiprocessing.reductions.StorageWeakRef(hidden.untyped_storage())
    result = jitted(hidden, w)
    del hidden
    assert fused_nodes(result) and memory.expired()


def test_an_output_that_is_saved_makes_no_cycle():
    jitted, (x, w) = emberjit.jit(lambda x, w: wave(x, w).exp(), strict=True), leaves()
    jitted(x, w), jitted(x, w)
    gc.disable()
    try:
        alive = weakref.ref(jitted(x, w))
        assert alive() is None
    finally:
        gc.enable()


def test_a_long_chain_of_nodes_is_freed_without_recursion():
    jitted, (x, w) = emberjit.jit(lambda x, w: x * wave(x, w), strict=True), leaves(1)
    for _ in range(10_000):
        x = jitted(x, w)
    assert x.grad_fn.name() == "FusedBackward"
    del x


def test_nodes_end_every_few_parameters(monkeypatch):
    monkeypatch.setattr(LIMITS, "node_parameter_bytes", 2 * 16 * 16 * 4)
    monkeypatch.setattr(LIMITS, "node_operations", 1)
    model = nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(16, 16), nn.Tanh())))
    jitted = emberjit.jit(model, strict=True)
    jitted(torch.randn(2, 16))
    assert fused_nodes(jitted(torch.randn(2, 16))) == 3


def test_outputs_are_backpropagated_in_turn_and_unused_ones_leave_none():
    def heads(x, w, v):
        shared = x + x + x + x + x
        return wave(shared, w), wave(shared, v)

    def use(compiled, x, w):
        v = w.detach().clone().requires_grad_()
        one, other = compiled(x, w, v)
        one.sum().backward()
        early = v.grad
        other.sum().backward()
        return early, x.grad, w.grad, v.grad

    on_wave(use, heads)


def test_a_backward_towards_some_inputs_leaves_the_tensors_of_the_others():
    def use(compiled, x, w):
        total = compiled(x, w)
        (of_x,) = torch.autograd.grad(total, x)
        x.detach().add_(1)
        (of_w,) = torch.autograd.grad(total, w)
        return of_x, of_w, "second time" in error_of(lambda: torch.autograd.grad(total, w))

    on_wave(use, lambda x, w: x.sin().exp().sum() + w.cos().tanh().sum())


def test_a_changed_saved_tensor_raises_eagers_error():
    def use(compiled, x, w):
        result = compiled(x, w)
        w.detach().mul_(2)
        return error_of(result.sum().backward), w._version

    on_wave(use)


@pytest.mark.parametrize("tracked", [False, True])
def test_an_input_that_is_not_saved_may_change_before_a_second_derivative(tracked):
    def use(compiled, x, w):
        hidden = x.exp() + 1
        result = compiled(hidden, w)
        (hidden if tracked else hidden.detach()).mul_(5)
        (slope,) = torch.autograd.grad(result.sum(), x, create_graph=True)
        slope.square().sum().backward()
        return x.grad, w.grad

    on_wave(use, calls=2)


def test_an_operand_that_eager_copies_may_change():
    def use(compiled, x, w):
        batch = torch.randn(3, 2, 6).transpose(0, 1)
        result = compiled(batch, x)
        batch.zero_()
        result.sum().backward()
        return x.grad

    on_wave(use, lambda batch, x: wave(F.linear(batch, x), 2))


def test_gradient_penalty_with_a_hook_on_a_saved_output():
    def scenario(jit):
        model = network()
        critic = jit(lambda x: model(x).sigmoid())

        def step(number):
            x = torch.randn(4, 6, requires_grad=True)
            score = critic(x)
            score.register_hook(lambda grad: grad * 3)
            (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
            (slope.norm(dim=1) - 1).square().mean().backward()
            return x.grad, [p.grad.clone() for p in model.parameters()]

        return step

    agree(scenario, calls=2)
    agree(scenario, calls=3, fused=False)


def test_hooks_of_parameters_run_in_eagers_order():
    def scenario(jit):
        model, order = network(), []
        for name, parameter in model.named_parameters():
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
        compiled = jit(lambda x: model(x).sum())
        return lambda number: (compiled(torch.randn(4, 6)).backward(), list(order))

    agree(scenario, fused=False)


@pytest.mark.parametrize(
    "layout", [lambda g: g, lambda g: g.t().contiguous().t(), lambda g: g[:1].expand(5, 6)]
)
def test_hooks_see_gradients_in_eagers_layout(layout):
    def use(compiled, x, w):
        hidden, seen = x + 1, []
        hidden.register_hook(lambda grad: seen.append((grad.clone(), grad.stride())))
        compiled(hidden, w).backward(layout(torch.randn(5, 6)))
        return seen

    on_wave(use)


def test_an_undefined_gradient_stays_undefined():
    class Blocks(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, grad: None)

    def use(compiled, x, w):
        Blocks.apply(compiled(x, w)).sum().backward()
        return x.grad, w.grad

    on_wave(use)


def test_the_output_of_a_node_can_be_changed_in_place():
    def use(compiled, x, w):
        compiled(x.double().expand(2, 5, 6).contiguous(), w.double()).relu_().sum().backward()
        return x.grad, w.grad

    on_wave(use, lambda x, w: F.linear(wave(x, w), w.expand(4, 6), w[:4]))


def test_a_write_between_two_calls_is_not_overtaken():
    def writes_between(x, w):
        scale = torch.ones(6)
        early = (x + scale).sin()
        scale.mul_(3)
        return wave(early + scale, w)

    on_wave(lambda f, x, w: torch.autograd.grad(f(x, w).sum(), (x, w)), writes_between)


def test_a_bad_class_raises_eagers_error_before_any_effect():
    model, count = network(), torch.zeros(())

    @emberjit.jit(strict=True)
    def loss_of(x, y):
        count.add_(1)
        return F.cross_entropy(model(x), y)

    for _ in range(2):
        loss = loss_of(torch.randn(4, 6), torch.tensor([0, 1, 2, 0]))
    assert fused_nodes(loss)
    with pytest.raises(IndexError, match="Target 3 is out of bounds"):
        loss_of(torch.randn(4, 6), torch.tensor([0, 1, 3, 0]))
    assert count == 3


def test_data_that_is_swapped_before_the_backward_is_seen():
    def use(compiled, x, w):
        result = compiled(x, w)
        w.data = torch.randn(12)[::2]
        result.sum().backward()
        return x.grad

    on_wave(use)


def test_batched_gradients_of_a_jacobian():
    def use(compiled, x, w):
        return torch.autograd.functional.jacobian(compiled, (x, w), vectorize=True)

    on_wave(use, lambda x, w: wave(x, w)[1:, ::2].softmax(-1) @ w[:3, None])


def test_a_dispatch_mode_sees_the_backward():
    def use(compiled, x, w):
        result, products = compiled(x, w), []

        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args, keywords=None):
                products.append(function is torch.ops.aten.mm.default)
                return function(*args, **(keywords or {}))

        with Counting():
            result.sum().backward()
        return sum(products), x.grad

    on_wave(use, lambda x, w: wave(x, w) @ x.t())


def test_anomaly_mode_names_the_operation_and_its_line():
    def risky(x, w):
        return (wave(x, w) * 0).sqrt()

    def use(compiled, x, w):
        compiled(x, w)
        with torch.autograd.set_detect_anomaly(True), pytest.warns(UserWarning) as warned:
            error = error_of(compiled(x, w).sum().backward)
        return error, "return (wave(x, w) * 0).sqrt()" in str(warned[-1].message)

    on_wave(use, risky, fused=False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_around_a_jitted_function_from_the_first_call(reentrant):
    def scenario(jit):
        model = network()
        block = jit(model)

        def step(number):
            x = torch.randn(4, 6, requires_grad=True)
            checkpoint(block, x, use_reentrant=reentrant).square().sum().backward()
            return x.grad, [p.grad.clone() for p in model.parameters()]

        return step

    agree(scenario, fused=reentrant)


@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast(backward_inside):
    def use(compiled, x, w):
        with torch.autocast("cpu"):
            loss = compiled(x, w).float().sum()
            if backward_inside:
                loss.backward()
        if not backward_inside:
            loss.backward()
        return x.grad.bfloat16(), w.grad.bfloat16()

    on_wave(use, lambda x, w: wave(wave(x, w) @ x.t(), 2))


def test_a_changing_number_is_no_new_trace():
    def scenario(jit):
        compiled, x = jit(wave), leaves()[0]
        return lambda number: torch.autograd.grad(compiled(x, 0.5 + number).sum(), x)

    jitted = agree(scenario, calls=12)
    node = jitted(leaves()[0], 99.5).grad_fn
    assert [route.traces for route in node.state[0].routes.values()] == [1]


def test_too_many_layouts_still_give_the_right_gradients(monkeypatch):
    monkeypatch.setattr(LIMITS, "backward_layouts", 1)

    def scenario(jit):
        compiled, (x, w) = jit(wave), leaves()
        grad = lambda number: torch.randn(5, 6 + number)[:, :6]  # noqa: E731
        return lambda number: torch.autograd.grad(compiled(x, w), (x, w), grad(number))

    agree(scenario, calls=4)


def test_writes_to_fresh_tensors_stay_inside_one_node():
    def in_place(x, w):
        hidden = F.linear(x, w.expand(6, 6))
        hidden += x
        hidden.masked_fill_(x.detach() > 1, 0.5)
        hidden = F.leaky_relu(hidden.mul_(w) * 2, 0.1, inplace=True)
        return F.relu(hidden + 1, inplace=True).sum()

    jitted = on_wave(lambda f, x, w: torch.autograd.grad(f(x, w), (x, w)), in_place)
    loss = jitted(*leaves())
    assert {node.name() for node, _ in loss.grad_fn.next_functions} == {
        "torch::autograd::AccumulateGrad"
    }


def test_a_write_to_a_saved_result_inside_raises_eagers_error():
    def use(compiled, x, w):
        return "modified by an inplace operation" in error_of(compiled(x, w).backward)

    on_wave(use, lambda x, w: wave(wave(x, w).exp().add_(1), w).sum())


@pytest.mark.parametrize("twice", [False, True])
def test_new_data_is_missed_where_eager_saves_a_view(twice):
    def scenario(jit):
        model = network()
        compiled = jit(model)

        def step(number):
            x = torch.randn(2, 4, 6, requires_grad=True)
            total = compiled(x).square().sum()
            for layer in model[0], model[4], model[6]:
                layer.weight.data = layer.weight.data * 2
            (slope,) = torch.autograd.grad(total, x, create_graph=twice)
            return slope.detach(), twice and torch.autograd.grad(slope.sum(), model[4].weight)

        return step

    agree(scenario, calls=2)


def ripple(x):
    return x.sin().cos().exp()


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: ripple(a + b.view(4, 3).view(3, 4)),
        lambda a, b: ripple(torch.cat([a]) + b),
        lambda a, b: ripple(a[:3] + b[:, :4]),
        lambda a, b: ripple(a) * 2 + b[:3],
    ],
)
def test_gradients_share_no_memory_and_accumulate(function):
    def scenario(jit):
        compiled = jit(function)

        def step(number):
            a, b, given = *torch.randn(2, 3, 4), torch.ones(3, 4)
            for _ in range(2):
                compiled(a.requires_grad_(), b.requires_grad_()).backward(given)
            return a.grad, b.grad, given

        return step

    agree(scenario)


@pytest.mark.parametrize(
    "function, make",
    [
        (lambda w, x: F.rms_norm(x, (4,), w[0], 1e-5), lambda: torch.randn(3, 4)),
        (lambda w, x: w @ x, lambda: torch.randn(2, 4, 5)),
        (lambda w, x: F.cross_entropy(w[None], x), lambda: torch.randint(1, 3, (1, 8))[:, ::2]),
    ],
)
def test_a_batch_that_eager_does_not_save_may_be_refilled(function, make):
    def scenario(jit):
        compiled = jit(lambda w, x: ripple(function(w, x)))

        def step(number):
            w, x = torch.randn(3, 4, requires_grad=True), make()
            y = compiled(w, x)
            x.zero_()
            return torch.autograd.grad(y.sum(), w)

        return step

    agree(scenario)


def test_a_changing_option_of_an_activation():
    def scenario(jit):
        compiled = jit(lambda x, alpha: ripple(F.celu(x, alpha)))

        def step(number):
            x, _ = leaves()
            return torch.autograd.grad(compiled(x, 0.5 + number // 2).sum(), x)

        return step

    agree(scenario, calls=4)
