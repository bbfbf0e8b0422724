"""Elementwise functions that ONNX lacks, or that ONNX Runtime lacks for float64, built from those that it has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.ir import DType, Op, Value, ops, structure
from anabranch.ir.ops import apply

RULES: dict[Op, Callable[..., Any]] = {}
INF = math.inf
where = functools.partial(apply, "where")


def _rule(op: Op, only: Callable[[DType], bool] = lambda dtype: True) -> Callable[[Callable[..., Any]], Any]:
    """Register a definition for the dtypes that `only` accepts. For the others, `op` is legal."""

    def register(define: Callable[..., Any]) -> Any:
        RULES[op] = lambda *operands: define(*operands) if only(operands[-1].dtype) else None
        return define

    return register


def _double(dtype: DType) -> bool:
    return dtype is DType.float64


def _in_double(define: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """For formulas that lose digits on the way."""
    return lambda x: ops.cast(define(ops.cast(x, dtype=DType.float64)), dtype=x.dtype)


def _is_negative(x: Value) -> Value:
    """The sign bit, of -0.0 too."""
    return (x < 0) | (1 / x < 0)


def _signed(magnitude: Value, x: Value) -> Value:
    return magnitude * where(_is_negative(x), ops.like(x, -1), 1)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power comes first."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


_rule(ops.rsqrt)(lambda x: 1 / ops.sqrt(x))
_rule(ops.log2)(_in_double(lambda x: _exact_at_powers(ops.log(x) / math.log(2), x)))
_rule(ops.trunc)(lambda x: _signed(ops.floor(abs(x)), x))
_rule(ops.copysign)(lambda x, sign: _signed(abs(x), sign))
_rule(ops.tan, _double)(lambda x: ops.sin(x) / ops.cos(x))
_rule(ops.asin, _double)(lambda x: ops.atan(x / ops.sqrt((1 - x) * (1 + x))))
_rule(ops.acos, _double)(lambda x: 2 * ops.atan(ops.sqrt((1 - x) / (1 + x))))
_rule(ops.atanh, _double)(lambda x: _signed(0.5 * ops.log1p(2 * abs(x) / (1 - abs(x))), x))
# ONNX Runtime's own is a polynomial with an absolute error, so small values have no correct digit.
_rule(ops.sigmoid)(lambda x: 1 / (1 + ops.exp(-x)))
_rule(ops.lt, lambda dtype: dtype is DType.bool)(lambda a, b: ~a & b)
_rule(ops.le, lambda dtype: dtype is DType.bool)(lambda a, b: ~a | b)
_rule(ops.where, lambda dtype: dtype is DType.bool)(lambda condition, a, b: (condition & a) | (~condition & b))


def _exact_at_powers(estimate: Value, x: Value) -> Value:
    whole = ops.round_(estimate)
    return where((2**whole).eq(x), whole, estimate)


@_rule(ops.log1p)
def _log1p(x: Value) -> Value:
    """The quotient cancels the rounding error of 1 + x."""
    u = 1 + x
    return where(u.eq(1) | x.eq(INF), x, ops.log(u) * (x / (u - 1)))


@_rule(ops.expm1)
def _expm1(x: Value) -> Value:
    u = ops.exp(x)
    return where(u.eq(1), x, where(abs(x) > 0.5, u - 1, (u - 1) * (x / ops.log(u))))


@_rule(ops.sinh, _double)
def _sinh(x: Value) -> Value:
    small, root = ops.expm1(abs(x)), ops.exp(0.5 * abs(x))
    return _signed(where(abs(x) > 30, 0.5 * root * root, 0.5 * (small + small / (small + 1))), x)


@_rule(ops.cosh, _double)
def _cosh(x: Value) -> Value:
    root = ops.exp(0.5 * abs(x))
    return 0.5 * root * root + 0.5 / root / root


@_rule(ops.asinh, _double)
def _asinh(x: Value) -> Value:
    a = abs(x)
    return _signed(where(a > 1e9, ops.log(a) + math.log(2), ops.log1p(a + a * a / (1 + ops.sqrt(1 + a * a)))), x)


@_rule(ops.acosh, _double)
def _acosh(x: Value) -> Value:
    return where(x > 1e9, ops.log(x) + math.log(2), ops.log1p(x - 1 + ops.sqrt(x - 1) * ops.sqrt(x + 1)))


@_rule(ops.atan, _double)
def _atan(x: Value) -> Value:
    """The float32 angle, corrected by the tangent of its error, which is the error to float64's precision."""
    angle = ops.cast(ops.atan(ops.cast(x, dtype=DType.float32)), dtype=x.dtype)
    sine, cosine = ops.sin(angle), ops.cos(angle)
    return where(abs(x) > 1e17, _signed(ops.like(x, math.pi / 2), x), angle + (x * cosine - sine) / (cosine + x * sine))


