"""Sorting, order statistics, searching and counting."""

from __future__ import annotations

import math
from typing import Any

from anabranch.ir import DType, Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib.arguments import (
    Number,
    axis_of,
    integer,
    is_tensor,
    real,
    require,
    require_all,
    same,
    same_shape,
)
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import only
from anabranch.torchlib.families import pointwise
from anabranch.torchlib.families.reductions import RESULTS
from anabranch.torchlib.families.views import sliced
from anabranch.torchlib.promotion import cast, promoted
from anabranch.torchlib.registry import define


def order_of(x: Value, axis: int, count: Number = None, descending: Any = False, ties: str = "stable") -> Value:
    keys = cast(x, DType.float32) if x.dtype is DType.bool else x  # Long vectors of integers have other ties.
    count = x.size(axis) if count is None else count
    return ops.argsort(keys, count, axis=axis, descending=bool(descending), ties=ties)


def _first(x: Value, dim: Any, count: Number, descending: Any, ties: str) -> list[Value]:
    axis, row = axis_of(dim, x.rank), b.with_axis(x)
    places = order_of(row, axis, count, descending, ties)
    return [each if x.rank else b.reshape(each, []) for each in (b.gather(row, axis, places), places)]


@define("sort")
def sort(x: Value, dim: Any = -1, descending: Any = False, *, stable: bool | None = None) -> Any:
    return RESULTS.sort(_first(x, dim, None, descending, "stable" if stable else "sort"))


@define("argsort")
def argsort(x: Value, dim: Any = -1, descending: Any = False, *, stable: bool = False) -> Value:
    ties = "stable" if stable else "sort"
    return b.reshape(order_of(b.with_axis(x), axis_of(dim, x.rank), None, descending, ties), x.shape)


define("msort")(lambda x: sort(x, 0).values)


@define("topk")
def topk(x: Value, k: Any, dim: Any = -1, largest: Any = True, sorted: Any = True) -> Any:
    only(x.dtype is not DType.bool and (x.rank or same(integer(k), 1)))
    return RESULTS.topk(_first(x, dim, integer(k), largest, "topk" if sorted else "unsorted topk"))


def _ranked(x: Value, axis: int, rank: Any, keepdim: Any) -> list[Value]:
    """The element of that rank along the axis, and its position. `rank` broadcasts, with size 1 on the axis."""
    row = b.with_axis(x)
    require(row.size(axis) > 0, f"Expected reduction dim {axis} to have non-zero size.", kind=IndexError)
    if is_tensor(rank):
        places = b.gather(order_of(row, axis), axis, b.expand(rank, b.replaced(row.shape, axis, 1)))
    else:
        places = b.narrow(order_of(row, axis, rank + 1), axis, rank, 1)
    return [each if keepdim and x.rank else b.select(each, axis, 0) for each in (b.gather(row, axis, places), places)]


@define("kthvalue")
def kthvalue(x: Value, k: Any, dim: Any = -1, keepdim: Any = False) -> Any:
    only(x.dtype is not DType.bool)
    axis, k = axis_of(dim, x.rank), integer(k)
    length = b.with_axis(x).size(axis)
    require(length > 0, f"kthvalue(): Expected reduction dim {axis} to have non-zero size.", kind=IndexError)
    require((k >= 1) & (k <= length), f"kthvalue(): selected number k out of range for dimension {axis}")
    return RESULTS.kthvalue(_ranked(x, axis, k - 1, keepdim))


def _median(name: str) -> None:
    def along(x: Value, axis: int, keepdim: Any) -> list[Value]:
        row = b.with_axis(x)
        length, present = row.size(axis), b.count(row.eq(row), [axis], True)
        middle = b.maximum(present - 1, 0) // 2
        return _ranked(x, axis, where(present < length, present, middle) if name == "median" else middle, keepdim)

    @define(name)
    def emit(x: Value, dim: Any = None, keepdim: Any = False) -> Any:
        only(x.dtype is not DType.bool)
        if dim is not None:
            return getattr(RESULTS, name)(along(x, axis_of(dim, x.rank), keepdim))

        def whole() -> Value:
            value = along(b.flat(x), 0, False)[0]
            if not x.dtype.is_float:
                return value
            ties = x.eq(value) | (x.ne(x) & value.ne(value))  # They share the gradient evenly.
            return ops.keep_history(value, b.fold(where(ties, x, 0), "sum") / cast(b.count(ties), x.dtype))

        nothing = math.nan if x.dtype.is_float else -(2**63) if x.dtype is DType.int64 else 0
        return b.either(b.numel(x) > 0, whole, lambda: b.filled(x, nothing, []))


_median("median")
_median("nanmedian")


