"""Complex arithmetic and functions over real and imaginary parts, with the branch cuts of C99."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from anabranch.ir import Op, Value, ops


class Parts(NamedTuple):
    re: Value
    im: Value


def _where(condition: Value, a: Any, b: Any) -> Value:
    return ops.apply("where", condition, a, b)


def _one(z: Parts) -> Parts:
    return Parts(ops.like(z.re, 1), ops.like(z.re, 0))


def _times_i(z: Parts) -> Parts:
    return Parts(-z.im, z.re)


def _over_i(z: Parts) -> Parts:
    return Parts(z.im, -z.re)


def _scaled(factor: Value, size: Value) -> Value:
    """A product in which a factor of zero wins over an infinite size."""
    return _where(factor.eq(0), factor * ops.copysign(ops.like(size, 1), size), factor * size)


def multiply(a: Parts, b: Parts, product: Callable[[Value, Value], Value] = ops.mul) -> Parts:
    return Parts(product(a.re, b.re) - product(a.im, b.im), product(a.re, b.im) + product(a.im, b.re))


def _divide(a: Parts, b: Parts) -> Parts:
    """Smith's method, which divides by the larger part of `b` so that nothing overflows."""
    is_wide, is_zero = abs(b.re) >= abs(b.im), b.re.eq(0) & b.im.eq(0)
    large, small = _where(is_wide, b.re, b.im), _where(is_wide, b.im, b.re)
    ratio = _where(is_zero, 0, small / large)
    size = _where(is_zero, 0, large + small * ratio)
    re = _where(is_wide, a.re + a.im * ratio, a.re * ratio + a.im)
    im = _where(is_wide, a.im - a.re * ratio, a.im * ratio - a.re)
    return Parts(re / size, im / size)


def _exp(z: Parts) -> Parts:
    size = ops.exp(z.re)
    return Parts(size * ops.cos(z.im), _scaled(ops.sin(z.im), size))


def _expm1(z: Parts) -> Parts:
    half = ops.sin(z.im * 0.5)
    return Parts(ops.expm1(z.re) * ops.cos(z.im) - 2 * half * half, _exp(z).im)


def _log(z: Parts) -> Parts:
    return Parts(ops.log(ops.hypot(*z)), ops.atan2(z.im, z.re))


def _log1p(z: Parts) -> Parts:
    far, is_near = _log(Parts(z.re + 1, z.im)), (abs(z.re) < 0.5) & (abs(z.im) < 0.5)
    return Parts(_where(is_near, 0.5 * ops.log1p(z.re * (2 + z.re) + z.im * z.im), far.re), far.im)


def _sqrt(z: Parts) -> Parts:
    large = ops.sqrt(0.5 * ops.hypot(*z) + 0.5 * abs(z.re))
    small = _where(abs(z.im).eq(math.inf), math.inf, abs(z.im) / _where(large.eq(0), 1, 2 * large))
    is_right = z.re >= 0
    return Parts(_where(is_right, large, small), ops.copysign(_where(is_right, small, large), z.im))


def _power(base: Parts, exponent: Parts) -> Parts:
    found = _exp(multiply(exponent, _log(base)))
    vanishes = base.re.eq(0) & base.im.eq(0) & (exponent.re > 0)
    return Parts(_where(vanishes, 0, found.re), _where(vanishes, 0, found.im))


def _sinh(z: Parts) -> Parts:
    return Parts(ops.sinh(z.re) * ops.cos(z.im), _scaled(ops.sin(z.im), ops.cosh(z.re)))


def _cosh(z: Parts) -> Parts:
    return Parts(ops.cosh(z.re) * ops.cos(z.im), _scaled(ops.sin(z.im), ops.sinh(z.re)))


def _tanh(z: Parts) -> Parts:
    a, b, fading = ops.tanh(z.re), ops.tan(z.im), 1 / ops.cosh(z.re)
    size = 1 + (a * b) * (a * b)
    return Parts(a * (1 + b * b) / size, b * fading * fading / size)


def _sigmoid(z: Parts) -> Parts:
    fading = _exp(Parts(-z.re, -z.im))
    return _divide(_one(z), Parts(1 + fading.re, fading.im))


def _roots(z: Parts) -> tuple[Parts, Parts]:
    """The roots of 1 - z and 1 + z, from which Kahan builds the inverse functions without cancellation."""
    return _sqrt(Parts(1 - z.re, -z.im)), _sqrt(Parts(1 + z.re, z.im))


def _asin(z: Parts) -> Parts:
    a, b = _roots(z)
    return Parts(ops.atan2(z.re, a.re * b.re - a.im * b.im), ops.asinh(a.re * b.im - a.im * b.re))


def _acos(z: Parts) -> Parts:
    a, b = _roots(z)
    return Parts(2 * ops.atan2(a.re, b.re), ops.asinh(b.re * a.im - b.im * a.re))


def _acosh(z: Parts) -> Parts:
    found = _acos(z)
    return Parts(abs(found.im), ops.copysign(found.re, z.im))


def _atanh(z: Parts) -> Parts:
    above, below = _log1p(z), _log1p(Parts(-z.re, -z.im))
    return Parts(0.5 * (above.re - below.re), 0.5 * (above.im - below.im))


# Each takes the parts of the complex operands, and gives parts or a real tensor.
FORMULAS: dict[Op, Callable[..., Parts | Value]] = {
    ops.real: lambda z: z.re,
    ops.imag: lambda z: z.im,
    ops.complex_: Parts,
    ops.conj: lambda z: Parts(z.re, -z.im),
    ops.modulus: lambda z: ops.hypot(*z),
    ops.angle: lambda z: ops.atan2(z.im, z.re),
    ops.eq: lambda a, b: a.re.eq(b.re) & a.im.eq(b.im),
    ops.ne: lambda a, b: a.re.ne(b.re) | a.im.ne(b.im),
    ops.mul: multiply,
    ops.matmul: lambda a, b: multiply(a, b, ops.matmul),
    ops.div: _divide,
    ops.pow_: _power,
    ops.exp: _exp,
    ops.expm1: _expm1,
    ops.log: _log,
    ops.log1p: _log1p,
    ops.log2: lambda z: Parts(*(part / math.log(2) for part in _log(z))),
    ops.sqrt: _sqrt,
    ops.rsqrt: lambda z: _divide(_one(z), _sqrt(z)),
    ops.sigmoid: _sigmoid,
    ops.sinh: _sinh,
    ops.cosh: _cosh,
    ops.tanh: _tanh,
    ops.sin: lambda z: _over_i(_sinh(_times_i(z))),
    ops.cos: lambda z: _cosh(_times_i(z)),
    ops.tan: lambda z: _over_i(_tanh(_times_i(z))),
    ops.asin: _asin,
    ops.acos: _acos,
    ops.atan: lambda z: _over_i(_atanh(_times_i(z))),
    ops.asinh: lambda z: _over_i(_asin(_times_i(z))),
    ops.acosh: _acosh,
    ops.atanh: _atanh,
}
