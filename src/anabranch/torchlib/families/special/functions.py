"""Error and gamma functions, modified Bessel functions of the first kind, and orthogonal polynomials."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.ir import DType, Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib.arguments import fixed, is_tensor, real, require
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import MODE, only
from anabranch.torchlib.families.pointwise import floating
from anabranch.torchlib.families.reductions import log_add_exp
from anabranch.torchlib.promotion import cast, result_type
from anabranch.torchlib.registry import define

Formula = Callable[..., Value]
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...
_ROOT_PI = math.sqrt(math.pi)


def precise(formula: Formula) -> Formula:
    def in_double(*operands: Value) -> Value:
        return cast(formula(*(cast(x, DType.float64) for x in operands)), operands[0].dtype)

    return floating(in_double)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    total = ops.like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def x_log_y(x: Value, y: Value, log: Formula = ops.log, edge: float = 0) -> Value:
    return x * log(where(x.eq(0) & ((y <= edge) | y.eq(math.inf)), edge + 1, y))


define("xlogy special.xlogy")(floating(x_log_y))
define("special.xlog1py")(floating(lambda x, y: x_log_y(x, y, ops.log1p, -1)))


def _with_gradient_of(value: Value, other: Value) -> Value:
    """For the ends of a domain, where a formula gives PyTorch's value but not its gradient."""
    return ops.keep_history(value, other) if MODE.get().grad else value


def _entr(x: Value) -> Value:
    zero = x.eq(0)
    safe = where(zero, 1, x)
    inner = -safe * ops.log(safe)
    steep = ops.sqrt(where(zero, x + 0.0, 1))
    return _with_gradient_of(where(x < 0, -math.inf, where(zero, 0, inner)), where(zero, steep, inner))


def _steep_at_ends(value: Value, inside: Value, y: Value) -> Value:
    """The gradient is infinite where `y` is -1 or 1, and NaN beyond."""
    return _with_gradient_of(value, where(inside, value, ops.asin(where(inside, 0, y))))


define("special.entr")(floating(_entr))
define("special.ndtr")(floating(lambda x: (1 + ops.erf(x * math.sqrt(0.5))) / 2))


def only_floats(formula: Formula) -> Formula:
    def emit(x: Value, other: Value) -> Value:
        only(x.is_tensor and other.is_tensor and result_type(x, other).is_float)
        return formula(x, other)

    return emit


def _hypot(x: Value, y: Value) -> Value:
    scale = ops.detach(b.maximum(abs(x), abs(y)))
    scale = where((scale > 0) & (scale < math.inf), scale, 1)
    first, second = x / scale, y / scale
    return where(abs(x).eq(math.inf) | abs(y).eq(math.inf), math.inf, scale * ops.sqrt(first * first + second * second))


define("hypot")(only_floats(floating(_hypot)))
define("logaddexp")(only_floats(floating(log_add_exp)))
define("logaddexp2")(only_floats(precise(lambda x, y: log_add_exp(x * math.log(2), y * math.log(2)) / math.log(2))))


def _sin_over(x: Value) -> Value:
    safe = where(x.eq(0), 1, x)
    return where(x.eq(0), 1, ops.sin(safe) / safe)


define("sinc special.sinc")(floating(lambda x: _sin_over(math.pi * x)))
define("special.spherical_bessel_j0")(floating(lambda x: where(abs(x).eq(math.inf), 0, _sin_over(x))))


@define("logit special.logit")
def logit(x: Value, eps: Any = None) -> Value:
    def formula(x: Value) -> Value:
        if eps is not None:
            low, high = real(eps), 1 - ops.like(x, real(eps))
            x = where(low < 0, x, where(x < low, low, where(x > high, high, b.still_at_nan(x))))
        return _with_gradient_of(ops.log(x / (1 - x)), 2 * (ops.log(ops.sqrt(x)) - ops.log(ops.sqrt(1 - x))))

    return floating(formula)(x)


def _erfcx(x: Value) -> Value:
    far = x > 20
    near, large = where(far, 0, x), where(far, x, 20)
    series = [math.prod(range(1, 2 * n, 2)) * (-0.5) ** n for n in range(9)]
    return where(
        far, polynomial(1 / (large * large), series) / (large * _ROOT_PI), ops.exp(near * near) * ops.erfc(near)
    )


def _log_ndtr(x: Value) -> Value:
    low = x < -1
    left, right = where(low, x, -1) * -math.sqrt(0.5), where(low, 0, x) * math.sqrt(0.5)
    return where(low, ops.log(_erfcx(left) / 2) - left * left, ops.log1p(-ops.erfc(right) / 2))


def _erfc_inverse(tail: Value) -> Value:
    """For 0 < tail <= 1: Winitzki's approximation, then Newton's method on the logarithm."""
    spread = ops.log(tail * (2 - tail))
    shift = 2 / (math.pi * 0.147) + spread / 2
    x = ops.detach(ops.sqrt(b.clip(ops.sqrt(shift * shift - spread / 0.147) - shift, 0)))
    for _ in range(4):
        scaled = _erfcx(x)
        x = x + (ops.log(scaled) - x * x - ops.log(tail)) * scaled * (_ROOT_PI / 2)
    return x


