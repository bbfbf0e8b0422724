"""Operations that a back end may take whole. Each decomposes into simpler ones, which define its meaning."""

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
from anabranch.ir.ops.movement import (
    concat,
    expand,
    index,
    permute,
    replaced,
    require_expands,
    reshape,
    slice_,
    unsqueeze,
    update,
)
from anabranch.ir.ops.reductions import arg_reduce, matmul, reduce
from anabranch.ir.ops.tensors import check_axes, full, iota, shape_from
from anabranch.ir.ops.transforms import detach
from anabranch.ir.types import FLOAT, TensorType, Type

Ints = tuple[int, ...]


def _floats(*tensors: TensorType) -> TensorType:
    expect(ew.alike(*tensors).dtype.is_float, "{} is not a float tensor", tensors[0])
    return tensors[0]


def _swap_last(x: Value) -> Value:
    return permute(x, dims=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _fold(x: Value, fn: str, axis: int) -> Value:
    return unsqueeze(reduce(x, fn=fn, axes=(axis,)), axis=axis)


def _peak(x: Value, axis: int) -> Value:
    """The largest element along an axis that may be empty, as a constant for gradients."""
    if not sizes.less(0, x.type.shape[axis]):
        shape = [1 if place == axis else size for place, size in enumerate(x.shape)]
        x = concat(x, full(-math.inf, *shape, dtype=x.dtype, device=x.device), axis=axis)
    return detach(_fold(x, "max", axis))


@primitive(elementwise=True)
def relu(c: Checks, x: TensorType) -> Type:
    return x


@relu.decomposes
def _relu(x: Value) -> Value:
    return apply("where", x <= 0, 0, x)


@primitive(elementwise=True)
def silu(c: Checks, x: TensorType) -> Type:
    return _floats(x)


@silu.decomposes
def _silu(x: Value) -> Value:
    return x * ew.sigmoid(x)


@primitive(elementwise=True)
def gelu(c: Checks, x: TensorType, *, approximate: bool) -> Type:
    return _floats(x)


@gelu.decomposes
def _gelu(x: Value, *, approximate: bool) -> Value:
    if approximate:
        return 0.5 * x * (1 + ew.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + ew.erf(x * math.sqrt(0.5)))


@primitive(elementwise=True)
def gelu_slope(c: Checks, x: TensorType) -> Type:
    """The derivative of the exact GELU."""
    return _floats(x)


@gelu_slope.decomposes
def _gelu_slope(x: Value) -> Value:
    return 0.5 * (1 + ew.erf(x * math.sqrt(0.5))) + x * ew.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


@primitive()
def softmax(c: Checks, x: TensorType, *, axis: int, log: bool) -> Type:
    check_axes(x, axis)
    return _floats(x)


@softmax.decomposes
def _softmax(x: Value, *, axis: int, log: bool) -> Value:
    shifted = x - _peak(x, axis)
    powers = ew.exp(shifted)
    total = _fold(powers, "sum", axis)
    return shifted - ew.log(total) if log else powers / total


@primitive()
def logsumexp(c: Checks, x: TensorType, *, axis: int) -> Type:
    """The axis stays, with size 1."""
    check_axes(x, axis)
    return _floats(x).with_shape(1 if place == axis else dim for place, dim in enumerate(x.shape))


@logsumexp.decomposes
def _logsumexp(x: Value, *, axis: int) -> Value:
    peak = _peak(x, axis)
    peak = apply("where", abs(peak).eq(math.inf), 0, peak)
    return ew.log(_fold(ew.exp(x - peak), "sum", axis)) + peak


@primitive()
def layer_norm(c: Checks, x: TensorType, *affine: TensorType, eps: float) -> Type:
    """Normalise the last axis. A weight, or a weight and a bias, of rank 1 may follow."""
    expect(x.rank and len(affine) <= 2 and all(other.rank == 1 for other in affine), "no layer norm of {}", x)
    for other in affine:
        c.require(sizes.equal(other.shape[0], x.shape[-1]), f"cannot normalise {x.shape} over {other.shape}")
    return _floats(x, *affine)


def mean_of_rows(x: Value) -> Value:
    """Over the last axis, which stays. It is summed from the first element, so that of equal elements is exact."""
    axis, count = x.rank - 1, x.size(-1)
    first = detach(_fold(slice_(x, 0, apply("minimum", count, 1), 1, axes=(axis,)), "sum", axis))
    return first + _fold(x - first, "sum", axis) / count


@layer_norm.decomposes
def _layer_norm(x: Value, *affine: Value, eps: float) -> Value:
    axis, count = x.rank - 1, x.size(-1)
    centred = x - mean_of_rows(x)
    result = centred * ew.rsqrt(_fold(centred * centred, "sum", axis) / count + eps)
    result = result * affine[0] if affine else result
    return result + affine[1] if len(affine) == 2 else result


@primitive()
def linear(c: Checks, x: TensorType, weight: TensorType, *bias: TensorType) -> Type:
    """`x @ weight.T + bias`, for `x` of rank 1 or more, `weight` of rank 2 and an optional bias of rank 1."""
    ew.alike(x, weight, *bias)
    expect(x.rank and weight.rank == 2 and [b.rank for b in bias] in ([], [1]), "no linear of {} and {}", x, weight)
    c.require(sizes.equal(x.shape[-1], weight.shape[1]), f"shapes {x.shape} and {weight.shape} cannot be multiplied")
    for other in bias:
        c.require(sizes.equal(other.shape[0], weight.shape[0]), "the bias does not match the weight")
    return x.with_shape((*x.shape[:-1], weight.shape[0]))


@linear.decomposes
def _linear(x: Value, weight: Value, *bias: Value) -> Value:
    *leading, width = x.shape
    result = matmul(x if x.rank == 2 else reshape(x, product(leading), width), _swap_last(weight))
    result = result + bias[0] if bias else result
    return result if x.rank == 2 else reshape(result, *leading, weight.size(0))


@primitive()
def narrow_matmul(c: Checks, a: TensorType, b: TensorType, *scale: TensorType, rounding: DType) -> Type:
    """`a @ (b * scale)` in float32, for a `b` of 8 or 16 bits. The right operand is first rounded to `rounding`.

    A scale goes with a `b` of rank 2. It has one element for each of some equal blocks of that.
    """
    expect(a.dtype is DType.float32 and b.dtype.itemsize <= 2 and len(scale) <= 1, "no product of {} and {}", a, b)
    for other in scale:
        pairs = zip(other.shape, b.shape, strict=True)
        fits = other.rank == b.rank == 2 and all(n in (1, size) or sizes.mod(size, n) == 0 for n, size in pairs)
        expect(fits, "{} does not scale {}", other, b)
    return matmul.rule(c, a, b.with_dtype(a.dtype))


@narrow_matmul.decomposes
def _narrow_matmul(a: Value, b: Value, *scale: Value, rounding: DType) -> Value:
    wide = ew.cast(b, dtype=a.dtype)
    for other in scale:
        (k, n), (down, across) = b.shape, other.shape
        blocks = reshape(wide, down, k // apply("maximum", down, 1), across, n // apply("maximum", across, 1))
        wide = reshape(blocks * reshape(ew.cast(other, dtype=a.dtype), down, 1, across, 1), k, n)
    return matmul(a, ew.cast(ew.cast(wide, dtype=rounding), dtype=a.dtype))


@primitive()
def attention(
    c: Checks, q: TensorType, k: TensorType, v: TensorType, scale: Type, *mask: TensorType, causal: bool
) -> Type:
    """`softmax(q @ k.T * scale + mask) @ v`. A bool mask keeps its true places; a row with none left gives zeros.

    With `causal`, query i sees the keys up to i. The operands have one rank, and the mask expands to the scores.
    """
    expect(_floats(q, k, v).rank == k.rank == v.rank and scale == FLOAT and len(mask) <= 1, "no attention on {}", q)
    scores = matmul.rule(c, q, k.with_shape((*k.shape[:-2], k.shape[-1], k.shape[-2])))
    for other in mask:
        expect(other.dtype in (DType.bool, q.dtype), "a mask is bool or has the dtype of the scores")
        require_expands(c, other.shape, scores.shape)
    return matmul.rule(c, scores, v)


def _weights(q: Value, k: Value, scale: Value, *mask: Value, causal: bool) -> Value:
    scores = matmul(q, _swap_last(k)) * scale
    for other in mask:  # Eager adds either kind, so a NaN that is masked stays one.
        scores = apply("where", other, scores, scores - math.inf) if other.dtype is DType.bool else scores + other
    if causal:
        seen = iota(k.size(-2), device=q.device) <= unsqueeze(iota(q.size(-2), device=q.device), axis=1)
        scores = apply("where", seen, scores, -math.inf)
    axis = scores.rank - 1
    if not mask:
        return softmax(scores, axis=axis, log=False)
    blind = _fold(scores.eq(-math.inf), "all", axis)
    return apply("where", blind, 0, softmax(apply("where", blind, 0, scores), axis=axis, log=False))


@attention.decomposes
def _attention(q: Value, k: Value, v: Value, scale: Value, *mask: Value, causal: bool) -> Value:
    return matmul(_weights(q, k, scale, *mask, causal=causal), v)


@primitive()
def attention_gradient(
    c: Checks, g: TensorType, q: TensorType, k: TensorType, v: TensorType, *rest: Any, causal: bool
) -> Type:
    """The gradients of an `attention` that has run, given that of its result: the rows for `q`, for `k` and for `v`.

    The four tensors differ only in their numbers of rows.
    """
    attention.rule(Checks(), q, k, v, *rest, causal=causal)
    expect(_floats(g, q).rank == q.rank, "{} is no gradient of attention on {}", g, q)
    return q.with_shape(replaced(q.shape, q.rank - 2, q.shape[-2] + 2 * k.shape[-2]))


@attention_gradient.decomposes
def _attention_gradient(g: Value, q: Value, k: Value, v: Value, scale: Value, *mask: Value, causal: bool) -> Value:
    weights, pulled = _weights(q, k, scale, *mask, causal=causal), matmul(g, _swap_last(v))
    scores = weights * (pulled - _fold(weights * pulled, "sum", q.rank - 1)) * scale
    return concat(matmul(scores, k), matmul(_swap_last(scores), q), matmul(_swap_last(weights), g), axis=q.rank - 2)


@primitive()
def grouped_attention(c: Checks, q: TensorType, k: TensorType, v: TensorType, *rest: Any, causal: bool) -> Type:
    """`attention` of rank 4 in float32, whose keys and values may be of half precision and have fewer heads.

    Two ints come before the scale: how many heads the keys, and the values, have once each is repeated equally often.
    """
    expect(q.dtype is DType.float32 and q.rank == 4 and _floats(k, v).dtype.itemsize <= 4, "no attention on {}", k)
    pairs = zip((k, v), shape_from(c, rest[:2]), strict=True)
    wide = (q.with_shape(replaced(x.shape, 1, heads)) for x, heads in pairs)
    return attention.rule(c, q, *wide, *rest[2:], causal=causal)


@grouped_attention.decomposes
def _grouped_attention(q: Value, k: Value, v: Value, *rest: Value, causal: bool) -> Value:
    def repeated(x: Value, heads: Value) -> Value:
        batch, groups, *inner = x.shape
        wide = expand(unsqueeze(x, axis=2), batch, groups, heads // apply("maximum", groups, 1), *inner)
        return reshape(ew.cast(wide, dtype=q.dtype), batch, heads, *inner)

    return attention(q, repeated(k, rest[0]), repeated(v, rest[1]), *rest[2:], causal=causal)


def _window_counts(c: Checks, shape: Sequence[Any], *geometry: Sequence[Any]) -> list[Any]:
    counts = []
    for length, kernel, stride, padding, dilation in zip(shape, *geometry, strict=True):
        expect(stride > 0 and dilation > 0 and padding >= 0, "strides and dilations are positive")
        room = length + 2 * padding - dilation * (kernel - 1) - 1
        c.require(sizes.at_most(0, room), "the kernel is larger than the padded input")
        counts.append(sizes.floordiv(room, stride) + 1)
    return counts


def windows(x: Value, fill: Any, kernel: Sequence[Any], stride: Ints, padding: Ints, dilation: Ints) -> Value:
    """The sliding windows of [batch, channels, *space, *rest], as [*places, *kernel, batch, channels, *rest]."""
    space = len(kernel)
    axes = tuple(range(2, 2 + space))
    if any(padding):
        padded = [x.size(axis) + 2 * pad for axis, pad in zip(axes, padding, strict=True)]
        bounds = [bound for axis, pad in zip(axes, padding, strict=True) for bound in (pad, x.size(axis), 1)]
        base = full(fill, *x.shape[:2], *padded, *x.shape[2 + space :], dtype=x.dtype, device=x.device)
        x = update(base, x, *bounds, axes=axes, combine="set")

    def steps(count: Any, step: int, axis: int) -> Value:
        return reshape(iota(count, device=x.device) * step, *(count if at == axis else 1 for at in range(2 * space)))

    indices = []
    for axis, size in enumerate(x.shape[2 : 2 + space]):
        count = (size - dilation[axis] * (kernel[axis] - 1) - 1) // stride[axis] + 1
        indices.append(steps(count, stride[axis], axis) + steps(kernel[axis], dilation[axis], space + axis))
    return index(permute(x, dims=(*axes, 0, 1, *range(2 + space, x.rank))), *indices, wrap=False, error="RuntimeError")


def as_planes(x: Value, taps: Any, stride: int, padding: int, dilation: int) -> Value:
    """[batch, channels, depth, *rest] as [batch, places, channels * taps, *rest], for a convolution over the rest."""
    found = windows(x, 0, [taps], (stride,), (padding,), (dilation,))
    found = permute(found, dims=(2, 0, 3, 1, *range(4, found.rank)))
    return reshape(found, *found.shape[:2], x.size(1) * taps, *x.shape[3:])


def within_planes(stride: Ints, padding: Ints, dilation: Ints) -> dict[str, Ints]:
    return {"stride": stride[1:], "padding": padding[1:], "dilation": dilation[1:]}


def merge_batch(x: Value) -> Value:
    return reshape(x, x.size(0) * x.size(1), *x.shape[2:])


def swap_depth(x: Value) -> Value:
    return permute(x, dims=(0, 2, 1, *range(3, x.rank)))


@primitive()
def conv(
    c: Checks,
    x: TensorType,
    weight: TensorType,
    *bias: TensorType,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Type:
    """PyTorch's convolution of [batch, channels, *space], with zeros as padding on both sides."""
    expect(_floats(x, weight, *bias).rank == weight.rank > 2 and groups > 0, "no convolution of {} by {}", x, weight)
    c.require(sizes.equal(x.shape[1], weight.shape[1] * groups), f"{x.shape} has wrong channels for {weight.shape}")
    c.require(sizes.equal(sizes.mod(weight.shape[0], groups), 0), "the groups do not divide the output channels")
    for other in bias:
        expect(other.rank == len(bias) == 1, "a bias has rank 1")
        c.require(sizes.equal(other.shape[0], weight.shape[0]), "the bias does not match the weight")
    counts = _window_counts(c, x.shape[2:], weight.shape[2:], stride, padding, dilation)
    return x.with_shape((x.shape[0], weight.shape[0], *counts))


@conv.decomposes
def _conv(x: Value, weight: Value, *bias: Value, stride: Ints, padding: Ints, dilation: Ints, groups: int) -> Value:
    (outputs, inputs, *kernel), space = weight.shape, x.rank - 2
    if space > 2:
        planes = as_planes(x, kernel[0], stride[0], padding[0], dilation[0])
        flat = reshape(weight, outputs, inputs * kernel[0], *kernel[1:])
        found = conv(merge_batch(planes), flat, *bias, **within_planes(stride, padding, dilation), groups=groups)
        return swap_depth(reshape(found, *planes.shape[:2], *found.shape[1:]))
    patches = windows(x, 0, kernel, stride, padding, dilation)
    places, depth = patches.shape[:space], inputs * product(kernel)
    patches = permute(patches, dims=(2 * space, 2 * space + 1, *range(space, 2 * space), *range(space)))
    patches = reshape(patches, x.size(0), groups, depth, product(places))
    result = reshape(matmul(reshape(weight, groups, outputs // groups, depth), patches), x.size(0), outputs, *places)
    return result + reshape(bias[0], outputs, *[1] * space) if bias else result


@primitive()
def max_pool(c: Checks, x: TensorType, *, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Type:
    """The largest element of each window of [batch, channels, *space]."""
    return _floats(x).with_shape((*x.shape[:2], *_window_counts(c, x.shape[2:], kernel, stride, padding, dilation)))


def pool_in_two_steps(**geometry: Ints) -> tuple[dict[str, Ints], dict[str, Ints]]:
    """The windows within each plane of a volume, and then those across its flattened planes."""
    across: dict[str, Ints] = {name: (each[0], int(name != "padding")) for name, each in geometry.items()}
    return {name: each[1:] for name, each in geometry.items()}, across


@max_pool.decomposes
def _max_pool(x: Value, *, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Value:
    space = len(kernel)
    if space > 2:
        within, across = pool_in_two_steps(kernel=kernel, stride=stride, padding=padding, dilation=dilation)
        planes = max_pool(merge_batch(x), **within)
        found = max_pool(reshape(planes, *x.shape[:3], product(planes.shape[2:])), **across)
        return reshape(found, *found.shape[:3], *planes.shape[2:])
    patches = windows(x, -math.inf, kernel, stride, padding, dilation)
    patches = reshape(patches, *patches.shape[:space], math.prod(kernel), *x.shape[:2])
    return permute(arg_reduce(patches, fn="max", axis=space)[0], dims=(space, space + 1, *range(space)))
