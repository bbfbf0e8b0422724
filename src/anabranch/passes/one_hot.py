"""Turns products with a one-hot matrix into scatters, so that the matrix is never made.

    one_hot(labels).T @ rows    ->    zeros.index_add(0, labels, rows)
    one_hot(labels).sum(0)      ->    zeros.index_add(0, labels, ones)

The product also adds zero times each row to every other group. That matters if a row is not finite, so then it is
still computed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.ir import Module, Node, Value, ops, structure
from anabranch.ir.rewrite import Rewriter
from anabranch.passes.dead import remove_dead_code
from anabranch.passes.hoist import hoist_invariants
from anabranch.passes.masked_updates import is_in_range

_GROUPS = range(8, 1 << 16)
_ROWS = range(64, 1 << 16)  # More would round visibly worse, being added one by one.


def _along(x: Value) -> tuple[Value, int] | None:
    """The vector that a matrix repeats, and the axis that it runs along."""
    if x.rank == 2 and (node := x.made_by(ops.unsqueeze)):
        return node.operands[0], 1 - node.attrs["axis"]
    return (x, 1) if x.rank == 1 else None


def _labels(x: Value, axis: int) -> Value | None:
    """The group of each place along this axis, if the matrix is one-hot along the other."""
    if x.rank != 2 or not all(isinstance(size, int) for size in x.type.shape):
        return None
    if node := x.made_by(ops.permute):
        return _labels(node.operands[0], node.attrs["dims"][axis])
    if node := x.made_by(ops.cast):
        return _labels(node.operands[0], axis)
    sides = {side[1]: side[0] for side in map(_along, node.operands) if side} if (node := x.made_by(ops.eq)) else {}
    if len(sides) < 2 or not sides[1 - axis].made_by(ops.iota):
        return None
    return sides[axis] if x.type.shape[axis] in _ROWS and x.type.shape[1 - axis] in _GROUPS else None


def _grouped_by(node: Node) -> Value | None:
    if node.op is ops.matmul and not node.fallible and node.operands[1].rank == 2 and node.result.dtype.is_float:
        return _labels(node.operands[0], 1)
    is_sum = node.op is ops.reduce and node.attrs["fn"] == "sum" and len(node.attrs["axes"]) == 1
    return _labels(node.operands[0], node.attrs["axes"][0]) if is_sum else None


def _added_up(values: Value, labels: Value, shape: Sequence[Any]) -> Value:
    """A label that names no group goes to a spare one."""
    count, spare = shape[0], not is_in_range(labels, shape[0])
    places = ops.apply("where", (labels >= 0) & (labels < count), labels, count) if spare else labels
    zeros = ops.full(0, count + spare, *shape[1:], dtype=values.dtype, device="cpu")
    sums = ops.index_put(zeros, values, places, combine="add", wrap=False, error="IndexError")
    return ops.slice_(sums, 0, count, 1, axes=(0,)) if spare else sums


class _Grouper(Rewriter):
    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if (found := _grouped_by(node)) is None:
            return super().node(node, operands)
        labels, dtype = self.new[found], node.result.dtype
        if node.op is ops.reduce:
            return [_added_up(ops.full(1, dtype=dtype, device="cpu"), labels, node.result.type.shape)]
        rows, count = operands[1], node.result.type.shape[0]

        def product() -> list[Value]:
            members = ops.unsqueeze(ops.iota(count, device="cpu"), axis=1).eq(labels)
            return [ops.matmul(ops.cast(members, dtype=dtype), rows)]

        is_finite = ops.item(ops.reduce((rows - rows).eq(0), fn="all", axes=(0, 1)))
        return structure.branch(is_finite, lambda: [_added_up(rows, labels, (count, rows.size(1)))], product)


def scatter_one_hot_products(module: Module) -> Module:
    if all(_grouped_by(node) is None for node in module.walk()):
        return module
    module = _Grouper(module).run()
    remove_dead_code(module)
    hoist_invariants(module)
    return module
