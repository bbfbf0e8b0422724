"""Systems of equations, inverses and least squares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anabranch.ir import DType, Value, ops
from anabranch.ir.ops import linalg
from anabranch.torchlib import blocks as b
from anabranch.torchlib import conventions, strides
from anabranch.torchlib.arguments import axes_of, fixed, real, require, require_all
from anabranch.torchlib.context import only
from anabranch.torchlib.families.linalg.factors import given_pivots
from anabranch.torchlib.families.linalg.operands import (
    RESULTS,
    are_vectors,
    batched,
    by_columns,
    epsilon,
    first_zero,
    matrices,
    nothing,
    require_success,
    sides,
    square,
)
from anabranch.torchlib.families.linalg.spectra import singular
from anabranch.torchlib.promotion import cast
from anabranch.torchlib.registry import define


def _is_singular(code: Value) -> Sequence[Any]:
    end = " is zero, the inversion could not be completed because the input matrix is singular."
    return "The diagonal element ", code, end


def _solved(a: Value, x: Value, transposed: bool = False) -> tuple[Value, Value]:
    leading, x = sides(a, x)
    factors, pivots, status = linalg.lu(ops.detach(a))
    operands = batched(a, leading), batched(factors, leading), batched(pivots, leading, 1)
    return linalg.solve(*operands, x, transposed=transposed), status


def _vectors(x: Value) -> Value:
    """Solutions of one column as vectors. PyTorch takes the batch for the rows of a matrix by columns."""
    x = b.reshape(x, x.shape[:-1])
    return by_columns(x) if x.rank > 1 else x


@define("linalg.solve_ex")
def solve_ex(A: Value, B: Value, *, left: Any = True, check_errors: Any = False) -> Any:
    is_vector, left = are_vectors(matrices(A, B), B), bool(left)
    require(left or not is_vector, "linalg.solve: Vector broadcasting of the left hand side is not supported")
    require(B.rank > 0, "linalg.solve: The input tensor B must have at least 2 dimensions.")
    x, status = _solved(square(A), linalg.as_column(B) if is_vector else B if left else b.swap(B), not left)
    if check_errors:
        cause = "The solver failed because the input matrix is singular."
        require_success(status, "torch.linalg.solve", lambda code: [cause])
    return RESULTS.linalg_solve_ex((_vectors(x) if is_vector else by_columns(x) if left else b.swap(x), status))


define("linalg.solve")(lambda A, B, *, left=True: solve_ex(A, B, left=left, check_errors=True)[0])


@define("linalg.inv_ex")
def inv_ex(A: Value, *, check_errors: Any = False) -> Any:
    x, status = _solved(a := square(A), linalg.identity(a, a.size(-1)))
    if check_errors:
        require_success(status, "linalg.inv", _is_singular)
    return RESULTS.linalg_inv_ex((by_columns(x), status))


@define("inverse")
def inverse(x: Value) -> Value:
    return inv_ex(x, check_errors=True)[0]


define("linalg.inv")(lambda A: inverse(A))


@define("linalg.lu_solve")
def lu_solve(LU: Value, pivots: Value, B: Value, *, left: Any = True, adjoint: Any = False) -> Value:
    factors, left = square(LU, matrices(B)), bool(left)
    leading, x = sides(factors, B if left else b.swap(B))
    pivots = batched(given_pivots(pivots, factors), leading, 1)
    x = linalg.lu_solve(batched(factors, leading), pivots, x, transposed=bool(adjoint) == left)
    return by_columns(x) if left else b.swap(x)


define("lu_solve")(lambda x, LU_data, LU_pivots: lu_solve(LU_data, LU_pivots, x))


def _by_triangle(solve: Callable[..., Value], a: Value, x: Value, **options: bool) -> Value:
    leading, x = sides(a, x)
    return solve(batched(a, leading), x, **options)


@define("linalg.solve_triangular")
def solve_triangular(x: Value, B: Value, *, upper: Any, left: Any = True, unitriangular: Any = False) -> Value:
    a, left = square(x, matrices(B)), bool(left)
    system = (a, B) if left else (b.swap(a), b.swap(B))
    solution = _by_triangle(linalg.triangular_solve, *system, upper=bool(upper) == left, unit=bool(unitriangular))
    return by_columns(solution if left else b.swap(solution))


@define("triangular_solve")
def triangular_solve(x: Value, A: Value, upper: Any = True, transpose: Any = False, unitriangular: Any = False) -> Any:
    a, is_upper = b.swap(square(A)) if transpose else A, bool(upper) != bool(transpose)
    solution = solve_triangular(a, x, upper=is_upper, unitriangular=unitriangular)
    return RESULTS.triangular_solve((solution, by_columns(batched(A, solution.shape[:-2]))))


@define("cholesky_solve")
def cholesky_solve(x: Value, input2: Value, upper: Any = False) -> Value:
    factor = b.swap(square(input2, x)) if upper else square(input2, x)
    factor = factor if conventions.cholesky_solve_fills_the_square() else linalg.lower_triangle(factor)
    return by_columns(_by_triangle(linalg.cholesky_solve, factor, x))


@define("cholesky_inverse")
def cholesky_inverse(x: Value, upper: Any = False) -> Value:
    require_success(first_zero(linalg.diagonal(x := square(x))), "cholesky_inverse", _is_singular)
    result = _by_triangle(linalg.cholesky_solve, b.swap(x) if upper else x, linalg.identity(x, x.size(-1)))
    return by_columns((result + b.swap(result)) * 0.5)  # Eager's is exactly symmetric.


@define("linalg.tensorinv")
def tensorinv(x: Value, ind: Any = 2) -> Value:
    require((split := fixed(ind)) > 0, "Expected a strictly positive integer for 'ind'")
    only(split <= x.rank)
    first, second = x.shape[:split], x.shape[split:]
    result = b.reshape(inverse(b.reshape(x, [ops.product(first), ops.product(second)])), [*second, *first])
    return strides.in_order(result, [*range(len(second), x.rank), *range(len(second))])


@define("linalg.tensorsolve")
def tensorsolve(x: Value, other: Value, dims: Any = None) -> Value:
    only(other.rank <= x.rank)
    moved = () if dims is None else axes_of(dims, x.rank)
    x = b.permute(x, [*(axis for axis in range(x.rank) if axis not in moved), *moved])
    shape = x.shape[other.rank :]
    matrix = b.reshape(x, [ops.product(x.shape[: other.rank]), ops.product(shape)])
    return b.reshape(solve_ex(matrix, b.flat(other), check_errors=True)[0], shape)


def _require_full_rank(a: Value) -> None:
    """As LAPACK's `gels` does, which takes a matrix of zeros."""
    tall = b.either(a.size(-2) >= a.size(-1), lambda: ops.detach(a), lambda: b.swap(ops.detach(a)))
    status = first_zero(linalg.diagonal(linalg.qr(tall, vectors="none")[1]))
    start = "The least squares solution could not be computed because the input matrix does not have full rank"
    status = b.where(b.fold(a.ne(0), "any", [a.rank - 2, a.rank - 1]), status, 0)
    require_success(status, "torch.linalg.lstsq", lambda code: (start, " (error code: ", code, ")."))


