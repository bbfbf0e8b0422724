"""Turns masked updates into `where`, so that they need no list of places.

    x[mask] = y[mask] * 2    ->    x = where(mask, y * 2, x)

`x[mask] = f(y[mask], ...)` gathers and scatters one element at a time. Where `f` works on each element alone, cannot
fail and runs on vectors, `where(mask, f(y, ...), x)` is the same, fuses with its neighbours, and is faster for all but
the emptiest masks. So it is where the mask picks very short rows, and `f` works on each row alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anabranch.ir import DType, Module, Node, Value, ops, sizes
from anabranch.ir.rewrite import Rewriter
from anabranch.passes.dead import remove_dead_code

_ON_VECTORS = frozenset(
    "add sub mul div neg abs and or xor not eq ne lt le where cast minimum maximum floor ceil trunc round".split()
    + "copysign sqrt rsqrt exp log tanh erf sigmoid sin cos relu silu gelu".split()
)
_FOR_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_DIVISIONS = ("floordiv", "mod", "fmod")
_SHORT_ROW = 4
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


def _is_short(row: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in row) and math.prod(row) <= _SHORT_ROW


def _mask_of(x: Value, indices: Sequence[Value]) -> Value | None:
    """The mask of the elements of `x`, or of its short rows, whose places these are."""
    columns = [_column(index) for index in indices]
    mask = columns[0][0] if columns[0] else None
    if mask is None or columns != [(mask, axis) for axis in range(mask.rank)]:
        return None
    is_one_list = len({index.node.operands[0] for index in indices if index.node}) == 1
    suits = mask.rank == x.rank or (mask.rank == 1 and _is_short(x.type.shape[1:]))
    return mask if is_one_list and suits and all(map(is_in_range, indices, x.type.shape)) else None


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


def _stays_in_its_row(node: Node) -> bool:
    axes = node.attrs["axes"] if "axes" in node.attrs else [node.attrs.get("axis", 0)]
    return node.op in (ops.unsqueeze, ops.select, ops.slice_, ops.reduce, ops.concat) and not (
        0 in axes or node.fallible
    )


class _Everywhere:
    """Gives what has the elements of a value at the places of one mask, or None if that is not simple."""

    def __init__(self, mask: Value, count: sizes.Dim) -> None:
        self.mask, self.count = mask, count
        self.known: dict[Value, Value | None] = {}

    def broadcast(self, value: Value, rank: int) -> Value | None:
        """For an operand that is stretched to this rank."""
        return value if value.rank < rank or value.type.shape[0] == 1 else self.rows(value)

    def rows(self, value: Value) -> Value | None:
        if value not in self.known:
            length, *row = value.type.shape
            suits = length == self.count and (not row or (self.mask.rank == 1 and _is_short(row)))
            self.known[value] = self._made(value.node) if suits and value.node else None
        return self.known[value]

    def _made(self, node: Node) -> Value | None:
        if node.op is ops.index:
            return node.operands[0] if _mask_of(node.operands[0], node.operands[1:]) is self.mask else None
        if node.op is ops.full:
            return ops.full(node.operands[0], *self.mask.shape, *node.operands[2:], **node.attrs)
        if _suits_all_elements(node):
            operands = [self.broadcast(x, node.result.rank) for x in node.operands]
        elif _stays_in_its_row(node):
            operands = [self.rows(x) if x.is_tensor else x for x in node.operands]
        else:
            return None
        return None if any(x is None for x in operands) else node.op.emit(operands, node.attrs).result


class _Densifier(Rewriter):
    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node.op is ops.index_put and (mask := _mask_of(operands[0], operands[2:])) is not None:
            base, value, places = operands[:3]
            row = base.type.shape[mask.rank :]
            fits = value.rank <= 1 + len(row)
            fits &= all(have in (1, want) for have, want in zip(value.type.shape[::-1], row[::-1], strict=False))
            new = _Everywhere(mask, places.type.shape[0]).broadcast(value, 1 + len(row)) if fits else None
            if new is not None:
                if (fn := node.attrs["combine"]) != "set":
                    new = ops.apply(_FOR_BOOLS[fn] if base.dtype is DType.bool else fn, base, new)
                for _ in row:
                    mask = ops.unsqueeze(mask, axis=1)
                return [ops.where(mask, new, base)]
        return super().node(node, operands)


def _is_masked_update(node: Node) -> bool:
    return node.op is ops.index_put and _mask_of(node.operands[0], node.operands[2:]) is not None


def densify_masked_updates(module: Module) -> Module:
    if not any(map(_is_masked_update, module.walk())):
        return module
    module = _Densifier(module).run()
    for node in module.walk():
        is_masked_read = node.op is ops.index and _mask_of(node.operands[0], node.operands[1:]) is not None
        if is_masked_read or _divides_by_number(node):
            node.fallible = False
    remove_dead_code(module)
    return module
