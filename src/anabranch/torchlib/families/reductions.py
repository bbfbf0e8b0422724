"""Reductions, norms and scans."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from anabranch.ir import DType, Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib import conventions
from anabranch.torchlib.arguments import (
    axes_of,
    axis_of,
    differ,
    fixed,
    floats,
    is_sequence,
    is_tensor,
    listed,
    number,
    real,
    require,
    same,
    same_shape,
    spread,
)
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import MODE, only
from anabranch.torchlib.convert import to_dtype
from anabranch.torchlib.families import pointwise
from anabranch.torchlib.families.views import sliced
from anabranch.torchlib.promotion import cast, category, float_type, promoted, working_type
from anabranch.torchlib.registry import define

Axes = tuple[int, ...]
RESULTS: Any = torch.return_types


def _means_all(dim: Any) -> bool:
    """No dim, or an empty list of them, means all."""
    return dim is None or (is_sequence(dim) and not listed(dim))


def reduced_axes(x: Value, dim: Any) -> Axes:
    return tuple(range(x.rank)) if _means_all(dim) else axes_of(dim, x.rank)


def _accumulated(x: Value, dtype: Any) -> Value:
    """The operand of a sum or a product, in which integers are 64 bits wide."""
    return cast(x, to_dtype(dtype) if dtype is not None else x.dtype if category(x.dtype) > 1 else DType.int64)


def _total(fn: str, on_bools: str) -> Callable[..., Value]:
    def emit(x: Value, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Value:
        x = _accumulated(x, dtype)
        return b.fold(x, on_bools if x.dtype is DType.bool else fn, reduced_axes(x, dim), keepdim)

    return emit


sum_ = define("sum")(_total("sum", "any"))
define("prod")(_total("prod", "all"))


@define("nansum")
def nansum(x: Value, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Value:
    return sum_(where(x.ne(x), 0, x) if x.dtype.is_float else x, dim, keepdim, dtype=dtype)


@define("mean")
def mean(x: Value, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Value:
    result = x.dtype if dtype is None else to_dtype(dtype)
    if not result.is_float:
        message = f"mean(): could not infer output dtype. It must be a floating point dtype. Got: {result}"
        require(False, message, kind=conventions.error_of_an_integer_mean())
    return cast(b.average(cast(x, working_type(result)), reduced_axes(x, dim), keepdim), result)


@define("nanmean", widen=True)
def nanmean(x: Value, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Value:
    floats(x)
    total = nansum(x, dim, keepdim, dtype=dtype)
    return total / cast(b.count(x.eq(x), reduced_axes(x, dim), keepdim), total.dtype)


@define("Tensor.sum_to_size", view=True)
def sum_to_size(x: Value, *sizes: Any, size: Any = None) -> Value:
    shape = spread(sizes, size)
    require(len(shape) <= x.rank, "the size is not expandable to the size of the tensor")
    if 0 < len(shape) == x.rank and same_shape(shape, x.shape):
        return x
    return ops.sum_to(b.fold(_accumulated(x, None), "sum", range(x.rank - len(shape))), *shape)


def _logical(fn: str) -> Callable[..., Value]:
    def emit(x: Value, dim: Any = None, keepdim: Any = False) -> Value:
        result = b.fold(cast(x, DType.bool), fn, None if dim is None else axes_of(dim, x.rank), keepdim)
        return cast(result, DType.uint8) if x.dtype is DType.uint8 else result

    return emit


define("all")(_logical("all"))
define("any")(_logical("any"))
define("count_nonzero")(lambda x, dim=None: b.count(cast(x, DType.bool), reduced_axes(x, dim)))


def _ordered(x: Value) -> Value:
    return cast(x, DType.uint8) if x.dtype is DType.bool else x


def extreme(x: Value, fn: str, dim: Any = None, keepdim: Any = False) -> Value:
    if _means_all(dim):
        for size in x.shape:
            require(size > 0, f"{fn}(): Expected reduction dim to be specified for input.numel() == 0.")
    return cast(b.fold(_ordered(x), fn, reduced_axes(x, dim), keepdim), x.dtype)


def shared_extreme(x: Value, fn: str, dim: Any = (), keepdim: Any = False) -> Value:
    """`amax` and `amin` share the gradient among the elements that equal the result, which for NaN is 0 / 0."""
    result = extreme(x, fn, dim, keepdim)
    if not (x.dtype.is_float and MODE.get().takes_gradients):
        return result
    return result * where(result.eq(result), ops.like(result, 1), math.nan)


def arg_extreme(x: Value, fn: str, dim: Any, keepdim: Any = False) -> list[Value]:
    axis = axis_of(dim, x.rank)
    values, places = ops.arg_reduce(b.with_axis(_ordered(x)), fn=fn, axis=axis)
    return [b.unsqueeze(each, axis) if keepdim and x.rank else each for each in (cast(values, x.dtype), places)]


def _define_extremes(fn: str, binary: Callable[..., Value]) -> None:
    @define(fn)
    def overloads(x: Value, dim: Any = None, keepdim: Any = False, *, other: Any = None) -> Any:
        if other is not None or is_tensor(dim):
            return binary(x, dim if other is None else other)
        return extreme(x, fn) if dim is None else getattr(RESULTS, fn)(arg_extreme(x, fn, dim, keepdim))

    @define(f"arg{fn}")
    def position(x: Value, dim: Any = None, keepdim: Any = False) -> Value:
        require(x.dtype is not DType.bool, f"arg{fn}(): does not support bool input")
        if dim is not None:
            return arg_extreme(x, fn, dim, keepdim)[1]
        return b.with_rank(arg_extreme(b.flat(x), fn, 0)[1], x.rank if keepdim else 0)

    @define(f"cum{fn}")
    def running(x: Value, dim: Any) -> Any:
        axis, row = axis_of(dim, x.rank), b.with_axis(_ordered(x))
        reached = row.eq(ops.scan(ops.detach(row), fn=fn, axis=axis)) | row.ne(row)
        places = ops.scan(where(reached, b.positions(row, axis), 0), fn="max", axis=axis)
        values = cast(b.gather(row, axis, places), x.dtype)
        return getattr(RESULTS, f"cum{fn}")([b.reshape(each, x.shape) for each in (values, places)])

    define(f"a{fn}")(lambda x, dim=(), keepdim=False: shared_extreme(x, fn, dim, keepdim))


_define_extremes("max", pointwise.maximum)
_define_extremes("min", pointwise.minimum)


@define("aminmax")
def aminmax(x: Value, *, dim: Any = None, keepdim: Any = False) -> Any:
    return RESULTS.aminmax([(extreme if dim is None else shared_extreme)(x, fn, dim, keepdim) for fn in ("min", "max")])


def log_sum_exp(x: Value, axes: Axes, keepdim: Any = False) -> Value:
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    for axis in axes:
        x = ops.logsumexp(x, axis=axis)
    return b.reshape(x, shape)


@define("logsumexp special.logsumexp", widen=True)
def logsumexp(x: Value, dim: Any, keepdim: Any = False) -> Value:
    only(listed(dim))
    return log_sum_exp(cast(x, float_type(x.dtype)), axes_of(dim, x.rank), keepdim)


def _moments(
    root: bool, x: Value, dim: Any = None, unbiased: Any = None, keepdim: Any = False, *, correction: Any = None
) -> tuple[Value, Value]:
    """The variance or its root, and the mean."""
    require(x.dtype.is_float, "std and var only support floating point and complex dtypes")
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    axes = reduced_axes(x, dim)
    correction = number(correction) if correction is not None else 1 if unbiased is None or unbiased else 0
    # As in eager on the CPU, sums are in float64, where no square of a float32 overflows or vanishes.
    wide = cast(x, DType.float64) if x.device == "cpu" else x
    mean = b.exact_average(x, axes) if wide.dtype is x.dtype else b.average(wide, axes, True)
    gap, freedom = wide - mean, ops.product(x.size(axis) for axis in axes) - correction
    variance = b.fold(gap * gap, "sum", axes, keepdim) / b.maximum(freedom, 0)
    return cast(b.safe_sqrt(variance) if root else variance, x.dtype), cast(b.reshape(mean, variance.shape), x.dtype)


define("var_mean", widen=True)(functools.partial(_moments, False))
define("std_mean", widen=True)(functools.partial(_moments, True))
define("var", widen=True)(lambda *args, **kwargs: _moments(False, *args, **kwargs)[0])
define("std", widen=True)(lambda *args, **kwargs: _moments(True, *args, **kwargs)[0])


def _safe_power(x: Value, exponent: Any) -> Value:
    """Of a number that is not negative, with a zero gradient at zero."""
    zero = x.eq(0)
    return where(zero, where(exponent > 0, 0.0, math.inf), where(zero, 1, x) ** exponent)


def p_norm(x: Value, order: Any, axes: Axes, keepdim: Any = False) -> Value:
    """The vector norm, of an order that may be known only at run time."""
    order = real(order)

    def peak(fn: str) -> Value:
        for axis in axes:
            require(x.size(axis) > 0, "the infinity norm of an empty dimension has no identity")
        return b.fold(abs(x), fn, axes, keepdim)

    def general() -> Value:
        for axis in axes:
            require((order > 0) | (x.size(axis) > 0), "a norm of negative order needs a dimension that is not empty")
        return _safe_power(b.fold(_safe_power(abs(x), order), "sum", axes, keepdim), 1 / order)

    cases: list[tuple[float, Callable[[], Value]]] = [
        (2, lambda: b.safe_sqrt(b.fold(x * x, "sum", axes, keepdim))),
        (1, lambda: b.fold(abs(x), "sum", axes, keepdim)),
        (0, lambda: b.fold(abs(pointwise.sign(where(x.ne(x), 1, x))), "sum", axes, keepdim)),
        (math.inf, lambda: peak("max")),
        (-math.inf, lambda: peak("min")),
    ]

    def choose(place: int) -> Value:
        if place == len(cases):
            return general()
        return b.either(same(order, cases[place][0]), cases[place][1], lambda: choose(place + 1))

    # Eager takes no power of a lone element, which might overflow or vanish.
    is_lone = same(ops.product(x.size(axis) for axis in axes), 1) & differ(order, 0)
    return b.either(is_lone, lambda: b.fold(abs(x), "sum", axes, keepdim), lambda: choose(0))


def for_norm(x: Value, dtype: Any) -> Value:
    require(x.dtype.is_float, f"norm: Expected a floating point or complex tensor as input. Got {x.dtype}")
    only(dtype is None or (to_dtype(dtype).is_float and to_dtype(dtype).itemsize >= x.dtype.itemsize))
    return x if dtype is None else cast(x, to_dtype(dtype))


@define("linalg.vector_norm", widen=True)
def vector_norm(x: Value, ord: Any = 2, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Value:
    return p_norm(for_norm(x, dtype), ord, reduced_axes(x, dim), keepdim)


define("dist", widen=True)(lambda x, other, p=2: vector_norm(pointwise.sub(x, other), p))


@define("renorm", widen=True)
def renorm(x: Value, p: Any, dim: Any, maxnorm: Any) -> Value:
    floats(x)
    p, limit, axis = real(p), real(maxnorm), axis_of(dim, x.rank)
    require((p > 0) & (limit >= 0) & (x.rank > 1), "renorm needs p > 0, maxnorm >= 0 and at least 2 dimensions")
    size = p_norm(x, p, tuple(other for other in range(x.rank) if other != axis), True)
    return x * where(size > limit, limit / (size + 1e-7), 1)


def _running(fn: str) -> Callable[..., Value]:
    def emit(x: Value, dim: Any, *, dtype: Any = None) -> Value:
        x = _accumulated(x, dtype)
        return b.reshape(ops.scan(b.with_axis(x), fn=fn, axis=axis_of(dim, x.rank)), x.shape)

    return emit


define("cumsum")(_running("sum"))
define("cumprod")(_running("prod"))


def log_add_exp(x: Value, y: Value) -> Value:
    peak = ops.detach(b.maximum(x, y))
    endless = abs(peak).eq(math.inf)
    gap = where(endless, 0, x - y)
    first = x >= y
    return where(first, x, y) + where(endless, peak, ops.log1p(ops.exp(where(first, -gap, gap))))


@define("logcumsumexp", widen=True)
def logcumsumexp(x: Value, dim: Any) -> Value:
    """By doubling, which is stable however far apart the elements are."""
    floats(x)
    axis, row = axis_of(dim, x.rank), b.with_axis(x)
    length = row.size(axis)

    def double(reach: Value, done: Value) -> list[Any]:
        places = ops.iota(length, device=x.device) - reach
        merged = log_add_exp(done, b.take(done, axis, b.maximum(places, 0)))
        return [
            reach * 2 < length,
            reach * 2,
            b.reshape(where(b.along(places >= 0, axis, row.rank), merged, done), row.shape),
        ]

    return b.reshape(structure.repeat(length > 1, [1, row], double)[1], x.shape)


def _ends(x: Value, axis: int) -> tuple[Value, Value]:
    """All but the first, and all but the last."""
    return sliced(x, axis, 1, None), sliced(x, axis, None, -1)


@define("diff")
def diff(x: Value, n: Any = 1, dim: Any = -1, prepend: Any = None, append: Any = None) -> Value:
    only(x.rank and fixed(n) >= 0)
    axis, parts = axis_of(dim, x.rank), [part for part in (prepend, x, append) if part is not None]
    x = b.concat(promoted(*parts), axis) if fixed(n) else x
    for _ in range(fixed(n)):
        x = (ops.xor if x.dtype is DType.bool else ops.sub)(*_ends(x, axis))
    return x


def _trapezoids(y: Value, x: Any, dx: Any, dim: Any) -> tuple[Value, int]:
    only(y.rank and y.dtype.is_float and (x is None or (x.dtype is y.dtype and dx is None)))
    axis = axis_of(dim, y.rank)
    if x is None:
        return ops.add(*_ends(y, axis)) * (real(1 if dx is None else dx) / 2), axis
    only(0 < x.rank <= y.rank)
    if x.rank == 1:
        require(same(x.size(0), y.size(axis)), "There must be one `x` value for each sample point")
    x = b.along(x, axis, y.rank) if x.rank == 1 else x
    return ops.add(*_ends(y, axis)) * ops.sub(*_ends(b.with_rank(x, y.rank), axis)) / 2, axis


@define("torch.trapezoid torch.trapz", widen=True)
def trapezoid(y: Value, x: Any = None, *, dx: Any = None, dim: Any = -1) -> Value:
    areas, axis = _trapezoids(y, x, dx, dim)
    return b.fold(areas, "sum", [axis])


@define("torch.cumulative_trapezoid", widen=True)
def cumulative_trapezoid(y: Value, x: Any = None, *, dx: Any = None, dim: Any = -1) -> Value:
    areas, axis = _trapezoids(y, x, dx, dim)
    return ops.scan(areas, fn="sum", axis=axis)


@define("torch.gradient", widen=True)
def gradient(x: Value, *, spacing: Any = None, dim: Any = None, edge_order: Any = 1) -> tuple[Value, ...]:
    only(x.rank and x.dtype.is_float and fixed(edge_order) in (1, 2))
    axes = tuple(range(x.rank)) if dim is None else axes_of(dim, x.rank)
    steps, order = listed(spacing) if is_sequence(spacing) else [spacing] * len(axes), fixed(edge_order)
    results = []
    for axis, step in zip(axes, steps, strict=True):
        length = x.size(axis)
        require(length > order, "torch.gradient expected each dimension size to be at least edge_order+1")
        if is_tensor(step):
            only(step.rank == 1 and step.dtype is x.dtype)
            require(same(step.size(0), length), "the spacing must have one coordinate for each element")
            gaps = ops.sub(*_ends(b.with_rank(b.along(step, axis, x.rank), x.rank), axis))
        else:
            shape = [length - 1 if other == axis else 1 for other in range(x.rank)]
            gaps = b.filled(x, 1.0 if step is None else real(step), shape)
        slopes = ops.sub(*_ends(x, axis)) / gaps
        (after, before), (right, left) = _ends(slopes, axis), _ends(gaps, axis)
        bend = (after - before) / (left + right)
        first, last = sliced(slopes, axis, None, 1), sliced(slopes, axis, -1, None)
        if order == 2:
            first, last = first - sliced(bend * left, axis, None, 1), last + sliced(bend * right, axis, -1, None)
        results.append(b.reshape(b.concat([first, before + bend * left, last], axis), x.shape))
    return tuple(results)
