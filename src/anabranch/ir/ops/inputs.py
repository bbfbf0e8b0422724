"""Access to the memory of written inputs, which `passes.memory.overwrites` adds to a module that runs in this process.

`inputs` are places among the parameters of "main". A handle counts through their tensors, list items included.
That memory is row-major, and no other input overlaps it.
"""

from __future__ import annotations

from anabranch.ir.dtypes import DType
from anabranch.ir.op import Checks, expect, primitive
from anabranch.ir.ops.tensors import ints, shape_from
from anabranch.ir.types import TensorType, Type

COMBINATIONS = ("set", "add", "mul", "maximum", "minimum")


@primitive(effect=True, many=True)
def overwrite(
    c: Checks, handle: Type, value: TensorType, *place: Type, inputs: tuple[int, ...], combine: str
) -> list[Type]:
    """Store the elements of `value` in an input, and no others. Without a place, they are all of the input's.

    A place is a start, counted in elements, and then strides for the last axes of `value`. The start is an int, or an
    int64 tensor with the shape of the other axes. Places that repeat are combined in row-major order.
    """
    ints([handle, *place[1:]])
    expect(combine in COMBINATIONS, "no combination {!r}", combine)
    if place:
        start = place[0]
        expect(not isinstance(start, TensorType) or start.dtype is DType.int64, "starts are int64")
        leading = start.rank if isinstance(start, TensorType) else 0
        expect(leading + len(place) - 1 == value.rank, "each axis of {} needs a stride or starts", value)
    return []


@primitive(effect=True, many=True)
def load(c: Checks, handle: Type, *shape: Type, inputs: tuple[int, ...], dtype: DType, device: str) -> list[Type]:
    """An input in this shape. Like the parameter itself, it is good until the next `overwrite` of that input."""
    ints([handle])
    return [TensorType(dtype, shape_from(Checks(), shape), device)]


@primitive(effect=True, many=True)
def snapshot(c: Checks, x: Type) -> list[Type]:
    """A tensor or number, computed by now and outside the memory of any input, so that no `overwrite` changes it."""
    return [x]
