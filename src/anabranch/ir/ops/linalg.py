"""Dense linear algebra on the last two axes, with LAPACK's conventions. The leading axes of all operands are equal.

No operation here raises for a bad matrix. Like LAPACK's routines they give an int32 status, which is 0 for success.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from anabranch.ir import sizes
from anabranch.ir.dtypes import DType
from anabranch.ir.graph import Value
from anabranch.ir.op import Checks, Op, expect, primitive
from anabranch.ir.ops import elementwise as ew
from anabranch.ir.ops.arithmetic import apply
from anabranch.ir.ops.movement import expand, index, permute, slice_, unsqueeze, update
from anabranch.ir.ops.reductions import matmul, reduce
from anabranch.ir.ops.tensors import full, iota
from anabranch.ir.ops.transforms import detach
from anabranch.ir.types import TensorType, Type

VECTORS = ("none", "reduced", "full")  # How many columns an orthogonal factor has: none, k, or as many as rows.


class Part(NamedTuple):
    """An operand or a result: a letter for each of its last axes, and whether it holds int32 instead of floats."""

    axes: str
    is_integer: bool = False


class Form(NamedTuple):
    """Equal letters are equal sizes. The first operand is m by n; k is the smaller, and `vectors` sets p and q."""

    operands: Sequence[Part]
    results: Sequence[Part]

    def sizes(
        self,
        shapes: Sequence[Sequence[Any]],
        vectors: str,
        require_equal: Callable[[Any, Any], object],
        minimum: Callable[[Any, Any], Any],
    ) -> tuple[list[Any], dict[str, Any]]:
        """The leading sizes and that of each letter, in whatever kind of size the shapes have."""
        found: dict[Any, Any] = {}
        leading = range(len(shapes[0]) - 2)
        for part, shape in zip(self.operands, shapes, strict=True):
            for name, size in zip([*leading, *part.axes], shape, strict=True):
                require_equal(found.setdefault(name, size), size)
                found[name] = size if isinstance(size, int) else found[name]
        m, n = found.setdefault("m", found["n"]), found["n"]
        found["k"] = k = m if m == n else minimum(m, n)
        found["p"], found["q"] = {"none": (0, 0), "reduced": (k, k), "full": (m, n)}[vectors]
        return [found[axis] for axis in leading], found


_STATUS = Part("", True)
FORMS: Mapping[str, Form] = {
    "cholesky": Form([Part("nn")], [Part("nn"), _STATUS]),
    "lu": Form([Part("mn")], [Part("mn"), Part("k", True), _STATUS]),
    "lu_solve": Form([Part("nn"), Part("n", True), Part("nr")], [Part("nr")]),
    "triangular_solve": Form([Part("nn"), Part("nr")], [Part("nr")]),
    "qr": Form([Part("mn")], [Part("mp"), Part("mn"), Part("k")]),
    "least_squares": Form([Part("mn"), Part("mr"), Part("")], [Part("nr"), _STATUS]),
    "eigh": Form([Part("nn")], [Part("n"), Part("np"), _STATUS]),
    "svd": Form([Part("mn")], [Part("mp"), Part("k"), Part("qn"), _STATUS]),
}


def _results(c: Checks, name: str, *operands: TensorType, flags: Sequence[bool] = (), vectors: str = "none") -> Any:
    form, first = FORMS[name], operands[0]
    expect(first.dtype in (DType.float32, DType.float64) and first.rank >= 2, "no {} of {}", name, first)
    expect(vectors in VECTORS and all(type(flag) is bool for flag in flags), "wrong attributes for {}", name)
    for part, x in zip(form.operands, operands, strict=True):
        fits = x.dtype is (DType.int32 if part.is_integer else first.dtype) and x.device == first.device
        expect(fits and x.rank - len(part.axes) == first.rank - 2, "no {} of {}", name, operands)

    def require_equal(a: Any, b: Any) -> None:
        c.require(sizes.equal(a, b), f"the sizes {a} and {b} do not match")

    leading, found = form.sizes([x.shape for x in operands], vectors, require_equal, sizes.minimum)
    return [
        TensorType(DType.int32 if is_integer else first.dtype, (*leading, *map(found.get, axes)), first.device)
        for axes, is_integer in form.results
    ]


@primitive(many=True)
def cholesky(c: Checks, a: TensorType) -> list[Type]:
    """L with `a = L L'`, from the lower triangle, and the order of the first leading minor that is not positive."""
    return _results(c, "cholesky", a)


@primitive(many=True)
def lu(c: Checks, a: TensorType) -> list[Type]:
    """L and U in one matrix, the row that each row was exchanged with, and the first zero pivot. Both count from 1."""
    return _results(c, "lu", a)


@primitive()
def lu_solve(c: Checks, factors: TensorType, pivots: TensorType, b: TensorType, *, transposed: bool) -> Type:
    """X with `a X = b`, or `a' X = b`, given `lu(a)`."""
    return _results(c, "lu_solve", factors, pivots, b, flags=[transposed])[0]


@primitive()
def triangular_solve(c: Checks, a: TensorType, b: TensorType, *, upper: bool, unit: bool) -> Type:
    """X with `a X = b`, from one triangle of `a`. With `unit`, the diagonal is taken to be ones."""
    return _results(c, "triangular_solve", a, b, flags=[upper, unit])[0]


@primitive(many=True)
def qr(c: Checks, a: TensorType, *, vectors: str) -> list[Type]:
    """Q; R with Householder's vectors below its diagonal; and their scales. Only Q and R have a gradient."""
    return _results(c, "qr", a, vectors=vectors)


