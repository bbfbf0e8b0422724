"""Normalisation layers, and the running statistics that some of them update."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from anabranch.ir import DType, Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib import private, storage
from anabranch.torchlib.arguments import (
    axis_of,
    differ,
    fixed,
    floats,
    integer,
    integers,
    real,
    require,
    same,
    same_shape,
)
from anabranch.torchlib.context import only
from anabranch.torchlib.convert import to_torch_dtype
from anabranch.torchlib.families.reductions import p_norm, reduced_axes
from anabranch.torchlib.promotion import HALVES, cast, working_type
from anabranch.torchlib.registry import define


def _working(x: Value, *others: Any) -> list[Any]:
    """The operands in the dtype of the computation. Parameters in float32 may go with an input of half precision."""
    dtype = working_type(x.dtype)
    only(x.dtype.is_float)
    mixed = x.dtype in HALVES and all(each is None or each.dtype is dtype for each in others)
    floats(x, *(() if mixed else others))
    return [None if each is None else cast(each, dtype) for each in (x, *others)]


def _spread(centred: Value, axes: Sequence[int], momentum: Any, eps: Any, dtype: DType) -> list[Value]:
    """One over the deviation, and what a running variance gains, from squares that are summed in this dtype."""
    count, wide = ops.product(centred.size(axis) for axis in axes), cast(centred, dtype)
    variance = b.average(wide * wide, axes, True)
    gain = ops.detach(variance) * count / (count - 1) * momentum
    return [cast(each, centred.dtype) for each in (ops.rsqrt(variance + eps), gain)]


def _is_packed(x: Value) -> Any:
    """Unless it is, eager's batch norm sums the squares in float64, where they cannot overflow."""
    row_major = ops.has_order(x, order=tuple(range(x.rank)))
    return row_major | ops.has_order(x, order=(0, *range(2, x.rank), 1)) if x.rank in (4, 5) else row_major


def _affine(x: Value, weight: Any, bias: Any) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _per_channel(x: Value, *vectors: Any) -> list[Any]:
    for vector in vectors:
        if vector is not None:
            require(
                same(b.numel(vector), x.size(1)),
                "a parameter should have one element for each of ",
                x.size(1),
                " channels",
            )
    return [None if each is None else b.along(b.reshape(each, [x.size(1)]), 1, x.rank) for each in vectors]


def _trailing(x: Value, normalized_shape: Any, *parameters: Any) -> int:
    """How many axes are normalised."""
    shape = integers(normalized_shape)
    require(0 < len(shape) <= x.rank, "Expected normalized_shape to be at least 1-dimensional, and to fit the input")
    for found in (x.shape[-len(shape) :], *(each.shape for each in parameters if each is not None)):
        require(same_shape(found, shape), "the input, the weight or the bias does not match normalized_shape")
    return len(shape)


def _standardise_last(x: Value, affine: Sequence[Value], eps: Any) -> Value:
    eps = real(eps)
    return (ops.layer_norm.decomposition if isinstance(eps, Value) else ops.layer_norm)(x, *affine, eps=eps)  # type: ignore[misc]


@define("torch.layer_norm F.layer_norm")
def layer_norm(
    x: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, cudnn_enable: bool = True
) -> Value:
    count, dtype, shape = _trailing(x, normalized_shape, weight, bias), x.dtype, x.shape
    x, weight, bias = _working(x, weight, bias)
    affine = [] if weight is None else [b.flat(each) for each in (weight, bias) if each is not None]
    result = _standardise_last(b.reshape(x, [*shape[:-count], ops.product(shape[-count:])]), affine, eps)
    return cast(_affine(b.reshape(result, shape), None, None if affine else bias), dtype)


