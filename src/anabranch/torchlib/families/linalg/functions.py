"""Norms, condition numbers, powers and the exponential of matrices."""

from __future__ import annotations

import math
from typing import Any

from anabranch.ir import DType, Value, ops, structure
from anabranch.ir.ops import linalg
from anabranch.torchlib import blocks as b
from anabranch.torchlib.arguments import axes_of, integer, listed, real, require, same
from anabranch.torchlib.context import only
from anabranch.torchlib.families.linalg.operands import matrices, square
from anabranch.torchlib.families.linalg.solvers import inv_ex, inverse
from anabranch.torchlib.families.linalg.spectra import svdvals
from anabranch.torchlib.families.reductions import for_norm, p_norm, vector_norm
from anabranch.torchlib.promotion import HALVES, cast
from anabranch.torchlib.registry import define

_STRIDE = 4  # Taylor's polynomial is evaluated as one in this power of the matrix (Paterson and Stockmeyer, 1973).
_DEGREES = {DType.float32: 12, DType.float64: 20}  # Enough for a norm of up to `_REACH`.
_REACH = 1.4


def _extreme(x: Value, is_largest: bool) -> Value:
    """Along the last axis, of sizes. The largest of none is 0."""
    last = x.rank - 1
    if is_largest:
        return b.either(x.size(last) > 0, lambda: b.fold(x, "max", [last]), lambda: b.fold(x, "sum", [last]))
    return b.fold(x, "min", [last])


@define("linalg.matrix_norm")
def matrix_norm(x: Value, ord: Any = "fro", dim: Any = (-2, -1), keepdim: Any = False, *, dtype: Any = None) -> Value:
    x, axes = for_norm(x, dtype), axes_of(dim, x.rank)
    only(len(axes) == 2 and (ord in ("fro", "nuc") or not isinstance(ord, str)))
    if ord == "fro":
        return cast(p_norm(cast(x, DType.float32) if x.dtype in HALVES else x, 2, axes, keepdim), x.dtype)
    x = b.permute(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
    if ord == "nuc":
        result = b.fold(svdvals(x), "sum", [x.rank - 2])
    elif same(abs(order := real(ord)), 2):
        result = _extreme(svdvals(x), bool(order > 0))
    else:
        require(
            same(abs(order), 1) | same(abs(order), math.inf), "linalg.matrix_norm: Order ", order, " not supported."
        )
        result = _extreme(b.fold(abs(x), "sum", [x.rank - (2 if same(abs(order), 1) else 1)]), bool(order > 0))
    return b.unsqueeze(result, *sorted(axes)) if keepdim else result


@define("linalg.norm", widen=True)
def linalg_norm(x: Value, ord: Any = None, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Value:
    count = x.rank if dim is None else len(listed(dim))
    only(count in (1, 2) or (ord is None and dim is None))
    if ord is not None and count == 2:
        return matrix_norm(x, ord, (0, 1) if dim is None else dim, keepdim, dtype=dtype)
    return vector_norm(x, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@define("norm", widen=True)
def norm(x: Value, p: Any = "fro", dim: Any = None, keepdim: Any = False, out: None = None, dtype: Any = None) -> Value:
    only(out is None)
    if p == "nuc":
        only(dtype is None and (dim is not None or x.rank == 2))
        return matrix_norm(x, p, (0, 1) if dim is None else dim, keepdim)
    return vector_norm(x, 2 if p is None or p == "fro" else p, dim, keepdim, dtype=dtype)


@define("linalg.cond")
def cond(x: Value, p: Any = None) -> Value:
    def by_singular_values(is_usual: Any) -> Value:
        values = svdvals(x)
        largest, least = (b.select(values, x.rank - 2, place) for place in (0, -1))
        return b.either(is_usual, lambda: largest / least, lambda: least / largest)

    def by_inverse() -> Value:
        inverted, status = inv_ex(x)
        is_singular = b.unsqueeze(status > 0, x.rank - 2, x.rank - 1)
        result = matrix_norm(x, p) * matrix_norm(b.where(is_singular, math.inf, inverted), p)
        return result if p == "nuc" else b.where(result.ne(result), math.inf, result)

    matrices(x)
    if isinstance(p, str):
        return by_inverse()
    order = 2 if p is None else real(p)
    compute = (lambda: by_singular_values(order > 0)) if same(abs(order), 2) else by_inverse
    return b.either(b.numel(x) > 0, compute, lambda: b.filled(x, 0, x.shape[:-2]))


def _times(first: Value, second: Value) -> Value:
    return b.reshape(ops.matmul(first, second), first.shape)


@define("matrix_power linalg.matrix_power")
def matrix_power(x: Value, n: Any) -> Value:
    only(x.rank >= 2)
    require(same(x.size(-1), x.size(-2)), "linalg.matrix_power: A must be batches of square matrices")
    count = integer(n)
    if x.dtype in _DEGREES:
        x = b.either(count < 0, lambda: b.reshape(inverse(x), x.shape), lambda: x)
    else:
        only(count >= 0)

    def step(left: Value, result: Value, power: Value) -> list[Any]:
        result = b.either(same(left % 2, 1), lambda: _times(result, power), lambda: result)
        return [left > 1, left // 2, result, b.either(left > 1, lambda: _times(power, power), lambda: power)]

    identity = b.expand(cast(b.positions(x, x.rank - 2).eq(b.positions(x, x.rank - 1)), x.dtype), x.shape)
    return structure.repeat(abs(count) > 0, [abs(count), identity, x], step)[1]


def _taylor(x: Value) -> Value:
    """The exponential of a matrix of small norm."""
    powers, degree = [linalg.identity(x, x.size(-1)), x], _DEGREES[x.dtype]
    while len(powers) <= _STRIDE:
        powers.append(_times(powers[-1], x))
    total = powers[_STRIDE] * (1 / math.factorial(degree))
    for first in range(degree - _STRIDE, -1, -_STRIDE):
        for place in reversed(range(_STRIDE)):
            total = total + powers[place] * (1 / math.factorial(first + place))
        total = _times(total, powers[_STRIDE]) if first else total
    return total


@define("matrix_exp linalg.matrix_exp")
def matrix_exp(x: Value) -> Value:
    x = square(x)

    def by_squaring() -> Value:
        """Each matrix is halved until it is small, and its exponential is squared as often."""
        size = matrix_norm(ops.detach(x), 1, keepdim=True)
        is_finite = size < math.inf
        halvings = b.where(is_finite & (size > _REACH), ops.ceil(ops.log2(size / _REACH)), 0)
        rounds = ops.item(cast(_extreme(b.flat(halvings), True), DType.int64))
        start = _taylor(x * b.where(is_finite, 0.5**halvings, math.nan))

        def squared(done: Value, y: Value) -> list[Value]:
            factor = b.where(halvings > done, y, linalg.identity(x, x.size(-1)))
            return [b.reshape(b.where(halvings > done, _times(factor, factor), y), x.shape)]

        return structure.count_up(rounds, [start], squared)[0]

    return b.either(x.size(-1) > 1, by_squaring, lambda: ops.exp(x))