@primitive(many=True)
def least_squares(c: Checks, a: TensorType, b: TensorType, rcond: TensorType) -> list[Type]:
    """The least X that minimises `a X - b`, and the rank of `a`, or -1 for a failure. See LAPACK's `gelsy`."""
    return _results(c, "least_squares", a, b, rcond)


@primitive(many=True)
def eigh(c: Checks, a: TensorType, *, upper: bool, vectors: str) -> list[Type]:
    """The ascending eigenvalues of the symmetric matrix with this triangle, its vectors as columns, and a status."""
    return _results(c, "eigh", a, flags=[upper], vectors=vectors)


@primitive(many=True)
def svd(c: Checks, a: TensorType, *, vectors: str) -> list[Type]:
    """U, the descending singular values, V', and a status, which is negative if `a` has a NaN."""
    return _results(c, "svd", a, vectors=vectors)


PRIMITIVES: tuple[Op, ...] = (cholesky, lu, lu_solve, triangular_solve, qr, least_squares, eigh, svd)


# These composites take a matrix and its factors. The value comes from the factors, and the gradient goes to the matrix,
# by a formula that is cheaper than theirs and that holds where theirs does not.


@primitive()
def solve(
    c: Checks, a: TensorType, factors: TensorType, pivots: TensorType, b: TensorType, *, transposed: bool
) -> Type:
    """X with `a X = b`, or `a' X = b`."""
    return lu_solve.rule(c, ew.alike(factors, a), pivots, b, transposed=transposed)


@solve.decomposes
def _solve(a: Value, factors: Value, pivots: Value, b: Value, *, transposed: bool) -> Value:
    return lu_solve(factors, pivots, b, transposed=transposed)


@primitive()
def det(c: Checks, a: TensorType, factors: TensorType, pivots: TensorType, *, log: bool) -> Type:
    """The determinant, or the logarithm of its size."""
    return a.with_shape(lu_solve.rule(c, ew.alike(factors, a), pivots, factors, transposed=log).shape[:-2])


@det.decomposes
def _det(a: Value, factors: Value, pivots: Value, *, log: bool) -> Value:
    if log:
        return reduce(ew.log(abs(diagonal(factors))), fn="sum", axes=(a.rank - 2,))
    return reduce(signed_pivots(factors, pivots), fn="prod", axes=(a.rank - 2,))


@primitive()
def pinv(c: Checks, a: TensorType, left: TensorType, right: TensorType) -> Type:
    """The pseudo-inverse, which is `left @ right`."""
    return matmul.rule(c, ew.alike(left, a), right)


