"""Masked updates without their lists of places.

`x[mask] = f(y[mask], ...)` gathers and scatters one element at a time. Where `f` works on each element alone, cannot
fail and runs on vectors, `where(mask, f(y, ...), x)` is the same, fuses with its neighbours, and is faster for all but
the emptiest masks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.backends.native import expressions
from anabranch.ir import DType, Module, Node, Value, ops, sizes
from anabranch.ir.rewrite import Rewriter
from anabranch.passes.dead import remove_dead_code

_ON_VECTORS = expressions.FAST | expressions.SLOW | {"relu", "silu", "gelu"}
_DIVISIONS = ("floordiv", "mod", "fmod")
_PLAIN_POWERS = (1, 2, 3, 4, 0.5, -0.5, -1, -2)


def _column(index: Value) -> tuple[Value, int] | None:
    """The mask and its axis, if this is a column of the mask's `nonzero`."""
    column = index.made_by(ops.select)
    places = column.operands[0].made_by(ops.nonzero) if column and column.attrs["axis"] == 1 else None
    if column is None or places is None or column.operands[1].constant not in range(places.operands[0].rank):
        return None
    return places.operands[0], column.operands[1].constant


def is_in_range(index: Value, length: sizes.Dim) -> bool:
    """Whether each element is certainly a place, counted from the start, in an axis of this length."""
    if found := _column(index):
        limit = found[0].type.shape[found[1]]
    elif search := index.made_by(ops.arg_reduce):
        limit = search.operands[0].type.shape[search.attrs["axis"]] if index is search.results[1] else None
    else:
        return False
    return limit is not None and length is not None and sizes.equal(limit, length) is True


def _mask_of(x: Value, indices: Sequence[Value]) -> Value | None:
    """The mask of the shape of `x` whose places these are."""
    columns = [_column(index) for index in indices]
    mask = columns[0][0] if columns[0] else None
    if mask is None or mask.rank != x.rank or columns != [(mask, axis) for axis in range(x.rank)]:
        return None
    is_one_list = len({index.node.operands[0] for index in indices if index.node}) == 1
    return mask if is_one_list and all(map(is_in_range, indices, x.type.shape)) else None


def _divides_by_number(node: Node) -> bool:
    """The number is one that no integer dtype turns into zero."""
    number = node.operands[1].filling if node.op.name in _DIVISIONS else None
    return type(number) is int and node.result.dtype.is_integer and number % 256**node.result.dtype.itemsize != 0


def _suits_all_elements(node: Node) -> bool:
    if node.op.name == "pow":
        return not node.fallible and node.result.dtype.is_float and node.operands[1].filling in _PLAIN_POWERS
    if node.op.name in ("sin", "cos", "erf"):
        return node.result.dtype is DType.float32
    return _divides_by_number(node) or (node.op.elementwise and node.op.name in _ON_VECTORS and not node.fallible)


def _everywhere(value: Value, mask: Value, known: dict[Value, Value | None]) -> Value | None:
    """What has the elements of `value` at the places of the mask, or None if that is not simple."""
    node = value.node
    if value in known or not value.rank or node is None:
        return known.get(value, None if value.rank else value)
    made = None
    if node.op is ops.index and _mask_of(node.operands[0], node.operands[1:]) is mask:
        made = node.operands[0]
    elif node.op is ops.full:
        made = ops.full(node.operands[0], **node.attrs)
    elif _suits_all_elements(node):
        operands = [_everywhere(operand, mask, known) for operand in node.operands]
        made = None if any(x is None for x in operands) else node.op.emit(operands, node.attrs).result
    known[value] = made
    return made


class _Densifier(Rewriter):
    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node.op is ops.index_put and (mask := _mask_of(operands[0], operands[2:])) is not None:
            base, value, places = operands[:3]
            fits = not value.rank or (value.rank == 1 and sizes.equal(value.type.shape[0], places.type.shape[0]))
            if fits and (new := _everywhere(value, mask, {})) is not None:
                if node.attrs["combine"] != "set":
                    new = ops.apply(expressions.combination(node.attrs["combine"], base.dtype), base, new)
                return [ops.where(mask, new, base)]
        return super().node(node, operands)


def _is_masked_update(node: Node) -> bool:
    return node.op is ops.index_put and _mask_of(node.operands[0], node.operands[2:]) is not None


def without_place_lists(module: Module) -> Module:
    if not any(map(_is_masked_update, module.walk())):
        return module
    module = _Densifier(module).run()
    for node in module.walk():
        is_masked_read = node.op is ops.index and _mask_of(node.operands[0], node.operands[1:]) is not None
        if is_masked_read or _divides_by_number(node):
            node.fallible = False
    remove_dead_code(module)
    return module
