"""The activation functions of `torch.nn`, and dropout."""

from __future__ import annotations

import math
import operator

import torch

from emberjit.ir.nodes import Operand
from emberjit.ir.tensors import Tensor
from emberjit.ops.arithmetic import clamped
from emberjit.ops.declarations import New, Outcome, Use, operation, require, whole
from emberjit.ops.natives import DROPOUTS
from emberjit.ops.pointwise import TO_FLOAT, pointwise
from emberjit.ops.values import Scalar, Value, erf, exp, expm1, log1p, minimum, number, tanh, where

SELU_ALPHA = 1.6732632423543772848170429916717
SELU_SCALE = 1.0507009873554804934193349852946


@pointwise("sigmoid", "special_expit", promotes=TO_FLOAT)
def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@pointwise("log_sigmoid")
def log_sigmoid(x: Value) -> Value:
    return minimum(x, 0) - log1p(exp(-abs(x)))


@pointwise("relu")
def relu(x: Value) -> Value:
    return clamped(x, 0, None)


@pointwise("relu6")
def relu6(x: Value) -> Value:
    return clamped(x, 0, 6)


def _check_float(use: Use, dtype: torch.dtype, **_: Operand) -> None:
    require(dtype.is_floating_point)


@pointwise("hardtanh", check=_check_float)
def hardtanh(x: Value, min_val: Scalar = -1, max_val: Scalar = 1) -> Value:
    return clamped(x, min_val, max_val)


@pointwise("leaky_relu")
def leaky_relu(x: Value, negative_slope: Scalar = 0.01) -> Value:
    return where(x > 0, x, x * negative_slope)


@pointwise("threshold", halves=False, check=_check_float)
def threshold(x: Value, threshold: Scalar, value: Scalar) -> Value:
    return where(x <= threshold, value, x)


@pointwise("gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


@pointwise("silu")
def silu(x: Value) -> Value:
    return x / (1 + exp(-x))


@pointwise("mish")
def mish(x: Value) -> Value:
    return x * tanh(log1p(exp(x)))


@pointwise("softplus")
def softplus(x: Value, beta: Scalar = 1, threshold: Scalar = 20) -> Value:
    if beta == 1:
        return where(x > threshold, x, log1p(exp(x)))
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


@pointwise("elu")
def elu(x: Value, alpha: Scalar = 1) -> Value:
    return where(x < 0, expm1(x) * alpha, x)


@pointwise("selu")
def selu(x: Value) -> Value:
    return where(x < 0, expm1(x) * (SELU_ALPHA * SELU_SCALE), x * SELU_SCALE)


@pointwise("celu")
def celu(x: Value, alpha: float = 1.0) -> Value:
    return where(x < 0, expm1(x * (1 / alpha)) * alpha, x)


def _sixth(x: Value, on_gpu: bool) -> Value:
    """A GPU multiplies by a float32, also in float64."""
    return x * number(1 / 6, torch.float32).to(x.dtype) if on_gpu else x / 6


@pointwise("hardsigmoid")
def hardsigmoid(x: Value, *, on_gpu: bool) -> Value:
    return _sixth(clamped(x + 3, 0, 6), on_gpu)


@pointwise("hardswish")
def hardswish(x: Value, *, on_gpu: bool) -> Value:
    return _sixth(x * clamped(x + 3, 0, 6), on_gpu)


@operation(*DROPOUTS, elementwise=True)
def dropout(use: Use, x: Tensor, p: Operand, train: bool) -> Outcome:
    holds = use.assume.holds
    require(holds(operator.le, 0, p) and holds(operator.le, p, 1))
    if train and 0 not in x.sizes and holds(operator.lt, 0, p):
        holds(operator.lt, p, 1)
        return New(x.sizes)
    return whole(x)