@pinv.decomposes
def _pinv(a: Value, left: Value, right: Value) -> Value:
    return matmul(left, right)


@primitive()
def cholesky_solve(c: Checks, factor: TensorType, b: TensorType) -> Type:
    """X with `factor factor' X = b`. It reads the lower triangle, but as in PyTorch its gradient fills the square."""
    return triangular_solve.rule(c, factor, b, upper=False, unit=False)


@cholesky_solve.decomposes
def _cholesky_solve(factor: Value, b: Value) -> Value:
    halfway = triangular_solve(factor, b, upper=False, unit=False)
    return triangular_solve(transpose(factor), halfway, upper=True, unit=False)


COMPOSITES: tuple[Op, ...] = (solve, det, pinv, cholesky_solve)


def transpose(x: Value) -> Value:
    return permute(x, dims=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


def as_row(x: Value) -> Value:
    return unsqueeze(x, axis=x.rank - 1)


def as_column(x: Value) -> Value:
    return unsqueeze(x, axis=x.rank)


def columns(x: Value, start: Any, count: Any) -> Value:
    return slice_(x, start, count, 1, axes=(x.rank - 1,))


def rows(x: Value, start: Any, count: Any) -> Value:
    return slice_(x, start, count, 1, axes=(x.rank - 2,))


def offsets(height: Any, width: Any, device: str) -> Value:
    """How far each place of a matrix is above the diagonal."""
    return iota(width, device=device) - as_column(iota(height, device=device))


def upper_triangle(x: Value, first: int = 0) -> Value:
    return apply("where", offsets(x.size(-2), x.size(-1), x.device) >= first, x, 0)


def lower_triangle(x: Value, last: int = 0) -> Value:
    return apply("where", offsets(x.size(-2), x.size(-1), x.device) <= last, x, 0)


def with_diagonal(x: Value, values: Any) -> Value:
    """`values` is a number, or broadcasts against the matrices."""
    return apply("where", offsets(x.size(-2), x.size(-1), x.device).eq(0), values, x)


def identity(x: Value, size: Any) -> Value:
    """One for each matrix of `x`."""
    return with_diagonal(full(0, *x.shape[:-2], size, size, dtype=x.dtype, device=x.device), 1)


def diagonal(x: Value) -> Value:
    steps, leading = iota(apply("minimum", x.size(-2), x.size(-1)), device=x.device), range(x.rank - 2)
    picked = index(permute(x, dims=(x.rank - 2, x.rank - 1, *leading)), steps, steps, wrap=False, error="IndexError")
    return permute(picked, dims=(*(axis + 1 for axis in leading), 0))


def signed_pivots(factors: Value, pivots: Value) -> Value:
    """The diagonal of U, negated where rows were exchanged. Its product is the determinant."""
    values, unmoved = diagonal(factors), iota(pivots.size(-1), device=pivots.device) + 1
    return apply("where", ew.cast(pivots, dtype=DType.int64).eq(unmoved), values, -values)


def permutation(pivots: Value, size: Any, dtype: DType) -> Value:
    """P of `a = P L U`, where `a` has `size` rows."""
    leading, last = pivots.shape[:-1], pivots.rank - 1
    unmoved = expand(ew.cast(iota(size, device=pivots.device) + 1, dtype=DType.int32), *leading, size)
    padded = update(unmoved, pivots, 0, pivots.size(-1), 1, axes=(last,), combine="set")
    ones = with_diagonal(full(0, *leading, size, size, dtype=dtype, device=pivots.device), 1)
    return lu_solve(ones, padded, ones, transposed=True)


def pseudo_inverse(a: Value, u: Value, values: Value, vh: Value, cutoff: Value) -> Value:
    """From `a = u diag(values) vh`, without the values whose size is at most `cutoff`."""
    u, values, vh, cutoff = map(detach, (u, values, vh, cutoff))
    return pinv(a, transpose(vh) * as_row(apply("where", abs(values) > cutoff, 1 / values, 0)), transpose(u))