@define("mode")
def mode(x: Value, dim: Any = -1, keepdim: Any = False) -> Any:
    axis, row = axis_of(dim, x.rank), b.with_axis(x)
    require(row.size(axis) > 0, f"mode(): Expected reduction dim {axis} to have non-zero size.", kind=IndexError)
    ordered, at = b.gather(row, axis, order_of(row, axis)), b.positions(row, axis)
    starts = b.pad(sliced(ordered, axis, 1, None).ne(sliced(ordered, axis, None, -1)), {axis: (1, 0)}, True)
    run = at - ops.scan(where(starts, at, 0), fn="max", axis=axis)
    longest = b.unsqueeze(ops.arg_reduce(run, fn="max", axis=axis)[1], axis)
    return RESULTS.mode(_ranked(x, axis, longest, keepdim))


def _quantile(name: str) -> None:
    @define(name)
    def emit(x: Value, q: Any, dim: Any = None, keepdim: Any = False, *, interpolation: str = "linear") -> Value:
        only(x.dtype in (DType.float32, DType.float64) and (not is_tensor(q) or (q.rank < 2 and q.dtype is x.dtype)))
        require(b.numel(x) > 0, f"{name}() input tensor must be non-empty")
        q = q if is_tensor(q) else ops.like(x, real(q))
        require_all((q >= 0) & (q <= 1), f"{name}() q values must be in the range [0, 1]")
        axis = None if dim is None else axis_of(dim, x.rank)
        rows = b.flat(x) if axis is None or not x.rank else b.move(x, axis, x.rank - 1)
        last = rows.rank - 1
        ordered, present = b.gather(rows, last, order_of(rows, last)), b.count(rows.eq(rows), [last], True)
        top = rows.size(last) - 1
        ranks = cast(b.maximum(present - 1, 0), x.dtype) * b.with_axis(q)
        ranks = where(present <= top, top, ranks) if name == "quantile" else ranks

        def at(rounding: Any) -> Value:
            return b.gather(ordered, last, cast(rounding(ranks), DType.int64))

        if interpolation in ("linear", "midpoint"):
            weight = ranks - ops.floor(ranks) if interpolation == "linear" else 0.5
            result = pointwise.lerp(at(ops.floor), at(ops.ceil), weight)
        else:
            result = at({"lower": ops.floor, "higher": ops.ceil, "nearest": ops.round_}[interpolation])
        kept = [1 if axis in (None, place) else size for place, size in enumerate(x.shape)]
        return b.reshape(b.move(result, last, 0), [*q.shape, *(kept if keepdim else rows.shape[:-1])])


_quantile("quantile")
_quantile("nanquantile")


def search(boundaries: Value, values: Value, right: bool) -> Value:
    """Binary search along the last axis, for all values at once, with the probes that eager makes."""
    last, length = boundaries.rank - 1, boundaries.size(-1)

    def halve(left: Value, low: Value, high: Value) -> list[Any]:
        middle = low + ops.shr(high - low, ops.like(low, 1))
        inside = b.minimum(middle, length - 1)
        probe = b.gather(boundaries, last, inside) if last else b.lookup(boundaries, inside)
        up = ~(probe > values if right else probe >= values) & (low < high)
        bounds = where(up, middle + 1, low), where(up, high, middle)
        return [left > 1, left // 2, *(b.reshape(bound, values.shape) for bound in bounds)]

    start = [b.filled(values, bound, dtype=DType.int64) for bound in (0, length)]
    return structure.repeat(length > 0, [length, *start], halve)[1]


@define("torch.searchsorted")
def searchsorted(
    sorted_sequence: Value, x: Any, *, out_int32: bool = False, right: Any = False, side: Any = None, sorter: Any = None
) -> Value:
    only(sorted_sequence.rank and side in (None, "left", "right") and not (right and side == "left"))
    boundaries, values = promoted(sorted_sequence, x)
    only(values.dtype is not DType.bool)
    fits = boundaries.rank == 1 or (values.rank > 0 and same_shape(boundaries.shape[:-1], values.shape[:-1]))
    require(fits, "torch.searchsorted(): the first N-1 dimensions of boundaries and input value tensor must match")
    if sorter is not None:
        require(same_shape(sorter.shape, boundaries.shape), "boundary and sorter must have the same size")
        boundaries = b.gather(boundaries, boundaries.rank - 1, sorter)
    return cast(search(boundaries, values, bool(right) or side == "right"), DType.int32 if out_int32 else DType.int64)


@define("torch.bucketize")
def bucketize(x: Any, boundaries: Value, *, out_int32: bool = False, right: Any = False) -> Value:
    require(boundaries.rank == 1, f"boundaries tensor must be 1 dimension, but got dim({boundaries.rank})")
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)


@define("torch.isin")
def isin(elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: Any = False) -> Value:
    values, tests = promoted(elements, test_elements)
    only(values.dtype is not DType.bool)
    tests = b.flat(tests)

    def by_search() -> Value:
        ordered = b.lookup(tests, order_of(tests, 0))
        keys = where(ordered.ne(ordered), math.inf, ordered) if ordered.dtype.is_float else ordered
        return b.lookup(ordered, b.minimum(search(keys, values, False), tests.size(0) - 1)).eq(values)

    found = b.either(
        tests.size(0) > 64, by_search, lambda: b.fold(b.unsqueeze(values, values.rank).eq(tests), "any", [values.rank])
    )
    return ~found if invert else found


