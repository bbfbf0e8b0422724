"""Gradients of list operations. Each costs what the operation itself does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from anabranch.autodiff.adjoints import Adjoint, add_item, dead_items, each, part_types
from anabranch.autodiff.rules.table import rule
from anabranch.autodiff.state import Gradients
from anabranch.autodiff.variables import inserting
from anabranch.ir import BOOL, INT, DType, Node, Value, ops, structure


def _change(d: Gradients, items: Value, change: Callable[..., Sequence[Value]]) -> None:
    d.change(items, lambda: dead_items(items.type, ops.list_len(items)), change)


def _give_items(d: Gradients, items: Value, count: Any, item: Callable[[Any], Adjoint], is_dense: bool) -> None:
    empty = [ops.list_new(item=part) for part in [*part_types(items.type.item), BOOL]]
    parts = structure.count_up(count, empty, lambda i, *parts: each(ops.list_append, parts, item=item(i)))
    d.add(items, Adjoint(tuple(parts), is_dense=is_dense))


@rule(ops.list_new)
def _new(d: Gradients, node: Node, adjoint: Adjoint) -> None:
    for place, value in enumerate(node.operands):
        d.add(value, adjoint.item(place))


@rule(ops.list_get)
def _get(d: Gradients, node: Node, adjoint: Adjoint) -> None:
    items, position = node.operands
    _change(d, items, lambda *parts: add_item(parts, position, adjoint))


@rule(ops.list_set)
def _set(d: Gradients, node: Node, adjoint: Adjoint) -> None:
    items, position, value = node.operands
    item = adjoint.item(position)
    d.add(items, Adjoint(tuple(each(ops.list_set, adjoint.parts, position, item=None))))
    d.add(value, item)


@rule(ops.list_append, ops.list_insert)
def _insert(d: Gradients, node: Node, adjoint: Adjoint) -> None:
    items, *where, value = node.operands
    position: Any = -1
    if where:
        last = ops.list_len(adjoint.parts[0]) - 1
        position = ops.apply("where", where[0] < 0, where[0] + last, where[0])
        position = ops.apply("minimum", ops.apply("maximum", position, 0), last)
    item = adjoint.item(position)
    d.add(items, replace(adjoint, parts=tuple(ops.list_delete(part, position) for part in adjoint.parts)))
    if adjoint.is_dense and value.is_tensor and item.tensor.type.shape != value.type.shape:
        d.give(value, lambda: ops.reshape(item.tensor, *value.shape))  # The list's type has forgotten those sizes.
    else:
        d.add(value, item)


@rule(ops.list_delete)
def _delete(d: Gradients, node: Node, adjoint: Adjoint) -> None:
    items, position = node.operands
    position = ops.apply("where", position < 0, position + ops.list_len(adjoint.parts[0]) + 1, position)
    d.add(items, Adjoint(tuple(each(ops.list_insert, adjoint.parts, position, item=None))))


@rule(ops.list_slice)
def _slice(d: Gradients, node: Node, adjoint: Adjoint) -> None:
    items, start, count, step = node.operands

    def add(i: Any, *parts: Value) -> list[Value]:
        return add_item(parts, start + i * step, adjoint.item(i))

    _change(d, items, lambda *parts: structure.count_up(count, parts, add))


@rule(ops.list_concat)
def _concat(d: Gradients, node: Node, adjoint: Adjoint) -> None:
    first, second = node.operands
    count, parts = ops.list_len(second), adjoint.parts
    if d.wants(second):
        _give_items(d, second, count, lambda i: adjoint.item(i - count), adjoint.is_dense)
    if d.wants(first):
        kept = structure.count_up(count, parts, lambda i, *parts: [ops.list_delete(part, -1) for part in parts])
        d.add(first, replace(adjoint, parts=tuple(kept)))


@rule(ops.list_stack)
def _stack(d: Gradients, node: Node, adjoint: Adjoint) -> None:
    g = adjoint.tensor
    _give_items(d, node.operands[0], g.size(0), lambda i: Adjoint((ops.select(g, i, axis=0),)), is_dense=True)


def _edges(items: Value, axis: int) -> Value:
    """Where each item starts in the concatenation, and where the last one ends."""

    def step(i: Any, edges: Value, end: Value) -> list[Any]:
        end = end + ops.list_get(items, i).size(axis)
        return [ops.list_append(edges, end), end]

    edges, _ = structure.count_up(ops.list_len(items), [ops.list_new(0, item=INT), 0], step)
    return ops.list_tensor(edges, dtype=DType.int64, device="cpu")


@rule(ops.list_cat)
def _cat(d: Gradients, node: Node, adjoint: Adjoint) -> None:
    (items,), axis = node.operands, node.attrs["axis"]
    if node not in d.extras:
        region = d.region_of[node]
        with inserting(region, region.nodes.index(node) + 1):
            d.extras[node] = _edges(items, axis)
    edges = d.extras[node]

    def item(i: Any) -> Adjoint:
        start, end = (ops.item(ops.select(edges, at, axis=0)) for at in (i, i + 1))
        return Adjoint((ops.slice_(adjoint.tensor, start, end - start, 1, axes=(axis,)),))

    _give_items(d, items, edges.size(0) - 1, item, is_dense=True)
