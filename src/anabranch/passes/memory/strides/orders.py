"""The rules that `layouts` names. On ints they give strides, and on values they emit the code that computes them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from anabranch.ir import Node, Value, ops, structure
from anabranch.passes.memory.strides.strided import Strided, channels_last, equal, pick

FORMATS = ("channels", "clear channels", "joined")  # The rules that pick row-major or channels-last.


def _either(condition: Any, then: Strided, otherwise: Strided) -> Strided:
    return Strided(
        0, then.shape, [pick(condition, *pair) for pair in zip(then.strides, otherwise.strides, strict=True)]
    )


def _comparison(first: Sequence[Any], second: Sequence[Any]) -> Any:
    """Given two axes' sizes, and then their strides in each model: positive if the first is to lie further out."""
    result: Any = 0
    is_longer = first[0] > second[0]
    for a, b in zip(first[:0:-1], second[:0:-1], strict=True):
        result = pick((a > 0) & (b > 0), pick(equal(a, b), pick(is_longer, 1, result), a - b), result)
    return result


def _vote(x: Strided, shape: Sequence[Any]) -> list[Any]:
    """The strides of `x`, with zeros where it is broadcast."""
    added = len(shape) - len(x.shape)
    axes = zip(x.shape, shape[added:], x.strides, strict=True)
    return [0] * added + [pick((own > 1) | equal(own, size), step, 0) for own, size, step in axes]


def _voted(models: Sequence[Strided], shape: Sequence[Any]) -> Strided:
    """The insertion sort of PyTorch's `TensorIterator`, unrolled. A row has an axis, its size and its strides."""
    rank, votes = len(shape), [_vote(x, shape) for x in models]
    inward = [[axis, shape[axis], *(vote[axis] for vote in votes)] for axis in reversed(range(rank))]

    def put(place: int, condition: Any, row: Sequence[Any]) -> None:
        inward[place] = [pick(condition, new, old) for new, old in zip(row, inward[place], strict=True)]

    for start in range(1, rank):
        moving, place, goes_on = inward[start], start, True
        for other in reversed(range(start)):
            comparison = _comparison(inward[other][1:], moving[1:])
            swaps = goes_on & (comparison > 0)
            for later in range(other + 1, start + 1):
                put(later, swaps & equal(place, later), inward[other])
            put(other, swaps, moving)
            place, goes_on = pick(swaps, other, place), goes_on & (comparison >= 0)
    strides: list[Any] = [0] * rank
    span: Any = 1
    for axis, size, *_ in inward:
        strides, span = [pick(equal(axis, at), span, step) for at, step in enumerate(strides)], span * size
    return Strided(0, shape, strides)


def votes_for_channels_last(rule: str, x: Strided) -> Any:
    if rule == "clear channels":
        return (x.is_channels_last() | x.has_order(channels_last(len(x.shape)))) & ops.apply("not", x.is_row_major())
    return x.is_channels_last()


def in_a_format(models: Sequence[Strided], otherwise: Strided) -> Strided:
    """Where all models are dense in one format, eager gives the axes of size 1 that format's usual strides."""
    shape = otherwise.shape
    for order in [channels_last(4), range(4)] if len(shape) == 4 else [range(len(shape))]:
        fits = functools.reduce(operator.and_, [x.has_order(order) for x in models])
        otherwise = _either(fits, Strided.dense(shape, order), otherwise)
    return otherwise


def following(rule: str, models: Sequence[Strided], shape: Sequence[Any], is_trained: Any = False) -> Strided:
    """How a new tensor lies. `is_trained` says whether the mask of an attention requires grad."""
    if rule in FORMATS:
        votes = [votes_for_channels_last(rule, x) for x in models]
        is_last = functools.reduce(operator.and_ if rule == "joined" else operator.or_, votes)
        return _either(is_last, Strided.dense(shape, channels_last(len(shape))), Strided.dense(shape))
    if rule == "attention":
        is_fused = functools.reduce(operator.and_, [equal(x.strides[-1], 1) for x in models[:3]])
        return _either(is_fused & ops.apply("not", is_trained), models[0].dense_like(shape), Strided.dense(shape))
    if rule == "pairs":
        models = [Strided(0, [*x.shape, 1][: len(shape)], [*x.strides, 0][: len(shape)]) for x in models]
    made = _voted(models, shape)
    return in_a_format(models, made) if rule == "alike" and all(len(x.shape) == len(shape) for x in models) else made


def nested(model: Strided, depths: Sequence[int], shape: Sequence[Any]) -> Strided:
    """Like the model among the axes of one depth."""
    beyond = sum(model.strides, 1)
    strides = [step + (max(depths) - depth) * beyond for step, depth in zip(model.strides, depths, strict=True)]
    return _voted([Strided(0, shape, strides)], shape)


def drawn_into(target: Strided, draw: Node, operands: Sequence[Value]) -> Value:
    """The `random` node's numbers as eager puts them in a tensor that has no gaps: in the order of its memory."""

    def reordered() -> list[Value]:
        kind = "serial_normal" if draw.attrs["kind"] == "normal" else draw.attrs["kind"]
        flat = ops.random(*operands[:2], ops.product(target.shape), **draw.attrs | {"kind": kind})
        return [ops.index(flat, target.places(flat.device), wrap=False, error="RuntimeError")]

    return structure.branch(target.is_row_major(), lambda: [ops.random(*operands, **draw.attrs)], reordered)[0]
