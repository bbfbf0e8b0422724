"""Small graph idioms that the definitions share. Axes here are already valid and not negative."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from anabranch.ir import DType, Region, ScalarType, Value, as_value, current, ops, sizes, structure, types
from anabranch.torchlib import conventions
from anabranch.torchlib.arguments import Number, is_tensor, require, same, surely
from anabranch.torchlib.context import MODE
from anabranch.torchlib.promotion import cast


def where(condition: Any, a: Any, b: Any) -> Any:
    """A selection among tensors and numbers. Tensor sides have one dtype, which a number beside them takes."""
    if not is_tensor(condition) and (is_tensor(a) or is_tensor(b)):
        if isinstance(condition, bool) and is_tensor(a if condition else b):
            return a if condition else b
        condition = ops.full(condition, dtype=DType.bool, device=(a if is_tensor(a) else b).device)
    return ops.apply("where", condition, a, b)


def minimum(a: Any, b: Any) -> Any:
    return ops.apply("minimum", a, b)


def maximum(a: Any, b: Any) -> Any:
    return ops.apply("maximum", a, b)


def clip(x: Value, low: Any = None, high: Any = None) -> Value:
    """The gradient passes at the bounds, and NaN stays."""
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def still_at_nan(x: Value) -> Value:
    """`x`, whose NaNs pass no gradient: eager's rules pass one only where a comparison holds."""
    return where(x.eq(x), x, ops.detach(x)) if x.dtype.is_float and MODE.get().takes_gradients else x


def hinge(x: Value) -> Value:
    """`clamp_min(0)`, for the operators that eager makes of it."""
    x = still_at_nan(x)
    return clip(x, 0) if conventions.clamp_passes_at_bounds() else where(x <= 0, 0, x)


def safe_sqrt(x: Value) -> Value:
    """The square root, with a zero gradient at zero, as the norms have."""
    zero = x.eq(0)
    return where(zero, 0, ops.sqrt(where(zero, 1, x)))


def numel(x: Value) -> Number:
    return ops.product(x.shape)


def filled(x: Value, value: Any, shape: Sequence[Number] | None = None, dtype: DType | None = None) -> Value:
    return ops.full(value, *(x.shape if shape is None else shape), dtype=dtype or x.dtype, device=x.device)


def replaced(shape: Sequence[Any], axis: int, *new: Any) -> list[Any]:
    return [*shape[:axis], *new, *shape[axis + 1 :]]


def has_shape(x: Value, shape: Sequence[Number]) -> bool:
    return x.type.shape == tuple(size.type.value if isinstance(size, Value) else size for size in shape)


def reshape(x: Value, shape: Sequence[Number]) -> Value:
    return x if has_shape(x, shape) else ops.reshape(x, *shape)


def expand(x: Value, shape: Sequence[Number]) -> Value:
    return x if has_shape(x, shape) else ops.expand(x, *shape)


def flat(x: Value) -> Value:
    return reshape(x, [numel(x)])


def with_axis(x: Value) -> Value:
    """For operators that treat a tensor of rank 0 as one of rank 1."""
    return x if x.rank else unsqueeze(x, 0)


def unsqueeze(x: Value, *axes: int) -> Value:
    for axis in axes:
        x = ops.unsqueeze(x, axis=axis)
    return x


