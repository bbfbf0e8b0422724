"""Gradients of the composites that have a better one than their decomposition's. The rest are decomposed again."""

from __future__ import annotations

import functools
from typing import Any

from anabranch.autodiff.rules.reductions import rows
from anabranch.autodiff.rules.table import CONDITIONS, fold, tensor_rule, unbroadcast
from anabranch.autodiff.state import Gradients
from anabranch.ir import DType, Node, Value, ops, sizes
from anabranch.ir.ops.composites import mean_of_rows

Ints = tuple[int, ...]


@tensor_rule(ops.softmax)
def _softmax(d: Gradients, g: Value, y: Value, x: Value, *, axis: int, log: bool) -> None:
    d.give(x, lambda: g - ops.exp(y) * fold(g, axis) if log else y * (g - fold(g * y, axis)))


@tensor_rule(ops.logsumexp)
def _logsumexp(d: Gradients, g: Value, y: Value, x: Value, *, axis: int) -> None:
    d.give(x, lambda: g * ops.exp(x - y))


def _total(g: Value) -> Value:
    """The sum over all axes but the last."""
    return ops.reduce(g, fn="sum", axes=tuple(range(g.rank - 1))) if g.rank > 1 else g


@tensor_rule(ops.layer_norm)
def _layer_norm(d: Gradients, g: Value, y: Value, x: Value, *affine: Value, eps: float) -> None:
    def mean(value: Value) -> Value:
        return fold(value, x.rank - 1) / x.size(-1)

    centred = x - mean_of_rows(x)
    scale = ops.rsqrt(mean(centred * centred) + eps)
    normal, inner = centred * scale, g * affine[0] if affine else g
    d.give(x, lambda: scale * (inner - mean(inner) - normal * mean(inner * normal)))
    for value, gradient in zip(affine, (lambda: _total(g * normal), lambda: _total(g)), strict=False):
        d.give(value, gradient)


@tensor_rule(ops.linear)
def _linear(d: Gradients, g: Value, y: Value, x: Value, weight: Value, *bias: Value) -> None:
    flat = rows(g)

    def pull(part: Value, columns: Value) -> None:
        if d.wants(part):
            product = ops.matmul(flat, columns)
            d.give(part, lambda: product if x.rank == 2 else ops.reshape(product, *g.shape[:-1], columns.size(1)))

    joined = x.node is not None and x.node.op is ops.concat and x.node.attrs["axis"] == x.rank - 1
    if x.node and joined and x not in d.inputs and not all(map(d.wants, x.node.operands)):
        start = 0  # In a recurrent cell on `cat([data, state])`, the columns for the data are not needed.
        for part in x.node.operands:
            pull(part, ops.slice_(weight, start, part.size(-1), 1, axes=(1,)))
            start = start + part.size(-1)
    else:
        pull(x, weight)
    if d.wants(weight):
        d.add_product(weight, flat, rows(x))
    for value in bias:
        d.give(value, lambda: _total(g))


@tensor_rule(ops.normalise)
def _normalise(
    d: Gradients, g: Value, y: Value, x: Value, mean: Value, scale: Value, *affine: Value, axes: Ints
) -> None:
    centred, count = x - mean, ops.product(x.size(axis) for axis in axes)
    total, moment = fold(g, *axes), fold(g * centred, *axes) * scale
    factor = scale * affine[0] if affine else scale
    d.give(x, lambda: (g - total / count - centred * (moment * scale / count)) * factor)
    for value, gradient in zip(affine, (moment, total), strict=False):
        d.give(value, lambda: unbroadcast(gradient, value, gradient.type.shape))  # noqa: B023


def _has_fused_gradient(d: Gradients, attention: Node) -> bool:
    q, _, v, scale, *mask = attention.operands
    is_usual = q.dtype is DType.float32 and q.rank <= 4 and sizes.equal(q.type.shape[-1], v.type.shape[-1]) is True
    return is_usual and not any(map(d.wants, (scale, *mask)))


CONDITIONS[ops.attention] = _has_fused_gradient


@tensor_rule(ops.attention)
def _attention(d: Gradients, g: Value, y: Value, q: Value, k: Value, v: Value, *rest: Value, causal: bool) -> None:
    wide = [ops.expand(x, *g.shape[:-2], *x.shape[-2:]) for x in (q, k, v)]
    found, start = ops.attention_gradient(g, *wide, *rest, causal=causal), 0
    for x in (q, k, v):
        own = ops.slice_(found, start, x.size(-2), 1, axes=(g.rank - 2,))
        d.give(x, functools.partial(unbroadcast, own, x, own.type.shape))
        start = start + own.size(-2)


@tensor_rule(ops.conv)
def _conv(d: Gradients, g: Value, y: Value, x: Value, weight: Value, *bias: Value, **geometry: Any) -> None:
    d.give(weight, lambda: ops.conv_weight_gradient(x, g, *weight.shape[2:], **geometry))
    for value in bias:
        d.give(value, lambda: ops.reduce(g, fn="sum", axes=(0, *range(2, x.rank))))
    d.give(x, lambda: ops.conv_transpose(g, weight, *x.shape[2:], **geometry))


@tensor_rule(ops.conv_transpose)
def _conv_transpose(d: Gradients, g: Value, y: Value, x: Value, weight: Value, *space: Value, **geometry: Any) -> None:
    d.give(weight, lambda: ops.conv_weight_gradient(g, x, *weight.shape[2:], **geometry))
    d.give(x, lambda: ops.conv(g, weight, **geometry))


@tensor_rule(ops.conv_weight_gradient)
def _conv_weight_gradient(
    d: Gradients, g: Value, y: Value, x: Value, outputs: Value, *kernel: Value, **geometry: Any
) -> None:
    d.give(x, lambda: ops.conv_transpose(outputs, g, *x.shape[2:], **geometry))
    d.give(outputs, lambda: ops.conv(x, g, **geometry))


@tensor_rule(ops.max_pool)
def _max_pool(d: Gradients, g: Value, y: Value, x: Value, **geometry: Any) -> None:
    d.give(x, lambda: ops.max_pool_gradient(g, x, **geometry))


@tensor_rule(ops.bilinear)
def _bilinear(d: Gradients, g: Value, y: Value, x: Value, rows: Value, columns: Value) -> None:
    slopes = functools.cache(lambda: ops.bilinear_slopes(g, x, rows, columns))
    d.give(x, lambda: ops.bilinear_transpose(g, rows, columns, *x.shape[2:]))
    d.give(rows, lambda: ops.select(slopes(), 0, axis=0))
    d.give(columns, lambda: ops.select(slopes(), 1, axis=0))
