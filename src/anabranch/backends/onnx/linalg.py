"""ONNX has no linear algebra. What takes a fixed number of steps becomes a loop over columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anabranch.backends.onnx.tensors import where
from anabranch.ir import DType, Op, Value, ops, structure
from anabranch.ir.ops import linalg
from anabranch.ir.ops.linalg import as_column, columns, rows, transpose

# These iterate until they converge.
LACKING = {linalg.eigh: "eigenvalues", linalg.svd: "singular values", linalg.least_squares: "least squares"}


def _row_numbers(x: Value) -> Value:
    return as_column(ops.iota(x.size(-2), device=x.device))


def _column_numbers(x: Value) -> Value:
    return ops.iota(x.size(-1), device=x.device)


def _element(x: Value, place: Value) -> Value:
    """Of the diagonal, as a matrix."""
    return columns(rows(x, place, 1), place, 1)


def _column_sums(x: Value) -> Value:
    return linalg.as_row(ops.reduce(x, fn="sum", axes=(x.rank - 2,)))


def _steps(count: Any, initial: list[Value], step: Callable[..., list[Value]]) -> list[Value]:
    """A loop whose tensors keep their shapes."""

    def body(place: Value, *carried: Value) -> list[Value]:
        return [ops.reshape(new, *old.shape) for new, old in zip(step(place, *carried), initial, strict=True)]

    return structure.count_up(count, initial, body)


def _blank(a: Value, width: Any, dtype: DType = DType.int64) -> Value:
    """A row of zeros for each matrix."""
    return ops.full(0, *a.shape[:-2], 1, width, dtype=dtype, device=a.device)


def _as_int32(x: Value, *shape: Any) -> Value:
    return ops.reshape(ops.cast(x, dtype=DType.int32), *shape)


def _cholesky(a: Value) -> list[Value]:
    def step(j: Value, a: Value, status: Value) -> list[Value]:
        pivot, is_later = _element(a, j), _column_numbers(a) > j
        column = where(_row_numbers(a) >= j, columns(a, j, 1) / ops.sqrt(pivot), 0)
        a = where(is_later, a - column * transpose(column), where(_column_numbers(a).eq(j), column, a))
        return [a, where(status.eq(0) & ~(pivot > 0), j + 1, status)]

    factor, status = _steps(a.size(-1), [a, _blank(a, 1)], step)
    return [linalg.lower_triangle(factor), _as_int32(status, *a.shape[:-2])]


def _exchanged(x: Value, j: Value, other: Value) -> Value:
    """`other` is the row of each matrix that changes places with row j."""
    is_other = _row_numbers(x).eq(other)
    return where(_row_numbers(x).eq(j), _column_sums(where(is_other, x, 0)), where(is_other, rows(x, j, 1), x))


def _lu(a: Value) -> list[Value]:
    k = ops.apply("minimum", a.size(-2), a.size(-1))

    def step(j: Value, a: Value, pivots: Value, status: Value) -> list[Value]:
        sizes = where(_row_numbers(a) >= j, abs(columns(a, j, 1)), -1)
        best = as_column(ops.arg_reduce(sizes, fn="max", axis=a.rank - 2)[1])
        a = _exchanged(a, j, best)
        pivot, is_below = _element(a, j), _row_numbers(a) > j
        scales = columns(a, j, 1) / where(pivot.eq(0), 1, pivot)
        a = where(is_below & (_column_numbers(a) > j), a - scales * rows(a, j, 1), a)
        a = where(is_below & _column_numbers(a).eq(j), scales, a)
        pivots = where(_column_numbers(pivots).eq(j), best + 1, pivots)
        return [a, pivots, where(status.eq(0) & pivot.eq(0), j + 1, status)]

    factors, pivots, status = _steps(k, [a, _blank(a, k), _blank(a, 1)], step)
    return [factors, _as_int32(pivots, *a.shape[:-2], k), _as_int32(status, *a.shape[:-2])]


def _triangular_solve(a: Value, b: Value, *, upper: bool, unit: bool) -> Value:
    def step(done: Value, x: Value) -> list[Value]:
        j = a.size(-1) - 1 - done if upper else done
        solved = rows(x, j, 1) if unit else rows(x, j, 1) / _element(a, j)
        is_open = _row_numbers(x) < j if upper else _row_numbers(x) > j
        return [where(is_open, x - columns(a, j, 1) * solved, where(_row_numbers(x).eq(j), solved, x))]

    return _steps(a.size(-1), [b], step)[0]


def _lu_solve(factors: Value, pivots: Value, b: Value, *, transposed: bool) -> Value:
    size, others = factors.size(-1), linalg.as_row(ops.cast(pivots, dtype=DType.int64) - 1)

    def exchange(done: Value, x: Value) -> list[Value]:
        j = size - 1 - done if transposed else done
        return [_exchanged(x, j, columns(others, j, 1))]

    a, x = (transpose(factors), b) if transposed else (factors, _steps(size, [b], exchange)[0])
    x = linalg.triangular_solve(a, x, upper=False, unit=not transposed)
    x = linalg.triangular_solve(a, x, upper=True, unit=transposed)
    return _steps(size, [x], exchange)[0] if transposed else x


def _qr(a: Value, *, vectors: str) -> list[Value]:
    height, k = a.size(-2), ops.apply("minimum", a.size(-2), a.size(-1))

    def reflected(x: Value, packed: Value, j: Value, scale: Value) -> Value:
        v = where(_row_numbers(x) > j, columns(packed, j, 1), ops.cast(_row_numbers(x).eq(j), dtype=x.dtype))
        return x - v * (scale * _column_sums(v * x))

    def step(j: Value, a: Value, scales: Value) -> list[Value]:
        first, is_below = _element(a, j), _row_numbers(a) > j
        below = where(is_below, columns(a, j, 1), 0)
        rest = _column_sums(below * below)
        new = where(rest.eq(0), first, -ops.copysign(ops.sqrt(first * first + rest), first))
        scale = where(rest.eq(0), 0, (new - first) / new)
        column = where(is_below, below / where(rest.eq(0), 1, first - new), new)
        a = where(_column_numbers(a).eq(j) & (_row_numbers(a) >= j), column, a)
        a = where(_column_numbers(a) > j, reflected(a, a, j, scale), a)
        return [a, where(_column_numbers(scales).eq(j), scale, scales)]

    packed, scales = _steps(k, [a, _blank(a, k, a.dtype)], step)
    q = columns(linalg.identity(a, height), 0, {"none": 0, "reduced": k, "full": height}[vectors])
    if vectors != "none":
        (q,) = _steps(k, [q], lambda done, q: [reflected(q, packed, k - 1 - done, columns(scales, k - 1 - done, 1))])
    return [q, packed, ops.reshape(scales, *a.shape[:-2], k)]


RULES: dict[Op, Callable[..., Any]] = {
    linalg.cholesky: _cholesky,
    linalg.lu: _lu,
    linalg.lu_solve: _lu_solve,
    linalg.triangular_solve: _triangular_solve,
    linalg.qr: _qr,
}
