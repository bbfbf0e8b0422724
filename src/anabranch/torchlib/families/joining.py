"""Tensors put together from others: concatenation, repetition, padding, rolling, and matrices from diagonals."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from anabranch.errors import CaptureError
from anabranch.ir import DType, Value, ops, structure
from anabranch.ir.derivatives import is_differentiable
from anabranch.torchlib import blocks as b
from anabranch.torchlib import storage, strides
from anabranch.torchlib.arguments import (
    Number,
    axes_of,
    axis_of,
    fixed,
    integer,
    integers,
    is_tensor,
    items,
    length_of,
    listed,
    require,
    same,
    same_shape,
    spread,
    surely,
)
from anabranch.torchlib.context import MODE, only
from anabranch.torchlib.families import views
from anabranch.torchlib.promotion import cast, checked, promote_types
from anabranch.torchlib.registry import define


def _common(tensors: Any) -> list[Value]:
    parts = items(tensors)
    only(all(map(is_tensor, parts)))
    require(len({part.device for part in parts}) <= 1, "Expected all tensors to be on the same device")
    dtype = functools.reduce(promote_types, (part.dtype for part in parts), DType.bool)
    return [cast(part, dtype) for part in parts]


def _each(tensors: Any, change: Callable[[Value], Value]) -> Any:
    if not isinstance(tensors, Value):
        return [change(x) for x in items(tensors)]
    return b.build_list(length_of(tensors), lambda place: change(ops.list_get(tensors, place)))


def _rank(tensors: Any) -> int:
    require(isinstance(tensors, Value) or len(tensors) > 0, "expected a non-empty list of tensors")
    return tensors.type.item.rank if isinstance(tensors, Value) else tensors[0].rank


@define("torch.cat torch.concat torch.concatenate")
def cat(tensors: Any, dim: Any = 0) -> Value:
    if isinstance(tensors, Value):
        require(_rank(tensors) > 0, "zero-dimensional tensor cannot be concatenated")
        return ops.list_cat(tensors, axis=axis_of(dim, _rank(tensors)))
    parts = _common(tensors)
    require(bool(parts), "torch.cat(): expected a non-empty list of Tensors", kind=ValueError)
    require(all(part.rank for part in parts), "zero-dimensional tensor cannot be concatenated")
    rank = max(part.rank for part in parts)
    # A tensor of shape (0,) is ignored, whatever the shapes of the others.
    if rank == 1 and fixed(dim) not in (0, -1):
        require(same(sum(part.size(0) for part in parts), 0), "Dimension out of range", kind=IndexError)
        return parts[0]
    kept, axis = [part for part in parts if part.rank == rank], axis_of(dim, rank)
    for part in (part for part in parts if part.rank != rank):
        require(part.rank == 1 and same(part.size(0), 0), "Tensors must have same number of dimensions")
        if is_differentiable(part.type) and not part.made_by(ops.constant, ops.full):  # It still gets a gradient.
            kept.append(b.reshape(part, b.replaced(kept[0].shape, axis, 0)))
    joined, has_ignored = b.concat(kept, axis), any(part.rank != rank for part in parts)
    return ops.arranged(joined, rule="like") if has_ignored and rank in (4, 5) else joined  # Never channels-last.


@define("torch.stack")
def stack(tensors: Any, dim: Any = 0) -> Value:
    rank = _rank(tensors)
    if isinstance(tensors, Value):
        return b.move(ops.list_stack(tensors), 0, axis_of(dim, rank + 1))
    parts = _common(tensors)
    require(all(part.rank == rank for part in parts), "stack expects each tensor to be equal size")
    axis, first = axis_of(dim, rank + 1), parts[0]
    if axis == rank or rank not in (3, 4, 5):
        return b.stack(parts, axis)
    if rank == 3:
        return ops.arranged(b.stack(parts, axis), rule="like")
    # Eager joins along the old axis and splits that, which keeps images channels-last.
    for part in parts[1:]:
        require(same(part.size(axis), first.size(axis)), "stack expects each tensor to be equal size")
    joined = ops.concat(*parts, axis=axis) if parts[1:] else ops.arranged(first, first, rule="channels")
    return ops.view(joined, *b.replaced(first.shape, axis, len(parts), first.size(axis)))


def _stacker(widen: Callable[[Value], Value], axis: int) -> Callable[[Any], Value]:
    def emit(tensors: Any) -> Value:
        parts = _each(tensors, widen)
        require(not isinstance(parts, Value) or length_of(parts) > 0, "expected a non-empty list of tensors")
        return cat(parts, min(axis, _rank(parts) - 1))

    return emit


define("torch.hstack")(_stacker(b.with_axis, 1))
define("torch.vstack torch.row_stack")(_stacker(lambda x: b.with_rank(x, 2), 0))
define("torch.dstack")(_stacker(views.at_least_3d, 2))
define("torch.column_stack")(_stacker(lambda x: x if x.rank > 1 else b.unsqueeze(b.with_axis(x), 1), 1))


@define("torch.cartesian_prod", view=True)
def cartesian_prod(*tensors: Value) -> Value:
    only(all(x.rank == 1 for x in tensors))
    return tensors[0] if len(tensors) == 1 else b.stack([b.flat(x) for x in views.meshgrid(*tensors)], 1)


@define("torch.combinations")
def combinations(x: Value, r: Any = 2, with_replacement: Any = False) -> Value:
    only(x.rank == 1 and (count := fixed(r)) >= 0)
    if not count:
        return b.filled(x, 0, [0])
    grids = views.meshgrid(*[ops.iota(x.size(0), device=x.device)] * count)
    rising = b.filled(grids[0], True, dtype=DType.bool)
    for before, after in zip(grids, grids[1:], strict=False):
        rising = rising & (before <= after if with_replacement else before < after)
    return b.lookup(x, ops.nonzero(rising))


@define("torch.block_diag")
def block_diag(*tensors: Value) -> Value:
    only(tensors and all(x.rank <= 2 for x in tensors))
    blocks = [b.with_rank(x, 2) for x in _common(tensors)]
    widths = [block.size(1) for block in blocks]
    return b.concat([b.pad(x, {1: (sum(widths[:at]), sum(widths[at + 1 :]))}) for at, x in enumerate(blocks)], 0)


@define("Tensor.repeat")
def repeat(x: Value, *counts: Any, repeats: Any = None) -> Value:
    times = spread(counts, repeats)
    require(len(times) >= x.rank, "Number of dimensions of repeat dims can not be smaller than that of the tensor")
    x = b.with_rank(x, len(times))
    shape, wide = x.shape, list[Number]()
    for count, size in zip(times, shape, strict=True):
        if not surely(same(count, 1)):
            x = b.unsqueeze(x, len(wide))
            wide.append(count)
        wide.append(size)
    return b.reshape(storage.copy(b.expand(x, wide)), [count * size for count, size in zip(times, shape, strict=True)])


@define("tile")
def tile(x: Value, *counts: Any, dims: Any = None) -> Value:
    times = spread(counts, dims)
    return repeat(x, [1] * (x.rank - len(times)) + times)


def _repeated_positions(counts: Value) -> Value:
    """Each position, as often as its count says."""
    only(counts.dtype in (DType.int64, DType.int32))
    wide = cast(counts, DType.int64)
    require(ops.item(b.fold(wide >= 0, "all")), "repeats can not be negative")
    total, ends = ops.item(b.fold(wide, "sum")), ops.scan(wide, fn="sum", axis=0)
    marks = b.put(b.filled(wide, 0, [total + 1]), ops.like(wide, 1), ends, combine="add")
    return ops.scan(b.narrow(marks, 0, 0, total), fn="sum", axis=0)


@define("repeat_interleave")
def repeat_interleave(x: Value, repeats: Any = None, dim: Any = None, *, output_size: Any = None) -> Value:
    if repeats is None:
        only(x.rank == 1)
        result, axis = cast(_repeated_positions(x), x.dtype), 0
    else:
        x, axis = (b.flat(x), 0) if dim is None else (x, axis_of(dim, x.rank))
        if is_tensor(repeats) and repeats.rank:
            only(repeats.rank == 1)
            result = b.select_all(x, axis, _repeated_positions(b.expand(repeats, [x.size(axis)])))
        else:
            count = integer(repeats)
            wide = b.expand(b.unsqueeze(x, axis + 1), b.replaced(x.shape, axis, x.size(axis), count))
            result = b.reshape(storage.copy(wide), b.replaced(x.shape, axis, x.size(axis) * count))
    if output_size is not None:
        require(same(integer(output_size), result.size(axis)), "repeat_interleave: Invalid output_size")
    return result


@define("flip")
def flip(x: Value, *axes: Any, dims: Any = None) -> Value:
    found = axes_of(spread(axes, dims), x.rank)
    return ops.flip(x, axes=found) if found else x


def _flip_axis(axis: int) -> Callable[[Value], Value]:
    def emit(x: Value) -> Value:
        require(x.rank > axis, f"Input must be >= {axis + 1}-d.")
        return flip(x, axis)

    return emit


define("flipud")(_flip_axis(0))
define("fliplr")(_flip_axis(1))


@define("rot90")
def rot90(x: Value, k: Any = 1, dims: Any = (0, 1)) -> Value:
    only(x.rank >= 2 and all(-x.rank <= fixed(dim) < x.rank for dim in listed(dims)))
    (first, second), turns = axes_of(dims, x.rank), integer(k) % 4
    x = b.either(same(turns, 0), lambda: ops.arranged(x, rule="like"), lambda: x)
    x = b.either(same(turns, 1) | same(turns, 2), lambda: flip(x, second), lambda: x)
    x = b.either(turns >= 2, lambda: flip(x, first), lambda: x)
    x = b.either(same(turns % 2, 1), lambda: b.swap(x, first, second), lambda: x)
    return strides.settled(x)


@define("roll")
def roll(x: Value, shifts: Any, dims: Any = ()) -> Value:
    steps, axes = integers(shifts), [] if dims is None else listed(dims)
    require(bool(steps) and len(steps) == max(len(axes), 1), "shifts and dimensions must align")
    if not axes:
        return b.reshape(roll(b.flat(x), steps, 0), x.shape)
    require(x.rank > 0, "Dimension specified but tensor has no dimensions", kind=IndexError)
    for step, dim in zip(steps, axes, strict=True):
        size = x.size(axis := axis_of(dim, x.rank))
        moved = b.minimum(step % b.maximum(size, 1), size)
        x = b.concat([b.narrow(x, axis, size - moved, moved), b.narrow(x, axis, 0, size - moved)], axis)
    return x


def _shift(sign: int) -> Callable[..., Value]:
    def emit(x: Value, dim: Any = None) -> Value:
        axes = range(x.rank) if dim is None else axes_of(dim, x.rank)
        return roll(x, [sign * (x.size(axis) // 2) for axis in axes], list(axes))

    return emit


define("fft.fftshift")(_shift(1))
define("fft.ifftshift")(_shift(-1))


def _source_places(mode: str, size: Number, before: Number, after: Number, device: str) -> Value:
    places = ops.iota(size + before + after, device=device) - before
    if mode == "replicate":
        return b.minimum(b.maximum(places, 0), size - 1)
    if mode == "reflect":
        return size - 1 - abs(size - 1 - abs(places))
    start = b.maximum(-before, 0)
    return (places - start) % b.maximum(size - start - b.maximum(-after, 0), 1) + start


def _require_room(mode: str, size: Number, before: Number, after: Number) -> None:
    require(size + before + after >= (0 if mode == "circular" else 1), "the input is too small for this padding")
    if mode == "replicate":
        require(size > 0, "only the batch dimension may be empty")
    if mode == "reflect":
        require((before < size) & (after < size), "Padding size should be less than the corresponding input dimension")
    if mode == "circular":
        require((before <= size) & (after <= size), "Padding value causes wrapping around more than once.")


def _with_borders(padded: Value, axis: int, mode: str, before: Number, after: Number) -> Value:
    """Fill the two borders of an axis from what lies between them."""
    end = padded.size(axis) - after
    if mode == "reflect":
        parts = ((before + 1, before), (end - 1 - after, after))
        borders = [ops.flip(b.narrow(padded, axis, *part), axes=(axis,)) for part in parts]
    elif mode == "circular":
        borders = [b.narrow(padded, axis, end - before, before), b.narrow(padded, axis, before, after)]
    else:
        borders = [b.narrow(padded, axis, edge, 1) for edge in (before, end - 1)]
    for border, start, count in zip(borders, (0, end), (before, after), strict=True):
        padded = ops.update(padded, border, start, count, 1, axes=(axis,), combine="set")
    return padded


def _extended(x: Value, by_axis: dict[int, tuple[Number, Number]], mode: str) -> Value:
    """`x` padded with its own elements. Slices are quicker than a gather, but they cannot also crop."""
    for axis, widths in by_axis.items():
        _require_room(mode, x.size(axis), *widths)
    crops = not all(surely(width >= 0) for widths in by_axis.values() for width in widths)
    x = x if crops else b.pad(x, by_axis)
    for axis, widths in by_axis.items():
        if crops:
            x = b.take(x, axis, _source_places(mode, x.size(axis), *widths, x.device), "RuntimeError")
        else:
            x = _with_borders(x, axis, mode, *widths)
    return x


@define("F.pad nn.pad")
def pad(x: Value, pad: Any, mode: str = "constant", value: Any = None) -> Value:
    widths = integers(pad)
    require(
        len(widths) % 2 == 0 and len(widths) <= 2 * x.rank, "Padding length must be even, and at most twice the rank"
    )
    by_axis = {x.rank - 1 - at: (widths[2 * at], widths[2 * at + 1]) for at in range(len(widths) // 2)}
    given, images = x, [x] if x.rank in (4, 5) else []
    if mode != "constant":
        only(not MODE.get().autocast)  # It has a rule for each of these kernels.
        only(mode in ("reflect", "replicate", "circular") and 0 < len(by_axis) <= 3 and x.rank - len(by_axis) in (1, 2))
        only((value is None or surely(same(value, 0))) and (x.dtype is not DType.bool or mode == "circular"))
        require(mode == "circular" or x.size(-1 - len(by_axis)) > 0, "only the batch dimension may be empty")
        x = _extended(x, by_axis, mode)
        return strides.settled(ops.arranged(x, *(images if mode != "circular" else ()), rule="channels"))
    for axis, (before, after) in by_axis.items():
        cut, kept = b.maximum(-before, 0), x.size(axis) + b.minimum(before, 0) + b.minimum(after, 0)
        x = x if surely(same(kept, x.size(axis))) else b.narrow(x, axis, cut, kept)
    grown = {axis: (b.maximum(before, 0), b.maximum(after, 0)) for axis, (before, after) in by_axis.items()}
    padded = b.pad(x, grown, checked(0 if value is None else value, x.dtype))
    x = b.either(  # Where nothing is added, eager clones a part of the input.
        functools.reduce(b.maximum, widths, 0) > 0,
        lambda: ops.arranged(padded, *images, rule="channels"),
        lambda: ops.arranged(padded, given, rule="like"),
    )
    return strides.settled(x)


define("torch.constant_pad_nd")(lambda x, pad_, value=0: pad(x, pad_, "constant", value))


def _triangle(lower: bool) -> Callable[..., Value]:
    def emit(x: Value, diagonal: Any = 0) -> Value:
        require(x.rank >= 2, "the input tensor must have at least 2 dimensions")
        gap = b.positions(x, x.rank - 1) - b.positions(x, x.rank - 2)
        return b.where(gap > integer(diagonal) if lower else gap < integer(diagonal), 0, x)

    return emit


define("tril")(_triangle(True))
define("triu")(_triangle(False))


@define("diag_embed")
def diag_embed(x: Value, offset: Any = 0, dim1: Any = -2, dim2: Any = -1) -> Value:
    only(x.rank)
    offset, axes = integer(offset), axes_of((dim1, dim2), x.rank + 1)
    rows = b.pad(x, {x.rank - 1: (b.maximum(-offset, 0), b.maximum(offset, 0))})
    places = ops.iota(rows.size(-1), device=x.device)
    square = b.where((places - b.unsqueeze(places, 1)).eq(offset), b.unsqueeze(rows, x.rank), 0)
    return views.movedim(square, (-2, -1), axes)


@define("diag")
def diag(x: Value, diagonal: Any = 0) -> Value:
    require(x.rank in (1, 2), f"diag(): Supports 1D or 2D tensors. Got {x.rank}D")
    return diag_embed(x, diagonal) if x.rank == 1 else views.diagonal_of(x, diagonal, 0, 1)


define("diagflat")(lambda x, offset=0: diag_embed(b.flat(x), offset))


@define("trace")
def trace(x: Value) -> Value:
    require(x.rank == 2, f"trace: expected a matrix, but got tensor with dim {x.rank}")
    only(x.dtype is not DType.bool)
    return b.fold(cast(views.diagonal_of(x, 0, 0, 1), DType.int64 if x.dtype.is_integer else x.dtype), "sum")


def _regroup(x: Value, split: list[Number], order: list[int], merged: list[Number]) -> Value:
    """Split the last three axes, reorder the parts, and merge them again."""
    lead = x.shape[:-3]
    parts = b.permute(b.reshape(x, [*lead, *split]), [*range(len(lead)), *(len(lead) + axis for axis in order)])
    return b.reshape(storage.copy(parts), [*lead, *merged])


@define("torch.pixel_shuffle")
def pixel_shuffle(x: Value, upscale_factor: Any) -> Value:
    factor = integer(upscale_factor)
    require(x.rank >= 3 and factor > 0, "pixel_shuffle expects at least 3 dimensions and a positive factor")
    channels, height, width = x.size(-3) // (factor * factor), x.size(-2), x.size(-1)
    require(same(channels * factor * factor, x.size(-3)), "the channels must be divisible by the square of the factor")
    return _regroup(
        x, [channels, factor, factor, height, width], [0, 3, 1, 4, 2], [channels, height * factor, width * factor]
    )


@define("torch.pixel_unshuffle")
def pixel_unshuffle(x: Value, downscale_factor: Any) -> Value:
    factor = integer(downscale_factor)
    require(x.rank >= 3 and factor > 0, "pixel_unshuffle expects at least 3 dimensions and a positive factor")
    channels, height, width = x.size(-3), x.size(-2) // factor, x.size(-1) // factor
    require(same_shape([height * factor, width * factor], x.shape[-2:]), "the factor must divide the height and width")
    message = "pixel_unshuffle leaves the shape of an empty tensor as it is, which a graph cannot; test for that first"
    require(x.device != "cpu" or (b.numel(x) > 0) | same(factor, 1), message, kind=CaptureError)
    return _regroup(
        x, [channels, height, factor, width, factor], [0, 2, 4, 1, 3], [channels * factor * factor, height, width]
    )


@define("torch.channel_shuffle")
def channel_shuffle(x: Value, groups: Any) -> Value:
    groups = integer(groups)
    require(x.rank > 2 and groups > 0, "channel_shuffle expects more than 2 dimensions and a positive number of groups")
    require(same(x.size(1) % groups, 0), "Number of channels must be divisible by groups.")
    grouped = b.reshape(x, b.replaced(x.shape, 1, groups, x.size(1) // groups))
    return b.reshape(storage.copy(b.swap(grouped, 1, 2)), x.shape)


@define("nn.pad_sequence")
def pad_sequence(
    sequences: Any, batch_first: Any = False, padding_value: Any = 0.0, padding_side: str = "right"
) -> Value:
    only(_rank(sequences) and padding_side in ("left", "right"))
    if isinstance(sequences, Value):
        (longest,) = structure.count_up(
            ops.list_len(sequences), [0], lambda at, most: [b.maximum(most, ops.list_get(sequences, at).size(0))]
        )
    else:
        only(len({x.dtype for x in sequences}) == 1)
        longest = functools.reduce(b.maximum, (x.size(0) for x in sequences))

    def padded(x: Value) -> Value:
        room = b.maximum(longest - x.size(0), 0)
        return b.pad(x, {0: (room, 0) if padding_side == "left" else (0, room)}, checked(padding_value, x.dtype))

    return stack(_each(sequences, padded), 0 if batch_first else 1)
