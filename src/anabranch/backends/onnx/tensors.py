"""Indexing, reductions, lists and random numbers, in the forms that ONNX has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from anabranch.backends.onnx.appends import known_items
from anabranch.ir import DType, Op, Value, ops, structure
from anabranch.ir.ops import apply, product
from anabranch.ir.types import erase

RULES: dict[Op, Callable[..., Any]] = {}
# These take the results of the ONNX operator too, and put back the NaNs that ONNX Runtime may lose.
REPAIRS: dict[Op, Callable[..., Any]] = {}
_COMBINE = {"prod": "mul", "max": "maximum", "min": "minimum"}
where = functools.partial(apply, "where")


def _rule(op: Op, table: dict[Op, Callable[..., Any]] = RULES) -> Callable[[Callable[..., Any]], Any]:
    return lambda define: table.setdefault(op, define)


def _as(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else ops.cast(x, dtype=dtype)


def _part(x: Value, axis: int, start: Any, count: Any, step: Any = 1) -> Value:
    return ops.slice_(x, start, count, step, axes=(axis,))


def _any(x: Value) -> Value:
    return ops.item(ops.reduce(x, fn="any", axes=tuple(range(x.rank))))


def _flat_index(x: Value, indices: Sequence[Value], wrap: bool) -> Value:
    """Row-major positions among the leading axes."""
    flat = None
    for axis, index in enumerate(indices):
        index = where(index < 0, index + x.size(axis), index) if wrap else index
        flat = index if flat is None else flat * x.size(axis) + index
    assert flat is not None
    return flat


@_rule(ops.index)
def _index(x: Value, *indices: Value, wrap: bool, error: str) -> Value | None:
    if len(indices) == 1:
        return None
    rows = ops.reshape(x, product(x.shape[: len(indices)]), *x.shape[len(indices) :])
    return ops.index(rows, _flat_index(x, indices, wrap), wrap=True, error=error)


@_rule(ops.index_put)
def _index_put(base: Value, value: Value, *indices: Value, combine: str, wrap: bool, error: str) -> Value | None:
    """The legal form has a matrix, a vector of rows in range, and a value for each of their elements."""
    if base.dtype is DType.bool and combine != "set":
        counts = (_as(x, DType.int64) for x in (base, value))
        return ops.index_put(*counts, *indices, combine=combine, wrap=wrap, error=error) > 0
    if base.rank == 2 and not wrap and [i.rank for i in indices] == [1]:
        if value.type.shape == (indices[0].type.shape[0], base.type.shape[1]):
            return None
    flat, rest = _flat_index(base, indices, wrap), base.shape[len(indices) :]
    count, width = product(flat.shape), product(rest)
    for have, want in zip(reversed(value.shape), reversed((*flat.shape, *rest)), strict=False):
        structure.require(apply("eq", have, 1) | apply("eq", have, want), RuntimeError, "the value has a wrong shape")
    rows = ops.reshape(base, product(base.shape[: len(indices)]), width)
    values = ops.reshape(ops.expand(value, *flat.shape, *rest), count, width)
    done = ops.index_put(rows, values, ops.reshape(flat, count), combine=combine, wrap=False, error=error)
    return ops.reshape(done, *base.shape)


@_rule(ops.index_put, REPAIRS)
def _repair_index_put(results: list[Value], base: Value, value: Value, rows: Value, *, combine: str, **how: Any) -> Any:
    if combine not in ("maximum", "minimum"):
        return None
    lost = ops.index_put(base.ne(base), value.ne(value), rows, combine="add", **how)
    return where(lost, math.nan, results[0])


@_rule(ops.update)
def _update(base: Value, value: Value, *bounds: Value, axes: tuple[int, ...], combine: str) -> Value:
    if not axes:
        value = ops.expand(value, *base.shape)
        return value if combine == "set" else base | value if base.dtype is DType.bool else base + value
    (start, count, step, *others), axis = bounds, axes[0]
    start = where(count.eq(0), 0, start)
    window = ops.update(_part(base, axis, start, count, step), value, *others, axes=axes[1:], combine=combine)
    if step.constant == 1:
        after = _part(base, axis, start + count, base.size(axis) - start - count)
        return ops.reshape(ops.concat(_part(base, axis, 0, start), window, after, axis=axis), *base.shape)
    front = (axis, *(other for other in range(base.rank) if other != axis))
    rows = ops.iota(count, device=base.device) * step + start
    moved = [ops.permute(x, dims=front) for x in (base, window)]
    done = ops.index_put(*moved, rows, combine="set", wrap=False, error="IndexError")
    return ops.permute(done, dims=tuple(map(front.index, range(base.rank))))


@_rule(ops.sum_to)
def _sum_to(x: Value, *shape: Value) -> Value:
    for axis, size in enumerate(shape):

        def summed(x: Value = x, axis: int = axis) -> list[Value]:
            return [ops.unsqueeze(ops.reduce(x, fn="sum", axes=(axis,)), axis=axis)]

        (x,) = structure.branch(size.eq(x.size(axis)), lambda x=x: [x], summed)  # type: ignore[misc]
    return ops.reshape(x, *shape)


@_rule(ops.reduce)
def _reduce(x: Value, *, fn: str, axes: tuple[int, ...]) -> Value | None:
    if not axes:
        return x
    if fn in ("any", "all"):
        count = ops.reduce(_as(x if fn == "any" else ~x, DType.float32), fn="sum", axes=axes)
        return count > 0 if fn == "any" else count.eq(0)
    if not x.dtype.is_integer:
        return None
    # ONNX Runtime reduces integers through floats, which rounds large ones and does not wrap.
    for axis in sorted(axes, reverse=True):
        if fn in ("max", "min"):
            x = ops.arg_reduce(x, fn=fn, axis=axis)[0]
        else:
            shape = [1 if place == axis else size for place, size in enumerate(x.shape)]
            start = ops.full(int(fn == "prod"), *shape, dtype=x.dtype, device=x.device)
            x = ops.select(ops.scan(ops.concat(start, x, axis=axis), fn=fn, axis=axis), -1, axis=axis)
    return x


@_rule(ops.reduce, REPAIRS)
def _repair_reduce(results: list[Value], x: Value, *, fn: str, axes: tuple[int, ...]) -> Value | None:
    return where(ops.reduce(x.ne(x), fn="any", axes=axes), math.nan, results[0]) if fn in ("max", "min") else None


@_rule(ops.arg_reduce, REPAIRS)
def _repair_arg_reduce(results: list[Value], x: Value, *, fn: str, axis: int) -> list[Value]:
    found, first = ops.arg_reduce(_as(x.ne(x), DType.int32), fn="max", axis=axis)
    return [where(found > 0, math.nan, results[0]), where(found > 0, first, results[1])]


@_rule(ops.max_pool, REPAIRS)
def _repair_max_pool(results: list[Value], x: Value, **geometry: Any) -> list[Value]:
    exact = ops.max_pool.decomposition
    assert exact
    return structure.branch(_any(~(x > -math.inf)), lambda: [exact(x, **geometry)], lambda: results)


@_rule(ops.scan)
def _scan(x: Value, *, fn: str, axis: int) -> Value | None:
    """ONNX has only the running sum. The others double their reach in each round."""
    if fn in ("sum", "rounded_sum"):
        return None if fn == "sum" else ops.scan(x, fn="sum", axis=axis)
    if fn == "prod" and x.dtype is DType.float32:  # As in PyTorch; and a product of later factors may not fit.
        return _as(ops.scan(_as(x, DType.float64), fn=fn, axis=axis), x.dtype)
    length = x.size(axis)

    def step(y: Value, reach: Value) -> list[Value]:
        combined = apply(_COMBINE[fn], _part(y, axis, 0, length - reach), _part(y, axis, reach, length - reach))
        y = ops.reshape(ops.concat(_part(y, axis, 0, reach), combined, axis=axis), *x.shape)
        return [2 * reach < length, y, 2 * reach]

    return structure.repeat(length > 1, [x, 1], step)[0]


@_rule(ops.list_set)
def _list_set(items: Value, position: Value, value: Value) -> Value:
    position = where(position < 0, position + ops.list_len(items), position)
    return ops.list_insert(ops.list_delete(items, position), position, value)


@_rule(ops.list_slice)
def _list_slice(items: Value, start: Value, count: Value, step: Value) -> Value:
    empty = ops.list_new(item=erase(items.type.item))
    return structure.count_up(
        count, [empty], lambda i, new: [ops.list_append(new, ops.list_get(items, start + i * step))]
    )[0]


@_rule(ops.list_concat)
def _list_concat(first: Value, second: Value) -> Value:
    if (items := known_items(second)) is not None:
        return functools.reduce(ops.list_append, items, first)
    count = ops.list_len(second)
    return structure.count_up(count, [first], lambda i, new: [ops.list_append(new, ops.list_get(second, i))])[0]


@_rule(ops.random)
def _random(a: Value, b: Value, *shape: Value, kind: str, dtype: DType, device: str) -> Value | None:
    """The legal form is a float64 vector, uniform in [0, 1)."""
    if (kind, a.constant, b.constant, dtype, len(shape)) == ("uniform", 0, 1, DType.float64, 1):
        return None

    def uniform() -> Value:
        return ops.reshape(
            ops.random(0.0, 1.0, product(shape), kind="uniform", dtype=DType.float64, device=device), *shape
        )

    draws = uniform()
    if kind in ("normal", "serial_normal"):
        return _as(a + b * ops.sqrt(-2 * ops.log(1 - draws)) * ops.cos(2 * math.pi * uniform()), dtype)
    if kind == "permutation":
        return _as(ops.argsort(draws, shape[0], axis=0, descending=False), dtype)
    if kind == "integer":
        return _as(apply("minimum", _as(draws * (b - a), DType.int64) + a, b - 1), dtype)
    if kind == "uniform":  # Rounding to a narrower type must not reach the open end.
        values = _as(a + draws * (b - a), dtype)
        return where(values < b, values, a)
    return _as(draws < a if kind == "bernoulli" else -ops.log1p(-draws) / a, dtype)


@_rule(ops.fft)
def _fft(x: Value, length: Value, *, kind: str) -> Value | None:
    """Every kind as a forward transform of a batch in float64, since ONNX Runtime loses digits at odd lengths."""
    if kind == "forward" and x.rank == 3 and x.dtype is DType.float64:
        return None
    if kind == "real_forward":
        whole = ops.fft(ops.pairs_of(x, ops.like(x, 0)), length, kind="forward")
        return _part(whole, x.rank - 1, 0, length // 2 + 1)
    axis, last = x.rank - 2, x.rank - 1
    if kind == "real_inverse":
        rest = ops.flip(_part(x, axis, 1, length - (length // 2 + 1)), axes=(axis,))
        mirrored = ops.pairs_of(ops.select(rest, 0, axis=last), -ops.select(rest, 1, axis=last))
        return ops.select(ops.fft(ops.concat(x, mirrored, axis=axis), length, kind="inverse"), 0, axis=last)
    if kind == "inverse":
        return ops.flip(ops.fft(ops.flip(x, axes=(last,)), length, kind="forward"), axes=(last,))
    batch = ops.reshape(_as(x, DType.float64), ops.product(x.shape[:-2]), length, 2)
    return ops.reshape(_as(ops.fft(batch, length, kind="forward"), x.dtype), *x.shape)


@_rule(ops.bernoulli)
def _bernoulli(chance: Value) -> Value:
    draws = ops.random(0.0, 1.0, *chance.shape, kind="uniform", dtype=DType.float64, device=chance.device)
    return _as(draws < _as(chance, DType.float64), chance.dtype)
