"""Activation functions. Each selection is written so that the gradient at its boundary is eager's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anabranch.ir import Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib.arguments import alike, axis_of, differ, floats, number, real, require, same
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import only
from anabranch.torchlib.convert import to_dtype
from anabranch.torchlib.promotion import cast, checked, working_type
from anabranch.torchlib.registry import define


def activation(names: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Define one that takes floats only."""

    def register(formula: Callable[..., Value]) -> Callable[..., Value]:
        def emit(x: Value, *args: Any, **kwargs: Any) -> Value:
            floats(x)
            return formula(x, *args, **kwargs)

        define(names, widen=True)(emit)
        return formula

    return register


@define("relu F.relu")
def relu(x: Value) -> Value:
    only(x.dtype.is_float or x.dtype.is_integer)
    return ops.relu(x)


@define("F.silu nn.silu")
def silu(x: Value) -> Value:
    return ops.silu(x)


@define("nn.gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), "approximate argument must be either none or tanh.")
    return ops.gelu(x, approximate=approximate == "tanh")


@define("nn.hardtanh")
def hardtanh(x: Value, min_val: Any = -1.0, max_val: Any = 1.0) -> Value:
    only(x.dtype.is_float or x.dtype.is_integer)
    low, high = checked(min_val, x.dtype), checked(max_val, x.dtype)
    return where(x >= high, high, where(x <= low, low, b.still_at_nan(x)))


define("F.relu6 nn.relu6")(lambda x: hardtanh(x, 0, 6))


@define("torch.threshold F.threshold")
def threshold(x: Value, threshold: Any, value: Any) -> Value:
    only(x.dtype.is_float or x.dtype.is_integer)
    return where(cast(x, working_type(x.dtype)) <= number(threshold), number(value), x)


@activation("F.leaky_relu nn.leaky_relu")
def leaky_relu(x: Value, negative_slope: Any = 0.01) -> Value:
    return where(x > 0, x, x * real(negative_slope))


@activation("F.elu nn.elu")
def elu(x: Value, alpha: Any = 1.0, scale: Any = 1.0, input_scale: Any = 1.0) -> Value:
    return where(x > 0, x, ops.expm1(where(x > 0, 0, x) * real(input_scale)) * real(alpha)) * real(scale)


activation("torch.selu F.selu")(lambda x: elu(x, 1.6732632423543772, 1.0507009873554805))


@activation("torch.celu F.celu")
def celu(x: Value, alpha: Any = 1.0) -> Value:
    require(differ(real(alpha), 0), "ZeroDivisionError: alpha cannot be 0 for CELU")
    return elu(x, alpha, 1.0, 1 / real(alpha))


@activation("nn.softplus")
def softplus(x: Value, beta: Any = 1.0, threshold: Any = 20.0) -> Value:
    scaled = x * real(beta)
    large = scaled > real(threshold)
    return where(large, x, ops.log1p(ops.exp(where(large, 0, scaled))) / real(beta))


@activation("nn.log_sigmoid")
def log_sigmoid(x: Value) -> Value:
    return where(x < 0, x, 0) - ops.log1p(ops.exp(where(x < 0, x, -x)))


activation("F.mish nn.mish")(lambda x: x * ops.tanh(softplus(x)))
activation("F.hardsigmoid nn.hardsigmoid")(lambda x: hardtanh(x + 3, 0, 6) / 6)
activation("F.hardswish nn.hardswish")(lambda x: x * hardtanh(x + 3, 0, 6) / 6)


@define("hardshrink")
def hardshrink(x: Value, lambd: Any = 0.5) -> Value:
    floats(x)
    return where(abs(x) <= real(lambd), 0, b.still_at_nan(x))


@activation("nn.softshrink")
def softshrink(x: Value, lambd: Any = 0.5) -> Value:
    lambd = real(lambd)
    require(lambd >= 0, "lambda must be greater or equal to 0, but found to be ", lambd)
    x = b.still_at_nan(x)
    return where(abs(x) <= lambd, 0, where(x > 0, x - lambd, x + lambd))


@activation("prelu")
def prelu(x: Value, weight: Value) -> Value:
    alike(x, weight)
    only(weight.rank <= 1)
    count = b.numel(weight)
    require(same(count, 1) | same(count, x.size(1) if x.rank > 1 else 1), "Mismatch of parameter numbers and channels.")
    slopes = b.along(b.with_axis(weight), 1, x.rank) if x.rank > 1 else b.reshape(weight, [])
    return where(x > 0, x, where(x > 0, 0, x) * slopes)


@activation("F.glu nn.glu")
def glu(x: Value, dim: Any = -1) -> Value:
    require(x.rank > 0, "glu does not support scalars because halving size must be even")
    half = x.size(axis := axis_of(dim, x.rank)) // 2
    require(same(half * 2, x.size(axis)), "Halving dimension must be even")
    return b.narrow(x, axis, 0, half) * ops.sigmoid(b.narrow(x, axis, half, half))


def softmax(x: Value, dim: Any, dtype: Any = None, log: bool = False) -> Value:
    x = x if dtype is None else cast(x, to_dtype(dtype))
    result = ops.softmax(b.with_axis(x), axis=axis_of(dim, x.rank), log=log)
    return result if x.rank else b.reshape(result, [])


def _define_softmax(name: str, log: bool) -> None:
    define(f"{name} special.{name}")(lambda x, dim, dtype=None: softmax(x, dim, dtype, log))

    @define(f"F.{name}")
    def wrapper(x: Value, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Value:
        return softmax(x, int(x.rank not in (0, 1, 3)) if dim is None else dim, dtype, log)


_define_softmax("softmax", False)
_define_softmax("log_softmax", True)