def _at_ends(tail: Value, negative: Value, size: Value) -> Value:
    size = where(tail > 0, size, where(tail.eq(0), math.inf, ops.like(size, math.nan)))
    return where(negative, -size, size)


def _erfinv(y: Value) -> Value:
    size = where(y < 0, -y, y)
    tail = 1 - size
    x = _erfc_inverse(where(tail > 0, tail, 1))
    # Near zero the tail has lost digits, which a step on `erf` itself brings back.
    x = where(size < 0.5, x - (ops.erf(x) - size) * ops.exp(x * x) * (_ROOT_PI / 2), x)
    return _steep_at_ends(where(y.eq(0), y * (_ROOT_PI / 2), _at_ends(tail, y < 0, x)), tail > 0, y)


# Chebyshev fits of erfinv(y) / y for float32, in w = -log(1 - y y): up to 5 in w - 2.5, and beyond in sqrt(w) - 3.
_ERFINV_NEAR = (
    *(1.50140936, 0.246640278, -4.17738847e-3, -1.25272523e-3, 2.18345887e-4, -4.97306967e-6, -3.46309307e-6),
    *(4.68266974e-7, 2.32648001e-8, -8.94141409e-9),
)
_ERFINV_FAR = (
    *(2.83297679, 1.00167507, 9.44579441e-3, -7.63923036e-3, 5.68233949e-3, -3.58754675e-3, 1.49792329e-3),
    *(-7.63678077e-5, -3.20370037e-4, 1.29389872e-4),
)


def _erfinv_around(x: Value, y: Value) -> Value:
    """Taylor's series at `y`, where the function is `x`, for its first eight derivatives."""
    step = (y - ops.detach(y)) * ops.exp(x * x) * (_ROOT_PI / 2)
    total, power, factor = x, step, np.polynomial.Polynomial([1])
    for order in range(1, 9):
        total = total + polynomial(x, np.asarray(factor.coef, float).tolist()) * power
        power = power * step / (order + 1)
        factor = factor.deriv() + factor * np.polynomial.Polynomial([0, 2 * order])
    return total


@define("erfinv special.erfinv")
@floating
def erfinv(y: Value) -> Value:
    if y.dtype is DType.float64:
        return _erfinv(y)
    w = -ops.log((1 - y) * (1 + y))
    ratio = where(w < 5, polynomial(w - 2.5, _ERFINV_NEAR), polynomial(ops.sqrt(w) - 3, _ERFINV_FAR))
    x = ops.detach(where(w.eq(math.inf), w, ratio) * y)
    inside = abs(y) < 1
    return _with_gradient_of(x, _steep_at_ends(_erfinv_around(where(inside, x, 0), where(inside, y, 0)), inside, y))


def _ndtri(p: Value) -> Value:
    tail = 2 * where(p < 0.5, p, 1 - p)
    value = _at_ends(tail, p < 0.5, math.sqrt(2) * _erfc_inverse(where(tail > 0, tail, 1)))
    return _steep_at_ends(value, tail > 0, 2 * p - 1)


define("special.erfcx")(precise(_erfcx))
define("special.log_ndtr")(precise(_log_ndtr))
define("special.ndtri")(precise(_ndtri))


def _digamma(x: Value) -> Value:
    negative = x < 0
    z = where(negative, 1 - x, x)
    far = z + 8
    series = polynomial(1 / (far * far), [0, *(value / (2 * n) for n, value in enumerate(_BERNOULLI, 1))])
    result = ops.log(far) - 0.5 / far - series - sum(1 / (z + step) for step in range(1, 8)) - 1 / z
    part = where(negative, x - ops.detach(ops.floor(x)), 0.5)
    return where(negative, where(part.eq(0), math.nan, result - math.pi / ops.tan(math.pi * part)), result)


def _hurwitz(s: Any, q: Value) -> Value:
    """The sum of (q + k) ** -s for positive q, by the Euler-Maclaurin formula."""
    far = q + 10
    total = sum((q + step) ** -s for step in range(1, 10)) + q**-s + far ** (1 - s) / (s - 1) + far**-s / 2
    term = far**-s / far * s
    for n, value in enumerate(_BERNOULLI, 1):
        total = total + term * (value / math.factorial(2 * n))
        term = term * (s + 2 * n - 1) * (s + 2 * n) / (far * far)
    return total