@define("torch.rms_norm F.rms_norm")
def rms_norm(x: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    only(x.rank >= len(integers(normalized_shape)))
    count, dtype = _trailing(x, normalized_shape, weight), x.dtype
    (x,) = _working(x)
    weight = None if weight is None else cast(weight, x.dtype)
    eps = torch.finfo(to_torch_dtype(x.dtype)).eps if eps is None else real(eps)
    return cast(
        _affine(x * ops.rsqrt(b.average(x * x, range(x.rank - count, x.rank), True) + eps), weight, None), dtype
    )


@define("torch.group_norm")
def group_norm(
    x: Value, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, cudnn_enabled: bool = True
) -> Value:
    only(x.rank >= 2)
    groups, dtype, shape = integer(num_groups), x.dtype, x.shape
    require(groups > 0, "Expected num groups to be greater than 0")
    require(same(shape[1] % groups, 0), "Expected number of channels in input to be divisible by num_groups")
    x, weight, bias = _working(x, weight, bias)
    result = _standardise_last(b.reshape(x, [shape[0], groups, shape[1] // groups * ops.product(shape[2:])]), [], eps)
    return cast(_affine(b.reshape(result, shape), *_per_channel(x, weight, bias)), dtype)


def _track(running: Value, gain: Value, momentum: Any, has_data: Any) -> None:
    old = cast(ops.detach(running), gain.dtype)
    new = b.reshape(gain, old.shape) + old * (1 - momentum)
    storage.write(running, cast(b.where(has_data, new, old), running.dtype), tracked=False)


def _normalise(
    x: Value, weight: Any, bias: Any, running: tuple[Any, Any], axes: Sequence[int] | None, momentum: Any, eps: Any
) -> Value:
    """By the statistics over `axes`, which are then tracked, or with no axes by the running ones."""
    only(x.rank >= 2)
    dtype = x.dtype
    x, *rest = _working(x, weight, bias, *running)
    weight, bias, mean, variance = _per_channel(x, *rest)
    require((weight is None and bias is None) or x.size(1) > 0, "there are no channels", kind=IndexError)
    if axes is None:
        require(
            mean is not None and variance is not None, "running_mean and running_var must be defined in evaluation mode"
        )
        mean, scale = ops.detach(mean), ops.rsqrt(ops.detach(variance) + real(eps))
    else:
        mean, momentum = b.exact_average(x, axes), 0.0 if all(each is None for each in running) else real(momentum)
        spread = functools.partial(_spread, x - mean, axes, momentum, real(eps))
        is_plain = 0 not in axes or dtype is not DType.float32 or x.device != "cpu" or _is_packed(x)
        scale, variance_gain = structure.branch(is_plain, lambda: spread(x.dtype), lambda: spread(DType.float64))
        for target, gain in zip(running, (ops.detach(mean) * momentum, variance_gain), strict=True):
            if target is not None:
                _track(target, b.average(gain, [] if 0 in axes else [0]), momentum, b.numel(x) > 0)
        affine = [] if weight is None else [each for each in (weight, bias) if each is not None]
        scale = b.where(b.numel(x) > 0, scale, 0)  # The gradient of the weight is then 0, and not NaN.
        result = ops.normalise(x, mean, scale, *affine, axes=tuple(axes))
        return cast(_affine(result, None, None if affine else bias), dtype)
    return cast(_affine((x - mean) * _affine(scale, weight, None), None, bias), dtype)


@define("torch.batch_norm")
def batch_norm(
    x: Value,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: Any,
    momentum: Any,
    eps: Any,
    cudnn_enabled: bool = True,
) -> Value:
    if x.rank == 1:  # Eager looks for no channels in a tensor without elements.
        require(same(x.size(0), 0), "Dimension out of range: batch_norm needs channels", kind=IndexError)
        only(weight is None and bias is None)
        return x
    axes = [0, *range(2, x.rank)] if training else None
    return _normalise(x, weight, bias, (running_mean, running_var), axes, momentum, eps)


@define("F.batch_norm")
def batch_norm_wrapper(
    x: Value,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Value:
    if training:
        count = ops.product([x.size(0), *x.shape[2:]])
        require(differ(count, 1), "Expected more than 1 value per channel when training", kind=ValueError)
    require(
        real(eps) > 0 if training else real(eps) >= 0, "batch_norm eps must be positive, but got ", eps, kind=ValueError
    )
    return batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)


@define("torch.instance_norm")
def instance_norm(
    x: Value,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    use_input_stats: Any,
    momentum: Any,
    eps: Any,
    cudnn_enabled: bool = True,
) -> Value:
    require((weight is None and bias is None) or x.size(0) > 0, "there are no instances", kind=IndexError)
    axes = range(2, x.rank) if use_input_stats else None
    return _normalise(x, weight, bias, (running_mean, running_var), axes, momentum, eps)


@define("F.normalize")
def normalize(x: Value, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12) -> Value:
    floats(x)
    norm = p_norm(cast(x, working_type(x.dtype)), p, reduced_axes(x, dim), True)
    return x / b.clip(cast(norm, x.dtype), real(eps))


@define("torch.norm_except_dim", widen=True)
def norm_except_dim(v: Value, pow: Any = 2, dim: Any = 0) -> Value:
    floats(v)
    if fixed(dim) == -1:
        return p_norm(v, pow, tuple(range(v.rank)))
    return p_norm(v, pow, tuple(axis for axis in range(v.rank) if axis != axis_of(dim, v.rank)), True)


define(f"torch.{private.WEIGHT_NORM}", widen=True)(lambda v, g, dim=0: v * (g / norm_except_dim(v, 2, dim)))
