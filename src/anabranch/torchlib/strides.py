"""The order of strides that eager gives an operator's result, where that of its definition would be another.

`tests/torchlib/strides.py` compares these rules with PyTorch's kernels.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch

from anabranch.ir import Node, Value, ops
from anabranch.torchlib import blocks as b

_ROW_MAJOR = re.compile(
    r"masked_fill|mvlgamma|bernoulli|bucketize|searchsorted|renorm|tri[lu]|instance_norm|max_pool1d"
    r"|(adaptive_)?avg_pool3d|adaptive_max_pool3d|fractional_max_pool\w+|max_unpool3d|cross_entropy_loss"
    r"|scatter(_add|_reduce)?|index_(add|reduce)|[a-z]\w*_copy|one_hot|log_?sigmoid|diag_embed|rrelu"
)
_LIKE_THE_FIRST = re.compile(r"(arg|m)?sort|addr|(diagonal|select|slice)_scatter|index_(put|fill)")
_KEEPS_CHANNELS_LAST = re.compile(
    r"\w*pool(?P<pooled>[123])d\w*|conv_transpose(?P<transposed>[123])d|\w*(batch|group|rms)_norm\w*|\w+pad[23]d"
    r"|interpolate|_?upsample\w*|pixel_(un)?shuffle|channel_shuffle"
)
# Eager permutes these last, as the definitions do.
_ENDS_IN_A_VIEW = re.compile(r"lstm|gru|rnn_\w+|unique\w*|stft")
_ALSO_POINTWISE = ("complex", "polar", "cfloat", "cdouble", "native_dropout_backward")
# The meta kernels of these do not tell the strides of the CPU's, whose matrices lie by columns. `svd` transposes one.
_MATRICES_BY_COLUMNS = {"linalg_svd": (0, 2), "linalg_eig": (1,), "svd": (0,)}
_BY_COLUMNS = ("nonzero", "argwhere")


@functools.cache
def is_pointwise(name: str) -> bool:
    """Whether PyTorch runs the operator through its iterator over elements."""
    packet: Any = getattr(torch.ops.aten, name, None) or getattr(torch.ops.aten, f"special_{name}", None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []
    return name in _ALSO_POINTWISE or any(torch.Tag.pointwise in overload.tags for overload in overloads)


def in_order(x: Value, order: Sequence[int]) -> Value:
    """A copy whose axes lie in memory in this order, from the outermost."""
    return b.permute(ops.arranged(b.permute(x, order), rule="like"), [order.index(axis) for axis in range(x.rank)])


def settled(x: Value) -> Value:
    """A copy with the order of `x`, for a definition that has given its result eager's strides itself."""
    return ops.arranged(x, x, rule="like")


def order_of_opaque(name: str, place: int, trial: Any, device: str) -> list[int]:
    """The axes of an opaque call's result from the largest stride, given that of a trial run. Empty if row-major."""
    if not isinstance(trial, torch.Tensor) or trial.dim() < 2:
        return []
    if device == "cpu" and name in _MATRICES_BY_COLUMNS:
        last = trial.dim() - 1
        return [*range(last - 1), last, last - 1] if place in _MATRICES_BY_COLUMNS[name] else []
    return [] if trial.is_contiguous() else sorted(range(trial.dim()), key=lambda axis: -trial.stride()[axis])


def as_eager(name: str, x: Value, operands: Sequence[Value], made: Collection[Node]) -> Value | None:
    """A copy of the result `x` with eager's strides, or None if those follow from the nodes that were `made` for it."""
    if not x.is_tensor or x.rank < 2:
        return None
    models = [each for each in operands if each.is_tensor and each.rank > 1]
    if (own := x.made_by(ops.arranged)) in made and own.attrs["rule"] == "like":  # As `settled` makes it.
        return x
    if (last := x.made_by(ops.permute)) in made and last.operands[0].made_by(ops.arranged) in made:
        return x  # The definition has put it in order.
    if name in _BY_COLUMNS:
        return in_order(x, (1, 0))
    if name in ("quantile", "nanquantile") and len(operands) > 1 and operands[1].is_tensor and operands[1].rank:
        return in_order(x, (*range(1, x.rank), 0))
    if name in ("max", "min") and sum(each.is_tensor for each in operands) == 1:
        return ops.arranged(x, rule="like")
    models = models[::-1] if name == "rsub" else models
    if _ENDS_IN_A_VIEW.fullmatch(name) and (last := x.made_by(ops.permute)) in made:
        return in_order(x, [last.attrs["dims"].index(axis) for axis in range(x.rank)])
    if name in ("cat", "concat", "concatenate") and len(models) == 1:
        return ops.arranged(x, *models[: x.rank in (4, 5)], rule="channels")
    if name == "stack" and x.made_by(ops.view) in made:
        return x
    if name == "stack" and x.made_by(ops.unsqueeze) in made:  # Of one tensor, along a last axis.
        return ops.arranged(x, *[x] * (x.rank in (4, 5)), rule="channels")
    if _ROW_MAJOR.fullmatch(name) or (name == "angle" and operands[0].dtype.is_complex):
        return ops.arranged(x, rule="like")
    if _LIKE_THE_FIRST.fullmatch(name):
        return ops.arranged(x, *(model for model in models[:1] if model is operands[0]), rule="like")
    if name in ("conv3d", "conv_transpose3d") and x.device == "cpu":
        return settled(x)  # The definition follows eager's choice of a kernel.
    if found := _KEEPS_CHANNELS_LAST.fullmatch(name):
        spatial = found["pooled"] or found["transposed"]
        is_batch = x.rank == int(spatial) + 2 if spatial else x.rank in (4, 5)
        # The input of a 1-d convolution is made row-major first.
        first, end = {None: (0, 1), "1": (1, 2)}.get(found["transposed"], (0, 2))
        rule = "clear channels" if "batch_norm" in name else "channels"
        if found["transposed"] and not is_batch:
            return b.select(ops.arranged(b.unsqueeze(x, 0), *models[1:2], rule="channels"), 0, 0)
        return ops.arranged(x, *(models[first:end] if is_batch else ()), rule=rule)
    computing = [node for node in made if any(result.is_tensor and result.rank > 1 for result in node.results)]
    if all(node.op.elementwise for node in computing) and len(models) < 2:
        return None
    is_direct = len(computing) == 1 and computing[0].op.elementwise
    if is_direct and [each for each in computing[0].operands if each.rank > 1] == models:
        return None
    is_broadcast = any(each.is_tensor and each.rank != x.rank for each in operands)
    return ops.arranged(x, *models, rule="like" if is_broadcast else "alike") if is_pointwise(name) else None
