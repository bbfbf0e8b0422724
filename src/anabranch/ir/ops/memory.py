"""Storages and writes, as the program made them. Purification removes all of these.

Until then, a tensor value is a reference: an operation with the `view` trait shares its operand's storage, regions,
calls and lists pass references on, and every other operation (`constant` too) allocates each time that it runs.
"""

from __future__ import annotations

from anabranch.ir import sizes
from anabranch.ir.dtypes import DType
from anabranch.ir.op import Checks, expect, primitive
from anabranch.ir.ops.elementwise import alike
from anabranch.ir.ops.movement import require_expands, reshape
from anabranch.ir.ops.tensors import check_axes, shape_from
from anabranch.ir.types import BOOL, ScalarType, TensorType, Type


@primitive(effect=True, many=True)
def write(
    c: Checks, target: TensorType, value: TensorType, *sources: TensorType, tracked: bool, masked: bool = False
) -> list[Type]:
    """`target.copy_(value)`. Untracked, as under `no_grad`, the elements change and their gradient history stays.

    The `sources` are what `value` was computed from. Eager refuses one that overlaps the target in part. If the
    write is `masked`, the last of them is a bool tensor outside which the value is the target's, and is not stored.
    """
    alike(target, value)
    expect(not masked or (bool(sources) and sources[-1].dtype is DType.bool), "a masked write ends with its mask")
    require_expands(c, value.shape, target.shape)
    return []


@primitive(view=True)
def view(c: Checks, x: TensorType, *shape: Type) -> Type:
    """`Tensor.view`: a `reshape` that always aliases, and that eager refuses where the strides do not allow it."""
    return reshape.rule(c, x, *shape)


@primitive(view=True)
def gather_view(c: Checks, x: TensorType, places: TensorType) -> Type:
    """Any other view (`diagonal`, `unfold`): `places` holds row-major positions in `x`, all in range."""
    expect(places.dtype is DType.int64, "places are int64")
    return x.with_shape(places.shape)


@primitive(view=True)
def as_strided(c: Checks, x: TensorType, offset: Type, *axes: Type) -> Type:
    """A view of a flat tensor, given an offset, then the sizes, then the strides. All its places are in range."""
    expect(x.rank == 1 and len(axes) % 2 == 0, "a strided view needs a flat tensor, and a stride for each size")
    return x.with_shape(shape_from(Checks(), axes[: len(axes) // 2]))


@primitive(view=True)
def contiguous(c: Checks, x: TensorType) -> Type:
    """`x` itself if it is row-major in memory, else a copy."""
    return x


@primitive()
def clone(c: Checks, x: TensorType) -> Type:
    """A copy, with the order of strides that `x` has."""
    return x


@primitive()
def arranged(c: Checks, x: TensorType, *models: TensorType, rule: str, depths: tuple[int, ...] = ()) -> Type:
    """A copy whose order of strides follows from that of the models, by a rule of `passes.memory.strides.layouts`.

    Given a depth for each axis, the deeper ones lie further inside, and the rule orders only those of equal depth.
    """
    expect(len(depths) in (0, x.rank), "{} are not depths of the axes of {}", depths, x)
    return x


@primitive()
def stride(c: Checks, x: TensorType, *, axis: int) -> Type:
    """The stride that eager gives this axis."""
    check_axes(x, axis)
    return ScalarType(int, sizes.symbol())


@primitive()
def has_order(c: Checks, x: TensorType, *, order: tuple[int, ...]) -> Type:
    """Whether `x` lies in memory without gaps, with its axes in this order. Eager picks some kernels by that."""
    expect(sorted(order) == list(range(x.rank)), "{} is no order of the axes of {}", order, x)
    return BOOL


LAYOUT_QUERIES = (stride, has_order)
