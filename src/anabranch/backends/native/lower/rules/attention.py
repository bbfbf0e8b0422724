"""Attention and its gradient, as calls of the runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Expr, Size, affine, routines
from anabranch.backends.native.lower import tensors
from anabranch.backends.native.lower.context import Lowering, rule
from anabranch.backends.native.lower.rules.elementwise import element_type
from anabranch.backends.native.lower.rules.products import library_call
from anabranch.backends.native.lower.tensors import Tensor
from anabranch.ir import DType, Node


def _strided(low: Lowering, x: Tensor, batch: Size, heads: Size) -> list[Any]:
    wide = low.stored(low.stretched(low.stored(x), (batch, heads, *x.shape[-2:])))
    return [wide.pointer, wide.strides]


def _fields(low: Lowering, node: Node, leading: Sequence[Size], scale: Expr, given: Sequence[Tensor]) -> dict[str, Any]:
    """Those of an `ab_attention`, but for its result."""
    (q, k, v, *mask), (batch, heads) = given, (1, 1, *leading)[-2:]
    fields: dict[str, Any] = {"batch": batch, "heads": heads, "queries": q.shape[-2], "keys": k.shape[-2]}
    fields |= {"depth": q.shape[-1], "values": v.shape[-1], "scale": scale, "causal": int(node.attrs["causal"])}
    fields |= {name: _strided(low, x, batch, heads) for name, x in zip(("q", "k", "v", "mask"), given, strict=False)}
    return fields | {"mask_is_bool": int(any(other.dtype is DType.bool for other in mask))}


@rule("grouped_attention")
def _grouped_attention(low: Lowering, node: Node, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    """The views have more heads than their memory, which the kernel is told."""
    pairs = zip((k, v), rest, strict=False)
    wide = [tensors.view(low.stored(x), (x.shape[0], heads, *x.shape[2:]), lambda at: at) for x, heads in pairs]
    return _attention(low, node, q, *wide, *rest[2:], cache=[element_type(k.dtype), k.shape[1], v.shape[1]])


@rule("attention")
def _attention(
    low: Lowering, node: Node, q: Tensor, k: Tensor, v: Tensor, scale: Expr, *mask: Tensor, cache: Sequence[Any] = ()
) -> Tensor:
    low.require_equal(q.shape[-1], k.shape[-1], "queries of size {} do not match keys of size {}")
    scores = (*low.broadcast_shape([q.shape[:-2], k.shape[:-2]]), q.shape[-2], k.shape[-2])
    masks = [low.stretched(low.stored(other), scores, node.fallible) for other in mask]
    low.require_equal(k.shape[-2], v.shape[-2], "{} keys do not match {} values")
    leading = low.broadcast_shape([scores[:-2], v.shape[:-2]])
    fields, (batch, heads) = _fields(low, node, leading, scale, [q, k, v, *masks]), (1, 1, *leading)[-2:]
    # The heads lie side by side, as the projection that usually follows wants them.
    made = low.empty(q.dtype, (batch, q.shape[-2], heads, v.shape[-1]))
    result = low.stored(tensors.permuted(made, (0, 2, 1, 3)))
    fields |= {"y": made.pointer, "y_strides": result.strides[:3]}
    cost = 2 * low.target.multiply_add * affine.guess(affine.product(made.shape)) * affine.guess(k.shape[-2])
    routine = routines.GROUPED_ATTENTION if cache else routines.ATTENTION
    library_call(low, routine, [loops.Record("attention", fields), *cache], made, cost)
    return tensors.view(result, (*leading, *result.shape[2:]), lambda at: (0, 0, *at)[-4:])


@rule("attention_gradient")
def _attention_gradient(
    low: Lowering, node: Node, g: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: Expr, *mask: Tensor
) -> Tensor:
    *leading, queries, depth = q.shape
    (batch, heads), keys = (1, 1, *leading)[-2:], k.shape[-2]
    masks = [low.stretched(low.stored(other), (*leading, queries, keys)) for other in mask]
    fields = _fields(low, node, leading, scale, [q, k, v, *masks])
    made = low.empty(q.dtype, (*leading, queries + 2 * keys, depth))
    gradient = loops.Record("strided", dict(zip(("data", "strides"), _strided(low, g, batch, heads), strict=True)))
    records = loops.Record("attention", fields | {"y": made.pointer}), gradient
    cost = 5 * low.target.multiply_add * affine.guess(affine.product(q.shape)) * affine.guess(keys)
    library_call(low, routines.ATTENTION_GRADIENT, records, made, cost)
    return made