def _zeta(s: Value, q: Value) -> Value:
    s, q = b.broadcast(s, q)
    pole = (q <= 0) & ops.floor(q).eq(q)
    invalid = (s < 1) | q.eq(math.inf) | ((q <= 0) & ~pole & ops.floor(s).ne(s))

    def pending(q: Value) -> Value:
        return (q < 0) & ~pole & ~invalid

    def step(total: Value, q: Value) -> list[Value]:
        total, q = total + where(pending(q), where(pending(q), q, 1) ** -s, 0), where(pending(q), q + 1, q)
        return [ops.item(b.fold(pending(q), "any")), total, q]

    total, q = structure.repeat(True, [b.filled(q, 0), q], step)
    return where(s.eq(1), math.inf, where(invalid, math.nan, where(pole, math.inf, total + _hurwitz(s, q))))


def _trigamma(x: Value) -> Value:
    low = x < 0.5
    sine, result = ops.sin(math.pi * where(low, x, 0.5)), _hurwitz(2, where(low, 1 - x, x))
    return where(low, math.pi**2 / (sine * sine) - result, result)


@define("torch.polygamma special.polygamma")
def polygamma(n: Any, x: Value) -> Value:
    n = fixed(n)
    require(n >= 0, "polygamma(n, x) does not support negative n.")
    if n < 2:
        return precise(_trigamma if n else _digamma)(x)
    return precise(lambda x: _zeta(ops.like(x, n + 1), x) * ((-1) ** (n + 1) * math.gamma(n + 1)))(x)


define("Tensor.polygamma")(lambda x, n: polygamma(n, x))
define("digamma special.digamma special.psi")(precise(_digamma))
define("special.zeta")(precise(_zeta))


@define("mvlgamma special.multigammaln")
def mvlgamma(x: Value, p: Any) -> Value:
    only(x.dtype is not DType.bool)
    require((p := fixed(p)) >= 1, "p has to be greater than or equal to 1")
    return floating(lambda x: sum(ops.lgamma(x - k / 2) for k in range(p)) + p * (p - 1) * math.log(math.pi) / 4)(x)


def _bessel_scaled(x: Value, order: int) -> Value:
    """exp(-|x|) I(x): the power series up to 18, and the asymptotic one beyond."""
    size = where(x < 0, -x, x)
    far = size > 18
    near, large = where(far, 0, x), where(far, size, 18)
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)]
    series = polynomial(near * near / 4, powers) * ops.exp(-abs(near))
    terms = [math.prod(((2 * j - 1) ** 2 - 4 * order) / (8 * j) for j in range(1, k + 1)) for k in range(24)]
    tail = polynomial(1 / large, terms) * ops.rsqrt(2 * math.pi * large)
    return where(far, where(x < 0, -tail, tail), series * near / 2) if order else where(far, tail, series)


for _order, _plain in enumerate(("i0 special.i0", "special.i1")):
    define(f"special.i{_order}e")(precise(lambda x, order=_order: _bessel_scaled(x, order)))
    define(f"{_plain} special.modified_bessel_i{_order}")(
        floating(lambda x, order=_order: cast(_bessel_scaled(cast(x, DType.float64), order), x.dtype) * ops.exp(abs(x)))
    )


def _recurrence(first: Formula, following: Formula) -> Formula:
    """Orthogonal polynomials, whose degree is an element of a tensor. `following` takes x, the degree and two terms."""

    def formula(x: Value, n: Value) -> Value:
        x, n = b.broadcast(ops.detach(x), cast(ops.detach(n), DType.int64))

        def step(k: Value, before: Value, now: Value) -> list[Value]:
            active = n > k + 1
            return [where(active, now, before), where(active, following(x, k + 1, before, now), now)]

        highest = ops.item(b.fold(b.pad(b.flat(n), {0: (0, 1)}), "max"))
        _, result = structure.count_up(highest - 1, [b.filled(x, 1), first(x)], step)
        return where(n < 0, 0, where(n.eq(0), 1, result))

    return lambda x, n: floating(formula)(x, n)


for _kind, _first in {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}.items():
    define(f"special.chebyshev_polynomial_{_kind}")(_recurrence(_first, lambda x, k, p, q: 2 * x * q - p))
    define(f"special.shifted_chebyshev_polynomial_{_kind}")(
        _recurrence(lambda x, first=_first: first(2 * x - 1), lambda x, k, p, q: 2 * (2 * x - 1) * q - p)
    )
define("special.laguerre_polynomial_l")(
    _recurrence(lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * q - k * p) / (k + 1))
)
define("special.legendre_polynomial_p")(
    _recurrence(lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * q - k * p) / (k + 1))
)


def _hermite(scale: int) -> Formula:
    """Past a degree at which the terms may overflow, PyTorch gives NaN."""
    emit = _recurrence(lambda x: scale * x, lambda x, k, p, q: scale * (x * q - k * p))

    def limited(x: Any, n: Any) -> Value:
        result = emit(x, n)
        degree = cast(n, result.dtype) if is_tensor(n) else real(n)
        return where(degree >= (513 if result.dtype is DType.float64 else 129), math.nan, result)

    return limited


define("special.hermite_polynomial_h")(_hermite(2))
define("special.hermite_polynomial_he")(_hermite(1))
