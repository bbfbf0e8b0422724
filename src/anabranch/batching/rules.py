"""How each tensor and list operation runs on all rows at once.

A rule is called when at least one operand differs by row. It takes the rows, the node and the operands' slots, and
gives per-row values, or raises `NoBatchedForm`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from anabranch.batching.slots import NUMBER_DTYPES, NoBatchedForm, Rows, Slot, on_device, with_rank
from anabranch.ir import OPS, Node, Op, Value, ops, types

Rule = Callable[..., Any]
RULES: dict[Op, Rule] = {}


def rule(*operations: Op) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register


def _aligned(slot: Slot, rank: int) -> Value:
    """An operand for broadcasting among rows of this rank. A shared one broadcasts as it is."""
    return with_rank(slot.value, rank) if slot.per_row else slot.value


def _shared(slots: Sequence[Slot]) -> list[Value]:
    return [slot.shared for slot in slots]


def _shifted(attrs: dict[str, Any]) -> dict[str, Any]:
    """Attributes whose axes step over the new first one."""
    moved = dict(attrs)
    if "axis" in attrs:
        moved["axis"] += 1
    if "axes" in attrs:
        moved["axes"] = tuple(axis + 1 for axis in attrs["axes"])
    return moved


def _row_numbers(rows: Rows, rank: int, device: str) -> Value:
    return with_rank(ops.iota(rows.count, device=device), rank)


def _swap_last(x: Value) -> Value:
    return ops.permute(x, dims=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


@rule(*(op for op in OPS.values() if op.elementwise), ops.detach, ops.watch, ops.to_device)
def elementwise(rows: Rows, node: Node, *operands: Slot) -> Value:
    return node.op(*(_aligned(slot, node.result.rank) for slot in operands), **node.attrs)


@rule(ops.reduce, ops.arg_reduce, ops.scan, ops.argsort, ops.flip, ops.unsqueeze)
@rule(ops.softmax, ops.logsumexp, ops.linear, ops.layer_norm, ops.fft, ops.to_pairs, ops.from_pairs)
def along_axes(rows: Rows, node: Node, x: Slot, *rest: Slot) -> Any:
    return node.op(x.value, *_shared(rest), **_shifted(node.attrs))


@rule(ops.concat, ops.keep_history)
def side_by_side(rows: Rows, node: Node, *operands: Slot) -> Value:
    return node.op(*(rows.spread(slot).value for slot in operands), **_shifted(node.attrs))


@rule(ops.reshape, ops.sum_to)
def to_shape(rows: Rows, node: Node, x: Slot, *shape: Slot) -> Value:
    return node.op(x.value, rows.count, *_shared(shape))


@rule(ops.expand)
def expand(rows: Rows, node: Node, x: Slot, *shape: Slot) -> Value:
    return ops.expand(_aligned(x, len(shape)), rows.count, *_shared(shape))


@rule(ops.permute)
def permute(rows: Rows, node: Node, x: Slot) -> Value:
    return ops.permute(x.value, dims=(0, *(axis + 1 for axis in node.attrs["dims"])))


@rule(ops.full)
def full(rows: Rows, node: Node, number: Slot, *shape: Slot) -> Value:
    sizes = _shared(shape)
    filling = on_device(node.attrs["device"], ops.cast(number.value, dtype=node.attrs["dtype"]))
    return ops.expand(with_rank(filling, len(sizes)), rows.count, *sizes) if sizes else filling


@rule(ops.item)
def item(rows: Rows, node: Node, x: Slot) -> Value:
    value, dtype = ops.detach(x.value), NUMBER_DTYPES[node.result.type.kind]
    return on_device(rows.device, value if value.dtype is dtype else ops.cast(value, dtype=dtype))


@rule(ops.requires_grad)
def requires_grad(rows: Rows, node: Node, x: Slot) -> Slot:
    return Slot(ops.requires_grad(x.value))


@rule(ops.size)
def size(rows: Rows, node: Node, x: Slot) -> Slot:
    return Slot(ops.size(x.value if x.table is None else x.table, axis=node.attrs["axis"] + 1))


@rule(ops.matmul)
def matmul(rows: Rows, node: Node, a: Slot, b: Slot) -> Value:
    """A matrix that the rows share stays in one product, with the rows folded into the other operand."""

    def folded(x: Value, matrix: Value) -> Value:
        *leading, width = x.shape
        product = ops.matmul(ops.reshape(x, ops.product(leading), width), matrix)
        return ops.reshape(product, *leading, matrix.size(1))

    def turned(x: Value) -> Value:
        is_vector = 1 in x.type.shape[-2:]
        return ops.reshape(x, *x.shape[:-2], x.size(-1), x.size(-2)) if is_vector else _swap_last(x)

    if not b.per_row and b.rank == 2:
        return folded(a.value, b.value)
    if not a.per_row and a.rank == 2:
        return turned(folded(turned(b.value), _swap_last(a.value)))
    return ops.matmul(_aligned(a, node.result.rank), _aligned(b, node.result.rank))


@rule(ops.attention)
def attention(rows: Rows, node: Node, q: Slot, k: Slot, v: Slot, scale: Slot, *mask: Slot) -> Value:
    operands = [rows.spread(slot).value for slot in (q, k, v)]
    return ops.attention(*operands, scale.shared, *(_aligned(slot, q.rank) for slot in mask), **node.attrs)


@rule(ops.conv, ops.max_pool)
def over_images(rows: Rows, node: Node, x: Slot, *weights: Slot) -> Value:
    """Each row is a batch of images already, so the two axes merge."""
    shared, (_, images, *shape) = _shared(weights), rows.spread(x).value.shape
    result = node.op(ops.reshape(x.value, rows.count * images, *shape), *shared, **node.attrs)
    return ops.reshape(result, rows.count, images, *result.shape[1:])


def _gather(rows: Rows, x: Slot, indices: Sequence[Value], rank: int, **attrs: Any) -> Value:
    """Index the leading axes of each row. The indices broadcast among rows of `rank`, and one of them is per row."""
    if x.table is not None:
        return ops.index(x.table, with_rank(x.value, rank), *indices, **attrs)
    own = [_row_numbers(rows, rank, x.value.device)] if x.per_row else []
    return ops.index(x.value, *own, *indices, **attrs)


def _scatter(rows: Rows, base: Slot, value: Slot, indices: Sequence[Value], rank: int, **attrs: Any) -> Value:
    own = _row_numbers(rows, rank, base.value.device)
    picked = rank + base.rank - len(indices)
    return ops.index_put(rows.spread(base).value, _aligned(value, picked), own, *indices, **attrs)


@rule(ops.index)
def index(rows: Rows, node: Node, x: Slot, *indices: Slot) -> Value:
    rank = max(slot.rank for slot in indices)
    return _gather(rows, x, [_aligned(slot, rank) for slot in indices], rank, **node.attrs)


@rule(ops.index_put)
def index_put(rows: Rows, node: Node, base: Slot, value: Slot, *indices: Slot) -> Value:
    rank = max(slot.rank for slot in indices)
    return _scatter(rows, base, value, [_aligned(slot, rank) for slot in indices], rank, **node.attrs)


def _reordered(x: Slot, dims: Sequence[int]) -> Slot:
    if list(dims) == sorted(dims):
        return x
    moved = (0, *(axis + 1 for axis in dims)) if x.per_row else tuple(dims)
    if x.table is not None:
        return replace(x, table=ops.permute(x.table, dims=moved))
    return replace(x, value=ops.permute(x.value, dims=moved))


def _leading(axes: Sequence[int], rank: int) -> tuple[list[int], list[int]]:
    """The order of axes that puts `axes` first, and the order that undoes it."""
    order = [*axes, *(axis for axis in range(rank) if axis not in axes)]
    return order, [order.index(axis) for axis in range(rank)]


@rule(ops.select)
def select(rows: Rows, node: Node, x: Slot, position: Slot) -> Value:
    if not position.per_row and x.table is None:
        return along_axes(rows, node, x, position)
    at = on_device(x.value.device, rows.spread(position).value)
    order, _ = _leading([node.attrs["axis"]], x.rank)
    return _gather(rows, _reordered(x, order), [at], 0, wrap=True, error="IndexError")


def _window(bounds: Sequence[Slot], device: str) -> list[Value]:
    """Indices for a window whose start differs by row, and whose size does not."""
    rank, indices = len(bounds) // 3, []
    for axis in range(rank):
        start, count, step = bounds[3 * axis : 3 * axis + 3]
        steps = ops.iota(count.shared, device=device) * step.shared
        steps = ops.reshape(steps, *(count.shared if at == axis else 1 for at in range(rank)))
        indices.append(steps + (with_rank(on_device(device, start.value), rank) if start.per_row else start.value))
    return indices


@rule(ops.slice_)
def slice_(rows: Rows, node: Node, x: Slot, *bounds: Slot) -> Value:
    if not any(slot.per_row for slot in bounds):
        return along_axes(rows, node, x, *bounds)
    indices = _window(bounds, x.value.device)
    order, back = _leading(node.attrs["axes"], x.rank)
    picked = _gather(rows, _reordered(x, order), indices, len(indices), wrap=False, error="RuntimeError")
    return _reordered(Slot(picked, True), back).value


@rule(ops.update)
def update(rows: Rows, node: Node, base: Slot, value: Slot, *bounds: Slot) -> Value:
    if not any(slot.per_row for slot in bounds):
        filling = value.value if value.per_row else ops.unsqueeze(value.value, axis=0)
        return ops.update(rows.spread(base).value, filling, *_shared(bounds), **_shifted(node.attrs))
    indices = _window(bounds, base.value.device)
    order, back = _leading(node.attrs["axes"], base.rank)
    attrs = {"combine": node.attrs["combine"], "wrap": False, "error": "RuntimeError"}
    made = _scatter(rows, _reordered(base, order), _reordered(value, order), indices, len(indices), **attrs)
    return _reordered(Slot(made, True), back).value


def _filled(rows: Rows, slot: Slot) -> Value:
    """A list or an item for each row. Items are always defined, since a change of rows reads them all."""
    if slot.defined is not True:
        raise NoBatchedForm
    return rows.spread(slot).value


@rule(ops.list_new)
def list_new(rows: Rows, node: Node, *items: Slot) -> Value:
    values = [_filled(rows, slot) for slot in items]
    return ops.list_new(*values, item=types.loosen(values[0].type))


@rule(ops.list_len)
def list_len(rows: Rows, node: Node, items: Slot) -> Slot:
    return Slot(ops.list_len(items.value))


@rule(ops.list_append, ops.list_concat)
def list_grow(rows: Rows, node: Node, *operands: Slot) -> Value:
    return node.op(*(_filled(rows, slot) for slot in operands))


@rule(ops.list_set, ops.list_insert)
def list_put(rows: Rows, node: Node, items: Slot, position: Slot, value: Slot) -> Value:
    return node.op(_filled(rows, items), position.shared, _filled(rows, value))


@rule(ops.list_get, ops.list_delete, ops.list_slice, ops.list_cat)
def list_read(rows: Rows, node: Node, items: Slot, *positions: Slot) -> Value:
    return node.op(items.value, *_shared(positions), **_shifted(node.attrs))


@rule(ops.list_stack)
def list_stack(rows: Rows, node: Node, items: Slot) -> Value:
    stacked = ops.list_stack(items.value)
    return ops.permute(stacked, dims=(1, 0, *range(2, stacked.rank)))