@_rule(ops.atan2)
def _atan2(y: Value, x: Value) -> Value:
    ratio = where(abs(y).eq(abs(x)), where(y.eq(0), ops.like(x, 0), 1), abs(y / x))
    angle = ops.atan(ratio)
    return _signed(where(_is_negative(x), math.pi - angle, angle), y)


@functools.cache
def _erfc_series() -> list[float]:
    """Chebyshev coefficients of log(erfc(x) * exp(x * x) / t) over 2 t - 1, where t = 2 / (2 + x)."""

    def exponent(u: float) -> float:
        t = (u + 1) / 2
        x = 2 / t - 2
        if x < 3:
            return math.log(math.erfc(x) / t) + x * x
        fraction = x
        for level in range(200, 0, -1):
            fraction = x + level / 2 / fraction
        return -math.log(math.sqrt(math.pi) * fraction * t)

    return np.polynomial.chebyshev.chebinterpolate(np.vectorize(exponent), 27).tolist()


@_rule(ops.erfc)
@_in_double
def _erfc(x: Value) -> Value:
    t, (first, *others) = 2 / (2 + abs(x)), _erfc_series()
    twice: Value = 4 * t - 2
    b: Any = 0.0
    before: Any = 0.0
    for coefficient in reversed(others):  # Clenshaw's recurrence.
        b, before = twice * b - before + coefficient, b
    tail = t * ops.exp(0.5 * twice * b - before + first - x * x)
    return where(x < 0, 2 - tail, tail)


@_rule(ops.erf, _double)
def _erf(x: Value) -> Value:
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(13)]
    return where(abs(x) < 0.5, x * _polynomial(x * x, taylor), 1 - ops.erfc(x))


@_rule(ops.lgamma)
@_in_double
def _lgamma(x: Value) -> Value:
    """Stirling's series, after reflecting a negative argument and moving a small one up."""
    a, shift = where(x < 0, 1 - x, x), 12
    rising = functools.reduce(lambda total, step: total * (a + step), range(1, shift), a)
    z = where(a < shift, a + shift, a)
    series = _polynomial(1 / (z * z), [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360]) / z
    value = (z - 0.5) * ops.log(z) - z + 0.5 * math.log(2 * math.pi) + series - where(a < shift, ops.log(rising), 0)
    reflected = ops.log(math.pi / abs(ops.sin(math.pi * (x - ops.round_(x))))) - value
    return where(abs(x).eq(INF), INF, where(x < 0, reflected, value))


@_rule(ops.mod, lambda dtype: dtype.is_float)
def _mod(a: Value, b: Value) -> Value:
    rest = ops.fmod(a, b)
    return where(rest.ne(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


@_rule(ops.floordiv, lambda dtype: dtype.is_float)
def _floordiv(a: Value, b: Value) -> Value:
    rest = ops.fmod(a, b)
    quotient = ops.round_((a - rest) / b)
    whole = where(rest.ne(0) & ((rest < 0) ^ (b < 0)), quotient - 1, quotient)
    return ops.copysign(where(b.eq(0), a / b, whole), a / b)  # The sign of a zero, too.


@_rule(ops.fmod, lambda dtype: dtype.is_integer)
def _fmod(a: Value, b: Value) -> Value:
    """ONNX Runtime computes its own through floats."""
    rest = a % b
    return where(rest.ne(0) & ((a < 0) ^ (b < 0)), rest - b, rest)


@_rule(ops.pow_, lambda dtype: dtype.is_integer)
def _pow(base: Value, exponent: Value) -> Value:
    """Square and multiply, since ONNX Runtime computes integer powers through floats."""

    def step(total: Value, square: Value, left: Value) -> list[Value]:
        more = ops.item(ops.reduce(left > 1, fn="any", axes=tuple(range(left.rank))))
        return [more, where((left % 2).eq(1), total * square, total), square * square, left // 2]

    total = structure.repeat(True, [0 * base * exponent + 1, base, abs(exponent)], step)[0]
    return where((exponent < 0) & abs(base).ne(1), 0, total)


def _power_of_two(count: Value) -> tuple[Value, Value]:
    """2 ** count, and whether the count is below the width. The highest power wraps, as a shift does."""
    width = 8 * count.dtype.itemsize
    powers = np.left_shift(np.ones(width, count.dtype.numpy), np.arange(width, dtype=count.dtype.numpy))
    table, valid = ops.constant(value=powers, dtype=count.dtype, device=count.device), (count >= 0) & (count < width)
    return ops.index(table, ops.cast(where(valid, count, 0), dtype=DType.int64), wrap=True, error="IndexError"), valid


@_rule(ops.shl)
def _shl(x: Value, count: Value) -> Value:
    power, valid = _power_of_two(count)
    return where(valid, x * power, 0)


@_rule(ops.shr)
def _shr(x: Value, count: Value) -> Value:
    power, valid = _power_of_two(count)
    return where(valid & (power > 0), x // power, where(x < 0, ops.like(x, -1), 0))
