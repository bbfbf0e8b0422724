"""The operations of `ir.ops.linalg`, by PyTorch's kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, linalg

Results = Sequence[Tensor]


def _status(a: Tensor, code: int) -> Tensor:
    return a.new_full(a.shape[:-2], code, dtype=torch.int32)


def _with_status(factor: Callable[[Tensor], Results], a: Tensor, code: int) -> Results:
    """Where PyTorch raises, the matrices at fault get NaNs and this code."""
    try:
        return *factor(a), _status(a, 0)
    except torch.linalg.LinAlgError:
        if a.dim() > 2:
            return [torch.stack(parts) for parts in zip(*(_with_status(factor, x, code) for x in a), strict=True)]
        return *(part.fill_(math.nan) for part in factor(torch.zeros_like(a))), _status(a, code)


def cholesky(a: Tensor) -> Results:
    return linalg.cholesky_ex(a)


def lu(a: Tensor) -> Results:
    return linalg.lu_factor_ex(a)


def lu_solve(factors: Tensor, pivots: Tensor, b: Tensor, *, transposed: bool) -> Tensor:
    return linalg.lu_solve(factors, pivots.contiguous(), b, adjoint=transposed)


def triangular_solve(a: Tensor, b: Tensor, *, upper: bool, unit: bool) -> Tensor:
    return linalg.solve_triangular(a, b, upper=upper, unitriangular=unit)


def qr(a: Tensor, *, vectors: str) -> Results:
    packed, scales = torch.geqrf(a)
    height, count = a.shape[-2], scales.shape[-1]
    if vectors == "none":
        return a.new_empty((*a.shape[:-1], 0)), packed, scales
    reflections = torch.nn.functional.pad(packed[..., :count], (0, height - count if vectors == "full" else 0))
    return linalg.householder_product(reflections, scales), packed, scales


def least_squares(a: Tensor, b: Tensor, rcond: Tensor) -> Results:
    if a.isfinite().all() and (not rcond.numel() or rcond.min() == rcond.max()):
        found = linalg.lstsq(a, b, rcond.max().item() if rcond.numel() else None, driver="gelsy")
        return found.solution, found.rank.int() if found.rank.shape == a.shape[:-2] else _status(a, 0)
    if a.dim() > 2:
        return [torch.stack(parts) for parts in zip(*map(least_squares, a, b, rcond), strict=True)]
    return a.new_full((a.shape[1], b.shape[1]), math.nan), _status(a, -1)


def eigh(a: Tensor, *, upper: bool, vectors: str) -> Results:
    def factor(x: Tensor) -> Results:
        if vectors == "none":
            return linalg.eigvalsh(x, "LU"[upper]), x.new_empty((*x.shape[:-1], 0))
        return linalg.eigh(x, "LU"[upper])

    return _with_status(factor, a, 1)


def svd(a: Tensor, *, vectors: str) -> Results:
    def factor(x: Tensor) -> Results:
        if vectors == "none":
            return x.new_empty((*x.shape[:-1], 0)), linalg.svdvals(x), x.new_empty((*x.shape[:-2], 0, x.shape[-1]))
        return linalg.svd(x, vectors == "full")

    return _with_status(factor, a, -4)
