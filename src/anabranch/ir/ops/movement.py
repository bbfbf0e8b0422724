"""Operations that rearrange, select and replace elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.ir import sizes
from anabranch.ir.dtypes import DType
from anabranch.ir.op import Checks, expect, primitive
from anabranch.ir.ops.elementwise import alike, broadcast_shapes
from anabranch.ir.ops.tensors import check_axes, ints, shape_from
from anabranch.ir.sizes import Dim
from anabranch.ir.types import TensorType, Type

INDEX_ERRORS = {"IndexError": IndexError, "RuntimeError": RuntimeError}


def replaced(shape: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    return (*shape[:axis], *new, *shape[axis + 1 :])


def require_expands(c: Checks, shape: Sequence[Dim], target: Sequence[Dim]) -> None:
    if len(shape) > len(target):
        c.require(False, f"the shape {list(shape)} does not expand to {list(target)}")
    for have, want in zip(reversed(shape), reversed(target), strict=False):
        if have == want or have == 1:
            continue
        cases = sizes.equal(have, 1), sizes.equal(have, want)
        known = True if True in cases else None if None in cases else False
        c.require(known, f"the shape {list(shape)} does not expand to {list(target)}")


@primitive(view=True)
def reshape(c: Checks, x: TensorType, *shape: Type) -> Type:
    """The same elements in row-major order. There is no -1. It aliases `x` where eager's `reshape` would."""
    new = shape_from(c, shape)
    c.require(sizes.equal(sizes.product(x.shape), sizes.product(new)), f"shape {list(new)} is invalid for {x.shape}")
    return x.with_shape(new)


@primitive(view=True)
def permute(c: Checks, x: TensorType, *, dims: tuple[int, ...]) -> Type:
    check_axes(x, *dims)
    expect(len(dims) == x.rank, "{} is not a permutation of {}", dims, x)
    return x.with_shape(x.shape[axis] for axis in dims)


@primitive(view=True)
def unsqueeze(c: Checks, x: TensorType, *, axis: int) -> Type:
    expect(type(axis) is int and 0 <= axis <= x.rank, "no axis {} beside {}", axis, x)
    return x.with_shape((*x.shape[:axis], 1, *x.shape[axis:]))


@primitive(view=True)
def expand(c: Checks, x: TensorType, *shape: Type) -> Type:
    """Broadcast to a shape of the same or a higher rank."""
    new = shape_from(c, shape)
    require_expands(c, x.shape, new)
    return x.with_shape(new)


@primitive(view=True)
def select(c: Checks, x: TensorType, position: Type, *, axis: int) -> Type:
    """One position of an axis, which goes. A negative position counts from the end."""
    check_axes(x, axis)
    (at,), length = ints([position]), x.shape[axis]
    message = f"index {at} is out of bounds for dimension {axis} with size {length}"
    c.require(sizes.less(at, length), message, IndexError)
    c.require(sizes.at_most(-length, at), message, IndexError)
    return x.with_shape(replaced(x.shape, axis))


def _require_window(c: Checks, length: Dim, start: Dim, count: Dim, step: Dim) -> None:
    message = f"{count} elements from {start} in steps of {step} do not fit in {length}"
    for known in (sizes.at_most(0, count), sizes.at_most(1, step)):
        c.require(known, message)
    if count != 0:
        for known in (sizes.at_most(0, start), sizes.less(start + (count - 1) * step, length)):
            c.require(known if known or sizes.lower(count) > 0 else None, message)


@primitive(view=True)
def slice_(c: Checks, x: TensorType, *bounds: Type, axes: tuple[int, ...]) -> Type:
    """A window, given as (start, count, step) for each of `axes`.

    Nothing is clamped. A step is positive, and the window lies inside the axis unless its count is 0.
    """
    check_axes(x, *axes)
    expect(len(bounds) == 3 * len(axes), "each axis needs a start, a count and a step")
    shape, known = list(x.shape), ints(bounds)
    for place, axis in enumerate(axes):
        _require_window(c, x.shape[axis], *known[3 * place : 3 * place + 3])
        shape[axis] = known[3 * place + 1]
    return x.with_shape(shape)


@primitive()
def update(c: Checks, base: TensorType, value: TensorType, *bounds: Type, axes: tuple[int, ...], combine: str) -> Type:
    """`base` with a window, given as for `slice`, replaced by `value` ("set") or increased by it ("add").

    `value` has the rank of `base`, and expands to the window.
    """
    expect(
        combine in ("set", "add") and alike(base, value).rank == value.rank, "no {} of {} in {}", combine, value, base
    )
    require_expands(c, value.shape, slice_.rule(c, base, *bounds, axes=axes).shape)
    return base


@primitive()
def flip(c: Checks, x: TensorType, *, axes: tuple[int, ...]) -> Type:
    check_axes(x, *axes)
    return x


@primitive()
def concat(c: Checks, *parts: TensorType, axis: int) -> Type:
    first = alike(*parts)
    check_axes(first, axis)
    shape = list(first.shape)
    for part in parts[1:]:
        expect(part.rank == first.rank, "the parts have one rank")
        for place, dim in enumerate(part.shape):
            if place != axis:
                c.require(sizes.equal(shape[place], dim), f"sizes of tensors must match except in dimension {axis}")
            shape[place] = shape[place] + dim if place == axis else dim if isinstance(dim, int) else shape[place]
    return first.with_shape(shape)


@primitive()
def index(c: Checks, x: TensorType, *indices: TensorType, wrap: bool, error: str) -> Type:
    """`x[i, j, ...]`: int64 tensors, which broadcast together, index the leading axes.

    With `wrap`, a negative index counts from the end. An index out of range raises the `error` of `INDEX_ERRORS`,
    and so do indices that do not broadcast.
    """
    expect(0 < len(indices) <= x.rank and all(i.dtype is DType.int64 for i in indices), "bad indices for {}", x)
    c.require(None, "index out of range", INDEX_ERRORS[error])
    return x.with_shape((*broadcast_shapes(c, *(i.shape for i in indices)), *x.shape[len(indices) :]))


@primitive()
def index_put(
    c: Checks, base: TensorType, value: TensorType, *indices: TensorType, combine: str, wrap: bool, error: str
) -> Type:
    """`base` with the elements that `index` would pick combined with `value`, which expands to them.

    Repeated indices apply in row-major order, so under "set" the last one wins.
    """
    expect(combine in ("set", "add", "mul", "maximum", "minimum"), "no combination {!r}", combine)
    require_expands(c, value.shape, index.rule(c, alike(base, value), *indices, wrap=wrap, error=error).shape)
    return base


@primitive()
def nonzero(c: Checks, x: TensorType) -> Type:
    """The places of the true elements of a bool tensor, in row-major order, as int64 [count, rank]."""
    expect(x.dtype is DType.bool, "nonzero takes a bool tensor")
    return TensorType(DType.int64, (sizes.symbol(), x.rank), x.device)
