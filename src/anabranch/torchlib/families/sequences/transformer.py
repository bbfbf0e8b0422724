"""The fused kernels that `MultiheadAttention` and `TransformerEncoderLayer` call at inference.

They differ from the layers' other path: any mask element but zero hides its key, and a query with no key gives NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anabranch.errors import CaptureError
from anabranch.ir import DType, Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib import private
from anabranch.torchlib.arguments import fixed, floats, require, same_shape
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import MODE, only
from anabranch.torchlib.families.normalisation import layer_norm
from anabranch.torchlib.promotion import cast
from anabranch.torchlib.registry import define

_KEY_PADDING, _FULL = 1, 2  # The kinds of mask that the layers pass.


def _visible(mask: Value, mask_type: Any, shape: list[Any]) -> Value:
    """Which keys each query sees, to be broadcast to the scores."""
    only(mask_type in (_KEY_PADDING, _FULL))
    wanted = shape if mask_type == _FULL else [shape[0], shape[3]]
    require(same_shape(mask.shape, wanted), "the shape of the mask does not match that of the input")
    visible = ops.not_(cast(mask, DType.bool))
    return visible if mask_type == _FULL else b.unsqueeze(b.reshape(visible, wanted), 1, 2)


def _project(inputs: Sequence[Value], weight: Value, bias: Value, heads: int) -> list[Value]:
    """The queries, keys and values, as [batch, heads, length, depth]."""
    batch, length, width = inputs[0].shape
    if all(x is inputs[0] for x in inputs):
        packed = ops.reshape(ops.linear(inputs[0], weight, bias), batch, length, 3, width)
        parts = [b.select(packed, 2, place) for place in range(3)]
    else:
        rows = [[b.narrow(each, 0, place * width, width) for each in (weight, bias)] for place in range(3)]
        parts = [ops.linear(x, *own) for x, own in zip(inputs, rows, strict=True)]
    return [b.swap(ops.reshape(part, batch, length, heads, width // heads), 1, 2) for part in parts]


def _attend(
    inputs: list[Value], width: int, heads: int, parameters: list[Value], mask: Any, mask_type: Any, need_weights: bool
) -> tuple[Value, Value | None]:
    floats(*inputs, *parameters)
    only(all(x.rank == 3 and x.device == "cpu" for x in inputs) and width % heads == 0)
    batch, length, _ = inputs[0].shape
    for x in inputs:
        require(same_shape(x.shape, [batch, length, width]), "query, key and value must all be [B, T, embed_dim]")
    fitted = {x: b.reshape(x, [batch, length, width]) for x in dict.fromkeys(inputs)}
    q, k, v = _project([fitted[x] for x in inputs], parameters[0], parameters[1], heads)
    masks = [] if mask is None else [_visible(mask, mask_type, [batch, heads, length, length])]
    weights, scale = None, 1 / math.sqrt(width // heads)
    if need_weights:
        scores = ops.matmul(q * scale, b.swap(k))
        weights = ops.softmax(where(masks[0], scores, -math.inf) if masks else scores, axis=3, log=False)
        mixed = ops.matmul(weights, v)
    else:
        mixed = ops.attention(q, k, v, scale, *masks, causal=False)
        mixed = where(b.fold(masks[0], "any", [3], True), mixed, math.nan) if masks else mixed
    return ops.linear(ops.reshape(b.swap(mixed, 1, 2), batch, length, width), *parameters[2:]), weights


def multi_head_attention(
    query: Value,
    key: Value,
    value: Value,
    embed_dim: Any,
    num_head: Any,
    qkv_weight: Value,
    qkv_bias: Value,
    proj_weight: Value,
    proj_bias: Value,
    mask: Any = None,
    need_weights: Any = True,
    average_attn_weights: Any = True,
    mask_type: Any = None,
) -> tuple[Value, Value | None]:
    parameters, need_weights = [qkv_weight, qkv_bias, proj_weight, proj_bias], bool(need_weights)
    if need_weights:
        message = "MultiheadAttention gives None for the weights of an empty input; pass need_weights=False"
        require(b.numel(query) > 0, message, kind=CaptureError)
    inputs = [query, key, value]
    result, weights = _attend(inputs, fixed(embed_dim), fixed(num_head), parameters, mask, mask_type, need_weights)
    return result, b.average(weights, [1]) if weights is not None and average_attn_weights else weights


def encoder_layer(
    src: Value,
    embed_dim: Any,
    num_heads: Any,
    qkv_weight: Value,
    qkv_bias: Value,
    proj_weight: Value,
    proj_bias: Value,
    use_gelu: Any,
    norm_first: Any,
    eps: Any,
    norm_weight_1: Value,
    norm_bias_1: Value,
    norm_weight_2: Value,
    norm_bias_2: Value,
    ffn_weight_1: Value,
    ffn_bias_1: Value,
    ffn_weight_2: Value,
    ffn_bias_2: Value,
    mask: Any = None,
    mask_type: Any = None,
) -> Value:
    floats(src, ffn_weight_1, ffn_bias_1, ffn_weight_2, ffn_bias_2)
    width, parameters = fixed(embed_dim), [qkv_weight, qkv_bias, proj_weight, proj_bias]

    def attend(x: Value) -> Value:
        return _attend([x, x, x], width, fixed(num_heads), parameters, mask, mask_type, False)[0]

    def feed_forward(x: Value) -> Value:
        hidden = ops.linear(x, ffn_weight_1, ffn_bias_1)
        hidden = ops.gelu(hidden, approximate=False) if use_gelu else ops.relu(hidden)
        return ops.linear(hidden, ffn_weight_2, ffn_bias_2)

    if MODE.get().autocast:
        require(b.numel(src) > 0, "under autocast, an empty input changes this layer's dtype", kind=CaptureError)
    x = src
    for block, affine in ((attend, (norm_weight_1, norm_bias_1)), (feed_forward, (norm_weight_2, norm_bias_2))):
        if norm_first:
            x = block(layer_norm(x, [width], *affine, eps)) + x
        else:
            x = layer_norm(block(x) + x, [width], *affine, eps)
    return x


def is_left_aligned(t: Value, mask: Value) -> Any:
    """Whether each row of the mask has all its true elements before its false ones."""
    only(t.rank == 3 and mask.rank == 2 and mask.dtype is DType.bool)
    require(same_shape(mask.shape, t.shape[:2]), "Mask size should match input size")
    return ops.item(b.fold(mask.eq(b.positions(mask, 1) < b.count(mask, [1], True)), "all"))


define(f"torch.{private.FUSED_ATTENTION}", widen=True)(multi_head_attention)
define(f"torch.{private.FUSED_ENCODER_LAYER}", widen=True)(encoder_layer)
define(f"torch.{private.IS_LEFT_ALIGNED}")(is_left_aligned)
