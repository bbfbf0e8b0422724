"""The loss of connectionist temporal classification (Graves and others, 2006), as one loop over time."""

from __future__ import annotations

import math
from typing import Any

from anabranch.ir import DType, Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib.arguments import fixed, integer, integers, is_tensor, require, require_all, same
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import MODE, only
from anabranch.torchlib.families.losses import MEAN, NONE
from anabranch.torchlib.promotion import cast
from anabranch.torchlib.registry import define

_NEVER = -1e30  # The logarithm of a chance of zero. Minus infinity would make the gradients NaN.


def _lengths(given: Any, batch: Any) -> Value:
    if is_tensor(given):
        only(given.dtype.is_integer and given.device == "cpu")
        found = b.flat(cast(given, DType.int64))
    else:
        found = b.concat([ops.full(each, 1, dtype=DType.int64, device="cpu") for each in integers(given)], 0)
    require(same(found.size(0), batch), "input_lengths and target_lengths must be of size batch_size")
    require_all(found >= 0, "Expected input_lengths and target_lengths to have values of at least 0")
    return b.reshape(found, [batch])


def _states(targets: Value, lengths: Value, blank: Any) -> Value:
    """The labels of each target, with a blank before each and after the last."""
    longest = ops.item(b.fold(lengths, "max"))
    if targets.rank == 1:
        starts = ops.scan(lengths, fn="sum", axis=0) - lengths
        require(same(ops.item(b.fold(lengths, "sum")), targets.size(0)), "the targets do not match target_lengths")
    else:
        starts = b.positions(lengths, 0) * targets.size(1)
        require(same(targets.size(0), lengths.size(0)) & (targets.size(1) >= longest), "the targets are too short")
    state = ops.iota(2 * longest + 1, device="cpu")
    is_label = (state & 1).eq(1) & (state < 2 * b.unsqueeze(lengths, 1))
    labels = b.pad(b.flat(cast(targets, DType.int64)), {0: (1, 0)}, blank)
    return b.lookup(labels, where(is_label, b.unsqueeze(starts, 1) + ops.shr(state, ops.like(state, 1)) + 1, 0))


def _moved(x: Value, count: int, filling: Any) -> Value:
    """Along the states, towards the last."""
    return b.narrow(b.pad(x, {1: (count, 0)}, filling), 1, 0, x.size(1))


def _log_sum(*terms: Value) -> Value:
    peak = ops.detach(terms[0])
    for term in terms[1:]:
        peak = b.maximum(peak, ops.detach(term))
    return peak + ops.log(sum(ops.exp(term - peak) for term in terms))


def _losses(x: Value, states: Value, steps: Value, lengths: Value) -> Value:
    rows = b.positions(states, 0)
    may_skip, steps = states.ne(_moved(states, 2, -1)), b.unsqueeze(steps, 1)

    def step(now: Value, chances: Value) -> list[Value]:
        skipping = where(may_skip, _moved(chances, 2, _NEVER), _NEVER)
        is_read = (steps > now) & (b.positions(states, 1) < 2 * now + 2)
        seen = where(is_read, b.lookup(b.select(x, 0, now), rows, states, error="RuntimeError"), 0)
        following = b.clip(_log_sum(chances, _moved(chances, 1, _NEVER), skipping) + seen, _NEVER)
        return [b.reshape(where(steps > now, following, chances), states.shape)]

    # Before the first step, all of the chance is on the first blank.
    start = where(b.positions(states, 1).eq(0), 0, b.filled(states, _NEVER, dtype=x.dtype))
    (chances,) = structure.count_up(ops.item(b.fold(steps, "max")), [start], step)
    ends = (b.lookup(each, b.positions(lengths, 0), 2 * lengths) for each in (chances, _moved(chances, 1, _NEVER)))
    return -_log_sum(*ends)


@define("torch.ctc_loss")
def ctc_loss(
    log_probs: Value,
    targets: Value,
    input_lengths: Any,
    target_lengths: Any,
    blank: Any = 0,
    reduction: Any = MEAN,
    zero_infinity: Any = False,
) -> Value:
    only(log_probs.dtype in (DType.float32, DType.float64) and log_probs.device == targets.device == "cpu")
    only(log_probs.rank in (2, 3) and targets.rank in (1, 2) and targets.dtype in (DType.int32, DType.int64))
    x, blank = log_probs if log_probs.rank == 3 else b.unsqueeze(log_probs, 1), integer(blank)
    require(b.numel(x) > 0, "log_probs tensor must not be empty")
    require((blank >= 0) & (blank < x.size(2)), "blank must be in label range")
    steps, lengths = _lengths(input_lengths, x.size(1)), _lengths(target_lengths, x.size(1))
    require_all(steps <= x.size(0), "Expected input_lengths to be at most the length of log_probs")
    losses = _losses(x, _states(targets, lengths, blank), steps, lengths)
    is_impossible = losses > -_NEVER / 2
    value = where(is_impossible, 0 if zero_infinity else math.inf, losses)
    if MODE.get().takes_gradients:
        # Eager's gradient has one more term, which that of a `log_softmax` before it takes away again.
        is_seen = b.unsqueeze(b.unsqueeze(ops.iota(x.size(0), device="cpu"), 1) < steps, 2)
        extra = b.fold(ops.exp(where(is_seen, x, -math.inf)), "sum", [2])
        share = where(is_impossible & b.select(is_seen, 2, 0), 0 if zero_infinity else math.nan, ops.like(x, 1))
        value = ops.keep_history(value, b.reshape(value + b.fold(extra * share, "sum", [0]), value.shape))
    if fixed(reduction) == NONE:
        return value if log_probs.rank == 3 else b.reshape(value, [])
    return b.average(value / cast(b.maximum(lengths, 1), x.dtype)) if fixed(reduction) == MEAN else b.fold(value, "sum")
