"""Cholesky, LU and QR factors, and determinants."""

from __future__ import annotations

import math
from typing import Any

from anabranch.ir import DType, Value, ops
from anabranch.ir.ops import linalg
from anabranch.torchlib import blocks as b
from anabranch.torchlib import private
from anabranch.torchlib.arguments import require, require_all, same, same_shape
from anabranch.torchlib.context import MODE, only
from anabranch.torchlib.families.linalg.operands import RESULTS, by_columns, matrices, nothing, require_success, square
from anabranch.torchlib.registry import define


def _cholesky(x: Value, upper: Any, name: str | None) -> tuple[Value, Value]:
    """With the name of a function, it raises as that does."""
    factor, status = linalg.cholesky(b.swap(square(x)) if upper else square(x))
    start = "The factorization could not be completed because the input is not positive-definite (the leading minor of "
    if name:
        require_success(status, name, lambda code: (start, "order ", code, " is not positive-definite)."))
    return by_columns(b.swap(factor) if upper else factor), status


define("linalg.cholesky")(lambda x, *, upper=False: _cholesky(x, upper, "linalg.cholesky")[0])
define("cholesky")(lambda x, upper=False: _cholesky(x, upper, "cholesky")[0])


@define("linalg.cholesky_ex")
def cholesky_ex(x: Value, *, upper: Any = False, check_errors: Any = False) -> Any:
    return RESULTS.linalg_cholesky_ex(_cholesky(x, upper, "torch.linalg.cholesky_ex" if check_errors else None))


@define("linalg.lu_factor_ex")
def lu_factor_ex(A: Value, *, pivot: Any = True, check_errors: Any = False) -> Any:
    only(pivot)
    factors, pivots, status = linalg.lu(matrices(A))
    end = "] is zero and using it on lu_solve would result in a division by zero."
    if check_errors:
        require_success(status, "torch.linalg.lu_factor", lambda code: ("U[", code, ",", code, end), RuntimeError)
    return RESULTS.linalg_lu_factor_ex((by_columns(factors), pivots, status))


@define("linalg.lu_factor")
def lu_factor(A: Value, *, pivot: Any = True) -> Any:
    return RESULTS.linalg_lu_factor(lu_factor_ex(A, pivot=pivot, check_errors=True)[:2])


@define(f"torch.{private.LU_WITH_INFO}")  # What `torch.lu` calls. It never checks.
def lu_with_info(x: Value, pivot: Any = True, check_errors: Any = True) -> Any:
    return getattr(RESULTS, private.LU_WITH_INFO)(tuple(lu_factor_ex(x, pivot=pivot)))


def _triangles(factors: Value) -> list[Value]:
    k = b.minimum(*factors.shape[-2:])
    lower = linalg.with_diagonal(linalg.lower_triangle(linalg.columns(factors, 0, k)), 1)
    return [lower, linalg.upper_triangle(linalg.rows(factors, 0, k))]


@define("linalg.lu")
def lu(A: Value, *, pivot: Any = True) -> Any:
    only(pivot)
    factors, pivots, _ = linalg.lu(matrices(A))
    return RESULTS.linalg_lu((linalg.permutation(pivots, A.size(-2), A.dtype), *_triangles(factors)))


def given_pivots(pivots: Value, factors: Value) -> Value:
    """Pivots from the program, which may be any."""
    require(pivots.dtype is DType.int32, "linalg: pivots should be a Tensor of scalar type torch.int32")
    shape = [*factors.shape[:-2], b.minimum(*factors.shape[-2:])]
    require(same_shape(pivots.shape, shape), "linalg: the shape of the pivots does not match that of LU")
    require_all((pivots >= 1) & (pivots <= factors.size(-2)), "linalg: pivots must be between 1 and LU.size(-2)")
    return b.reshape(pivots, shape)


@define("torch.lu_unpack")
def lu_unpack(LU_data: Value, LU_pivots: Value, unpack_data: Any = True, unpack_pivots: Any = True) -> Any:
    factors, order = matrices(LU_data), nothing(LU_data)
    if unpack_pivots:
        order = linalg.permutation(given_pivots(LU_pivots, factors), factors.size(-2), factors.dtype)
    return RESULTS.lu_unpack((order, *(_triangles(factors) if unpack_data else map(nothing, [factors] * 2))))


