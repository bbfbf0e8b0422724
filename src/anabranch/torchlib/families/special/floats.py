"""The parts of a floating-point number, and its neighbours. They are found by arithmetic that is exact in float64."""

from __future__ import annotations

import math
from typing import Any

import torch

from anabranch.ir import DType, Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib.arguments import floats, is_tensor
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import only
from anabranch.torchlib.convert import to_torch_dtype
from anabranch.torchlib.families.reductions import RESULTS
from anabranch.torchlib.promotion import cast, promoted
from anabranch.torchlib.registry import define


def _scaled_down(x: Value, exponent: Value) -> Value:
    """In two steps, since the power alone may not be a float64."""
    half = ops.floor(exponent / 2)
    return x / 2**half / 2 ** (exponent - half)


def _exponent(x: Value) -> Value:
    """That which leaves a size in [0.5, 1). It is 0 for zero and for what is not finite."""
    size = abs(ops.detach(x))
    size = where((size > 0) & (size < math.inf), size, 0.5)
    guess = ops.round_(ops.log2(size))
    return where(_scaled_down(size, guess) < 1, guess, guess + 1)


@define("frexp")
def frexp(x: Value) -> Any:
    floats(x)
    exponent = _exponent(wide := cast(x, DType.float64))
    return RESULTS.frexp((cast(_scaled_down(wide, exponent), x.dtype), cast(exponent, DType.int32)))


@define("nextafter")
def nextafter(x: Value, other: Value) -> Value:
    only(is_tensor(x) and is_tensor(other))
    floats(*(pair := promoted(x, other)))
    limits, (start, goal) = torch.finfo(to_torch_dtype(pair[0].dtype)), (cast(each, DType.float64) for each in pair)
    goal, size = ops.detach(goal), b.clip(abs(ops.detach(start)), None, limits.max)
    is_outwards = size.eq(0) | (goal > start).eq(start > 0)
    exponent = _exponent(size)
    power = where(~is_outwards & _scaled_down(size, exponent).eq(0.5), exponent - 2, exponent - 1)
    gap = where(size < limits.tiny, limits.tiny, b.maximum(2**power, limits.tiny)) * limits.eps
    size = where(is_outwards, size + gap, where(abs(start).eq(math.inf), size, size - gap))
    moved = ops.copysign(size, ops.detach(where(start.eq(0), goal, start)))
    moved = where(start.ne(start) | goal.ne(goal), math.nan, moved)
    return cast(where(start.eq(goal), goal, ops.keep_history(moved, b.expand(start, moved.shape))), pair[0].dtype)
