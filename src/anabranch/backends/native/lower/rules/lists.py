"""Lists. A change takes over the old list, and so is made in place unless something else still holds it."""

from __future__ import annotations

from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Buffer, Expr, Size, affine, apply, expressions, routines
from anabranch.backends.native.lower import tensors
from anabranch.backends.native.lower.context import Lowering, rule
from anabranch.backends.native.lower.rules.movement import take_from_list
from anabranch.backends.native.lower.tensors import Stored, Tensor
from anabranch.ir import DType, Node

_SHIFTING = 100  # Nanoseconds, for moving the items behind a place.


def _length_of(items: Buffer) -> Expr:
    return Expr("length", DType.int64, detail=items)


def _length(low: Lowering, items: Buffer) -> Size:
    return low.integer(_length_of(items))


def _position(low: Lowering, items: Buffer, position: Size, message: str) -> Size:
    length = _length(low, items)
    place = low.wrapped(position, length)
    low.require(apply("inside", place, length), IndexError, message)
    return place


def _new(low: Lowering, node: Node, capacity: Size) -> Buffer:
    made, item = low.buffer(None), node.result.type.item
    low.add(loops.Call(routines.LIST_NEW, [loops.Own(made), loops.words(item), int(loops.has_block(item)), capacity]))
    return made


def _take(low: Lowering, node: Node, items: Buffer) -> Buffer:
    low.release_store(node)
    take_from_list(low, node)
    made = low.buffer(None)
    low.add(loops.Assign([(loops.Own(made), loops.Take(items))]))
    return made


@rule("list_new")
def _list_new(low: Lowering, node: Node, *items: Any) -> Buffer:
    made = _new(low, node, len(items))
    for position, (value, item) in enumerate(zip(node.operands, items, strict=True)):
        low.add(loops.PutItem(routines.LIST_INSERT, made, position, low.words([value], [item])))
    return made


@rule("list_len")
def _list_len(low: Lowering, node: Node, items: Buffer) -> Size:
    return _length(low, items)


@rule("list_get")
def _list_get(low: Lowering, node: Node, items: Buffer, position: Size) -> Any:
    place = low.facts["place", node] = _position(low, items, position, "list index out of range")
    (made,), places = low.places_for(node.results)
    low.add(loops.GetItem(items, place, places))
    return made


@rule("list_set")
def _list_set(low: Lowering, node: Node, items: Buffer, position: Size, item: Any) -> Buffer:
    items = low.facts.get(("vacated", node), items)
    place = _position(low, items, position, "list assignment index out of range")
    words, made = low.words(node.operands[2:], [item]), _take(low, node, items)
    low.add(loops.PutItem(routines.LIST_REPLACE, made, place, words))
    return made


@rule("list_append")
def _list_append(low: Lowering, node: Node, items: Buffer, item: Any) -> Buffer:
    words, made = low.words(node.operands[1:], [item]), _take(low, node, items)
    low.add(loops.PutItem(routines.LIST_INSERT, made, expressions.as_size(_length_of(made)), words))
    return made


@rule("list_insert")
def _list_insert(low: Lowering, node: Node, items: Buffer, position: Size, item: Any) -> Buffer:
    length = _length(low, items)
    place = low.integer(apply("minimum", apply("maximum", low.wrapped(position, length), 0), length))
    words, made = low.words(node.operands[2:], [item]), _take(low, node, items)
    low.add(loops.PutItem(routines.LIST_INSERT, made, place, words, cost=_SHIFTING))
    return made


@rule("list_delete")
def _list_delete(low: Lowering, node: Node, items: Buffer, position: Size) -> Buffer:
    place, made = _position(low, items, position, "pop index out of range"), _take(low, node, items)
    low.add(loops.Call(routines.LIST_DELETE, [loops.Slot(made), place], cost=_SHIFTING))
    return made


def _extend(low: Lowering, made: Buffer, items: Buffer, *bounds: Size) -> Buffer:
    low.add(loops.Call(routines.LIST_EXTEND, [loops.Slot(made), loops.Borrow(items), *bounds], is_timed=True))
    return made


@rule("list_slice")
def _list_slice(low: Lowering, node: Node, items: Buffer, start: Size, count: Size, step: Size) -> Buffer:
    length, last = _length(low, items), start + (count - 1) * step
    ends = apply("inside", start, length), expressions.natural(last), expressions.natural(length - 1 - last)
    inside = expressions.all_of(apply("lt", 0, count), *ends)
    low.require(expressions.any_of(apply("eq", count, 0), inside), IndexError, "list index out of range")
    return _extend(low, _new(low, node, count), items, start, count, step)


@rule("list_concat")
def _list_concat(low: Lowering, node: Node, first: Buffer, second: Buffer) -> Buffer:
    count = _length(low, second)
    return _extend(low, _take(low, node, first), second, 0, count, 1)


@rule("list_stack", "list_cat")
def _list_join(low: Lowering, node: Node, items: Buffer) -> Tensor:
    item, ((made,), places) = node.operands[0].type.item, low.places_for(node.results)
    arguments = [loops.Borrow(items), item.dtype.itemsize, item.rank, node.attrs.get("axis", -1), loops.Results(places)]
    low.add(loops.Call(routines.LIST_JOIN, arguments, is_timed=True, cost=affine.guess(affine.product(made.shape)) / 8))
    return made


@rule("list_tensor")
def _list_tensor(low: Lowering, node: Node, items: Buffer) -> Tensor:
    dtype, length = loops.NUMBERS[node.operands[0].type.item.kind], _length(low, items)
    words = low.buffer(dtype)
    low.add(loops.Assign([(loops.Data(words), loops.Contents(items)), (loops.Own(words), loops.Take(items))]))
    numbers = Stored(dtype, (length,), words, (8 // dtype.itemsize,))
    return low.copies(tensors.cast(numbers, node.attrs["dtype"]))[0]
