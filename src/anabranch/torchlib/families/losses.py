"""Loss functions, at the level of the kernels that `torch.nn.functional` calls. They take a reduction as an int."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from anabranch.ir import DType, Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib.arguments import fixed, floats, integer, real, require, require_all, same, same_shape
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import only
from anabranch.torchlib.families.activations import log_sigmoid
from anabranch.torchlib.families.products.distances import pairwise_distance
from anabranch.torchlib.families.special.functions import x_log_y
from anabranch.torchlib.promotion import HALVES, cast, promoted
from anabranch.torchlib.registry import define

NONE, MEAN, SUM = range(3)
_OTHER_BATCH = "Expected input batch_size to match target batch_size."


def _reduce(losses: Value, reduction: Any, total_weight: Any = None) -> Value:
    if fixed(reduction) == NONE:
        return losses
    total = b.fold(losses, "sum")
    return total if fixed(reduction) == SUM else total / (b.numel(losses) if total_weight is None else total_weight)


def _pair(x: Value, target: Value) -> list[Value]:
    floats(*(both := promoted(x, target)))
    return both


def _as(dtype: DType, *tensors: Any) -> list[Any]:
    """Eager applies these in place to the losses, which therefore keep their dtype."""
    return [None if each is None else cast(each, dtype) for each in tensors]


def _of_gap(names: str, formula: Callable[..., Value], promotes: bool = True) -> None:
    def emit(x: Value, target: Value, reduction: Any = MEAN, *args: Any, **kwargs: Any) -> Value:
        only(promotes or x.dtype.is_float)
        loss = _reduce(formula(ops.sub(*_pair(x, target)), *args, **kwargs), reduction)
        return loss if promotes else cast(loss, x.dtype)

    define(names, widen=True)(emit)


def _smooth_l1(gap: Value, beta: Any = 1.0) -> Value:
    beta = real(beta)
    require(beta >= 0, "smooth_l1_loss does not support negative values for beta.")
    far = abs(gap) >= beta
    near = where(far, 0, gap)  # The square of an infinite gap would make the gradient NaN.
    return where(far, abs(gap) - 0.5 * beta, 0.5 * near * near / where(beta > 0, beta, 1.0))


def _huber(gap: Value, delta: Any = 1.0) -> Value:
    delta = real(delta)
    require(delta > 0, "huber_loss does not support non-positive values for delta.")
    far = abs(gap) >= delta
    near = where(far, 0, gap)
    return where(far, delta * (abs(gap) - 0.5 * delta), 0.5 * near * near)


_of_gap("nn.mse_loss", lambda gap: gap * gap)
_of_gap("nn.l1_loss", abs)
_of_gap("nn.smooth_l1_loss", _smooth_l1)
_of_gap("nn.huber_loss", _huber, promotes=False)


def _class_weights(x: Value, weight: Any) -> Any:
    """The weights, shaped to go with `x`."""
    floats(x, weight)
    axis = int(x.rank > 1)
    if weight is not None:
        require(weight.rank == 1 and same(weight.size(0), x.size(axis)), "weight should be defined for all classes")
    return None if weight is None else b.along(weight, axis, x.rank)


def _likelihood(x: Value, target: Value, weight: Any, ignore_index: Any) -> tuple[Value, Value, Value]:
    """The loss of each target, the total weight of the targets, and which of them count."""
    only(x.rank and target.rank == x.rank - 1 and target.dtype in (DType.int64, DType.uint8))
    _class_weights(x, weight)
    if x.rank > 1:
        require(same(x.size(0), target.size(0)), _OTHER_BATCH, kind=ValueError)
        require(same_shape(x.shape[2:], target.shape[1:]), "the target does not match the input")
    axis, target = int(x.rank > 1), cast(target, DType.int64)
    counted = target.ne(integer(ignore_index))
    classes = where(counted, target, 0)
    picked = b.reshape(b.lookup(x, *b.grid(b.unsqueeze(classes, axis), axis)), target.shape)
    if weight is None:
        return where(counted, -picked, 0), cast(b.count(counted), x.dtype), counted
    share = where(counted, b.lookup(weight, classes), 0)
    return where(counted, -picked * share, 0), b.fold(share, "sum"), counted


@define("nn.nll_loss_nd nn.nll_loss", widen=True)
def nll_loss(x: Value, target: Value, weight: Any = None, reduction: Any = MEAN, ignore_index: Any = -100) -> Value:
    losses, total, _ = _likelihood(x, target, weight, ignore_index)
    return _reduce(losses, reduction, total)


@define("nn.cross_entropy_loss", widen=True)
def cross_entropy(
    x: Value,
    target: Value,
    weight: Any = None,
    reduction: Any = MEAN,
    ignore_index: Any = -100,
    label_smoothing: Any = 0.0,
) -> Value:
    only(x.rank)
    if target.rank == x.rank and x.dtype.is_float and target.dtype.is_float:  # Probabilities are multiplied in.
        x, target, *weighed = promoted(x, target, *([] if weight is None else [weight]))
        weight = weighed[0] if weighed else None
    axis, smoothing, weights = int(x.rank > 1), real(label_smoothing), _class_weights(x, weight)
    require(smoothing <= 1, "label_smoothing must be between 0.0 and 1.0. Got: ", smoothing)
    logs, classes = ops.softmax(x, axis=axis, log=True), b.maximum(x.size(axis), 1)
    weighted = logs if weights is None else logs * weights
    if target.rank == x.rank:
        floats(x, target)
        if x.rank > 1:
            require(same(x.size(0), target.size(0)), _OTHER_BATCH, kind=ValueError)
        require(same_shape(x.shape, target.shape), "the target does not match the input")
        require(integer(ignore_index) < 0, "ignore_index is not supported for floating point target")
        smoothing = b.maximum(smoothing, 0.0)  # Eager ignores a negative one.
        return _reduce(-b.fold(weighted * (target * (1 - smoothing) + smoothing / classes), "sum", [axis]), reduction)
    losses, total, counted = _likelihood(logs, target, weight, ignore_index)

    def smoothed() -> Value:
        return losses * (1 - smoothing) - where(counted, b.fold(weighted, "sum", [axis]), 0) * (smoothing / classes)

    return _reduce(b.either(smoothing > 0, smoothed, lambda: losses), reduction, total)


@define("nn.binary_cross_entropy", widen=True)
def binary_cross_entropy(x: Value, target: Value, weight: Any = None, reduction: Any = MEAN) -> Value:
    floats(x, target)
    (weight,) = _as(x.dtype, weight)
    require_all((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), "all elements should be between 0 and 1")
    still = ops.detach(x)
    losses = (target - 1) * b.clip(ops.log1p(-still), -100) - target * b.clip(ops.log(still), -100)
    # Eager floors the logarithms in the value but a denominator in the gradient, so the two are given apart.
    spread = x * (1 - x)
    safe = spread >= 1e-12
    inside = where(safe, x, 0.5)
    exact = (target - 1) * ops.log1p(-inside) - target * ops.log(inside)
    slopes = x * ops.detach((x - target) / 1e-12) - target * (ops.log(still) - ops.log1p(-still))
    losses = where(safe, exact, ops.keep_history(losses, slopes))
    return _reduce(losses if weight is None else losses * weight, reduction)


@define("torch.binary_cross_entropy_with_logits", widen=True)
def binary_cross_entropy_with_logits(
    x: Value, target: Value, weight: Any = None, pos_weight: Any = None, reduction: Any = MEAN
) -> Value:
    only(target.dtype not in HALVES and (pos_weight is None or pos_weight.dtype is not DType.bool))
    if x.dtype.is_float and target.dtype.is_float:
        x, weight, pos_weight = _as(target.dtype, x, weight, pos_weight)
    floats(x, target)
    logs = log_sigmoid(x) if pos_weight is None else log_sigmoid(x) * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * x - logs
    return _reduce(losses if weight is None else losses * weight, reduction)


@define("torch.kl_div", widen=True)
def kl_div(x: Value, target: Value, reduction: Any = MEAN, *, log_target: bool = False) -> Value:
    only(x.dtype.is_float and target.dtype.is_float)
    x, target = _pair(x, target)
    return _reduce(ops.exp(target) * (target - x) if log_target else x_log_y(target, target) - target * x, reduction)


@define("torch.poisson_nll_loss", widen=True)
def poisson_nll_loss(x: Value, target: Value, log_input: bool, full: bool, eps: Any, reduction: Any) -> Value:
    x, target = _pair(x, target)
    losses = ops.exp(x) - target * x if log_input else x - target * ops.log(x + real(eps))
    if full:
        stirling = target * ops.log(target) - target + 0.5 * ops.log(2 * math.pi * target)
        losses = losses + where(target <= 1, 0, stirling)
    return _reduce(losses, reduction)


@define("nn.soft_margin_loss", widen=True)
def soft_margin_loss(x: Value, target: Value, reduction: Any = MEAN) -> Value:
    floats(x)
    return _reduce(ops.log1p(ops.exp(-x * b.expand(cast(target, x.dtype), x.shape))), reduction)


@define("torch.hinge_embedding_loss", widen=True)
def hinge_embedding_loss(x: Value, target: Value, margin: Any = 1.0, reduction: Any = MEAN) -> Value:
    floats(x)
    return _reduce(
        where(target.ne(1), b.hinge(real(margin) - x), 0) + where(cast(target, x.dtype).ne(-1), x, 0), reduction
    )


@define("torch.margin_ranking_loss", widen=True)
def margin_ranking_loss(input1: Value, input2: Value, target: Value, margin: Any = 0.0, reduction: Any = MEAN) -> Value:
    only(input1.rank == input2.rank == target.rank)
    first, second, sign = promoted(input1, input2, target)
    floats(first)
    return _reduce(b.hinge(-sign * (first - second) + real(margin)), reduction)


@define("torch.cosine_embedding_loss", widen=True)
def cosine_embedding_loss(
    input1: Value, input2: Value, target: Value, margin: Any = 0.0, reduction: Any = MEAN
) -> Value:
    only(target.rank < 2 and input1.rank == input2.rank == target.rank + 1)
    x, y = _pair(input1, input2)
    products = [b.fold(first * second, "sum", [target.rank]) for first, second in ((x, y), (x, x), (y, y))]
    cosine = products[0] / ops.sqrt((products[1] + 1e-12) * (products[2] + 1e-12))
    target = cast(target, x.dtype)
    return _reduce(where(target.eq(1), 1 - cosine, where(target.eq(-1), b.hinge(cosine - real(margin)), 0)), reduction)


@define("torch.triplet_margin_loss", widen=True)
def triplet_margin_loss(
    anchor: Value,
    positive: Value,
    negative: Value,
    margin: Any = 1.0,
    p: Any = 2.0,
    eps: Any = 1e-6,
    swap: bool = False,
    reduction: Any = MEAN,
) -> Value:
    only(anchor.rank == positive.rank == negative.rank)
    far = pairwise_distance(anchor, negative, p, eps)
    far = b.minimum(far, pairwise_distance(positive, negative, p, eps)) if swap else far
    return _reduce(b.hinge(real(margin) + pairwise_distance(anchor, positive, p, eps) - far), reduction)


def _excess(x: Value) -> Value:
    """Unlike `relu`, this gives 0 for NaN."""
    return where(x > 0, x, 0)


@define("nn.multi_margin_loss")
def multi_margin_loss(
    x: Value, target: Value, p: Any = 1, margin: Any = 1, weight: Any = None, reduction: Any = MEAN
) -> Value:
    only(x.rank <= 2 and target.rank <= 1 and target.dtype is DType.int64 and fixed(p) in (1, 2))
    scores, classes = b.with_rank(x, 2), b.unsqueeze(b.with_axis(target), 1)
    _class_weights(scores, weight)
    require((scores.size(1) > 0) & same(scores.size(0), classes.size(0)), "inconsistent target size")
    excess = _excess(real(margin) - b.gather(scores, 1, classes) + scores)
    excess = where(b.positions(scores, 1).eq(classes), 0, excess if fixed(p) == 1 else excess * excess)
    losses = b.average(excess if weight is None else excess * b.lookup(weight, classes), [1])
    return _reduce(b.reshape(losses, target.shape), reduction)


@define("nn.multilabel_margin_loss")
def multilabel_margin_loss(x: Value, target: Value, reduction: Any = MEAN) -> Value:
    floats(x)
    only(x.rank <= 2 and target.dtype is DType.int64)
    scores, labels = b.with_rank(x, 2), b.with_rank(target, 2)
    require(same_shape(scores.shape, labels.shape) & (scores.size(1) > 0), "inconsistent target size")
    require_all((labels >= -1) & (labels < scores.size(1)), "the target is out of range")
    listed = ops.scan(labels, fn="min", axis=1) >= 0  # A row of labels ends at its first -1.
    is_target = b.fold(b.unsqueeze(labels, 2).eq(b.positions(scores, 1)) & b.unsqueeze(listed, 2), "any", [1], True)
    excess = _excess(1 - b.unsqueeze(b.gather(scores, 1, b.maximum(labels, 0)), 2) + b.unsqueeze(scores, 1))
    losses = b.fold(where(b.unsqueeze(listed, 2) & ~is_target, excess, 0), "sum", [1, 2]) / scores.size(1)
    return _reduce(b.reshape(losses, x.shape[:-1]), reduction)
