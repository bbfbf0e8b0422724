"""Lists of run-time length. They are immutable values: each change gives a new list.

A negative position counts from the end, and a position out of range is an IndexError, as in Python.
"""

from __future__ import annotations

from anabranch.ir import sizes
from anabranch.ir.dtypes import DType
from anabranch.ir.op import Checks, expect, primitive
from anabranch.ir.ops.movement import replaced
from anabranch.ir.ops.tensors import check_axes, ints
from anabranch.ir.types import ListType, ScalarType, TensorType, Type, common


def _require_position(c: Checks, position: Type) -> None:
    ints([position])
    c.require(None, "list index out of range", IndexError)


@primitive()
def list_new(c: Checks, *items: Type, item: Type) -> Type:
    for other in items:
        item = common(item, other)
    return ListType(item)


@primitive()
def list_len(c: Checks, items: ListType) -> Type:
    expect(isinstance(items, ListType), "{} is not a list", items)
    return ScalarType(int, sizes.symbol())


@primitive()
def list_get(c: Checks, items: ListType, position: Type) -> Type:
    _require_position(c, position)
    return items.item


@primitive()
def list_set(c: Checks, items: ListType, position: Type, value: Type) -> Type:
    _require_position(c, position)
    return ListType(common(items.item, value))


@primitive()
def list_append(c: Checks, items: ListType, value: Type) -> Type:
    return ListType(common(items.item, value))


@primitive()
def list_insert(c: Checks, items: ListType, position: Type, value: Type) -> Type:
    """The position is clamped, as in Python."""
    ints([position])
    return ListType(common(items.item, value))


@primitive()
def list_delete(c: Checks, items: ListType, position: Type) -> Type:
    _require_position(c, position)
    return ListType(items.item)


@primitive()
def list_slice(c: Checks, items: ListType, start: Type, count: Type, step: Type) -> Type:
    """The items at start, start + step, ...: none of these positions is negative, and the step may be."""
    ints([count, step])
    _require_position(c, start)
    return ListType(items.item)


@primitive()
def list_concat(c: Checks, first: ListType, second: ListType) -> Type:
    return ListType(common(first.item, second.item))


def _tensor_items(c: Checks, items: ListType) -> TensorType:
    expect(isinstance(items.item, TensorType), "{} is not a list of tensors", items)
    assert isinstance(items.item, TensorType)
    c.require(None, "the list is empty, or the sizes of its tensors do not match")
    return items.item


@primitive()
def list_stack(c: Checks, items: ListType) -> Type:
    """Stack along a new first axis. No items, or unequal shapes, are a RuntimeError."""
    item = _tensor_items(c, items)
    return item.with_shape((sizes.symbol(1), *item.shape))


@primitive()
def list_cat(c: Checks, items: ListType, *, axis: int) -> Type:
    """Concatenate. No items are a ValueError, and other sizes that differ a RuntimeError."""
    item = _tensor_items(c, items)
    check_axes(item, axis)
    return item.with_shape(replaced(item.shape, axis, None))


@primitive()
def list_tensor(c: Checks, items: ListType, *, dtype: DType, device: str) -> Type:
    """A tensor of rank 1 from a list of Python numbers."""
    expect(isinstance(items.item, ScalarType), "{} is not a list of numbers", items)
    return TensorType(dtype, (None,), device)
