"""Rewrites a module for a back end that stores float16 and bfloat16, but has no kernels for them.

Whatever combines several elements gets its operands in float32, and its result is rounded once, as in eager's kernels.
Moves and elementwise primitives stay as they are. A product reads a narrow weight as it lies: see `narrow_weights`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.ir import DType, Module, Node, Value, ops
from anabranch.ir.rewrite import Rewriter
from anabranch.passes.dead import remove_dead_code
from anabranch.passes.narrow_weights import as_float32, narrow_product

_PRODUCTS = (ops.linear, ops.matmul)
_READ_NARROW = (ops.narrow_matmul, ops.grouped_attention)
_ALONG_AXES = (ops.reduce, ops.arg_reduce, ops.sum_to, ops.scan, ops.argsort, ops.matmul)


def _is_half(x: Value) -> bool:
    return x.is_tensor and x.dtype.is_half


def _must_widen(node: Node) -> bool:
    combines = node.op in _ALONG_AXES or node.op.decomposition is not None
    return combines and node.op not in _READ_NARROW and any(map(_is_half, node.operands))


def _widens_integers(node: Node) -> bool:
    return node.op is ops.cast and node.operands[0].dtype in (DType.int8, DType.uint8) and node.result.dtype.is_float


class _Widener(Rewriter):
    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node.op in _PRODUCTS and (product := narrow_product(node, operands)) is not None:
            results = [product]
        elif _must_widen(node):
            results = node.op.emit([as_float32(x) if _is_half(x) else x for x in operands], node.attrs).results
        else:
            return super().node(node, operands)
        pairs = zip(results, node.results, strict=True)
        return [ops.cast(new, dtype=old.dtype) if _is_half(old) else new for new, old in pairs]


def widen_narrow_types(module: Module) -> Module:
    if not any(_widens_integers(node) or any(map(_is_half, node.operands)) for node in module.walk()):
        return module
    module = _Widener(module).run()
    remove_dead_code(module)
    return module