def _runs(rows: Value, order: Value | None) -> list[Value]:
    """The first of each run of equal rows, the run of each row, and the lengths. `order` has sorted the rows."""
    changed = b.fold(sliced(rows, 0, 1, None).ne(sliced(rows, 0, None, -1)), "any", range(1, rows.rank))
    length = rows.size(0)
    starts = b.reshape(b.concat([b.filled(changed, True, [b.minimum(length, 1)]), changed], 0), [length])
    (firsts,), run = b.true_places(starts), ops.scan(cast(starts, DType.int64), fn="sum", axis=0) - 1
    counts = b.put(b.filled(firsts, 0), ops.like(run, 1), run, combine="add")
    return [b.lookup(rows, firsts), run if order is None else b.put(run, run, order), counts]


def _distinct(x: Value, dim: Any, is_sorted: bool, inverse: Any, counts: Any) -> Any:
    axis = 0 if dim is None else axis_of(dim, x.rank)
    only(dim is None or x.rank)
    rows, order = ops.detach(b.flat(x) if dim is None else b.move(x, axis, 0)), None
    for size in rows.shape[1:]:
        require(size > 0, "There are 0 sized dimensions, and they aren't selected, so unique cannot be applied")
    if not is_sorted and rows.rank == 1:
        order = order_of(rows, 0)
    elif not is_sorted:
        table = b.reshape(rows, [rows.size(0), width := ops.product(rows.shape[1:])])

        def by_column(done: Value, order: Value) -> list[Value]:
            return [b.lookup(order, order_of(b.lookup(b.select(table, 1, width - 1 - done), order), 0))]

        (order,) = structure.count_up(width, [ops.iota(rows.size(0), device=x.device)], by_column)
    values, run, lengths = _runs(rows if order is None else b.lookup(rows, order), order)
    extras = [b.reshape(run, x.shape) if dim is None else run] * bool(inverse) + [lengths] * bool(counts)
    return (b.move(values, 0, axis), *extras) if extras else b.move(values, 0, axis)


@define("unique")
def unique(
    x: Value, sorted: Any = True, return_inverse: Any = False, return_counts: Any = False, dim: Any = None
) -> Any:
    return _distinct(x, dim, False, return_inverse, return_counts)


@define("unique_consecutive")
def unique_consecutive(x: Value, return_inverse: Any = False, return_counts: Any = False, dim: Any = None) -> Any:
    return _distinct(x, dim, True, return_inverse, return_counts)


@define("nonzero argwhere")
def nonzero(x: Value, *, as_tuple: bool = False) -> Any:
    mask = cast(x, DType.bool)
    return tuple(b.true_places(b.with_axis(mask))) if as_tuple else ops.nonzero(mask)


@define("nonzero_static")
def nonzero_static(x: Value, *, size: Any, fill_value: Any = -1) -> Value:
    size, found = integer(size), ops.nonzero(cast(x, DType.bool))
    require(size >= 0, "nonzero_static: 'size' must be an non-negative integer")
    return b.narrow(b.pad(found, {0: (0, size)}, integer(fill_value)), 0, 0, size)


@define("bincount")
def bincount(x: Value, weights: Any = None, minlength: Any = 0) -> Value:
    require(x.rank == 1, "bincount only supports 1-d non-negative integral inputs.")
    only(x.dtype.is_integer and (weights is None or weights.rank == 1))
    require(integer(minlength) >= 0, "minlength should be >= 0")
    x = cast(x, DType.int64)
    length = ops.item(b.fold(b.pad(x + 1, {0: (0, 1)}, integer(minlength)), "max"))
    if weights is not None:
        require(same(weights.size(0), x.size(0)), "weights should be 1-d and have the same length as input")
    if weights is None or not x.size(0) > 0:  # With no element, eager ignores the dtype of the weights.
        weights = ops.like(x, 1)
    elif weights.dtype is not DType.float32:
        weights = cast(weights, DType.float64)
    return b.put(b.filled(weights, 0, [length]), weights, x, combine="add", error="RuntimeError")


@define("histc")
def histc(x: Value, bins: Any = 100, min: Any = 0, max: Any = 0) -> Value:
    only(x.dtype in (DType.float32, DType.float64))
    x, bins, low, high = ops.detach(b.flat(x)), integer(bins), real(min), real(max)
    require(bins > 0, "torch.histc: bins must be > 0")
    low, high = structure.branch(
        same(low, high) & (x.size(0) > 0),
        lambda: [ops.item(b.fold(x, fn)) for fn in ("min", "max")],
        lambda: [low, high],
    )
    margin = where(same(low, high), 1.0, 0.0)
    low, high = low - margin, high + margin
    require((low < high) & (high - low < math.inf), "torch.histc: the range must be finite, and max larger than min")
    inside = (x >= low) & (x <= high)
    places = cast(where(inside, (x - low) * bins / (ops.like(x, high) - low), 0), DType.int64)
    return b.put(b.filled(x, 0, [bins]), cast(inside, x.dtype), b.minimum(places, bins - 1), combine="add")
