"""Bessel's functions J, Y and K, and Airy's. The formulas are in chapters 9 and 10 of NIST's DLMF.

They have no gradient. Where the installed PyTorch has one and it may be taken, they are left to PyTorch.
"""

from __future__ import annotations

import math

import torch

from anabranch.ir import Value, ops
from anabranch.torchlib import conventions
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import MODE, only
from anabranch.torchlib.families.special.functions import Formula, polynomial, precise
from anabranch.torchlib.registry import define

_EULER = 0.5772156649015329
_FAR = 13  # From here on, Hankel's expansion is more exact than the power series.
_TERMS, _STEP, _NODES = 32, 0.33, 19


def _series(x: Value, order: int, sign: int) -> tuple[Value, Value]:
    """J, or I for a positive sign; and the like series whose terms are weighted by harmonic numbers."""

    def harmonic(count: int) -> float:
        return sum(1 / k for k in range(1, count + 1))

    plain = [sign**k / (math.factorial(k) * math.factorial(k + order)) for k in range(_TERMS)]
    weighted = [term * (harmonic(k) + harmonic(k + order)) / 2 for k, term in enumerate(plain)]
    first, second = (polynomial(x * x / 4, terms) for terms in (plain, weighted))
    return (first * x / 2, second * x / 2) if order else (first, second)


def _hankel(x: Value, order: float, phase: float) -> Value:
    """The expansion of J for large x, with this phase behind x."""
    terms = [math.prod((4 * order**2 - (2 * j - 1) ** 2) / (8 * j) for j in range(1, k + 1)) for k in range(24)]
    even, odd = (polynomial(-1 / (x * x), terms[first::2]) for first in (0, 1))
    cosine = ops.cos(x) * math.cos(phase) + ops.sin(x) * math.sin(phase)
    sine = ops.sin(x) * math.cos(phase) - ops.cos(x) * math.sin(phase)
    return (even * cosine - odd / x * sine) * ops.sqrt(2 / math.pi / x)


def _first_kind(x: Value, order: int) -> Value:
    far = _hankel(abs(x), order, (2 * order + 1) * math.pi / 4)
    return where(abs(x) > _FAR, where(x < 0, -far, far) if order else far, _series(x, order, -1)[0])


def _second_kind(x: Value, order: int) -> Value:
    plain, weighted = _series(x, order, -1)
    near = (ops.log(x / 2) + _EULER) * plain - weighted
    near = 2 / math.pi * (near - 1 / x if order else near)
    return where(x > _FAR, _hankel(x, order, (2 * order + 3) * math.pi / 4), where(x.eq(0), -math.inf, near))


def _scaled_k(x: Value, order: float) -> Value:
    """exp(x) K(x) for x >= 2: the integral of exp(x - x cosh t) cosh(order t), by trapezoids in sqrt(x cosh t - x)."""
    total = ops.like(x, 0)
    for node in range(_NODES):
        square = (node * _STEP) ** 2
        term = ops.rsqrt(2 * x + square) * (math.exp(-square) * _STEP * (2 if node else 1))
        cosine = 1 + square / x
        total = total + (term if not order else term * (cosine if order == 1 else ops.cosh(order * ops.acosh(cosine))))
    return total


def _modified(x: Value, order: int, is_scaled: bool) -> Value:
    plain, weighted = _series(x, order, 1)
    near = weighted - (ops.log(x / 2) + _EULER) * plain
    near, far = where(x.eq(0), math.inf, 1 / x - near if order else near), _scaled_k(x, order)
    return where(x > 2, far, near * ops.exp(x)) if is_scaled else where(x > 2, far * ops.exp(-x), near)


def _airy(x: Value) -> Value:
    even, odd = (
        polynomial(x * x * x, [1 / math.prod(3 * j * (3 * j + side) for j in range(1, k + 1)) for k in range(_TERMS)])
        for side in (-1, 1)
    )
    near = even / (3 ** (2 / 3) * math.gamma(2 / 3)) - x * odd / (3 ** (1 / 3) * math.gamma(1 / 3))
    root = ops.sqrt(abs(x) / 3)
    zeta = abs(x) * root * (2 / math.sqrt(3))
    falling, waving = _scaled_k(zeta, 1 / 3) * ops.exp(-zeta) / math.pi, _hankel(zeta, 1 / 3, math.pi / 4)
    return where(x > 2.1, root * falling, where(x < -7, root * waving, near))


def _define(name: str, formula: Formula, **options: int) -> None:
    def emit(x: Value) -> Value:
        only(not (MODE.get().takes_gradients and conventions.has_derivative(getattr(torch.special, name))))
        return formula(ops.detach(x), **options)

    define(f"special.{name}")(precise(emit))


_define("airy_ai", _airy)
for _order in (0, 1):
    _define(f"bessel_j{_order}", _first_kind, order=_order)
    _define(f"bessel_y{_order}", _second_kind, order=_order)
    _define(f"modified_bessel_k{_order}", _modified, order=_order, is_scaled=False)
    _define(f"scaled_modified_bessel_k{_order}", _modified, order=_order, is_scaled=True)
