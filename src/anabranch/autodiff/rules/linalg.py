"""Gradients of linear algebra, as PyTorch defines them. Each is made of operations that have gradients in turn.

See Giles, "An extended collection of matrix derivative results" (2008), and Seeger and others, "Auto-differentiating
linear algebra" (2017).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from anabranch.autodiff import adjoints
from anabranch.autodiff.adjoints import Adjoint
from anabranch.autodiff.rules.table import rule, tensor_rule, where
from anabranch.autodiff.state import Gradients
from anabranch.ir import DType, Node, Value, ops, structure
from anabranch.ir.ops import linalg
from anabranch.ir.ops.linalg import as_column, as_row, columns, lower_triangle, rows, transpose, upper_triangle


def _product(*factors: Value) -> Value:
    return functools.reduce(ops.matmul, factors)


def _left_divided(a: Value, b: Value, *, upper: bool, unit: bool = False) -> Value:
    """The inverse of a triangle, times `b`."""
    return linalg.triangular_solve(a, b, upper=upper, unit=unit)


def _right_divided(b: Value, a: Value, *, upper: bool, unit: bool = False) -> Value:
    """`b`, times the inverse of a triangle."""
    return transpose(_left_divided(transpose(a), transpose(b), upper=not upper, unit=unit))


def _embedded(x: Value, like: Value) -> Value:
    """`x` in the top left corner of zeros."""
    if x.type.shape == like.type.shape:
        return x
    bounds = 0, x.size(-2), 1, 0, x.size(-1), 1
    return ops.update(adjoints.zeros_like(like), x, *bounds, axes=(x.rank - 2, x.rank - 1), combine="set")


def _give_where_live(d: Gradients, x: Value, adjoint: Adjoint | None, gradient: Callable[[Value], Value]) -> None:
    """For one of several results. A term that is left out cannot make a NaN, as one that is zero could."""
    if adjoint is not None:
        d.when(adjoint.live, lambda: d.give(x, lambda: gradient(adjoint.tensor)))


@tensor_rule(linalg.cholesky)
def _cholesky(d: Gradients, g: Value, factor: Value, a: Value) -> None:
    half = lower_triangle(_product(transpose(factor), g))
    middle = (half + transpose(lower_triangle(half, -1))) * 0.5
    d.give(a, lambda: _right_divided(_left_divided(transpose(factor), middle, upper=True), factor, upper=False))


@tensor_rule(linalg.cholesky_solve)
def _cholesky_solve(d: Gradients, g: Value, x: Value, factor: Value, b: Value) -> None:
    pulled = linalg.cholesky_solve(factor, g)
    d.give(factor, lambda: -_product(pulled, _product(transpose(x), factor)))
    d.give(factor, lambda: -_product(x, _product(transpose(pulled), factor)))
    d.give(b, lambda: pulled)


@tensor_rule(linalg.triangular_solve)
def _triangular_solve(d: Gradients, g: Value, x: Value, a: Value, b: Value, *, upper: bool, unit: bool) -> None:
    pulled = _left_divided(transpose(a), g, upper=not upper, unit=unit)
    triangle, offset = (upper_triangle, int(unit)) if upper else (lower_triangle, -int(unit))
    d.give(a, lambda: triangle(-_product(pulled, transpose(x)), offset))
    d.give(b, lambda: pulled)


@tensor_rule(linalg.solve)
def _solve(
    d: Gradients, g: Value, x: Value, a: Value, factors: Value, pivots: Value, b: Value, *, transposed: bool
) -> None:
    pulled = linalg.solve(a, factors, pivots, g, transposed=not transposed)
    d.give(a, lambda: -(_product(x, transpose(pulled)) if transposed else _product(pulled, transpose(x))))
    d.give(b, lambda: pulled)


@tensor_rule(linalg.lu_solve)
def _lu_solve(d: Gradients, g: Value, x: Value, factors: Value, pivots: Value, b: Value, *, transposed: bool) -> None:
    pulled = linalg.lu_solve(factors, pivots, g, transposed=not transposed)

    def of_factors() -> Value:
        seed, solution = (b, pulled) if transposed else (g, x)
        past_upper = _left_divided(transpose(factors), seed, upper=False)
        past_lower = _left_divided(transpose(factors), past_upper, upper=True, unit=True)
        of_lower = _product(past_lower, transpose(_product(upper_triangle(factors), solution)))
        return -lower_triangle(of_lower, -1) - upper_triangle(_product(past_upper, transpose(solution)))

    d.give(factors, of_factors)
    d.give(b, lambda: pulled)


@rule(linalg.lu)
def _lu(d: Gradients, node: Node, adjoint: Adjoint, *statuses: None) -> None:
    """The factors are a square, and a strip below it or beside it. The other strip is empty."""
    (a,), (factors, pivots, _), g = node.operands, node.results, adjoint.tensor
    height, width, k = a.size(-2), a.size(-1), pivots.size(-1)

    def split(x: Value) -> list[Value]:
        top = rows(x, 0, k)
        return [columns(top, 0, k), columns(rows(x, k, height - k), 0, k), columns(top, k, width - k)]

    (square, below, beside), (g_square, g_below, g_beside) = split(factors), split(g)
    lower, turned = linalg.with_diagonal(lower_triangle(square), 1), transpose(square)
    of_lower = _product(transpose(lower), lower_triangle(g_square, -1)) - _product(g_beside, transpose(beside))
    of_upper = _product(upper_triangle(g_square), lower_triangle(turned)) - _product(transpose(below), g_below)
    middle = _right_divided(lower_triangle(of_lower, -1) + upper_triangle(of_upper), turned, upper=False)
    top = _left_divided(turned, ops.concat(middle, g_beside, axis=a.rank - 1), upper=True, unit=True)
    bottom = _right_divided(g_below, turned, upper=False)
    axes = a.rank - 2, a.rank - 1
    whole = ops.update(_embedded(top, a), bottom, k, height - k, 1, 0, k, 1, axes=axes, combine="set")
    d.give(a, lambda: _product(linalg.permutation(pivots, height, a.dtype), whole))


@tensor_rule(linalg.det)
def _det(d: Gradients, g: Value, y: Value, a: Value, factors: Value, pivots: Value, *, log: bool) -> None:
    def times_inverse(scale: Value, factors: Value) -> Value:
        sides = linalg.with_diagonal(adjoints.zeros_like(factors), as_column(as_column(scale)))
        return linalg.solve(a, factors, pivots, sides, transposed=True)

    if log:
        return d.give(a, lambda: times_inverse(g, factors))
    # As in PyTorch, a singular matrix of two rows or more gets zeros.
    regular = linalg.with_diagonal(factors, where(factors.eq(0), _epsilon(a), factors))
    is_single = ops.full(ops.apply("eq", a.size(-1), 1), dtype=DType.bool, device=a.device)
    d.give(a, lambda: where(is_single, as_column(as_column(g)), times_inverse(g * y, regular)))


def _epsilon(x: Value) -> float:
    return 2.0 ** (-23 if x.dtype is DType.float32 else -52)


def _through_pseudo_inverse(g: Value, inverse: Value, a: Value) -> Value:
    """The products are grouped so that a long matrix makes no large square."""
    p, turned = inverse, transpose(inverse)

    def tall(g: Value, p: Value, turned: Value, a: Value) -> Value:
        inner, square = _product(g, turned), _product(p, turned)
        across = _product(transpose(g) - _product(a, _product(p, transpose(g))), square)
        return across + _product(turned, transpose(inner) - _product(transpose(inner), p, a) - inner)

    return structure.branch(
        a.size(-2) >= a.size(-1),
        lambda: [tall(g, p, turned, a)],
        lambda: [transpose(tall(transpose(g), turned, p, transpose(a)))],
    )[0]


@tensor_rule(linalg.pinv)
def _pinv(d: Gradients, g: Value, inverse: Value, a: Value, left: Value, right: Value) -> None:
    d.give(a, lambda: ops.reshape(_through_pseudo_inverse(g, inverse, a), *a.shape))


@tensor_rule(linalg.least_squares)
def _least_squares(d: Gradients, g: Value, x: Value, a: Value, b: Value, rcond: Value) -> None:
    u, values, vh, _ = linalg.svd(ops.detach(a), vectors="reduced")
    largest = columns(values, 0, ops.apply("minimum", values.size(-1), 1))
    cutoff = largest * (_epsilon(a) * ops.apply("maximum", a.size(-2), a.size(-1)))
    inverse = linalg.pseudo_inverse(a, u, values, vh, cutoff)
    d.give(a, lambda: ops.reshape(_through_pseudo_inverse(_product(g, transpose(b)), inverse, a), *a.shape))
    d.give(b, lambda: _product(transpose(inverse), g))


@rule(linalg.qr)
def _qr(d: Gradients, node: Node, of_q: Adjoint | None, of_r: Adjoint | None, of_scales: Adjoint | None) -> None:
    """The first k columns are a tall or square factorisation, and the rest of R is Q' times the rest of the matrix."""
    (a,), (q, packed, scales), vectors = node.operands, node.results, node.attrs["vectors"]
    height, width, k = a.size(-2), a.size(-1), scales.size(-1)
    is_defined = vectors == "reduced" or (vectors == "full" and height <= width)
    message = "this QR decomposition has no derivative; use torch.linalg.qr with mode='reduced'"
    structure.require(is_defined, RuntimeError, message)
    if is_defined is False:
        return d.give(a, lambda: adjoints.zeros_like(a))
    g_q = columns(adjoints.tensor_or_zeros(of_q, q), 0, k)
    g_r = upper_triangle(rows(adjoints.tensor_or_zeros(of_r, packed), 0, k))
    q, r = columns(q, 0, k), upper_triangle(rows(packed, 0, k))
    skewed = _product(g_r, transpose(r)) - _product(transpose(q), g_q)

    def tall() -> list[Value]:
        symmetric = upper_triangle(skewed) + transpose(upper_triangle(skewed, 1))
        return [_right_divided(_product(q, symmetric) + g_q, transpose(columns(r, 0, k)), upper=False)]

    def wide() -> list[Value]:
        turning = _product(q, lower_triangle(transpose(skewed) - skewed))
        return [_embedded(_right_divided(turning, transpose(columns(r, 0, k)), upper=False), a) + _product(q, g_r)]

    d.give(a, lambda: ops.reshape(structure.branch(height >= width, tall, wide)[0], *a.shape))


