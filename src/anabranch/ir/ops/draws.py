"""Draws by rejection, whose parameters are tensors, and how such a draw moves with its parameters.

The slopes are the approximations of Jankowiak and Obermeyer, "Pathwise derivatives beyond the reparameterization
trick" (2018), with the thresholds and fitted coefficients that PyTorch uses. They take and give float64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from anabranch.ir import sizes
from anabranch.ir.dtypes import DType
from anabranch.ir.graph import Value
from anabranch.ir.op import Checks, expect, primitive
from anabranch.ir.ops.arithmetic import apply
from anabranch.ir.ops.elementwise import alike, exp, log, rsqrt, sqrt
from anabranch.ir.types import TensorType, Type

PARAMETERS = {"gamma": 1, "poisson": 1, "binomial": 2}
_where = functools.partial(apply, "where")

# Powers of log(x / shape), then of log(shape).
_GAMMA_ABOVE = (
    (0.16009398, -0.094634809, 0.025146376, -0.0030648343),
    (0.53487893, 0.1298071, 0.065735949, -0.0015649758),
    (0.040121004, -0.0065914022, -0.0026286047, -0.0013441777),
)
_GAMMA_BELOW = (
    (1, 0.32668115, 0.10406089, 0.0014179084),
    (0.16639465, 0.020070113, -0.0035938915, -0.00058392623),
    (0.017050642, -0.0021309326, 0.00085092367, -1.5247877e-07),
)
# Powers of log(x), then of log(a / x), then of log(total x / a).
_BETA_ABOVE = (
    (
        (1.003668233, -0.01061107488, -0.0657888334, 0.01201642863),
        (0.6336835991, -0.3557432599, 0.05486251648, -0.001465281033),
        (-0.03276231906, 0.004474107445, 0.002429354597, -0.0001557569013),
    ),
    (
        (0.221950385, -0.3187676331, 0.01799915743, 0.01074823814),
        (-0.2951249643, 0.06219954479, 0.01535556598, 0.001550077057),
        (0.02155310298, 0.004170831599, 0.001292462449, 6.976601077e-05),
    ),
    (
        (-0.05980841433, 0.008441916499, 0.01085618172, 0.002319392565),
        (0.02911413504, 0.01400243777, -0.002721828457, 0.000751041181),
        (0.005900514878, -0.001936558688, -9.495446725e-06, 5.385558597e-05),
    ),
)
_BETA_BELOW = (
    (
        (1, -0.02924021934, -0.04438342661, 0.007285809825),
        (0.6357567472, -0.3473456711, 0.05454656494, -0.002407477521),
        (-0.03301322327, 0.004845219414, 0.00231480583, -0.0002307248149),
    ),
    (
        (0.5925320577, -0.1757678135, 0.01505928619, 0.000564515273),
        (0.1014815858, -0.06589186703, 0.01272886114, -0.0007316646956),
        (-0.007258481865, 0.001096195486, 0.0003934994223, -4.12701925e-05),
    ),
    (
        (0.06469649321, -0.0236701437, 0.002902096474, -5.896963079e-05),
        (0.001925008108, -0.002869809258, 0.0008000589141, -6.063713228e-05),
        (-0.0003477407336, 6.959756487e-05, 1.097287507e-05, -1.650964693e-06),
    ),
)


@primitive(effect=True)
def sample(c: Checks, *parameters: TensorType, kind: str) -> Type:
    """A draw for each element of tensors of one shape.

    Kinds: "gamma" of a shape, at a scale of 1; "poisson" of a rate, which is not negative; "binomial" of a count and
    a chance.
    """
    first = alike(*parameters)
    expect(len(parameters) == PARAMETERS.get(kind), "no distribution {!r} of {}", kind, parameters)
    expect(first.dtype in (DType.float32, DType.float64) and first.rank == parameters[-1].rank, "no draw of {}", first)
    for pair in zip(first.shape, parameters[-1].shape, strict=True):
        c.require(sizes.equal(*pair), "the parameters have different shapes")
    c.require(None, "the parameters are outside the distribution's range")
    return first


def _polynomial(coefficients: Any, *variables: Any) -> Any:
    """One level of nesting for each variable, with the lowest power first."""
    if not variables:
        return coefficients
    terms: Sequence[Any] = [_polynomial(inner, *variables[1:]) for inner in coefficients]
    return functools.reduce(lambda total, term: total * variables[0] + term, reversed(terms))


def _digamma(x: Value) -> Value:
    """Of a positive number."""
    far = x + 10
    series = _polynomial((0, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760), 1 / (far * far))
    return log(far) - 0.5 / far - series - sum(1 / (x + step) for step in range(10))


def _stirling(x: Value) -> Value:
    return _polynomial((1, 1 / 12, 1 / 288), 1 / x)


def _or_zero(x: Value) -> Value:
    return _where(x.ne(x), 0, x)


def gamma_slope(x: Value, shape: Value) -> Value:
    """The derivative of a gamma draw by its shape, at a fixed quantile."""
    ratio, gap, offset = log(x / shape), shape - x, _digamma(shape) - log(x)
    terms = [(offset + 1 / (shape + k)) / ((shape + k) * (-1) ** k * math.factorial(k)) for k in range(6)]
    small = _or_zero(x * exp(x) * _polynomial(terms, x))
    central = _polynomial(((0, 318, -720), (107, 3600), (1440,)), shape, x) - 65 * x * x / shape
    central = central * _stirling(shape) / (4320 * shape * shape)
    steep = (-gap - shape * ratio) ** -1.5
    outer = ratio * (sqrt(8 * shape) / gap - _where(gap > 0, steep, -steep)) - sqrt(2 / shape) * (shape + x) / gap**2
    large = _where((x >= 0.9 * shape) & (x <= 1.1 * shape), central, -_stirling(shape) * x * outer * rsqrt(8 * shape))
    fitted = exp(_polynomial(_GAMMA_ABOVE, ratio, log(shape)) / _polynomial(_GAMMA_BELOW, ratio, log(shape)))
    return _where(x < 0.8, small, _where(shape > 8, large, fitted))


def _near_zero(x: Value, a: Value, b: Value, spread: Value) -> Value:
    offset, term, total = -spread - log(x), 1, 0
    for k in range(11):
        term = term * (k - b) * x / k if k else 1
        total = total + term / (a + k) * (offset + 1 / (a + k))
    return _or_zero(x * (1 - x) ** -b * total)


def _near_one(x: Value, a: Value, b: Value, spread: Value) -> Value:
    """`falling` is (a - 1)(a - 2)..., and `slope` its derivative."""
    falling, slope, total = 1, 0, spread / b
    for k in range(1, 9):
        falling, slope = falling * (a - k), slope * (a - k) + falling
        total = total + (x - 1) ** k / math.factorial(k) / (b + k) * (slope + spread * falling)
    return _or_zero(x ** (1 - a) * total)


def _saddle(x: Value, a: Value, b: Value) -> Value:
    total, rest = a + b, 1 - x
    mean, gap, harmonic = a / total, b * x - a * rest, a * b / total
    by_power_of_a = (
        47 * x * b**4,
        (43 + (320 + 540 * b) * x) * b**3,
        (177 + 540 * b - 270 * x) * b**2,
        (453 + 1620 * b * rest - 455 * x) * b,
        rest * (1080 * b - 88),
    )
    central = _polynomial(by_power_of_a, a) * (1 + 12 * a) * (1 + 12 * b) / (1 + 12 * total)
    central = central / (12960 * a**3 * (b * total) ** 2 * rest)
    steep = (b * log(b / (total * rest)) + a * log(mean / x)) ** -1.5
    outer = -(a * rest * (2 * a + b) + x * b * b) / (sqrt(2 * a / b) * total**1.5 * gap * gap)
    outer = outer + log(mean / x) / 2 * (sqrt(8 * harmonic) / gap + _where(x < mean, steep, -steep))
    outer = -outer * x * rsqrt(2 * harmonic) * _stirling(a) * _stirling(b) / _stirling(total)
    return _where(abs(x - mean) <= 0.1 * sqrt(a * b / (total + 1)) / total, central, outer)


def beta_slope(x: Value, a: Value, total: Value) -> Value:
    """The derivative of a draw from Beta(a, total - a) by `a`, at a fixed quantile, divided by `1 - x`."""
    b, width, spread = total - a, total * x * (1 - x), _digamma(total) - _digamma(a)
    variables = log(x), log(a / x), log(total * x / a)
    fitted = _polynomial(_BETA_ABOVE, *variables) / _polynomial(_BETA_BELOW, *variables) * x * spread / b
    inner = _where((a > 6) & (b > 6), _saddle(x, a, b), fitted)
    inner = _where((x >= 0.5) & (width < 0.75), _near_one(x, a, b, spread), inner)
    return _where((x <= 0.5) & (width < 2.5), _near_zero(x, a, b, spread), inner)
