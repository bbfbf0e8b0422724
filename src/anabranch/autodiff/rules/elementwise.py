"""Derivatives of the elementwise operations, with PyTorch's choices where there is none."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from anabranch.autodiff.adjoints import zeros_like
from anabranch.autodiff.rules.table import conjugate, tensor_rule, unbroadcast, where
from anabranch.autodiff.state import Gradients
from anabranch.ir import DType, Op, Value, ops
from anabranch.ir.derivatives import is_linear
from anabranch.ir.ops import draws


def _sign(x: Value) -> Value:
    return ops.cast(x > 0, dtype=x.dtype) - ops.cast(x < 0, dtype=x.dtype)


def _real(x: Value) -> Value:
    return ops.real(x) if x.dtype.is_complex else x


def _zero(g: Value, *_: Value) -> Value:
    return zeros_like(g)


def _power_base(g: Value, y: Value, a: Value, b: Value) -> Value:
    exponent = b.filling
    if exponent is None:
        return where(b.eq(0), 0, g * (b * a ** (b - 1)))
    if exponent in (0, 1):
        return g if exponent else zeros_like(g)
    return g * (exponent * (a if exponent == 2 else a ** (exponent - 1)))


def _larger(g: Value, a: Value, b: Value) -> Value:
    """The share of `a` in `maximum(a, b)`."""
    return where(a < b, 0, where(a.eq(b), g * 0.5, g))


def _digamma(x: Value) -> Value:
    """The asymptotic series, after reflection and ten steps of the recurrence."""
    reflected = x <= 0
    z = where(reflected, 1 - x, x)
    total = sum((1 / (z + step) for step in range(1, 10)), 1 / z)
    z = z + 10
    square, series = 1 / (z * z), 0.0
    for coefficient in (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = (series + coefficient) * square
    result = ops.log(z) - 0.5 / z - series - total
    turn = where(reflected, x - ops.trunc(x), 0.5)
    result = where(reflected, result - math.pi / ops.tan(math.pi * turn), result)
    return where(turn.eq(0) & (x < 0), math.nan, result)


def _gelu(g: Value, y: Value, x: Value, *, approximate: bool) -> Value:
    if not approximate:
        return g * ops.gelu_slope(x)
    scale = math.sqrt(2 / math.pi)
    t = ops.tanh(scale * (x + 0.044715 * x * x * x))
    return g * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * scale * (1 + 3 * 0.044715 * x * x))


def _silu(g: Value, y: Value, x: Value) -> Value:
    s = ops.sigmoid(x)
    return g * s * (1 + x * (1 - s))


def _acosh(g: Value, y: Value, x: Value) -> Value:
    return g * (ops.rsqrt(x + 1) * ops.rsqrt(x - 1) if x.dtype.is_complex else ops.rsqrt(x * x - 1))


def _over_radius(numerator: Value, a: Value, b: Value) -> Value:
    square = a * a + b * b
    return numerator * where(square.eq(0), 0, 1 / square)


_ERF = 2 / math.sqrt(math.pi)
# For each operand: its gradient, from the result's gradient g, the result y and the operands.
_PARTIALS: dict[Op, tuple[Callable[..., Value] | None, ...]] = {
    ops.exp: (lambda g, y, x: g * y,),
    ops.expm1: (lambda g, y, x: g * (y + 1),),
    ops.log: (lambda g, y, x: g / x,),
    ops.log1p: (lambda g, y, x: g / (x + 1),),
    ops.log2: (lambda g, y, x: g / (x * math.log(2)),),
    ops.sqrt: (lambda g, y, x: g / (2 * y),),
    ops.rsqrt: (lambda g, y, x: -0.5 * g * (y * y * y),),
    ops.sigmoid: (lambda g, y, x: g * (1 - y) * y,),
    ops.sin: (lambda g, y, x: g * ops.cos(x),),
    ops.cos: (lambda g, y, x: g * -ops.sin(x),),
    ops.tan: (lambda g, y, x: g * (1 + y * y),),
    ops.asin: (lambda g, y, x: g * ops.rsqrt(1 - x * x),),
    ops.acos: (lambda g, y, x: g * -ops.rsqrt(1 - x * x),),
    ops.atan: (lambda g, y, x: g / (1 + x * x),),
    ops.sinh: (lambda g, y, x: g * ops.cosh(x),),
    ops.cosh: (lambda g, y, x: g * ops.sinh(x),),
    ops.tanh: (lambda g, y, x: g * (1 - y * y),),
    ops.asinh: (lambda g, y, x: g * ops.rsqrt(x * x + 1),),
    ops.acosh: (_acosh,),
    ops.atanh: (lambda g, y, x: g / (1 - x * x),),
    ops.erf: (lambda g, y, x: _ERF * ops.exp(-(x * x)) * g,),
    ops.erfc: (lambda g, y, x: -_ERF * ops.exp(-(x * x)) * g,),
    ops.lgamma: (lambda g, y, x: g * _digamma(x),),
    **dict.fromkeys((ops.floor, ops.ceil, ops.trunc, ops.round_, ops.bernoulli), (_zero,)),
    ops.neg: (lambda g, y, x: -g,),
    ops.abs_: (lambda g, y, x: g * _sign(x),),
    ops.relu: (lambda g, y, x: where(y <= 0, 0, g),),
    ops.silu: (_silu,),
    ops.gelu: (_gelu,),
    ops.gelu_slope: (lambda g, y, x: g * (2 - x * x) * ops.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),),
    ops.cast: (lambda g, y, x, dtype: ops.cast(g if x.dtype.is_complex else _real(g), dtype=x.dtype),),
    ops.to_device: (lambda g, y, x, device: ops.to_device(g, device=x.device),),
    **dict.fromkeys((ops.watch, ops.clone), (lambda g, y, x, leaf=False: g,)),
    ops.keep_history: (None, lambda g, y, value, old: g),
    ops.add: (lambda g, y, a, b: g, lambda g, y, a, b: g),
    ops.sub: (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    ops.mul: (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    ops.div: (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (a / b / b)),
    ops.floordiv: (_zero, _zero),
    ops.mod: (lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b)),
    ops.fmod: (lambda g, y, a, b: g, lambda g, y, a, b: -g * ops.trunc(a / b)),
    ops.pow_: (_power_base, lambda g, y, a, b: g * where(a.eq(0) & (_real(b) >= 0), 0, y * ops.log(a))),
    ops.maximum: (lambda g, y, a, b: _larger(g, a, b), lambda g, y, a, b: _larger(g, b, a)),
    ops.minimum: (lambda g, y, a, b: _larger(g, b, a), lambda g, y, a, b: _larger(g, a, b)),
    ops.atan2: (lambda g, y, a, b: _over_radius(g * b, a, b), lambda g, y, a, b: _over_radius(g * -a, a, b)),
    ops.copysign: (lambda g, y, a, b: g * where(a.eq(0), 0, y / a), _zero),
    ops.where: (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
}


@tensor_rule(*_PARTIALS)
def _elementwise(d: Gradients, g: Value, y: Value, *operands: Value, **attrs: Any) -> None:
    assert y.node is not None
    at = [value if is_linear(y.node) else conjugate(value) for value in (y, *operands)]
    for x, partial in zip(operands, _PARTIALS[y.node.op], strict=True):
        if partial is not None:
            shape = x.type.shape if y.node.op is ops.keep_history else y.type.shape
            d.give(x, lambda: unbroadcast(partial(g, *at, **attrs), x, shape))  # noqa: B023


@tensor_rule(ops.sample)
def _sample(d: Gradients, g: Value, y: Value, first: Value, *others: Value, kind: str) -> None:
    if kind != "gamma":
        return d.give(first, lambda: ops.full(0, *first.shape, dtype=g.dtype, device=g.device))
    slope = draws.gamma_slope(*(ops.cast(x, dtype=DType.float64) for x in (y, first)))
    d.give(first, lambda: g * ops.cast(slope, dtype=g.dtype))
