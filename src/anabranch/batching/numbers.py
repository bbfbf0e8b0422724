"""Python numbers that differ by row: tensor arithmetic, with Python's errors and no silent wrap-around."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anabranch.batching.rules import rule
from anabranch.batching.slots import NUMBER_DTYPES, NoBatchedForm, Rows, Slot, anywhere, everywhere, row_of
from anabranch.ir import OPS, DType, Node, Value, ops, structure
from anabranch.ir.floats import halves

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
_ROUNDINGS = {"int": ops.trunc, "floor": ops.floor, "ceil": ops.ceil, "round": ops.round_}
# No tensor operation gives Python's answer for these.
_ONLY_IN_PYTHON = {("pow", int), ("shl", int), ("shr", int), ("broadcast", int), ("hypot", float), ("log10", float)}


def has_batched_form(node: Node) -> bool:
    return (node.attrs["fn"], node.operands[-1].type.kind) not in _ONLY_IN_PYTHON


@rule(ops.scalar)
def scalar(rows: Rows, node: Node, *operands: Slot) -> Value:
    if not has_batched_form(node):
        raise NoBatchedForm
    fn, kind = node.attrs["fn"], node.operands[-1].type.kind
    xs = [_as_tensor(rows, slot) for slot in operands]
    if fn in ("minimum", "maximum"):  # Python keeps the first unless the second beats it, which NaN never does.
        return ops.where(xs[1] < xs[0] if fn == "minimum" else xs[0] < xs[1], xs[1], xs[0])
    if fn == "float" or (fn == "int" and kind is bool):
        return ops.cast(xs[0], dtype=NUMBER_DTYPES[node.result.type.kind])
    if fn in _ROUNDINGS:
        too_large = ~((xs[0] >= float(_LOWEST)) & (xs[0] < -float(_LOWEST)))
        _replay(rows, node, operands, too_large)
        _forbid_overflow(rows, too_large)
        return ops.cast(_ROUNDINGS[fn](xs[0]), dtype=DType.int64)
    if fn == "ratio":
        _replay(rows, node, operands, rows.spread(Slot(xs[1].eq(0), xs[1].rank == 1)).value)
        return ops.div(*(ops.cast(x, dtype=DType.float64) for x in xs))
    if kind is int:
        return _whole(rows, node, operands, xs)
    result = _nearest_root(xs[0]) if fn == "sqrt" else OPS[fn](*xs)
    if node.fallible:
        _replay(rows, node, operands, ~(abs(result) < math.inf))
    return result


def _as_tensor(rows: Rows, slot: Slot) -> Value:
    value = slot.value
    return value if slot.per_row else ops.full(value, dtype=NUMBER_DTYPES[value.type.kind], device=rows.device)


def _nearest_root(x: Value) -> Value:
    """The correctly rounded square root, as Python has it. On some processors PyTorch's is the float next to that."""
    scale = ops.where(x < 1.0, *(ops.full(2.0**n, dtype=x.dtype, device=x.device) for n in (100, -100)))
    x = x * scale * scale  # Far enough from both ends of the range for the products below to be exact.
    root = ops.sqrt(x)
    high, low = halves(root)
    residual = x - high * high - 2.0 * high * low - low * low
    # Newton's step, a little too long, reaches the neighbour whenever that may be nearer. Tuckerman's test decides.
    neighbour = root + 0.625 * residual / root
    step = neighbour - root
    nearer = ((step > 0.0) & (residual > root * step)) | ((step < 0.0) & (residual <= root * step))
    return ops.where(nearer, neighbour, root) / scale


def _whole(rows: Rows, node: Node, operands: Sequence[Slot], xs: list[Value]) -> Value:
    fn, a, b = node.attrs["fn"], xs[0], xs[-1]
    fixed = None if operands[-1].per_row else operands[-1].value.constant
    if fn in ("floordiv", "mod") and (fixed is None or fixed < 1):
        _replay(rows, node, operands, rows.spread(Slot(b.eq(0), b.rank == 1)).value)
        if fn == "floordiv":
            _forbid_overflow(rows, a.eq(_LOWEST) & b.eq(-1))
    result = OPS[fn](*xs)
    if fn in ("add", "sub") and fixed is not None:
        change = fixed if fn == "add" else -fixed
        _forbid_overflow(rows, a > _HIGHEST - change if change >= 0 else a < _LOWEST - change)
    elif fn in ("add", "sub"):
        _forbid_overflow(rows, ((a ^ result) & (b ^ result if fn == "add" else a ^ b)) < 0)
    elif fn in ("neg", "abs"):
        _forbid_overflow(rows, a.eq(_LOWEST))
    elif fn == "mul":  # A product that wrapped is off by 2**64 or more, far beyond the rounding of floats.
        first, second, wrapped = (ops.cast(x, dtype=DType.float64) for x in (a, b, result))
        _forbid_overflow(rows, abs(first * second - wrapped) > 2.0**62)
    return result


def _forbid_overflow(rows: Rows, mask: Value) -> None:
    found = anywhere(mask if rows.active is None else mask & rows.active)
    structure.require(~found, OverflowError, "an int that differs by row does not fit in 64 bits")


def _replay(rows: Rows, node: Node, operands: Sequence[Slot], suspect: Value) -> None:
    """Run the scalar operation itself on the rows where it may fail, so that it raises just what Python raises."""

    def on_suspects() -> list[Any]:
        positions = rows.positions(suspect)
        return structure.count_up(positions.size(0), [], lambda i: run(ops.item(ops.select(positions, i, axis=0))))

    def run(row: Value) -> list[Any]:
        ops.scalar(*_row(node, operands, row), **node.attrs)
        return []

    structure.branch(anywhere(suspect), on_suspects, list)


def _row(node: Node, operands: Sequence[Slot], row: Value) -> list[Value]:
    return [row_of(slot, row, old.type) for slot, old in zip(operands, node.operands, strict=True)]


@rule(ops.check)
def check(rows: Rows, node: Node, *operands: Slot) -> list[Value]:
    """The error is that of the first row that fails."""
    holds = rows.spread(operands[0]).value

    def fail() -> list[Any]:
        first = ops.item(ops.select(rows.positions(~holds), 0, axis=0))
        return ops.check(False, *_row(node, operands, first)[1:], **node.attrs)

    return structure.branch(everywhere(holds), list, fail)
