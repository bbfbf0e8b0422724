"""Keeps ONNX Runtime from losing digits that PyTorch keeps.

Its float32 kernels add term after term, so a long sum drifts. And its optimiser reads a float64 constant as float32, to
drop it as 0 or 1 or to merge it into a product.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from anabranch.backends.onnx.graph import MAX_NESTING, Writer, element_type, onnx_type
from anabranch.ir import DType, Node, ops

# The most terms that are added in float32: one after another, and by kernels that keep many partial sums.
_LONGEST_SERIAL, _LONGEST_BLOCKED = 128, 16384
_ARITHMETIC = ("add", "sub", "mul", "div", "pow")
Build = Callable[[Sequence[ir.Value]], ir.Value]


def summed_axes(node: Node) -> Sequence[int]:
    """The axes of its first operand along which a float32 node adds."""
    if node.op in (ops.reduce, ops.scan) and node.attrs["fn"] == "sum":
        axes = node.attrs["axes"] if node.op is ops.reduce else [node.attrs["axis"]]
    elif node.op in (ops.softmax, ops.layer_norm, ops.matmul, ops.linear):
        axes = [node.attrs.get("axis", node.operands[0].rank - 1)]
    else:
        return ()
    return axes if node.result.dtype is DType.float32 else ()


def with_accurate_sums(w: Writer, node: Node, operands: Sequence[ir.Value], build: Build) -> ir.Value:
    """The node in float64 if its sums are long. A costly node decides that at run time, if need be."""

    def in_float64() -> ir.Value:
        return w("Cast", build([w("Cast", x, to=ir.DataType.DOUBLE) for x in operands]), to=ir.DataType.FLOAT)

    is_serial = node.op in (ops.reduce, ops.scan)
    longest, length = _LONGEST_SERIAL if is_serial else _LONGEST_BLOCKED, _known_length(node)
    if length is not None:
        return build(operands) if length <= longest else in_float64()
    if is_serial or w.depth == MAX_NESTING:
        return in_float64()
    (axis,) = summed_axes(node)
    is_long = w("Greater", w("Shape", operands[0], start=axis, end=axis + 1), longest)
    return w.branch(is_long, onnx_type(node.result.type), in_float64, functools.partial(build, operands))


def _known_length(node: Node) -> int | None:
    shapes, length = [x.type.shape for x in node.operands], 1
    for axis in summed_axes(node):
        sizes = [shapes[0][axis], *(shape[-2 if node.op is ops.matmul else -1] for shape in shapes[1:2])]
        known = [size for size in sizes if isinstance(size, int)]
        if not known:
            return None
        length *= known[0]
    return length


def with_exact_constants(w: Writer, node: Node, name: str, operands: Sequence[ir.Value]) -> list[ir.Value]:
    """The operands of an elementwise function, with those hidden that may be folded into one float64 number."""
    if name not in _ARITHMETIC or element_type(node.result.type) is not ir.DataType.DOUBLE:
        return list(operands)
    are_several = (any(isinstance(n, int) and n != 1 for n in getattr(x.type, "shape", ())) for x in node.operands)
    return [x if several else w.unfoldable(x) for x, several in zip(operands, are_several, strict=True)]
