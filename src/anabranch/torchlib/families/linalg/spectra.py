"""Eigenvalues of symmetric matrices and singular values, with the rank and the pseudo-inverse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.ir import Value, ops
from anabranch.ir.ops import linalg
from anabranch.torchlib import blocks as b
from anabranch.torchlib.arguments import is_tensor, real
from anabranch.torchlib.context import only
from anabranch.torchlib.families.linalg.operands import RESULTS, by_columns, epsilon, matrices, require_success, square
from anabranch.torchlib.promotion import cast
from anabranch.torchlib.registry import define

_DIVERGED = "The algorithm failed to converge because the input matrix "


def _symmetric(x: Value, triangle: str, vectors: str) -> Sequence[Value]:
    only(triangle in ("L", "U", "l", "u"))
    *results, status = linalg.eigh(square(x), upper=triangle in "Uu", vectors=vectors)
    cause = "is ill-conditioned or has too many repeated eigenvalues (error code: "
    require_success(status, "linalg.eigh", lambda code: (_DIVERGED, cause, code, ")."))
    return results


@define("linalg.eigh")
def eigh(x: Value, UPLO: str = "L") -> Any:
    values, vectors = _symmetric(x, UPLO, "full")
    return RESULTS.linalg_eigh((values, by_columns(vectors)))


define("linalg.eigvalsh")(lambda x, UPLO="L": _symmetric(x, UPLO, "none")[0])


def singular(x: Value, vectors: str, name: str = "linalg.svd") -> Sequence[Value]:
    *results, status = linalg.svd(matrices(x), vectors=vectors)
    require_success(status, name, lambda code: (_DIVERGED, "contained non-finite values."))
    return results


@define("linalg.svd")
def svd(A: Value, full_matrices: Any = True, *, driver: None = None) -> Any:
    only(driver is None)
    u, values, vh = singular(A, "full" if full_matrices else "reduced")
    return RESULTS.linalg_svd((by_columns(u), values, by_columns(vh) if A.device == "cpu" else vh))


@define("linalg.svdvals")
def svdvals(A: Value, *, driver: None = None) -> Value:
    only(driver is None)
    return singular(A, "none")[1]


@define("svd")
def older_svd(x: Value, some: Any = True, compute_uv: Any = True) -> Any:
    if not compute_uv:
        u, v = (b.filled(x, 0, [*x.shape[:-2], size, size]) for size in matrices(x).shape[-2:])
        return RESULTS.svd((u, svdvals(x), v))
    u, values, vh = singular(x, "reduced" if some else "full")
    return RESULTS.svd((by_columns(u), values, b.swap(vh) if x.device == "cpu" else by_columns(b.swap(vh))))


def _cutoff(x: Value, values: Value, atol: Any, rtol: Any) -> Value:
    """The size up to which a value counts as zero, with a last axis of 1."""

    def tensor(tolerance: Any) -> Value:
        only(not is_tensor(tolerance) or not tolerance.dtype.is_complex)
        if not is_tensor(tolerance):
            return b.filled(x, real(tolerance), [], x.dtype)
        return cast(linalg.as_column(ops.detach(tolerance)), x.dtype)

    floor, last = tensor(0 if atol is None else atol), values.rank - 1
    share = b.where(floor > 0, 0, tensor(epsilon(x) * b.maximum(*x.shape[-2:]))) if rtol is None else tensor(rtol)
    return b.maximum(floor, share * b.fold(b.pad(abs(ops.detach(values)), {last: (0, 1)}), "max", [last], True))


@define("linalg.matrix_rank")
def matrix_rank(x: Value, tol: Any = None, hermitian: Any = False, *, atol: Any = None, rtol: Any = None) -> Value:
    only(tol is None or (atol is None and rtol is None))
    x = ops.detach(x)
    values = _symmetric(x, "L", "none")[0] if hermitian else svdvals(x)
    is_kept = abs(values) > _cutoff(x, values, *((atol, rtol) if tol is None else (tol, 0)))
    return b.count(is_kept, [is_kept.rank - 1])


@define("linalg.pinv")
def pinv(x: Value, rcond: Any = None, hermitian: Any = False, *, atol: Any = None, rtol: Any = None) -> Value:
    only(rcond is None or (atol is None and rtol is None))
    if hermitian:
        values, u = _symmetric(ops.detach(x := square(x)), "L", "full")
        vh = b.swap(u)
    else:
        u, values, vh = singular(ops.detach(x), "reduced")
    cutoff = _cutoff(x, values, atol, rtol if rcond is None else rcond)
    only(cutoff.rank <= values.rank)
    return linalg.pseudo_inverse(x, u, values, vh, b.expand(cutoff, [*values.shape[:-1], 1]))


define("pinverse")(lambda x, rcond=1e-15: pinv(x, rcond))
