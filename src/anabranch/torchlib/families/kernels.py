"""Kernels that PyTorch's layers call, and that programs and decompositions sometimes call by name."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anabranch.ir import DType, Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib import private
from anabranch.torchlib.arguments import alike, axes_of, fixed, integer, integers, real, require, same_shape
from anabranch.torchlib.context import only
from anabranch.torchlib.families import activations, normalisation, resampling
from anabranch.torchlib.promotion import cast
from anabranch.torchlib.registry import define


def _moments(x: Value, axes: Sequence[int], eps: Any) -> list[Value]:
    """The mean and the reciprocal deviation that a normalisation keeps for its backward pass."""
    only(x.dtype in (DType.float32, DType.float64))
    centred = x - (mean := b.exact_average(x, axes))
    return [mean, ops.rsqrt(b.average(centred * centred, axes, True) + real(eps))]


@define("torch.native_layer_norm")
def native_layer_norm(x: Value, normalized_shape: Any, weight: Any, bias: Any, eps: Any) -> tuple[Value, ...]:
    result = normalisation.layer_norm(x, normalized_shape, weight, bias, eps)
    mean, scale = _moments(ops.detach(x), axes := range(x.rank - len(integers(normalized_shape)), x.rank), eps)
    return result, b.where(ops.product(x.size(axis) for axis in axes) > 0, mean, 0), scale


@define("torch.native_group_norm")
def native_group_norm(x: Value, weight: Any, bias: Any, N: Any, C: Any, HxW: Any, group: Any, eps: Any) -> Any:
    batch, channels, area, groups = integers([N, C, HxW, group])
    result = normalisation.group_norm(b.reshape(x, [batch, channels, area]), groups, weight, bias, eps)
    moments = _moments(b.reshape(x, [batch, groups, channels // groups * area]), [2], eps)
    return b.reshape(result, x.shape), *(b.reshape(each, [batch, groups]) for each in moments)


@define("torch.native_batch_norm")
def native_batch_norm(
    x: Value, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: Any, momentum: Any, eps: Any
) -> tuple[Value, ...]:
    only(x.device == "cpu" and x.rank >= 2 and (running_mean is None or running_mean.dtype is x.dtype))
    require(not training or b.numel(x) > 0, "input tensor must have at least one element")
    axes = [0, *range(2, x.rank)]
    moments = _moments(ops.detach(x), axes, eps) if training else [b.filled(x, 0, [0]) for _ in range(2)]
    result = normalisation.batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)
    return result, *map(b.flat, moments)


@define(f"torch.{private.FUNCTIONAL_BATCH_NORM}")
def functional_batch_norm(x: Value, weight: Any, bias: Any, *rest: Any) -> tuple[Value, ...]:
    only(len(rest) in (3, 5))
    return native_batch_norm(x, weight, bias, *[None] * (5 - len(rest)), *rest)


@define("torch.grid_sampler torch.grid_sampler_2d torch.grid_sampler_3d")
def grid_sampler(x: Value, grid: Value, interpolation_mode: Any, padding_mode: Any, align_corners: Any) -> Value:
    mode, padding = fixed(interpolation_mode), fixed(padding_mode)
    only(0 <= mode < 3 and 0 <= padding < 3)
    names = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
    return resampling.grid_sample(x, grid, *names, align_corners)


@define(f"torch.{private.SAFE_SOFTMAX}")
def safe_softmax(x: Value, dim: Any, dtype: Any = None) -> Value:
    is_masked = b.fold(x.eq(-math.inf), "all", axes_of(dim, x.rank), True) if x.dtype.is_float else False
    return b.where(is_masked, 0, activations.softmax(b.where(is_masked, 0, x), dim, dtype))


@define(f"torch.{private.SOFTMAX_BACKWARD}", widen=True)
def softmax_backward(grad_output: Value, output: Value, dim: Any, input_dtype: Any) -> Value:
    only(alike(grad_output, output).is_float and output.device == "cpu")
    require(same_shape(grad_output.shape, output.shape), "the gradient does not match the output of the softmax")
    return output * (grad_output - b.fold(grad_output * output, "sum", axes_of(integer(dim), output.rank), True))


@define("aten.native_dropout_backward", widen=True)
def dropout_backward(grad_output: Value, mask: Value, scale: Any) -> Value:
    only(grad_output.dtype.is_float and mask.dtype in (DType.bool, grad_output.dtype))
    return grad_output * cast(mask, grad_output.dtype) * real(scale)
