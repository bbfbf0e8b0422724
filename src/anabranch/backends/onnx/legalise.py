"""Rewrites a module into the operations and dtypes for which ONNX, and ONNX Runtime, give PyTorch's answers.

A rule emits simpler operations, which are legalised in turn, or gives None for a node that is legal as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anabranch.backends.onnx import checks, functions, linalg, numbers, tensors
from anabranch.ir import DType, Module, Node, Op, Region, Value, as_value, current, ops, sizes
from anabranch.ir.rewrite import Rewriter

RULES: dict[Op, Callable[..., Any]] = {**functions.RULES, **linalg.RULES, **numbers.RULES, **tensors.RULES}
# ONNX Runtime has few kernels for these, so they are computed in a wider type and converted back.
_WIDER = {DType.float16: DType.float32, DType.bfloat16: DType.float32}
_WIDER |= dict.fromkeys((DType.uint8, DType.int8, DType.int16), DType.int64)
_COMPUTING = {ops.reduce, ops.arg_reduce, ops.scan, ops.argsort, ops.matmul, ops.index_put, ops.expand, ops.bernoulli}
_IDENTITIES = {ops.detach, ops.clone}


def _is_native(node: Node) -> bool:
    """Whether ONNX Runtime has a kernel for this composite."""
    dtype = node.operands[0].dtype
    if node.op is ops.max_pool:
        return dtype is DType.float32 and node.operands[0].rank <= 5
    if node.op is ops.layer_norm and not sizes.less(0, node.operands[0].type.shape[-1]):
        return False
    if node.op is ops.linear:
        return dtype.is_float
    return node.op in (ops.conv, ops.gelu, ops.relu, ops.softmax, ops.layer_norm) and dtype is DType.float32


class _Legaliser(Rewriter):
    def __init__(self, source: Module) -> None:
        super().__init__(source)
        self.trusted = False  # Inside a rule, whose operations cannot fail.

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        op, attrs = node.op, node.attrs
        if op in _IDENTITIES:
            return operands
        if node.regions:
            return super().node(node, operands)
        computes = (op.elementwise and op is not ops.cast) or op in _COMPUTING or op.decomposition
        if computes and any(x.is_tensor and x.dtype in _WIDER for x in operands):
            return self.nested(lambda: _widened(node, operands), self.trusted) or []
        if not self.trusted:
            self.nested(lambda: _checked(node, operands), True)
        if op.decomposition and not _is_native(node):
            return self.nested(lambda: op.decomposition(*operands, **attrs), self.trusted) or []  # type: ignore[misc]
        found = self.nested(lambda: RULES[op](*operands, **attrs), True) if op in RULES else None
        if found is not None:
            return found
        results = super().node(node, operands)
        # ONNX Runtime's kernels may lose a NaN. The repairs use the result, so they must not rebuild the node.
        if op in tensors.REPAIRS and operands[0].dtype.is_float:
            return self.nested(lambda: tensors.REPAIRS[op](results, *operands, **attrs), True) or results
        return results

    def nested(self, build: Callable[[], Any], trusted: bool) -> list[Value] | None:
        with current().inside(Region()) as parts:
            if (found := build()) is None:
                return None
            parts.results = [as_value(value) for value in (found if isinstance(found, list) else [found])]
        self.new.update((value, value) for value in parts.free_values())
        outer, self.trusted = self.trusted, trusted
        try:
            return self.region(parts)
        finally:
            self.trusted = outer


def _checked(node: Node, operands: list[Value]) -> list[Value]:
    checks.check(node, operands)
    return []


def _widened(node: Node, operands: list[Value]) -> list[Value]:
    wide = [ops.cast(x, dtype=_WIDER[x.dtype]) if x.is_tensor and x.dtype in _WIDER else x for x in operands]
    pairs = zip(node.op.emit(wide, node.attrs).results, node.results, strict=True)
    return [new if new.dtype is old.dtype else ops.cast(new, dtype=old.dtype) for new, old in pairs]


def legalise(module: Module) -> Module:
    return _Legaliser(module).run()
