"""What `behaviour` says before a call, and what keeps `describe` from lowering one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ops.auditing import audit, check
from ops.tracing import Cut, Varying, trace

from emberjit import ops

TensorBase = torch._C.TensorBase


def test_operations_are_recognised():
    natives = torch.add, TensorBase.add, TensorBase.__iadd__, TensorBase.__getitem__, F.gelu
    others = torch.linalg.norm, torch.special.expit, torch.fft.fft, TensorBase.T.__get__
    assert all(map(ops.is_operation, (*natives, *others, torch._foreach_add_, torch.tensor)))
    strangers = len, [].append, F.relu, torch.set_num_threads, TensorBase.grad.__get__, np.add, {}
    assert not any(map(ops.is_operation, (*strangers, TensorBase.data.__set__)))


def test_writes_are_found():
    a, b, c = torch.ones(3), torch.ones(3), torch.ones(3, dtype=torch.int64)
    image = torch.ones(2, 3)

    def writes(function, *args, **keywords):
        return [id(tensor) for tensor in ops.behaviour(function, args, keywords).writes]

    assert writes(torch.add, a, b) == writes(torch.add, a, b, out=None) == []
    assert writes(TensorBase.__iadd__, a, b) == writes(torch.relu_, input=a) == [id(a)]
    assert writes(TensorBase.__setitem__, a, 0, b[0]) == [id(a)]
    assert writes(torch.max, image, 0, out=(b, c)) == [id(b), id(c)]
    assert writes(torch._foreach_mul_, [a, b], 2) == [id(a), id(b)]
    assert writes(torch.embedding_renorm_, image, c, 1.0, 2.0) == [id(image)]
    for norm in torch.batch_norm, torch.instance_norm:
        assert writes(norm, image, None, None, a, b, True, 0.1, 1e-5, False) == [id(a), id(b)]
        assert writes(norm, image, None, None, a, b, False, 0.1, 1e-5, False) == []


def test_draws_are_found():
    x = torch.ones(2, 2, 4)

    def draws(function):
        return any(call.random for call in check(function, x).calls)

    assert draws(torch.rand_like) and draws(lambda x: x.normal_()) and draws(F.dropout)
    assert not draws(lambda x: F.dropout(x, 0.0)) and not draws(torch.nn.Dropout(0.5, True).eval())
    assert draws(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5))
    assert not draws(lambda x: F.scaled_dot_product_attention(x, x, x))
    layers = torch.nn.LSTM(4, 4, 2, dropout=0.5).requires_grad_(False)
    assert draws(layers.train()) and not draws(layers.eval())


def test_a_dropout_rate_of_zero_is_guarded():
    x = torch.ones(8)
    for dropout in torch.dropout, torch.feature_dropout:
        assert not audit(trace(dropout, x[None], Varying(0.0), True), x[None], Varying(0.5), True)
    assert not audit(trace(torch.dropout, x, Varying(0.5), True), x, Varying(0.0), True)


REFUSED = {
    "t_": (TensorBase.t_,),
    "squeeze_": (TensorBase.squeeze_,),
    "resize_": (TensorBase.resize_, 9),
    "set_": (TensorBase.set_,),
    "requires_grad_": (TensorBase.requires_grad_,),
    "detach_": (TensorBase.detach_,),
    "retain_grad": (TensorBase.retain_grad,),
    "apply_": (TensorBase.apply_, abs),
    "numpy": (TensorBase.numpy,),
    "data_ptr": (TensorBase.data_ptr,),
    "item": (TensorBase.item,),
    "as_strided": (TensorBase.as_strided, (2,), (1,), 1),
    "new with a size": (TensorBase.new, torch.Size([2])),
    "an array": (TensorBase.__getitem__, np.arange(2)),
    "a sparse operand": (TensorBase.add, torch.ones(2, 3).to_sparse()),
    "gaining a gradient": (TensorBase.add_, torch.ones(3, requires_grad=True)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_calls_that_cannot_replay_are_refused(name):
    function, *args = REFUSED[name]
    assert ops.behaviour(function, (torch.ones(2, 3), *args), {}) is None


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_results_that_a_segment_cannot_hold_are_cuts():
    x = torch.ones(2, 3)
    assert ops.behaviour(torch.abs, (x,), {"out": torch.empty(0)}) is None
    for function in TensorBase.to_sparse, lambda x: torch.abs(x, out=torch.empty(4)):
        with pytest.raises(Cut):
            trace(function, x)


def lowered(function, *args):
    return check(function, *args).calls[-1].lowering is not None


def test_calls_that_track_gradients_are_not_lowered():
    x = torch.ones(3, requires_grad=True)
    assert not lowered(torch.exp, x) and not lowered(lambda x: x[1:], x)
    assert not lowered(lambda: torch.ones(3, requires_grad=True))
    assert lowered(lambda x: x > 0, x) and lowered(lambda x: x.detach() * 2, x)
    with torch.no_grad():
        assert lowered(torch.exp, x) and lowered(lambda x: x[1:], x) and lowered(torch.relu_, x)


def test_only_plain_tensors_are_lowered():
    z = torch.randn(4, dtype=torch.complex64)
    assert not lowered(lambda z: z * 2, z)
    assert trace(lambda z: z.conj().imag + 1, z).calls[-1].lowering is None
    assert trace(torch.exp, torch.ones(3, device="meta")).calls[-1].lowering is None


def test_operations_that_autocast_touches_are_not_lowered():
    x = torch.ones(4)
    with torch.autocast("cpu"):
        assert lowered(torch.exp, x) and not lowered(lambda x: x @ x, x)


@pytest.mark.filterwarnings("ignore:var")
def test_a_call_that_warns_is_kept():
    (call,) = trace(torch.var, torch.ones(1)).calls
    assert call.fallible and call.lowering is None


def test_writes_are_lowered_only_without_partial_overlap():
    x = torch.randn(6, 6)
    assert lowered(lambda x: x.mul_(x), x) and lowered(lambda x: x[0].add_(x[1]), x)
    assert lowered(lambda x: x[:, :3].copy_(x[:, 3:]), x)
    assert lowered(lambda x: torch.add(x[0], x[1], out=x[1]), x)
    assert not lowered(lambda x: x[1:, :3].add_(x[:-1, :3]), x)
    assert not lowered(lambda x: x.unfold(1, 2, 1).add_(1), x)
    assert not lowered(lambda x: x[:1].expand(6, 6).fill_(1), x)
