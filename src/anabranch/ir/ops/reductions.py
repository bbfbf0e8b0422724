"""Operations along axes: reductions, scans, sorting and the matrix product. Results keep the operand's dtype."""

from __future__ import annotations

from anabranch.ir import sizes
from anabranch.ir.dtypes import DType
from anabranch.ir.op import Checks, expect, primitive
from anabranch.ir.ops.elementwise import alike, broadcast_shapes
from anabranch.ir.ops.movement import replaced, require_expands
from anabranch.ir.ops.tensors import check_axes, ints, shape_from
from anabranch.ir.types import TensorType, Type


def _require_elements(c: Checks, x: TensorType, axis: int, fn: str) -> None:
    c.require(sizes.less(0, x.shape[axis]), f"{fn}(): expected reduction dim {axis} to have non-zero size", IndexError)


@primitive()
def reduce(c: Checks, x: TensorType, *, fn: str, axes: tuple[int, ...]) -> Type:
    """Fold `axes` away with "sum", "prod", "max" or "min", or for bools with "any" or "all".

    "max" and "min" pass NaN on, share the gradient among ties, and raise IndexError on an empty axis.
    """
    check_axes(x, *axes)
    expect(fn in (("any", "all") if x.dtype is DType.bool else ("sum", "prod", "max", "min")), "no {} of {}", fn, x)
    for axis in axes if fn in ("max", "min") else ():
        _require_elements(c, x, axis, fn)
    return x.with_shape(dim for axis, dim in enumerate(x.shape) if axis not in axes)


@primitive(many=True)
def arg_reduce(c: Checks, x: TensorType, *, fn: str, axis: int) -> list[Type]:
    """The "max" or "min" of an axis and its int64 position: the first among ties, and NaN beats every number."""
    check_axes(x, axis)
    expect(fn in ("max", "min") and x.dtype is not DType.bool, "no {} of {}", fn, x)
    _require_elements(c, x, axis, fn)
    values = x.with_shape(replaced(x.shape, axis))
    return [values, values.with_dtype(DType.int64)]


@primitive()
def sum_to(c: Checks, x: TensorType, *shape: Type) -> Type:
    """Undo a broadcast: sum each axis whose target size is 1 at run time. The rank stays."""
    new = shape_from(c, shape)
    expect(len(new) == x.rank, "sum_to keeps the rank")
    require_expands(c, new, x.shape)
    return x.with_shape(new)


@primitive()
def scan(c: Checks, x: TensorType, *, fn: str, axis: int) -> Type:
    """The running "sum", "prod", "max" or "min", with each element included.

    A "rounded_sum" of float32, for drawing by it, rounds at each step where "sum" works in float64.
    It has no derivative.
    """
    check_axes(x, axis)
    expect(
        fn in ("sum", "rounded_sum", "prod", "max", "min") and x.dtype is not DType.bool, "no running {} of {}", fn, x
    )
    return x


TIES = ("stable", "sort", "topk", "unsorted topk")


@primitive()
def argsort(c: Checks, x: TensorType, count: Type, *, axis: int, descending: bool, ties: str = "stable") -> Type:
    """The first `count` positions of a sort, as int64. NaN is the largest value.

    Equal elements keep their order, or get the one that this function of PyTorch gives them.
    """
    expect(ties in TIES, "no order of ties is called {!r}", ties)
    check_axes(x, axis)
    (kept,) = ints([count])
    for known in (sizes.at_most(0, kept), sizes.at_most(kept, x.shape[axis])):
        c.require(known, "selected index k out of range")
    return TensorType(DType.int64, replaced(x.shape, axis, kept), x.device)


@primitive()
def matmul(c: Checks, a: TensorType, b: TensorType) -> Type:
    """Both have rank 2 or more, and the leading axes broadcast."""
    expect(alike(a, b).dtype is not DType.bool and min(a.rank, b.rank) >= 2, "no product of {} and {}", a, b)
    c.require(sizes.equal(a.shape[-1], b.shape[-2]), f"shapes {a.shape} and {b.shape} cannot be multiplied")
    return a.with_shape((*broadcast_shapes(c, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))