def with_rank(x: Value, rank: int) -> Value:
    return unsqueeze(x, *[0] * (rank - x.rank))


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along that axis of a tensor of that rank."""
    return unsqueeze(vector, *range(1, rank - axis))


def positions(x: Value, axis: int) -> Value:
    return along(ops.iota(x.size(axis), device=x.device), axis, x.rank)


def permute(x: Value, order: Sequence[int]) -> Value:
    order = tuple(order)
    return x if order == tuple(range(x.rank)) else ops.permute(x, dims=order)


def move(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    return permute(x, [*order[:destination], source, *order[destination:]])


def swap(x: Value, a: int = -2, b: int = -1) -> Value:
    order = list(range(x.rank))
    order[a], order[b] = order[b], order[a]
    return permute(x, order)


def select(x: Value, axis: int, position: Number) -> Value:
    return ops.select(x, position, axis=axis)


def narrow(x: Value, axis: int, start: Number, count: Number, step: Number = 1) -> Value:
    return ops.slice_(x, start, count, step, axes=(axis,))


def concat(parts: Sequence[Value], axis: int) -> Value:
    return ops.concat(*parts, axis=axis) if len(parts) > 1 else parts[0]


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def fold(x: Value, fn: str, axes: Sequence[int] | None = None, keep: Any = False) -> Value:
    axes = tuple(range(x.rank) if axes is None else sorted(axes))
    result = ops.reduce(x, fn=fn, axes=axes) if axes else x
    return unsqueeze(result, *axes) if keep else result


def average(x: Value, axes: Sequence[int] | None = None, keep: Any = False) -> Value:
    axes = range(x.rank) if axes is None else axes
    return fold(x, "sum", axes, keep) / ops.product(x.size(axis) for axis in axes)


def exact_average(x: Value, axes: Sequence[int]) -> Value:
    """The mean, with its axes kept. It is summed from the first element, so that of equal elements is exact."""
    first = ops.detach(x)
    for axis in axes:
        first = narrow(first, axis, 0, minimum(x.size(axis), 1))
    first = fold(first, "sum", axes, True)
    first = where(abs(first) < math.inf, first, 0)
    return first + average(x - first, axes, True)


def count(mask: Value, axes: Sequence[int] | None = None, keep: Any = False) -> Value:
    return fold(cast(mask, DType.int64), "sum", axes, keep)


def lookup(x: Value, *indices: Value, error: str = "IndexError", wrap: bool = False) -> Value:
    return ops.index(x, *indices, wrap=wrap, error=error)


def put(
    base: Value, value: Value, *indices: Value, combine: str = "set", error: str = "IndexError", wrap: bool = False
) -> Value:
    return ops.index_put(base, value, *indices, combine=combine, wrap=wrap, error=error)


def take(x: Value, axis: int, index: Value, error: str = "IndexError") -> Value:
    """`x` with the axis replaced by those of `index`."""
    picked = lookup(move(x, axis, 0), index, error=error)
    rank = index.rank
    return permute(picked, [*range(rank, rank + axis), *range(rank), *range(rank + axis, picked.rank)])


def select_all(x: Value, axis: int, index: Value, error: str = "IndexError") -> Value:
    """`take`, as `index_select` does it: in half precision, the gradients of a slice are summed before they round."""
    result = take(x, axis, index, error)
    if not (x.dtype.is_half and x.rank > 1 and MODE.get().takes_gradients):
        return result
    return ops.keep_history(result, ops.cast(take(ops.cast(x, dtype=DType.float32), axis, index, error), dtype=x.dtype))


def grid(index: Value, axis: int) -> list[Value]:
    """The full coordinates that `gather` and `scatter` mean by an index along one axis."""
    return [index if other == axis else positions(index, other) for other in range(index.rank)]


def gather(x: Value, axis: int, index: Value) -> Value:
    return lookup(x, *grid(index, axis), error="RuntimeError")


def true_places(mask: Value) -> list[Value]:
    found = ops.nonzero(mask)
    return [select(found, 1, axis) for axis in range(mask.rank)]


def broadcast_shape(*shapes: Sequence[Number]) -> list[Number]:
    result: list[Number] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            before = result[axis]
            if surely(same(before, 1)):
                result[axis] = size
            elif not surely(same(size, 1)) and not surely(same(size, before)):
                fits = same(size, before) | same(size, 1) | same(before, 1)
                require(fits, "the sizes ", before, " and ", size, f" do not broadcast at dimension {axis}")
                result[axis] = ops.apply("broadcast", before, size)
    return result


def broadcast(*tensors: Value) -> list[Value]:
    shape = broadcast_shape(*(x.shape for x in tensors))
    return [expand(x, shape) for x in tensors]


def pad(x: Value, widths: dict[int, tuple[Number, Number]], value: Any = 0) -> Value:
    """`x` amid a constant. `widths` has, by axis, how much goes before and after it; none is negative."""
    widths = {axis: pair for axis, pair in sorted(widths.items()) if not surely(same(pair[0] + pair[1], 0))}
    if not widths:
        return x
    shape = [size + sum(widths.get(axis, ())) for axis, size in enumerate(x.shape)]
    bounds = [bound for axis, (before, _) in widths.items() for bound in (before, x.size(axis), 1)]
    return ops.update(filled(x, value, shape), x, *bounds, axes=tuple(widths), combine="set")


def either(condition: Any, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    """One of two tensors of one dtype and rank, by a bool that may be known only at run time."""
    return structure.branch(condition, lambda: [then()], lambda: [otherwise()])[0]


def build_list(length: Number, make: Callable[[Number], Any]) -> Any:
    """`make(i)` for each position: a tuple if the length is known, else a list value."""
    if isinstance(length := ops.known(length), int):
        return tuple(make(place) for place in range(length))
    builder = current()
    with builder.inside(Region([Value(ScalarType(int, sizes.symbol()))])) as trial:
        since = sizes.newest(trial.params[0].type.value)
        found = as_value(make(trial.params[0])).type
    item = types.map_dims(found, lambda dim: dim if sizes.newest(dim) < since else None)
    (made,) = structure.count_up(length, [ops.list_new(item=item)], lambda i, rest: [ops.list_append(rest, make(i))])
    builder.remember(("length", made), ops.scalar(length, 0, fn="maximum"))  # `list_len` would lose what is known.
    return made
