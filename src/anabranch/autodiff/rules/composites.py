"""Gradients of the composites that have a better one than their decomposition's. The rest are decomposed again."""

from __future__ import annotations

from anabranch.autodiff.rules.reductions import rows
from anabranch.autodiff.rules.table import fold, tensor_rule
from anabranch.autodiff.state import Gradients
from anabranch.ir import Value, ops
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


def _swap_in_groups(x: Value, groups: int) -> Value:
    """[groups * a, b, *space] as [groups * b, a, *space]."""
    first, second, *space = x.shape
    if groups == 1:
        return ops.permute(x, dims=(1, 0, *range(2, x.rank)))
    split = ops.reshape(x, groups, first // groups, second, *space)
    return ops.reshape(
        ops.permute(split, dims=(0, 2, 1, *range(3, x.rank + 1))), groups * second, first // groups, *space
    )


@tensor_rule(ops.conv)
def _conv(
    d: Gradients,
    g: Value,
    y: Value,
    x: Value,
    weight: Value,
    *bias: Value,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> None:
    space = tuple(range(2, x.rank))

    def of_input() -> Value:
        """Spread `g` out to the strides, with room for the kernel on each side, and convolve it backwards."""
        reach = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        shape = [size + 2 * pad + more for size, pad, more in zip(x.shape[2:], padding, reach, strict=True)]
        bounds = [bound for window in zip(reach, g.shape[2:], stride, strict=True) for bound in window]
        empty = ops.full(0, *g.shape[:2], *shape, dtype=g.dtype, device=g.device)
        spread = ops.update(empty, g, *bounds, axes=space, combine="set")
        kept = zip(padding, x.shape[2:], reach, strict=True)
        spread = ops.slice_(spread, *(bound for pad, size, more in kept for bound in (pad, size + more, 1)), axes=space)
        kernel, ones = _swap_in_groups(ops.flip(weight, axes=space), groups), (1,) * len(space)
        return ops.conv(spread, kernel, stride=ones, padding=(0,) * len(space), dilation=dilation, groups=groups)

    def of_weight() -> Value:
        """A convolution of `x` by `g` in which the batch takes the place of the channels."""
        swapped, batch = (1, 0, *space), x.size(0)
        images = ops.permute(_swap_in_groups(ops.permute(x, dims=swapped), groups), dims=swapped)
        images = ops.reshape(images, weight.size(1), groups * batch, *x.shape[2:])
        kernel = ops.permute(g, dims=swapped)
        full = ops.conv(images, kernel, stride=dilation, padding=padding, dilation=stride, groups=groups)
        bounds = [bound for size in weight.shape[2:] for bound in (0, size, 1)]
        return ops.permute(ops.slice_(full, *bounds, axes=space), dims=swapped)

    d.give(x, of_input)
    d.give(weight, of_weight)
    for value in bias:
        d.give(value, lambda: ops.reduce(g, fn="sum", axes=(0, *space)))
