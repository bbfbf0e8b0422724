"""Composites that train image models: the transposes of convolution and pooling, and normalisation by a batch.

The sliding windows are always described as those of the forward operation.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anabranch.ir import sizes
from anabranch.ir.dtypes import DType
from anabranch.ir.graph import Value
from anabranch.ir.op import Checks, expect, primitive
from anabranch.ir.ops import elementwise as ew
from anabranch.ir.ops.arithmetic import apply, product
from anabranch.ir.ops.composites import (
    Ints,
    as_planes,
    conv,
    max_pool,
    merge_batch,
    pool_in_two_steps,
    swap_depth,
    windows,
    within_planes,
)
from anabranch.ir.ops.movement import index_put, permute, reshape, slice_, unsqueeze
from anabranch.ir.ops.reductions import arg_reduce, matmul
from anabranch.ir.ops.tensors import full, iota
from anabranch.ir.types import ScalarType, TensorType, Type


def overlap_add(patches: Value, shape: Sequence[Any], stride: Ints, padding: Ints, dilation: Ints) -> Value:
    """Sum [batch, channels, *kernel, *places, *rest] into [batch, channels, *shape, *rest]: `windows` transposed."""
    space = len(shape)
    patches = permute(patches, dims=(*range(2, 2 + 2 * space), 0, 1, *range(2 + 2 * space, patches.rank)))

    def steps(axis: int, step: int) -> Value:
        count = patches.size(axis)
        return reshape(
            iota(count, device=patches.device) * step, *(count if at == axis else 1 for at in range(2 * space))
        )

    places = [steps(axis, dilation[axis]) + steps(space + axis, stride[axis]) for axis in range(space)]
    padded = [size + 2 * margin for size, margin in zip(shape, padding, strict=True)]
    result = full(0, *padded, *patches.shape[2 * space :], dtype=patches.dtype, device=patches.device)
    result = index_put(result, patches, *places, combine="add", wrap=False, error="RuntimeError")
    if any(padding):
        bounds = [bound for margin, size in zip(padding, shape, strict=True) for bound in (margin, size, 1)]
        result = slice_(result, *bounds, axes=tuple(range(space)))
    return permute(result, dims=(space, space + 1, *range(space), *range(space + 2, result.rank)))


def _lengths(c: Checks, given: Sequence[Any]) -> list[Any]:
    expect(all(isinstance(each, ScalarType) and each.kind is int for each in given), "sizes are ints")
    for each in given:
        c.require(sizes.at_most(0, each.value), "a size is negative")
    return [each.value for each in given]


def require_outputs(c: Checks, g: TensorType, outputs: TensorType) -> None:
    expect(ew.alike(g, outputs).rank == outputs.rank, "{} cannot be the outputs {}", g, outputs)
    for have, want in zip(g.shape, outputs.shape, strict=True):
        c.require(sizes.equal(have, want), f"{g.shape} is not the shape of the outputs")


@primitive()
def conv_transpose(
    c: Checks,
    g: TensorType,
    weight: TensorType,
    *space: ScalarType,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Type:
    """The gradient of `conv` for an input of these sizes in space, given that of its result."""
    expect(g.rank == weight.rank == len(space) + 2, "no transposed convolution of {} by {}", g, weight)
    x = g.with_shape((g.shape[0], weight.shape[1] * groups, *_lengths(c, space)))
    require_outputs(c, g, conv.rule(c, x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups))
    return x


@conv_transpose.decomposes
def _conv_transpose(g: Value, weight: Value, *space: Value, groups: int, **geometry: Ints) -> Value:
    (batch, _, *places), (outputs, inputs, *kernel) = g.shape, weight.shape
    if len(space) > 2:
        flat = reshape(weight, outputs, inputs * kernel[0], *kernel[1:])
        found = conv_transpose(merge_batch(swap_depth(g)), flat, *space[1:], **within_planes(**geometry), groups=groups)
        patches = reshape(found, batch, places[0], groups * inputs, kernel[0], *space[1:])
        patches = permute(patches, dims=(0, 2, 3, 1, *range(4, patches.rank)))
        return overlap_add(patches, space[:1], **{name: each[:1] for name, each in geometry.items()})
    filters = permute(reshape(weight, groups, outputs // groups, inputs * product(kernel)), dims=(0, 2, 1))
    patches = matmul(filters, reshape(g, batch, groups, outputs // groups, product(places)))
    return overlap_add(reshape(patches, batch, groups * inputs, *kernel, *places), space, **geometry)


@primitive()
def conv_weight_gradient(
    c: Checks,
    x: TensorType,
    g: TensorType,
    *kernel: ScalarType,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Type:
    """The gradient of `conv` for a weight with a kernel of these sizes, given its input and that of its result."""
    expect(x.rank == g.rank == len(kernel) + 2 and groups > 0, "no convolution of {} gives {}", x, g)
    weight = x.with_shape((g.shape[1], sizes.floordiv(x.shape[1], groups), *_lengths(c, kernel)))
    require_outputs(c, g, conv.rule(c, x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups))
    return weight


@conv_weight_gradient.decomposes
def _conv_weight_gradient(
    x: Value, g: Value, *kernel: Value, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Value:
    """A convolution of `x` by `g` in which the batch takes the place of the channels."""
    (batch, channels, *shape), space = x.shape, tuple(range(2, x.rank))
    if len(space) > 2:
        planes = merge_batch(as_planes(x, kernel[0], stride[0], padding[0], dilation[0]))
        geometry = within_planes(stride, padding, dilation)
        found = conv_weight_gradient(planes, merge_batch(swap_depth(g)), *kernel[1:], **geometry, groups=groups)
        return reshape(found, g.size(1), channels // groups, *kernel)
    images = permute(reshape(x, batch, groups, channels // groups, *shape), dims=(2, 1, 0, *range(3, x.rank + 1)))
    images = reshape(images, channels // groups, groups * batch, *shape)
    found = conv(
        images, permute(g, dims=(1, 0, *space)), stride=dilation, padding=padding, dilation=stride, groups=groups
    )
    return permute(
        slice_(found, *(bound for size in kernel for bound in (0, size, 1)), axes=space), dims=(1, 0, *space)
    )


@primitive()
def max_pool_gradient(
    c: Checks, g: TensorType, x: TensorType, *, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> Type:
    """The gradient of `max_pool` for `x`, given that of its result.

    It goes to a window's last NaN, or else to its first largest element that is no padding.
    """
    require_outputs(c, g, max_pool.rule(c, x, kernel=kernel, stride=stride, padding=padding, dilation=dilation))
    return x


@max_pool_gradient.decomposes
def _max_pool_gradient(g: Value, x: Value, *, kernel: Ints, **geometry: Ints) -> Value:
    space, taps = len(kernel), math.prod(kernel)
    if space > 2:
        within, across = pool_in_two_steps(kernel=kernel, **geometry)
        planes = max_pool(merge_batch(x), **within)
        area = product(planes.shape[2:])
        spread = max_pool_gradient(reshape(g, *g.shape[:3], area), reshape(planes, *x.shape[:3], area), **across)
        return reshape(max_pool_gradient(reshape(spread, *planes.shape), merge_batch(x), **within), *x.shape)
    patches = windows(x, -math.inf, kernel, **geometry)
    places = patches.shape[:space]
    patches = reshape(patches, *places, taps, *x.shape[:2])
    inside = windows(full(True, 1, 1, *x.shape[2:], dtype=DType.bool, device=x.device), False, kernel, **geometry)
    peaks = unsqueeze(arg_reduce(patches, fn="max", axis=space)[0], axis=space)
    is_peak = ew.and_(patches.eq(peaks), reshape(inside, *places, taps, 1, 1))
    lateness = reshape(iota(taps, device=x.device), taps, 1, 1)
    claims = apply("where", patches.eq(patches), apply("where", is_peak, taps - lateness, 0), taps + 1 + lateness)
    best = arg_reduce(claims, fn="max", axis=space)[1]
    best = unsqueeze(permute(best, dims=(space, space + 1, *range(space))), axis=2)
    chosen = best.eq(reshape(iota(taps, device=x.device), taps, *[1] * space))
    shares = reshape(apply("where", chosen, unsqueeze(g, axis=2), 0), *x.shape[:2], *kernel, *places)
    return overlap_add(shares, x.shape[2:], **geometry)


@primitive()
def normalise(c: Checks, x: TensorType, mean: TensorType, scale: TensorType, *affine: TensorType, axes: Ints) -> Type:
    """`(x - mean) * scale * weight + bias`, where `mean` and `scale` are `x`'s own mean and `rsqrt(variance + eps)`.

    Those are taken over `axes`. Knowing that gives `x` its whole gradient in two passes. The other operands broadcast
    to `x`, and have size 1 along `axes`. The bias, or the weight and the bias, may be left out.
    """
    expect(ew.alike(x, mean, scale, *affine).dtype.is_float and len(affine) <= 2, "cannot normalise {}", x)
    for other in (mean, scale, *affine):
        expect(other.rank <= x.rank, "{} does not broadcast to {}", other, x)
        for axis, size in enumerate(other.shape, x.rank - other.rank):
            fits = size == 1 or sizes.equal(size, 1 if axis in axes else x.shape[axis])
            c.require(fits, f"{other.shape} does not fit {x.shape}")
    return x


@normalise.decomposes
def _normalise(x: Value, mean: Value, scale: Value, *affine: Value, axes: Ints) -> Value:
    result = (x - mean) * (scale * affine[0] if affine else scale)
    return result + affine[1] if len(affine) == 2 else result
