"""Scaled dot-product attention."""

from __future__ import annotations

import itertools
import math
from typing import Any

from anabranch.ir import DType, Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib import conventions
from anabranch.torchlib.arguments import floats, real, require, same, surely
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import MODE, only
from anabranch.torchlib.families import random
from anabranch.torchlib.promotion import cast
from anabranch.torchlib.registry import define


@define("nn.scaled_dot_product_attention", view=True)
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Value:
    floats(query, key, value)
    only(min(query.rank, key.rank, value.rank) >= (3 if enable_gqa else 2))
    masks = [] if attn_mask is None else [attn_mask]
    only(all(mask.dtype in (DType.bool, DType.float32, query.dtype) for mask in masks))
    masks = [mask if mask.dtype is DType.bool else cast(mask, query.dtype) for mask in masks]
    q, k, v = (b.with_rank(x, max(query.rank, key.rank, value.rank)) for x in (query, key, value))
    if enable_gqa:
        k, v = (_for_each_head(x, q.size(-3)) for x in (k, v))
    factor = 1 / ops.apply("sqrt", b.maximum(q.size(-1), 1)) if scale is None else real(scale)

    def attend(causal: bool) -> Value:
        only(not (causal and masks) or isinstance(is_causal, Value) or q.rank == 4)
        return ops.attention(q, k, v, factor, *masks, causal=causal)

    def attend_plainly() -> Value:
        result = b.either(is_causal, lambda: attend(True), lambda: attend(False))
        trained = [mask for mask in masks if mask.dtype.is_float and MODE.get().grad]
        return b.either(
            MODE.get().fuses_attention and _may_be_fused(query, key, value, attn_mask, enable_gqa),
            lambda: ops.arranged(result, query, key, value, *trained, rule="attention"),
            lambda: result,
        )

    def attend_with_dropout() -> Value:
        scores = ops.matmul(q, b.swap(k)) * factor
        visible = (b.positions(scores, q.rank - 1) <= b.positions(scores, q.rank - 2)) | ops.apply("not", is_causal)
        for mask in [*masks, visible]:
            scores = where(mask, scores, scores - math.inf) if mask.dtype is DType.bool else scores + mask
        blind = b.fold(scores.eq(-math.inf), "all", [q.rank - 1], True)
        weights = where(blind, 0, ops.softmax(where(blind, 0, scores), axis=q.rank - 1, log=False))
        return ops.matmul(random.dropout(weights, dropout_p, True), v)

    return b.either(real(dropout_p) > 0, attend_with_dropout, attend_plainly)


def _may_be_fused(query: Value, key: Value, value: Value, mask: Any, enable_gqa: Any) -> Any:
    """Whether the sizes suit eager's fused kernel, whose result lies like the query. That of the other is row-major."""
    if any(x.rank != 4 for x in (query, key, value)) or (mask is not None and mask.rank not in (2, 4)):
        return False
    fits: Any = True
    for x, axis in itertools.product((key, value), (0, 3)):
        fits = fits & same(x.size(axis), query.size(axis))
    has_heads = same(key.size(1), query.size(1))
    if conventions.attention_fuses_one_shared_head():
        has_heads = has_heads | same(key.size(1), 1)
    return fits if enable_gqa else fits & has_heads & same(key.size(1), value.size(1))


def _for_each_head(x: Value, heads: Any) -> Value:
    """Keys or values, with each of their heads repeated for the queries that share it."""
    if surely(same(x.size(-3), heads)):
        return x
    *batch, groups, length, width = x.shape
    share = heads // b.maximum(groups, 1)
    require(same(share * groups, heads), "Number of heads in key and value must divide the number of heads in query")
    wide = b.expand(b.unsqueeze(x, x.rank - 2), [*batch, groups, share, length, width])
    return b.reshape(wide, [*batch, heads, length, width])