def _gaps(values: Value) -> Value:
    """Value j minus value i at [i, j], with infinity on the diagonal."""
    return linalg.with_diagonal(as_row(values) - as_column(values), math.inf)


@rule(linalg.eigh)
def _eigh(d: Gradients, node: Node, of_values: Adjoint | None, of_vectors: Adjoint | None, status: None) -> None:
    (a,), (values, v, _) = node.operands, node.results
    if node.attrs["vectors"] == "none":
        v, of_vectors = linalg.eigh(a, upper=node.attrs["upper"], vectors="full")[1], None

    def through_vectors(g: Value) -> Value:
        turned = _product(transpose(v), g)
        return _product(v, (turned - transpose(turned)) * 0.5 / _gaps(values), transpose(v))

    _give_where_live(d, a, of_values, lambda g: _product(v * as_row(g), transpose(v)))
    _give_where_live(d, a, of_vectors, through_vectors)


@rule(linalg.svd)
def _svd(d: Gradients, node: Node, of_u: Any, of_values: Any, of_vh: Any, status: None) -> None:
    (a,), (u, values, vh, _) = node.operands, node.results
    if node.attrs["vectors"] == "none":
        (u, _, vh, _), of_u, of_vh = linalg.svd(a, vectors="reduced"), None, None
    k = values.size(-1)
    u, v = columns(u, 0, k), transpose(rows(vh, 0, k))

    def through(g: Value, own: Value, other: Value) -> Value:
        """For the left vectors of a matrix. Where those are not square, they can also leave their span."""
        g = columns(g, 0, k)
        turned = _product(transpose(own), g)
        inside = _product(own, (turned - transpose(turned)) / _gaps(values * values) * as_row(values))
        (total,) = structure.branch(
            own.size(-2) > k, lambda: [inside + (g - _product(own, turned)) / as_row(values)], lambda: [inside]
        )
        return _product(total, transpose(other))

    _give_where_live(d, a, of_values, lambda g: _product(u * as_row(g), transpose(v)))
    _give_where_live(d, a, of_u, lambda g: through(g, u, v))
    _give_where_live(d, a, of_vh, lambda g: transpose(through(transpose(g), v, u)))
