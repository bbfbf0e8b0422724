"""Finds the weights that are stored in 8 or 16 bits, and only converted and scaled on their way into a product.

    linear(x, cast(q, float32) * scale)    ->    narrow_matmul(x, q.T, scale.T)

The search goes back through any views, and out of the loops that the conversion was hoisted from.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from anabranch.ir import DType, Node, Value, ops, sizes
from anabranch.ir.ops.movement import replaced

_NARROW = (DType.int8, DType.uint8, DType.float16, DType.bfloat16)
_MOST_STEPS = 12
_TINY = 256  # So few elements are sooner widened than handed to a kernel.


@dataclass(frozen=True)
class _Weight:
    """Its value is `stored * scale`, rounded to `rounding`. The scale has its rank, and one element for each block."""

    stored: Value
    scale: Value | None = None
    rounding: DType = DType.float32
    is_exact: bool = True  # Else the scale combines several steps, so that the last bit of float32 may differ.

    def permuted(self, dims: tuple[int, ...]) -> _Weight:
        scale = None if self.scale is None else ops.permute(self.scale, dims=dims)
        return replace(self, stored=ops.permute(self.stored, dims=dims), scale=scale)


def as_float32(x: Value) -> Value:
    return x if x.dtype is DType.float32 else ops.cast(x, dtype=DType.float32)


def _trace(x: Value, steps: int = _MOST_STEPS) -> _Weight | None:
    """It may emit nodes that nothing will read."""
    node, found = x.node if steps else None, None
    if node and node.op is ops.cast and (x.dtype is DType.float32 or x.dtype.is_half):
        found = _converted(_trace(node.operands[0], steps - 1), x.dtype)
    elif node and node.op in (ops.mul, ops.div) and x.dtype.is_float:
        found = _scaled(node, steps - 1)
    elif node and node.op in (ops.permute, ops.reshape, ops.unsqueeze, ops.select, ops.slice_, ops.expand):
        inner = _trace(node.operands[0], steps - 1)
        found = _viewed(inner, node) if inner and inner.stored is not node.operands[0] else None
    return found or (_Weight(x) if x.dtype in _NARROW else None)


def _converted(weight: _Weight | None, dtype: DType) -> _Weight | None:
    if weight is None or dtype in (DType.float32, weight.rounding):
        return weight
    if weight.rounding is not DType.float32 or not weight.is_exact:
        return None
    fits = weight.scale is None and (weight.stored.dtype.is_integer or weight.stored.dtype is dtype)
    return weight if fits else replace(weight, rounding=dtype)


def _scaled(node: Node, steps: int) -> _Weight | None:
    result, divides = node.result, node.op is ops.div
    for x, factor in [node.operands] if divides else [node.operands, node.operands[::-1]]:
        if x.type.shape != result.type.shape or (scale := _in_blocks(factor, result)) is None:
            continue
        weight = _trace(x, steps)
        if weight is None or weight.rounding is not DType.float32:
            continue
        if result.dtype.is_half and weight.stored.dtype.is_half:  # This is arithmetic on activations.
            continue
        if weight.scale is None and not divides:
            return replace(weight, scale=scale, rounding=result.dtype)
        earlier = as_float32(weight.scale) if weight.scale is not None else 1.0
        agrees = weight.scale is None or scale.type.shape in (weight.scale.type.shape, (1,) * scale.rank)
        if result.dtype is DType.float32 and agrees:
            return _Weight(weight.stored, earlier / scale if divides else earlier * scale, is_exact=False)
    return None


def _in_blocks(factor: Value, result: Value) -> Value | None:
    """One element for each block of the result that shares a factor, if any do."""
    while factor.rank < result.rank:
        factor = ops.unsqueeze(factor, axis=0)
    pairs = list(zip(factor.type.shape, result.type.shape, strict=True))
    if not all(ours in (1, theirs) for ours, theirs in pairs):
        return None
    if any(ours != theirs for ours, theirs in pairs):
        return factor
    # This is what `repeat_interleave` makes.
    merged = factor.made_by(ops.reshape)
    repeated = merged.operands[0].made_by(ops.expand) if merged else None
    if repeated is None or repeated.operands[0].rank != repeated.result.rank:
        return None
    return _regrouped(repeated.operands[0], repeated.result.type.shape, factor.type.shape)


def _regrouped(scale: Value, before: tuple[Any, ...], after: tuple[Any, ...]) -> Value | None:
    """The scales of a reshaped tensor, if each serves a run along one axis which stays together."""
    if not all(isinstance(size, int) and size > 0 for size in (*before, *after)):
        return None
    if all(size == 1 for size in scale.type.shape):
        return ops.reshape(scale, *[1] * len(after))
    shared = [axis for axis, size in enumerate(before) if scale.type.shape[axis] != size]
    if len(shared) != 1 or scale.type.shape[shared[0]] != 1:
        return None
    group, rest = before[shared[0]], before[shared[0] + 1 :]
    axis = len(after) - len(rest) - 1
    if axis < 0 or after[axis + 1 :] != rest or after[axis] % group:
        return None
    return ops.reshape(scale, *replaced(after, axis, after[axis] // group))


def _viewed(weight: _Weight, node: Node) -> _Weight | None:
    op, (source, *bounds), scale = node.op, node.operands, weight.scale
    if op is ops.permute:
        return weight.permuted(node.attrs["dims"])
    if scale is not None:
        is_whole = [ours == theirs for ours, theirs in zip(scale.type.shape, source.type.shape, strict=True)]
        axes = [node.attrs["axis"]] if op is ops.select else node.attrs.get("axes", ())
        if op is ops.reshape:
            scale = _regrouped(scale, source.type.shape, node.result.type.shape)
        elif op is not ops.expand and all(is_whole[axis] for axis in axes):
            scale = op(scale, *bounds, **node.attrs)
        elif op is not ops.expand and all(scale.type.shape[axis] == 1 for axis in axes):
            scale = ops.select(scale, 0, **node.attrs) if op is ops.select else scale
        else:
            scale = None
        if scale is None:
            return None
    return replace(weight, stored=op(weight.stored, *bounds, **node.attrs), scale=scale)


def _elements(x: Value) -> int:
    """Of one matrix. A size that only a run knows counts as a few rows."""
    rows, columns = (size if isinstance(size, int) else 17 for size in x.type.shape[-2:])
    return rows * columns


def _last_two_swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def _product(a: Value, weight: _Weight) -> Value:
    scale = [] if weight.scale is None else [weight.scale]
    if weight.stored.rank > 2 or a.rank == 2:
        return ops.narrow_matmul(as_float32(a), weight.stored, *scale, rounding=weight.rounding)
    *leading, width = a.shape
    rows = ops.reshape(as_float32(a), ops.product(leading), width)
    made = ops.narrow_matmul(rows, weight.stored, *scale, rounding=weight.rounding)
    return ops.reshape(made, *leading, weight.stored.size(1))


def _weight_of(x: Value) -> _Weight | None:
    """Known sizes tell a weight from the activations that meet it."""
    weight = _trace(x) if x.rank >= 2 and _elements(x) > _TINY else None
    if weight and weight.scale is not None and x.rank > 2:
        return _Weight(x) if x.dtype.is_half else None
    return weight


def narrow_product(node: Node, operands: list[Value]) -> Value | None:
    """The float32 result of a `linear` or a `matmul`, if it has such a weight."""
    a, b, *bias = operands
    if a.dtype is not DType.float32 and not a.dtype.is_half:
        return None
    if node.op is ops.linear:
        weight = _weight_of(b)
        if weight is None or (bias and not sizes.equal(bias[0].type.shape[0], b.type.shape[0])):
            return None
        made = _product(a, weight.permuted((1, 0)))
        return made + as_float32(bias[0]) if bias else made
    if a.rank == b.rank and _elements(a) > 4 * _elements(b) and (weight := _weight_of(a)):
        swapped = _last_two_swapped(a.rank)
        return ops.permute(_product(ops.permute(b, dims=swapped), weight.permuted(swapped)), dims=swapped)
    weight = _weight_of(b)
    return _product(a, weight) if weight else None