@define("linalg.lstsq")
def lstsq(x: Value, *given: Value, rcond: Any = None, driver: str | None = None, **named: Value) -> Any:
    only(len(given) + len(named) in (1, 2) and set(named) <= {"b"} and (len(given) < 2 or rcond is None))
    other, rcond = (*given, *named.values(), rcond)[:2]
    driver = (driver or "gelsy").lower()
    only(x.device == "cpu" and driver in ("gels", "gelsy", "gelsd", "gelss"))
    is_vector = are_vectors(matrices(x, other), other)
    require(x.rank - other.rank in (0, 1), "torch.linalg.lstsq: input.dim() - other.dim() must be 0 or 1")
    leading, y = sides(x, linalg.as_column(other) if is_vector else other)
    a, (height, width) = batched(x, leading), x.shape[-2:]
    limit = epsilon(a) * b.maximum(height, width) if rcond is None else real(rcond)
    values, is_full = nothing(a), True
    if driver in ("gelsd", "gelss"):
        u, values, vh = singular(ops.detach(a), "reduced", "torch.linalg.lstsq")
        is_unset = (limit < 0) if driver == "gelss" else (limit <= 0) | (limit >= 1)
        cutoff = linalg.columns(values, 0, b.minimum(values.size(-1), 1)) * b.where(is_unset, epsilon(a), limit)
        solution = ops.matmul(linalg.pseudo_inverse(a, u, values, vh, cutoff), y)
        rank = b.count(values > cutoff, [values.rank - 1])
        is_full = ops.item(b.fold(rank.eq(width), "all"))
    else:
        solution, rank = linalg.least_squares(a, y, b.filled(a, 0 if driver == "gels" else limit, leading))
        require_all(rank >= 0, "torch.linalg.lstsq: the matrix has an element that is not finite")
        rank = cast(rank, DType.int64)
    if driver == "gels":
        _require_full_rank(a)
        rank = nothing(a, DType.int64)

    def residuals() -> Value:
        errors = ops.matmul(a, solution) - y
        return b.fold(errors * errors, "sum", [a.rank - 2])

    has_residuals = driver != "gelsy" and (height > width) & is_full
    misfit = b.either(bool(has_residuals) if leading else has_residuals, residuals, lambda: nothing(a))
    solution = b.reshape(solution, solution.shape[:-1]) if is_vector else by_columns(solution)
    return RESULTS.linalg_lstsq((solution, misfit, rank, values))
