"""Packed sequences: the steps of sequences of falling lengths, without their padding, in order of time."""

from __future__ import annotations

from typing import Any

from anabranch.ir import DType, Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib import private
from anabranch.torchlib.arguments import integer, number, require, require_all, same
from anabranch.torchlib.context import only
from anabranch.torchlib.families.views import sliced
from anabranch.torchlib.registry import define


def counts(x: Value) -> Value:
    """Lengths or batch sizes. Each is the transpose of the other, as partitions of the number of steps."""
    is_plain = x.rank == 1 and x.dtype is DType.int64 and x.device == "cpu"
    require(is_plain, "'lengths' argument should be a 1D CPU int64 tensor")
    require(x.size(0) > 0, "Cannot pack empty tensors.")
    require_all(x > 0, "Length of all samples has to be greater than 0")
    require_all(
        sliced(x, 0, 1, None) <= sliced(x, 0, None, -1),
        "`lengths` array must be sorted in decreasing order when `enforce_sorted` is True.",
    )
    return x


def _below(x: Value) -> Value:
    """Whether each number below the first count, along the rows, is below each count."""
    return b.unsqueeze(ops.iota(ops.item(b.select(x, 0, 0)), device=x.device), 1) < x


@define(f"torch.{private.PACK_PADDED}")
def pack_padded_sequence(x: Value, lengths: Value, batch_first: Any) -> tuple[Value, Value]:
    only(x.rank >= 2 and x.device == "cpu")
    require(b.numel(x) > 0, "Cannot pack empty tensors.")
    x, is_step = b.swap(x, 0, 1) if batch_first else x, _below(counts(lengths))
    require(same(lengths.size(0), x.size(1)), "Expected `len(lengths)` to be equal to batch_size")
    return b.lookup(x, *b.true_places(is_step), error="RuntimeError"), b.count(is_step, [1])


@define(f"torch.{private.PAD_PACKED}", view=True)
def pad_packed_sequence(
    data: Value, batch_sizes: Value, batch_first: Any, padding_value: Any, total_length: Any
) -> tuple[Value, Value]:
    only(data.rank >= 1 and data.device == "cpu")
    is_step, steps, wanted = _below(counts(batch_sizes)), batch_sizes.size(0), integer(total_length)
    require((wanted <= 0) | (wanted >= steps), "Expected total_length to be at least that of the longest sequence")
    places = b.true_places(b.swap(is_step))
    require(places[0].size(0) <= data.size(0), "the batch sizes add up to more steps than the packed sequence has")
    padded = b.filled(data, number(padding_value), [b.maximum(wanted, steps), is_step.size(0), *data.shape[1:]])
    padded = b.put(padded, b.narrow(data, 0, 0, places[0].size(0)), *places)
    return b.swap(padded, 0, 1) if batch_first else padded, b.count(is_step, [1])
