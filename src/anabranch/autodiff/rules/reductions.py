"""Gradients of reductions, scans and matrix products."""

from __future__ import annotations

from typing import Any

from anabranch.autodiff.adjoints import Adjoint
from anabranch.autodiff.rules.movement import add_along, positions
from anabranch.autodiff.rules.table import conjugate, fold, keep_axes, rule, tensor_rule, transpose, unbroadcast, where
from anabranch.autodiff.state import Gradients
from anabranch.ir import Node, Value, ops, structure


def _shifted(x: Value, axis: int, fill: float) -> Value:
    """`x` moved one place along an axis, with `fill` in front."""
    shape = [1 if at == axis else size for at, size in enumerate(x.shape)]
    longer = ops.concat(ops.full(fill, *shape, dtype=x.dtype, device=x.device), x, axis=axis)
    return ops.slice_(longer, 0, x.size(axis), 1, axes=(axis,))


def _product_before(x: Value, axis: int) -> Value:
    return ops.scan(_shifted(x, axis, 1), fn="prod", axis=axis)


def _flip(x: Value, axis: int) -> Value:
    return ops.flip(x, axes=(axis,))


def _has_zero(x: Value) -> Value:
    return ops.item(ops.reduce(x.eq(0), fn="any", axes=tuple(range(x.rank))))


def _product(g: Value, y: Value, x: Value, axes: tuple[int, ...]) -> Value:
    """As in eager, it divides unless there is a zero. That shows where the product overflows or underflows."""

    def with_zeros() -> list[Value]:
        total, rest = g, x
        for axis in axes:
            total = total * _product_before(rest, axis) * _flip(_product_before(_flip(rest, axis), axis), axis)
            rest = fold(rest, axis, fn="prod")
        return [total]

    return structure.branch(_has_zero(x), with_zeros, lambda: [g * (y / x)])[0]


@tensor_rule(ops.reduce)
def _reduce(d: Gradients, g: Value, y: Value, x: Value, *, fn: str, axes: tuple[int, ...]) -> None:
    g = keep_axes(g, axes)
    if fn == "sum":
        d.give(x, lambda: ops.expand(g, *(x.size(axis) if axis in axes else g.size(axis) for axis in range(x.rank))))
    elif fn == "prod":
        d.give(x, lambda: _product(g, conjugate(keep_axes(y, axes)), conjugate(x), axes))
    else:
        peak = keep_axes(y, axes)
        ties = ops.cast(x.eq(peak) | (x.ne(x) & peak.ne(peak)), dtype=x.dtype)
        d.give(x, lambda: g / fold(ties, *axes) * ties)


@rule(ops.arg_reduce)
def _arg_reduce(d: Gradients, node: Node, adjoint: Adjoint, unused: None) -> None:
    (x,), axis = node.operands, node.attrs["axis"]
    g, places = (ops.unsqueeze(value, axis=axis) for value in (adjoint.tensor, node.results[1]))
    d.give(x, lambda: where(positions(x, axis).eq(places), g, 0))


@tensor_rule(ops.sum_to)
def _sum_to(d: Gradients, g: Value, y: Value, x: Value, *shape: Value) -> None:
    d.give(x, lambda: ops.expand(g, *x.shape))


def _sum_after(x: Value, axis: int) -> Value:
    return _flip(ops.scan(_flip(x, axis), fn="sum", axis=axis), axis)


def _running_product(g: Value, y: Value, x: Value, axis: int) -> Value:
    def with_zeros() -> list[Value]:
        # total[i] = g[i] + x[i + 1] * total[i + 1]
        def step(done: Any, total: Value) -> list[Value]:
            at = x.size(axis) - 1 - done
            term = ops.slice_(x, at, 1, 1, axes=(axis,)) * ops.slice_(total, at, 1, 1, axes=(axis,))
            return [ops.update(total, term, at - 1, 1, 1, axes=(axis,), combine="add")]

        return [structure.count_up(x.size(axis) - 1, [g], step)[0] * _product_before(x, axis)]

    return structure.branch(_has_zero(x), with_zeros, lambda: [_sum_after(g * y, axis) / x])[0]


@tensor_rule(ops.scan)
def _scan(d: Gradients, g: Value, y: Value, x: Value, *, fn: str, axis: int) -> None:
    if fn == "sum":
        d.give(x, lambda: _sum_after(g, axis))
    elif fn == "prod":
        d.give(x, lambda: _running_product(g, conjugate(y), conjugate(x), axis))
    else:
        latest = ops.scan(where(x.eq(y) | x.ne(x), positions(x, axis), 0), fn="max", axis=axis)
        add_along(d, x, g, latest, axis)


def rows(x: Value) -> Value:
    """`x` as a matrix, with its last axis as the columns."""
    return x if x.rank == 2 else ops.reshape(x, ops.product(x.shape[:-1]), x.size(-1))


@tensor_rule(ops.matmul)
def _matmul(d: Gradients, g: Value, y: Value, a: Value, b: Value) -> None:
    def summed(gradient: Value, x: Value) -> Value:
        return unbroadcast(gradient, x, (*y.type.shape[:-2], *x.type.shape[-2:]))

    left, right = conjugate(a), conjugate(b)
    if a.rank == b.rank == 2 and d.wants(a):
        d.add_product(a, transpose(g), transpose(right))
    else:
        d.give(a, lambda: summed(ops.matmul(g, transpose(right)), a))
    if b.rank == 2 and d.wants(b):
        d.add_product(b, rows(left), rows(g))
    else:
        d.give(b, lambda: summed(ops.matmul(transpose(left), g), b))
