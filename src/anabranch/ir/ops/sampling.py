"""Bilinear sampling of images at real coordinates, and its two gradients.

Images are [batch, channels, height, width], with at least one pixel, and are 0 outside. `rows` and `columns` are
[batch, a, b], in pixels, and the values at those points are [batch, channels, a, b].
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from anabranch.ir.dtypes import DType
from anabranch.ir.graph import Value
from anabranch.ir.op import Checks, expect, primitive
from anabranch.ir.ops import elementwise as ew
from anabranch.ir.ops.arithmetic import apply
from anabranch.ir.ops.images import require_outputs
from anabranch.ir.ops.movement import concat, index, index_put, permute, reshape, unsqueeze
from anabranch.ir.ops.reductions import reduce
from anabranch.ir.ops.tensors import full, iota
from anabranch.ir.types import ScalarType, TensorType, Type

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class _Corner(NamedTuple):
    """One of the four pixels around each point. All but the indices have a last axis for the channels."""

    indices: tuple[Value, ...]  # Of the nearest pixel within the image.
    is_inside: Value
    weights: tuple[Value, Value]  # Down and across.
    signs: tuple[int, int]  # Of their slopes.


def _corners(rows: Value, columns: Value, height: Any, width: Any) -> Iterator[_Corner]:
    def neighbours(at: Value, size: Any) -> Iterator[tuple[Value, Value, Value, int]]:
        below = ew.floor(at)
        for place, weight, sign in (below, 1 - (at - below), -1), (below + 1, at - below, 1):
            is_inside = (place >= 0) & (place < apply("float", size))
            nearest = apply("minimum", ew.cast(apply("where", is_inside, place, 0.0), dtype=DType.int64), size - 1)
            yield nearest, is_inside, unsqueeze(weight, axis=3), sign

    image = reshape(iota(rows.size(0), device=rows.device), rows.size(0), 1, 1)
    across = list(neighbours(columns, width))
    for row, has_row, down, down_sign in neighbours(rows, height):
        for column, has_column, right, right_sign in across:
            is_inside = unsqueeze(has_row & has_column, axis=3)
            yield _Corner((image, row, column), is_inside, (down, right), (down_sign, right_sign))


def _pixels(x: Value, corner: _Corner) -> Value:
    picked = index(permute(x, dims=_CHANNELS_LAST), *corner.indices, wrap=False, error="IndexError")
    return apply("where", corner.is_inside, picked, 0.0)


@primitive()
def bilinear(c: Checks, x: TensorType, rows: TensorType, columns: TensorType) -> Type:
    expect(ew.alike(x, rows, columns).dtype.is_float and (x.rank, rows.rank) == (4, 3), "cannot sample {}", x)
    for points in rows, columns:
        require_outputs(c, points, rows.with_shape((x.shape[0], *rows.shape[1:])))
    return x.with_shape((*x.shape[:2], *rows.shape[1:]))


@bilinear.decomposes
def _bilinear(x: Value, rows: Value, columns: Value) -> Value:
    terms = [_pixels(x, each) * ew.mul(*each.weights) for each in _corners(rows, columns, *x.shape[2:])]
    return permute(sum(terms[1:], terms[0]), dims=_CHANNELS_FIRST)


@primitive()
def bilinear_transpose(c: Checks, g: TensorType, rows: TensorType, columns: TensorType, *space: ScalarType) -> Type:
    """The gradient of `bilinear` for images of this height and width, given that of its result."""
    x = g.with_shape((*g.shape[:2], *(size.value for size in space)))
    require_outputs(c, g, bilinear.rule(c, x, rows, columns))
    return x


@bilinear_transpose.decomposes
def _bilinear_transpose(g: Value, rows: Value, columns: Value, *space: Value) -> Value:
    total = full(0.0, g.size(0), *space, g.size(1), dtype=g.dtype, device=g.device)
    for corner in _corners(rows, columns, *space):
        share = apply("where", corner.is_inside, permute(g, dims=_CHANNELS_LAST) * ew.mul(*corner.weights), 0.0)
        total = index_put(total, share, *corner.indices, combine="add", wrap=False, error="IndexError")
    return permute(total, dims=_CHANNELS_FIRST)


@primitive()
def bilinear_slopes(c: Checks, g: TensorType, x: TensorType, rows: TensorType, columns: TensorType) -> Type:
    """The gradients of `bilinear` for the rows and for the columns, stacked, given that of its result."""
    require_outputs(c, g, bilinear.rule(c, x, rows, columns))
    return rows.with_shape((2, *rows.shape))


@bilinear_slopes.decomposes
def _bilinear_slopes(g: Value, x: Value, rows: Value, columns: Value) -> Value:
    corners, slopes = [(each, _pixels(x, each)) for each in _corners(rows, columns, *x.shape[2:])], []
    for axis in range(2):
        terms = [pixels * (each.weights[1 - axis] * each.signs[axis]) for each, pixels in corners]
        slope = reduce(sum(terms[1:], terms[0]) * permute(g, dims=_CHANNELS_LAST), fn="sum", axes=(3,))
        slopes.append(reshape(slope, 1, *rows.shape))
    return concat(*slopes, axis=0)
