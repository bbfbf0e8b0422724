"""Distances, similarities and covariances of rows."""

from __future__ import annotations

import math
from typing import Any

from anabranch.ir import Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib.arguments import axes_of, floats, integer, real, require, require_all, same, surely
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import only
from anabranch.torchlib.families import pointwise, views
from anabranch.torchlib.families.reductions import p_norm
from anabranch.torchlib.promotion import cast, promoted
from anabranch.torchlib.registry import define


def _distance(gaps: Value, p: Any) -> Value:
    """Points with no coordinates are at a distance of zero, even by the norm that takes a maximum."""
    last = gaps.rank - 1
    return p_norm(gaps if surely(real(p) < math.inf) else b.pad(gaps, {last: (0, 1)}), p, (last,))


@define("torch.cdist", widen=True)
def cdist(x1: Value, x2: Value, p: Any = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Value:
    floats(x1, x2)
    require(x1.rank >= 2 and x2.rank >= 2, "cdist only supports at least 2D tensors")
    require(same(x1.size(-1), x2.size(-1)), "X1 and X2 must have the same number of columns.")
    require(real(p) >= 0, "cdist only supports non-negative p values")
    by_product = {
        "use_mm_for_euclid_dist_if_necessary": (x1.size(-2) > 25) | (x2.size(-2) > 25),
        "use_mm_for_euclid_dist": True,
        "donot_use_mm_for_euclid_dist": False,
    }[compute_mode]

    def direct() -> Value:
        gaps = b.unsqueeze(x1, x1.rank - 1) - b.unsqueeze(x2, x2.rank - 2)
        return _distance(gaps, p)

    def expanded() -> Value:
        first, second = (b.fold(x * x, "sum", [x.rank - 1], True) for x in (x1, x2))
        return b.safe_sqrt(b.clip(first + b.swap(second) - 2 * ops.matmul(x1, b.swap(x2)), 0))

    return b.either(same(real(p), 2) & by_product, expanded, direct)


@define("torch.pdist")
def pdist(x: Value, p: Any = 2) -> Value:
    floats(x)
    require(x.rank == 2 and real(p) >= 0, "pdist only supports 2D tensors and non-negative p values")
    rows = ops.iota(x.size(0), device=x.device)
    first, second = b.true_places(b.unsqueeze(rows, 1) < rows)
    return _distance(b.lookup(x, first) - b.lookup(x, second), p)


@define("torch.pairwise_distance", widen=True)
def pairwise_distance(x1: Value, x2: Value, p: Any = 2.0, eps: Any = 1e-6, keepdim: Any = False) -> Value:
    gaps = pointwise.add(pointwise.sub(x1, x2), real(eps))
    return p_norm(gaps, p, axes_of(-1, gaps.rank), keepdim)


@define("torch.cosine_similarity", widen=True)
def cosine_similarity(x1: Value, x2: Value, dim: Any = 1, eps: Any = 1e-8) -> Value:
    floats(*(pair := b.broadcast(*promoted(x1, x2))))
    axes, units = axes_of(dim, pair[0].rank), []
    for x in pair:
        size = p_norm(x, 2, axes, True)
        raised = where(size < real(eps), real(eps) - size, 0)
        units.append(x / (size + ops.detach(raised)))  # Eager's gradient ignores the floor.
    return b.fold(units[0] * units[1], "sum", axes)


def _observation_weights(x: Value, weights: Value, name: str, is_whole: bool) -> Value:
    fits = weights.rank <= 1 and (weights.dtype.is_integer if is_whole else weights.dtype.is_float)
    require(fits and same(b.numel(weights), x.size(1)), f"cov(): {name} needs one fitting number for each observation")
    require_all(weights >= 0, f"cov(): {name} cannot be negative")
    return b.reshape(cast(weights, x.dtype), [x.size(1)])


@define("cov", widen=True)
def cov(x: Value, *, correction: Any = 1, fweights: Any = None, aweights: Any = None) -> Value:
    only(x.rank <= 2 and x.dtype.is_float and (aweights is None or aweights.dtype is x.dtype))
    x, correction = b.with_rank(x, 2), integer(correction)
    if fweights is None and aweights is None:
        centred = x - b.average(x, [1], True)
        return views.squeeze(ops.matmul(centred, b.swap(centred)) / b.maximum(x.size(1) - correction, 0))
    shares: Any = 1 if aweights is None else _observation_weights(x, aweights, "aweights", False)
    weights = shares if fweights is None else shares * _observation_weights(x, fweights, "fweights", True)
    total = b.fold(weights, "sum")
    require(ops.item(total.ne(0)), "cov(): weights sum to zero, can't be normalized")
    centred = x - b.fold(x * weights, "sum", [1], True) / total
    freedom = total - (correction if aweights is None else correction * b.fold(weights * shares, "sum") / total)
    return views.squeeze(ops.matmul(centred, b.swap(centred * weights)) / where(freedom <= 0, 0, freedom))


@define("corrcoef", widen=True)
def corrcoef(x: Value) -> Value:
    moments = cov(x)
    if not moments.rank:
        return moments / moments
    deviations = ops.sqrt(views.diagonal_of(moments, 0, 0, 1))
    return b.clip(moments / b.unsqueeze(deviations, 1) / deviations, -1, 1)