@define("det")
def det(x: Value) -> Value:
    return linalg.det(x := square(x), *linalg.lu(ops.detach(x))[:2], log=False)


@define("slogdet")
def slogdet(x: Value) -> Any:
    factors, pivots, _ = linalg.lu(ops.detach(x := square(x)))
    values = linalg.signed_pivots(factors, pivots)
    signs = b.where(values > 0, 1, b.where(values < 0, -1, ops.like(x, 0)))
    sign, size = b.fold(signs, "prod", [x.rank - 2]), linalg.det(x, factors, pivots, log=True)
    if MODE.get().takes_gradients:  # The sign has a history in eager, and a gradient of 0.
        sign = ops.keep_history(sign, ops.floor(b.fold(x, "sum", [x.rank - 2, x.rank - 1])))
    return RESULTS.slogdet((sign, size))


define("linalg.det")(lambda A: det(A))
define("linalg.slogdet")(lambda A: RESULTS.linalg_slogdet(tuple(slogdet(A))))


@define("logdet")
def logdet(x: Value) -> Value:
    sign, size = slogdet(x)
    return b.where(sign < 0, math.nan, size)


@define("linalg.qr")
def qr(A: Value, mode: str = "reduced") -> Any:
    vectors = {"reduced": "reduced", "complete": "full", "r": "none"}.get(mode)
    only(vectors)
    q, packed, scales = linalg.qr(matrices(A), vectors=vectors)
    r = linalg.upper_triangle(packed if mode == "complete" else linalg.rows(packed, 0, scales.size(-1)))
    return RESULTS.linalg_qr((nothing(A) if mode == "r" else by_columns(q), by_columns(r)))


define("qr")(lambda x, some=True: RESULTS.qr(tuple(qr(x, "reduced" if some else "complete"))))


@define("geqrf")
def geqrf(x: Value) -> Any:
    _, packed, scales = linalg.qr(matrices(x), vectors="none")
    return RESULTS.geqrf((by_columns(packed), scales))


def _reflected(packed: Value, tau: Value, other: Value, backwards: bool) -> Value:
    """The product of Householder's reflections, times `other`. It is `I - V T V'`, where T inverts a triangle."""
    require(tau.rank == packed.rank - 1, "linalg: Expected tau to have one dimension less than input")
    require(same_shape(tau.shape[:-1], packed.shape[:-2]), "linalg: Expected the batch sizes of tau and input to match")
    count = tau.size(-1)
    require((count <= packed.size(-1)) & (count <= packed.size(-2)), "linalg: tau has more elements than reflections")
    v = linalg.with_diagonal(linalg.lower_triangle(linalg.columns(packed, 0, count)), 1)
    scaled = b.swap(v) * linalg.as_column(b.reshape(tau, [*packed.shape[:-2], count]))
    shares = linalg.triangular_solve(ops.matmul(scaled, v), ops.matmul(scaled, other), upper=not backwards, unit=True)
    return other - ops.matmul(v, shares)


@define("linalg.householder_product")
def householder_product(x: Value, tau: Value) -> Value:
    height, width = matrices(x, tau).shape[-2:]
    require(height >= width, "householder_product: input.shape[-2] must be greater than or equal to input.shape[-1]")
    return by_columns(_reflected(x, tau, linalg.with_diagonal(b.filled(x, 0), 1), False))


define("orgqr")(lambda x, input2: householder_product(x, input2))


@define("ormqr")
def ormqr(x: Value, input2: Value, input3: Value, left: Any = True, transpose: Any = False) -> Value:
    matrices(x, input2, matrices(input3))
    other = input3 if left else b.swap(input3)
    require(same_shape(x.shape[:-1], other.shape[:-1]), "torch.ormqr: the sizes of input and other do not match")
    require(same(input2.size(-1), b.minimum(*x.shape[-2:])), "torch.ormqr: tau must have min(m, n) elements")
    result = _reflected(x, input2, b.reshape(other, [*x.shape[:-1], other.size(-1)]), bool(transpose) == bool(left))
    return by_columns(result if left else b.swap(result))
