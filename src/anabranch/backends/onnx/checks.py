"""Checks that PyTorch makes and ONNX does not: its operators clamp, wrap, or read -1 as "infer this size"."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.backends.onnx import numbers
from anabranch.ir import Node, Value, ops
from anabranch.ir.ops import apply
from anabranch.ir.ops.movement import INDEX_ERRORS
from anabranch.ir.structure import require


def _sizes(shape: Sequence[Any]) -> None:
    for size in shape:
        require(size >= 0, RuntimeError, "a tensor cannot have a negative size")


def _equal(a: Any, b: Any) -> None:
    require(apply("eq", a, b), RuntimeError, "the sizes of tensors do not match")


def _expands(shape: Sequence[Any], target: Sequence[Any]) -> None:
    for have, want in zip(reversed(shape), reversed(target), strict=False):
        require(apply("eq", have, 1) | apply("eq", have, want), RuntimeError, "a tensor does not expand to this shape")


def _window(x: Value, bounds: Sequence[Any], axes: Sequence[int]) -> list[Any]:
    shape = list(x.shape)
    for place, axis in enumerate(axes):
        start, count, step = bounds[3 * place : 3 * place + 3]
        inside = count.eq(0) | ((start >= 0) & (start + (count - 1) * step < shape[axis]))
        require((count >= 0) & (step >= 1) & inside, RuntimeError, "a slice does not fit in its tensor")
        shape[axis] = count
    return shape


def _indices(x: Value, indices: Sequence[Value], wrap: bool, error: str) -> None:
    for axis, index in enumerate(indices):
        inside = (index >= (-x.size(axis) if wrap else 0)) & (index < x.size(axis))
        everywhere = ops.item(ops.reduce(inside, fn="all", axes=tuple(range(index.rank))))
        require(everywhere, INDEX_ERRORS[error], "index out of range")


def check(node: Node, operands: list[Value]) -> None:
    """Emit the checks of `node` that its ONNX form leaves out."""
    op, attrs = node.op, node.attrs
    if op is ops.scalar:
        numbers.check(node, operands)
    if not node.fallible or not operands:
        return
    x, *rest = operands
    if op in (ops.reshape, ops.full):
        _sizes(rest)
    elif op is ops.iota:
        _sizes(operands)
    elif op is ops.expand:
        _sizes(rest)
        _expands(x.shape, rest)
    elif op is ops.sum_to:
        _expands(rest, x.shape)
    elif op is ops.slice_:
        _window(x, rest, attrs["axes"])
    elif op is ops.update:
        _expands(rest[0].shape, _window(x, rest[1:], attrs["axes"]))
    elif op is ops.concat:
        for part in rest:
            for axis in range(x.rank):
                if axis != attrs["axis"]:
                    _equal(x.size(axis), part.size(axis))
    elif op is ops.index and (len(rest) > 1 or not attrs["wrap"]):
        _indices(x, rest, attrs["wrap"], attrs["error"])
    elif op is ops.index_put:
        _indices(x, rest[1:], attrs["wrap"], attrs["error"])
    elif op in (ops.reduce, ops.arg_reduce):
        for axis in attrs["axes"] if op is ops.reduce else [attrs["axis"]]:
            require(x.size(axis) > 0, IndexError, f"{attrs['fn']}(): the dimension is empty")
    elif op is ops.matmul:
        _equal(x.size(-1), rest[0].size(-2))
    elif op is ops.linear:
        for bias in rest[1:]:
            _equal(bias.size(0), rest[0].size(0))
    elif op is ops.layer_norm:
        for affine in rest:
            _equal(affine.size(0), x.size(-1))
    elif op in (ops.conv, ops.max_pool):
        kernel = attrs["kernel"] if op is ops.max_pool else rest[0].shape[2:]
        for size, width, padding, dilation in zip(
            x.shape[2:], kernel, attrs["padding"], attrs["dilation"], strict=True
        ):
            require(size + 2 * padding > dilation * (width - 1), RuntimeError, "the kernel is larger than the input")
    elif op is ops.list_slice:
        start, count, step = rest
        inside = (start >= 0) & (start + (count - 1) * step >= 0)
        require((count <= 0) | inside, IndexError, "list index out of range")
    elif op in (ops.list_set, ops.list_delete):
        length = ops.list_len(x)
        require((rest[0] >= -length) & (rest[0] < length), IndexError, "list index out of range")
    elif op is ops.bernoulli:
        valid = ops.reduce((x >= 0) & (x <= 1), fn="all", axes=tuple(range(x.rank)))
        require(ops.item(valid), RuntimeError, "a chance is outside [0, 1]")
    elif op is ops.random:
        _sizes(rest[1:])
        b, kind = rest[0], attrs["kind"]
        ranges = {"uniform": x <= b, "exponential": x > 0, "integer": x < b}
        ranges |= dict.fromkeys(("normal", "serial_normal"), b >= 0)
        valid = (x >= 0) & (x <= 1) if kind == "bernoulli" else ranges.get(kind, True)
        require(valid, RuntimeError, "the parameters are outside the distribution's range")
