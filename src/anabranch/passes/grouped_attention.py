"""Lets attention read keys and values as a decoder's cache holds them: not repeated for each head, and not widened.

attention(q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1))    ->    grouped_attention(q, k, v)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.ir import DType, Module, Node, Value, ops
from anabranch.ir.rewrite import Rewriter
from anabranch.passes.dead import remove_dead_code
from anabranch.passes.narrow_weights import as_float32


def _unrepeated(x: Value) -> Value:
    """The tensor of rank 4 whose heads this one repeats, or else itself."""
    merged = x.made_by(ops.reshape)
    repeated = merged and merged.operands[0].made_by(ops.expand)
    spread = repeated and repeated.operands[0].made_by(ops.unsqueeze)
    if not spread or spread.attrs["axis"] != 2 or repeated.result.rank != 5 or spread.result.rank != 5:
        return x
    batch, groups, *rest = spread.operands[0].type.shape
    wide, shape = repeated.result.type.shape, x.type.shape
    fits = (*wide[:2], *wide[3:]) == (batch, groups, *rest) and (shape[0], *shape[2:]) == (batch, *rest)
    return spread.operands[0] if fits else x


def _gains(node: Node) -> bool:
    if node.op is not ops.attention or node.result.rank != 4:
        return False
    dtype = node.result.dtype
    return dtype.is_half or (dtype is DType.float32 and any(_unrepeated(x) is not x for x in node.operands[1:3]))


class _Grouper(Rewriter):
    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if not _gains(node):
            return super().node(node, operands)
        q, k, v, scale, *masks = operands
        masks = [mask if mask.dtype is DType.bool else as_float32(mask) for mask in masks]
        # Asking a repeated tensor for its size would keep it alive.
        heads = [x.size(1) if _unrepeated(x) is x else x.made_by(ops.reshape).operands[2] for x in (k, v)]
        cache = _unrepeated(k), _unrepeated(v), *heads
        made = ops.grouped_attention(as_float32(q), *cache, scale, *masks, **node.attrs)
        return [ops.cast(made, dtype=q.dtype) if q.dtype.is_half else made]


def group_attention(module: Module) -> Module:
    if not any(map(_gains, module.walk())):
        return module
    module = _Grouper(module).run()
    remove_dead_code(module)
    return module
