"""The regularised incomplete gamma functions, by section 8 of NIST's DLMF."""

from __future__ import annotations

import functools
import math
from typing import Any

from anabranch.ir import Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib.blocks import where
from anabranch.torchlib.families.special.functions import only_floats, precise
from anabranch.torchlib.registry import define

_HUGE = 1e6  # Beyond this shape, the cube root of a gamma variable is normal to within 1e-8 (Wilson and Hilferty).


def _tail(a: Value, x: Value, is_low: Value) -> Value:
    """The lower tail by its power series where `is_low`, and else the upper one by its continued fraction."""
    low, high = where(is_low, x, 0.5), where(is_low, a + 2, x)
    rounds = ops.item(b.fold(b.pad(b.flat(ops.detach(a)), {0: (0, 1)}), "max"))
    rounds = ops.apply("int", 10 * ops.apply("sqrt", rounds)) + 100

    def step(done: Value, series: Value, fraction: Value) -> list[Any]:
        """Both are evaluated from their last term."""
        k = rounds - done
        following = 1 + series * low / (a + k), (a - k) * k / (high - a + (2 * k + 1) + fraction)
        return [b.reshape(each, x.shape) for each in following]

    series, fraction = structure.count_up(rounds, [b.filled(x, 1), b.filled(x, 0)], step)
    return ops.exp(a * ops.log(x) - x - ops.lgamma(a)) * where(is_low, series / a, 1 / (high - a + 1 + fraction))


def _incomplete(a: Value, x: Value, is_lower: bool) -> Value:
    a, x = b.broadcast(a, x)
    is_inner = (a > 0) & (a < math.inf) & (x > 0) & (x < math.inf)
    is_huge, is_low = is_inner & (a > _HUGE), x < a + 1
    shape, place = (where(is_inner & ~is_huge, each, 1) for each in (a, x))
    tail = _tail(shape, place, is_low)
    shape, place = (where(is_huge, each, 1) for each in (a, x))
    score = ((place / shape) ** (1 / 3) - 1 + 1 / (9 * shape)) * ops.sqrt(4.5 * shape)
    inner = where(is_huge, ops.erfc(-score if is_lower else score) / 2, where(is_low.eq(is_lower), tail, 1 - tail))
    is_none, is_all = x.eq(0) | a.eq(math.inf), x.eq(math.inf) | (a.eq(0) & (x > 0))
    is_undefined = is_none.eq(is_all) | a.eq(x) | (a < 0) | (x < 0)
    edge = where(is_undefined, math.nan, ops.cast(is_all.eq(is_lower), dtype=x.dtype))
    return where(is_inner, inner, edge)


define("igamma special.gammainc")(only_floats(precise(functools.partial(_incomplete, is_lower=True))))
define("igammac special.gammaincc")(only_floats(precise(functools.partial(_incomplete, is_lower=False))))
