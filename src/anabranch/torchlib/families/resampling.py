"""Interpolation to another size, and sampling at given coordinates."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from anabranch.ir import DType, Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib import strides
from anabranch.torchlib.arguments import (
    Number,
    alike,
    floats,
    integer,
    integers,
    is_sequence,
    listed,
    real,
    require,
    same,
)
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import only
from anabranch.torchlib.families.factories import spaced
from anabranch.torchlib.families.pooling import adaptive_average
from anabranch.torchlib.promotion import cast
from anabranch.torchlib.registry import define

Taps = list[tuple[Value, Value]]  # Positions, each with its weight.
_SMOOTH = {"linear": 3, "bilinear": 4, "trilinear": 5, "bicubic": 4}


def _cubic(distance: Value, a: float) -> Value:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return where(distance <= 1, near, where(distance >= 2, 0, (((distance - 5) * distance + 8) * distance - 4) * a))


def _neighbours(source: Value, cubic: bool) -> Taps:
    """The elements around real coordinates. Some may lie outside."""
    below = ops.detach(ops.floor(source))
    part, place = source - below, cast(below, DType.int64)
    if cubic:
        return [(place + step, _cubic(part - step if step <= 0 else step - part, -0.75)) for step in range(-1, 3)]
    return [(place, 1 - part), (place + 1, part)]


def _scale(x: Value, axis: int, count: Number, factor: Any, dtype: DType) -> Value:
    if factor is None:
        return ops.full(x.size(axis), dtype=dtype, device=x.device) / count
    return ops.full(1 / factor, dtype=dtype, device=x.device)


def _takes_pixel_kernel(x: Value, counts: list[Number]) -> Any:
    """Whether eager copies whole pixels, rather than go through its general kernel."""
    if x.device != "cpu" or x.rank == 3:
        return x.device != "cpu"
    has_wide_pixels = ops.has_order(x, order=(0, *range(2, x.rank), 1)) & (x.size(1) > 3)
    return has_wide_pixels | (x.rank == 4 and counts[0] + counts[1] <= 128)


def _nearest(x: Value, axis: int, count: Number, factor: Any, exact: bool, by_pixels: Any) -> Value:
    """Eager's two kernels round in different ways, which decides between neighbours."""
    size, at = x.size(axis), ops.iota(count, device=x.device)

    def source(dtype: DType, scale: DType) -> Value:
        return (cast(at, dtype) + 0.5 * exact) * cast(_scale(x, axis, count, factor, scale), dtype)

    places = cast(source(DType.float32, DType.float32), DType.int64)
    if not exact and factor is not None:  # A factor that gives one or two times the size counts as just that.
        places = where(same(count, size), at, where(same(count, 2 * size), at // 2, places))
    if by_pixels is not True:
        wide = source(DType.float64, x.dtype)
        general = cast(wide - 0.5, x.dtype) + 0.5 if exact else wide
        places = where(by_pixels, places, cast(cast(general, DType.float32), DType.int64))
    return b.take(x, axis, b.clip(places, 0, size - 1))


def _taps(x: Value, axis: int, count: Number, factor: Any, mode: str, align_corners: bool) -> Taps:
    size, at, dtype = x.size(axis), ops.iota(count, device=x.device), x.dtype
    if align_corners:
        source = cast(at, dtype) * (ops.like(x, size - 1) / b.maximum(count - 1, 1))
    else:
        source = (cast(at, dtype) + 0.5) * _scale(x, axis, count, factor, dtype) - 0.5
    if mode == "bicubic":
        return _neighbours(source, True)
    taps = _neighbours(where(same(count, size), cast(at, dtype), b.clip(source, 0)), False)
    return [(where(same(count, size), at, places), weight) for places, weight in taps]


def _resize(x: Value, axis: int, count: Number, factor: Any, mode: str, align_corners: bool) -> Value:
    terms = []
    for places, weight in _taps(x, axis, count, factor, mode, align_corners):
        picked = b.take(x, axis, b.clip(places, 0, x.size(axis) - 1))
        terms.append(picked * b.along(weight, axis, x.rank))
    return sum(terms[1:], terms[0])


def _resize_smoothly(x: Value, axis: int, count: Number, factor: Any, mode: str) -> Value:
    """With antialiasing, the filter widens as the image shrinks. It reads no element outside its window."""
    size, last = x.size(axis), x.rank - 1
    scale = size / count if factor is None else 1 / factor
    reach = b.maximum(scale, 1.0) * (2 if mode == "bicubic" else 1)
    centres = b.unsqueeze((cast(ops.iota(count, device=x.device), x.dtype) + 0.5) * scale, 1)
    start, stop = (cast(centres + side + 0.5, DType.int64) for side in (-reach, reach))
    places = b.clip(start, 0) + ops.iota(2 * ops.apply("ceil", reach) + 1, device=x.device)
    inside = places < b.clip(stop, None, size)
    distance = abs(cast(places, x.dtype) + 0.5 - centres) / b.maximum(scale, 1.0)
    weights = where(inside, _cubic(distance, -0.5) if mode == "bicubic" else b.clip(1 - distance, 0), 0)
    picked = where(inside, b.take(b.move(x, axis, last), last, b.clip(places, None, size - 1)), 0)
    result = b.fold(picked * (weights / b.fold(weights, "sum", [1], True)), "sum", [last + 1])
    return b.either(same(count, size), lambda: x, lambda: b.move(result, last, axis))


@define("F.interpolate", widen=True)
def interpolate(
    x: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    space = x.rank - 2
    plain = mode in ("nearest", "nearest-exact", "area") and align_corners is None and space in (1, 2, 3)
    only(x.dtype.is_float and (plain or _SMOOTH.get(mode) == x.rank) and (size is None) != (scale_factor is None))
    only(not (recompute_scale_factor and size is not None))
    only(not antialias or (mode in ("bilinear", "bicubic") and not align_corners))
    given = scale_factor if size is None else size
    given = listed(given) if is_sequence(given) else [given] * space
    only(len(given) == space)
    factors = [real(each) if size is None else None for each in given]
    counts = [
        integer(each) if factor is None else ops.apply("floor", length * factor)
        for each, factor, length in zip(given, factors, x.shape[2:], strict=True)
    ]
    if mode == "area":
        return strides.settled(ops.arranged(adaptive_average(x, counts), *([x] if space < 3 else []), rule="channels"))
    for length in (*x.shape[1:], *counts):
        require(length > 0, "Input and output sizes should be greater than 0")
    by_pixels = mode.startswith("nearest") and _takes_pixel_kernel(x, counts)
    for axis in reversed(range(2, x.rank)):
        settings = axis, counts[axis - 2], None if recompute_scale_factor else factors[axis - 2]
        if mode.startswith("nearest"):
            x = _nearest(x, *settings, mode == "nearest-exact", by_pixels)
        else:
            x = _resize_smoothly(x, *settings, mode) if antialias else _resize(x, *settings, mode, bool(align_corners))
    return x


def _inside(source: Value, size: Number, padding_mode: str, align_corners: bool) -> Value:
    """Coordinates, moved into the image as the padding mode says. NaN goes to a plane's start and a volume's end."""
    if padding_mode == "reflection":
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        turn = ops.fmod(abs(source - low), ops.like(source, 2 * b.maximum(span, 1)))
        source = where(turn < span, turn, 2 * span - turn) + low
    if padding_mode == "zeros":
        return source
    is_low = source <= 0 if source.rank > 3 else ops.not_(source > 0)
    return where(is_low, 0, where(source < size - 1, source, size - 1))


@define("F.grid_sample")
def grid_sample(
    x: Value, grid: Value, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Value:
    only(alike(x, grid) in (DType.float32, DType.float64))  # Eager rounds half-precision coordinates as it goes.
    space, corners = x.rank - 2, bool(align_corners)
    only(grid.rank == x.rank and space in (2, 3) and padding_mode in ("zeros", "border", "reflection"))
    only(mode in ("bilinear", "nearest") or (mode == "bicubic" and space == 2))
    require(same(grid.size(0), x.size(0)) & same(grid.size(-1), space), "the grid does not match the input")
    sources, by_axis = [], []
    for axis, size in enumerate(x.shape[2:]):
        require(size > 0, "grid_sampler(): expected input to have non-empty spatial dimensions")
        source = b.select(grid, x.rank - 1, space - 1 - axis) + 1
        source = source / 2 * (size - 1) if corners else (source * size - 1) / 2
        sources.append(source if mode == "bicubic" else _inside(source, size, padding_mode, corners))
    if (mode, space) == ("bilinear", 2):
        return ops.bilinear(x, *sources)
    for source, size in zip(sources, x.shape[2:], strict=True):
        if mode == "bicubic":
            below = ops.detach(ops.floor(source))
            pixels = (_inside(below + step, size, padding_mode, corners) for step in range(-1, 3))
            taps = [
                (cast(at, DType.int64), weight)
                for at, (_, weight) in zip(pixels, _neighbours(source, True), strict=True)
            ]
        else:
            nearest = [(cast(ops.round_(source), DType.int64), ops.like(x, 1))]
            taps = nearest if mode == "nearest" else _neighbours(source, False)
        by_axis.append([(b.clip(at, 0, size - 1), (at >= 0) & (at < size), weight) for at, weight in taps])
    image, batch, terms = b.move(x, 1, x.rank - 1), b.along(ops.iota(x.size(0), device=x.device), 0, space + 1), []
    for corner in itertools.product(*by_axis):
        places, valid, weights = zip(*corner, strict=True)
        if mode != "bicubic":  # Only that passes on the NaN of a point outside.
            weights = tuple(where(*pair, 0) for pair in zip(valid, weights, strict=True))
        weight = b.unsqueeze(ops.product(weights), space + 1)
        seen = b.unsqueeze(functools.reduce(ops.and_, valid), space + 1)
        terms.append(where(seen, b.lookup(image, batch, *places), 0) * weight)
    return b.move(sum(terms[1:], terms[0]), x.rank - 1, 1)


@define("torch.affine_grid_generator", widen=True)
def affine_grid(theta: Value, size: Any, align_corners: bool) -> Value:
    floats(theta)
    batch, _, *shape = integers(size)
    space, coordinates = len(shape), []
    for axis, count in reversed(list(enumerate(shape))):
        at = b.where(count > 1, spaced(-1, 1, count, theta.dtype, theta.device), 0)
        at = at if align_corners else at * (count - 1) / count
        coordinates.append(b.expand(b.along(at, axis, space), shape))
    base = b.stack([*coordinates, b.filled(theta, 1, shape)], space)
    return b.reshape(
        ops.matmul(b.reshape(base, [ops.product(shape), space + 1]), b.swap(theta)), [batch, *shape, space]
    )
