"""Algebraic identities. Each holds for every element, NaN and signed zeros too, and keeps every check and gradient.

A rule takes the new operands and the attributes of a node. It gives a simpler result, or None where it does not apply.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.ir import DType, Op, Value, ops, sizes
from anabranch.passes.memory.views import is_window

RULES: dict[Op, Callable[..., Any]] = {}
_EXACT = {DType.float64: float, DType.int64: int, DType.bool: bool}


def rule(*matched: Op) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(matched, function))
        return function

    return register


def _number(x: Value) -> Any:
    """The constant in a tensor of rank 0. A float that filled another dtype has been changed."""
    return None if x.dtype.is_complex or (isinstance(x.filling, float) and not x.dtype.is_float) else x.filling


def _has_shape(x: Value, shape: Sequence[Value]) -> bool:
    return x.type.shape == tuple(size.type.value for size in shape)


def _is_whole(x: Value, bounds: Sequence[Value], axes: Sequence[int]) -> bool:
    return [bound.type.value for bound in bounds] == [fact for axis in axes for fact in (0, x.type.shape[axis], 1)]


@rule(ops.add)
def add_nothing(a: Value, b: Value) -> Any:
    """Of the float zeros only -0.0 changes nothing, since -0.0 + 0.0 is 0.0."""
    for x, zero in ((a, _number(b)), (b, _number(a))):
        if zero == 0 and (x.dtype.is_integer or math.copysign(1, zero) < 0):
            return x
    return None


@rule(ops.sub)
def subtract_nothing(a: Value, b: Value) -> Any:
    return a if _number(b) == 0 and math.copysign(1, _number(b)) > 0 else None


@rule(ops.mul)
def multiply_by_one(a: Value, b: Value) -> Any:
    return a if _number(b) == 1 else b if _number(a) == 1 else None


@rule(ops.div)
def divide_by_one(a: Value, b: Value) -> Any:
    return a if _number(b) == 1 else None


@rule(ops.pow_)
def small_power(x: Value, exponent: Value) -> Any:
    """PyTorch multiplies for these exponents too."""
    power = _number(exponent)
    return x if power == 1 else x * x if power == 2 else x * x * x if power == 3 and x.dtype.itemsize > 2 else None


@rule(ops.neg)
def negate_twice(x: Value) -> Any:
    return (inner := x.made_by(ops.neg)) and inner.operands[0]


@rule(ops.not_)
def invert_twice(x: Value) -> Any:
    return (inner := x.made_by(ops.not_)) and inner.operands[0]


@rule(ops.where)
def choose_between_twins(condition: Value, a: Value, b: Value) -> Any:
    return a if a is b and condition.type.shape == a.type.shape and None not in a.type.shape else None


@rule(ops.scalar)
def fold_flags(*operands: Value, fn: str) -> Any:
    inner = operands[0].made_by(ops.scalar)
    if fn == "not" and inner and inner.attrs["fn"] == "not":
        return inner.operands[0]
    if fn in ("and", "or") and operands[0] is operands[1]:
        return operands[0]
    if fn == "where" and operands[1].constant is True and operands[2].constant is False:
        return operands[0]
    return None


@rule(ops.cast)
def needless_cast(x: Value, *, dtype: DType) -> Any:
    if x.dtype is dtype:
        return x
    filled = x.made_by(ops.full)
    if filled and _EXACT.get(x.dtype) is filled.operands[0].type.kind:
        return ops.full(*filled.operands, dtype=dtype, device=x.device)
    return None


@rule(ops.item)
def item_of_a_known_tensor(x: Value) -> Any:
    if filled := x.made_by(ops.full):
        return filled.operands[0] if _EXACT.get(x.dtype) is filled.operands[0].type.kind else None
    stored = x.made_by(ops.constant)
    return np.asarray(stored.attrs["value"]).item() if stored and x.dtype is not DType.bfloat16 else None


@rule(ops.to_device)
def stay_on_the_device(x: Value, *, device: str) -> Any:
    return x if x.device == device else None


@rule(ops.reshape)
def merge_reshapes(x: Value, *shape: Value) -> Any:
    source = x
    while not _has_shape(source, shape):
        inner = source.made_by(ops.reshape, ops.unsqueeze)
        if not inner or inner.fallible:
            return None if source is x else ops.reshape(source, *shape)
        source = inner.operands[0]
    return source


@rule(ops.expand, ops.sum_to)
def keep_the_shape(x: Value, *shape: Value) -> Any:
    return x if _has_shape(x, shape) else None


@rule(ops.permute)
def merge_permutes(x: Value, *, dims: tuple[int, ...]) -> Any:
    inner = x.made_by(ops.permute)
    if inner:
        x, dims = inner.operands[0], tuple(inner.attrs["dims"][axis] for axis in dims)
    return x if dims == tuple(range(x.rank)) else inner and ops.permute(x, dims=dims)


@rule(ops.select)
def select_through_a_view(x: Value, position: Value, *, axis: int) -> Any:
    """Undo an `unsqueeze`, or pick a matrix before transposing it, so that a loop sums gradients as a stack lies."""
    if (inner := x.made_by(ops.permute)) and axis == 0 and inner.attrs["dims"] == (0, 2, 1):
        return ops.permute(ops.select(inner.operands[0], position, axis=0), dims=(1, 0))
    inner = x.made_by(ops.unsqueeze)
    return inner.operands[0] if inner and inner.attrs["axis"] == axis and position.constant in (0, -1) else None


@rule(ops.slice_)
def merge_slices(x: Value, *bounds: Value, axes: tuple[int, ...]) -> Any:
    if _is_whole(x, bounds, axes):
        return x
    inner = x.made_by(ops.slice_)
    if not inner or inner.fallible or set(axes) & set(inner.attrs["axes"]):
        return None
    return ops.slice_(*inner.operands, *bounds, axes=(*inner.attrs["axes"], *axes))


@rule(ops.update)
def replace_nothing_or_everything(
    base: Value, value: Value, *bounds: Value, axes: tuple[int, ...], combine: str
) -> Any:
    """`x[i] += y` ends by assigning the view that it has changed to that same view."""
    if combine == "set" and is_window(value, base, bounds, axes):
        return base
    if base.type != value.type or not _is_whole(base, bounds, axes):
        return None
    return value if combine == "set" else None if base.dtype is DType.bool else base + value


@rule(ops.concat)
def concat_of_one(*parts: Value, axis: int) -> Any:
    return parts[0] if len(parts) == 1 else None


@rule(ops.flip, ops.reduce)
def no_axes(x: Value, *, axes: tuple[int, ...], fn: str = "") -> Any:
    return None if axes else x


@rule(ops.to_pairs)
def pairs_again(z: Value) -> Any:
    return (inner := z.made_by(ops.from_pairs)) and inner.operands[0]


@rule(ops.from_pairs)
def complex_again(x: Value) -> Any:
    return (inner := x.made_by(ops.to_pairs)) and inner.operands[0]


@rule(ops.detach)
def detach_once(x: Value, keeps_flag: bool = False) -> Any:
    is_detached = (inner := x.made_by(ops.detach)) and (keeps_flag or not inner.attrs)
    return x if is_detached or not (x.dtype.is_float or x.dtype.is_complex) else None


@rule(ops.list_len)
def length_of_a_literal(items: Value) -> Any:
    return (literal := items.made_by(ops.list_new)) and len(literal.operands)


@rule(ops.list_get)
def item_of_a_known_list(items: Value, position: Value) -> Any:
    literal, at = items.made_by(ops.list_new), position.type.value
    if literal and isinstance(at, int) and -len(literal.operands) <= at < len(literal.operands):
        return literal.operands[at]
    appended = items.made_by(ops.list_append)
    return appended.operands[1] if appended and sizes.equal(at, -1) else None
