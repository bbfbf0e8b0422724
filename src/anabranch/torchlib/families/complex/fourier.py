"""`torch.fft`, and the short-time transform with its inverse."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from anabranch.ir import DType, Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib import conventions
from anabranch.torchlib.arguments import (
    Number,
    axes_of,
    differ,
    integer,
    integers,
    is_sequence,
    real,
    require,
    same,
    surely,
)
from anabranch.torchlib.context import MODE, only
from anabranch.torchlib.convert import default_float
from anabranch.torchlib.families.factories import placement
from anabranch.torchlib.families.joining import pad
from anabranch.torchlib.promotion import HALVES, cast, float_type
from anabranch.torchlib.registry import define


def _resized(x: Value, axis: int, length: Number) -> Value:
    """Cut, or extended with zeros."""
    if surely(same(x.size(axis), length)):
        return x
    kept = b.minimum(x.size(axis), length)
    return b.pad(b.narrow(x, axis, 0, kept), {axis: (0, length - kept)})


def _along(x: Value, axis: int, length: Number, kind: str) -> Value:
    """One unscaled transform of a real or complex tensor that has the right size for it."""
    signals = b.move(x, axis, x.rank - 1)
    found = ops.fft(signals if kind == "real_forward" else ops.to_pairs(signals), length, kind=kind)
    return b.move(found if kind == "real_inverse" else ops.from_pairs(found), x.rank - 1, axis)


def _mirrored(half: Value, axis: int, length: Number) -> Value:
    """All frequencies of a real signal, from the first half."""
    rest = b.narrow(half, axis, 1, length - (length // 2 + 1))
    return _resized(b.concat([half, ops.conj(ops.flip(rest, axes=(axis,)))], axis), axis, length)


def _scaled(x: Value, count: Number, norm: str | None, inverse: bool) -> Value:
    require(norm in (None, "backward", "forward", "ortho"), f'Invalid normalization mode: "{norm}"')
    if norm != "ortho" and (norm == "forward") == inverse:
        return x
    factor = 1 / (ops.apply("sqrt", real(count)) if norm == "ortho" else real(count))
    return ops.complex_(ops.real(x) * factor, ops.imag(x) * factor) if x.dtype.is_complex else x * factor


def transform(x: Value, axes: Sequence[int], lengths: Sequence[Number], sides: str, inverse: bool, norm: Any) -> Value:
    """`sides` is "both", "half out" for half of the last axis' frequencies, or "half in" for a real result."""
    last, length = axes[-1], lengths[-1]
    for axis, size in zip(axes, lengths, strict=True):
        require(size > 0, "Invalid number of data points (", size, ") specified")
        x = _resized(x, axis, size // 2 + 1 if sides == "half in" and axis == last else size)
    if x.device == "cpu" and not conventions.fft_takes_an_empty_batch():
        require(differ(b.numel(x), 0), "MKL FFT error: Intel oneMKL DFTI ERROR: Inconsistent configuration parameters")
    rest = list(zip(axes, lengths, strict=True))
    if sides == "half in":
        x, rest = cast(x, ops.COMPLEX_OF.get(x.dtype, x.dtype)), rest[:-1]
        x = x if inverse else ops.conj(x)
    elif not x.dtype.is_complex:
        x, rest = _along(x, last, length, "real_forward"), rest[:-1]
        x = _mirrored(x, last, length) if sides == "both" else x
        x = ops.conj(x) if inverse else x
    for axis, size in rest:
        x = _along(x, axis, size, "inverse" if inverse or sides == "half in" else "forward")
    x = _along(x, last, length, "real_inverse") if sides == "half in" else x
    return _scaled(x, ops.product(lengths), norm, inverse)


def _as_eager(result: Value, x: Value, axes: Sequence[int], is_padded: Any, last_depth: int) -> Value:
    """The transformed axes lie innermost in memory. They keep their order there, as the others do, but for the last."""
    if x.rank < 2:
        return result
    depths = tuple(last_depth if axis == axes[-1] else 2 * (axis in axes) for axis in range(x.rank))
    padded = functools.partial(ops.arranged, x, *[x][: x.rank in (4, 5)], rule="channels")
    (model,) = structure.branch(is_padded, lambda: [padded()], lambda: [x])
    return ops.arranged(result, model, rule="like", depths=depths)


def _signal(x: Value) -> Value:
    only(x.dtype not in HALVES and x.rank and not MODE.get().autocast)
    return x if x.dtype.is_complex else cast(x, float_type(x.dtype))


def _many(sides: str, inverse: bool, x: Value, s: Any = None, dim: Any = None, norm: Any = None) -> Value:
    x, sizes = _signal(x), None if s is None else integers(s)
    require(sides != "half out" or not x.dtype.is_complex, f"expected a real input tensor, but got {x.dtype}")
    if dim is None:
        require(len(sizes or ()) <= x.rank, "Got shape with more values than the input has dimensions")
        dim = range(0 if sizes is None else x.rank - len(sizes), x.rank)
    axes = axes_of(dim, x.rank)
    only(axes)
    require(sizes is None or len(sizes) == len(axes), "When given, dim and shape arguments must have the same length")
    whole = [x.size(axis) for axis in axes]
    if sides == "half in":
        whole[-1] = 2 * (whole[-1] - 1)
    lengths = whole if sizes is None else [b.where(same(n, -1), m, n) for n, m in zip(sizes, whole, strict=True)]
    needed = [*lengths[:-1], lengths[-1] // 2 + 1 if sides == "half in" else lengths[-1]]
    is_padded = sizes is not None and functools.reduce(
        operator.or_, [x.size(at) < n for at, n in zip(axes, needed, strict=True)]
    )
    last_depth = 1 if sides == "half out" and inverse else 2 if sides == "both" else 3
    return _as_eager(transform(x, axes, lengths, sides, inverse, norm), x, axes, is_padded, last_depth)


def _two(sides: str, inverse: bool, x: Value, s: Any = None, dim: Any = (-2, -1), norm: Any = None) -> Value:
    return _many(sides, inverse, x, s, dim, norm)


def _one(sides: str, inverse: bool, x: Value, n: Any = None, dim: Any = -1, norm: Any = None) -> Value:
    only(not is_sequence(dim))
    if n is not None:
        require(integer(n) > 0, "Invalid number of data points (", integer(n), ") specified")
    return _many(sides, inverse, x, None if n is None else [n], [dim], norm)


for _name, _sides, _inverse in (
    ("fft", "both", False),
    ("ifft", "both", True),
    ("rfft", "half out", False),
    ("ihfft", "half out", True),
    ("hfft", "half in", False),
    ("irfft", "half in", True),
):
    for _suffix, _emit in (("", _one), ("2", _two), ("n", _many)):
        define(f"fft.{_name}{_suffix}")(functools.partial(_emit, _sides, _inverse))


def _frequencies(is_half: bool, n: Any, d: Any = 1.0, **options: Any) -> Value:
    place, n = placement(default_float(), **options), integer(n)
    only(place["dtype"].is_float)
    at = ops.iota(n // 2 + 1 if is_half else n, device=place["device"])
    at = at if is_half else b.where(at < (n + 1) // 2, at, at - n)
    step = 1 / ops.full(n * real(d), dtype=DType.float64, device=place["device"])
    return cast(at, place["dtype"]) * cast(step, place["dtype"])


define("fft.fftfreq")(functools.partial(_frequencies, False))
define("fft.rfftfreq")(functools.partial(_frequencies, True))


def _framing(like: Value, n_fft: Any, hop_length: Any, win_length: Any, window: Value | None) -> tuple[Any, Any, Value]:
    """The length of a frame, the step between frames, and the window in the middle of a frame."""
    size = integer(n_fft)
    hop = size // 4 if hop_length is None else integer(hop_length)
    width = size if win_length is None else integer(win_length)
    require(hop > 0, "expected hop_length > 0, but got hop_length=", hop)
    require((width > 0) & (width <= size), "expected 0 < win_length <= n_fft, but got win_length=", width)
    part = ops.REAL_OF.get(like.dtype, like.dtype)
    window = b.filled(like, 1, [width], part) if window is None else window
    only(window.dtype is part and window.device == like.device)
    require(window.rank == 1 and same(window.size(0), width), "expected a 1D window tensor of size win_length=", width)
    before = (size - width) // 2
    return size, hop, b.reshape(b.pad(window, {0: (before, size - width - before)}), [size])


def _times_real(x: Value, factor: Value) -> Value:
    return ops.complex_(ops.real(x) * factor, ops.imag(x) * factor) if x.dtype.is_complex else x * factor


@define("torch.stft")
def stft(
    x: Value,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: Value | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Value:
    is_complex = x.dtype.is_complex
    only(x.rank in (1, 2) and _signal(x) is x and (return_complex or (is_complex and return_complex is None)))
    only(not (is_complex and onesided))
    size, hop, window = _framing(x, n_fft, hop_length, win_length, window)
    if center:
        padded = pad(b.with_rank(x, 3), [size // 2, size // 2], pad_mode)
        x = b.reshape(padded, padded.shape[3 - x.rank :])
    require(size <= x.size(-1), "expected 0 < n_fft <= ", x.size(-1), ", but got n_fft=", size)
    starts = b.unsqueeze(ops.iota((x.size(-1) - size) // hop + 1, device=x.device) * hop, 1)
    frames = _times_real(b.take(x, x.rank - 1, starts + ops.iota(size, device=x.device)), window)
    sides = "both" if is_complex or (onesided is not None and not onesided) else "half out"
    return b.swap(transform(frames, [x.rank], [size], sides, False, "ortho" if normalized else None))


def _overlap_add(frames: Value, hop: Number) -> Value:
    """The sum of frames [..., count, size] that start `hop` apart, perhaps with zeros after it.

    A frame is cut into pieces of one hop. Piece j of frame t is then a term of piece t + j of the sum.
    """
    *batch, count, size = frames.shape
    rank, pieces = frames.rank, (size + hop - 1) // hop
    cut = b.reshape(_resized(frames, rank - 1, pieces * hop), [*batch, count, pieces, hop])
    piece = ops.iota(pieces, device=frames.device)
    frame = b.unsqueeze(ops.iota(count + pieces - 1, device=frames.device), 1) - piece
    terms = b.lookup(b.permute(cut, [rank - 2, rank - 1, *range(rank - 2), rank]), b.clip(frame, 0, count - 1), piece)
    exists = b.unsqueeze((frame >= 0) & (frame < count), *range(2, rank + 1))
    total = b.move(b.fold(b.where(exists, terms, 0), "sum", [1]), 0, rank - 2)
    return b.reshape(total, [*batch, (count + pieces - 1) * hop])


@define("istft")
def istft(
    x: Value,
    n_fft: Any,
    hop_length: Any = None,
    win_length: Any = None,
    window: Value | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Value:
    only(x.dtype.is_complex and x.rank in (2, 3) and not (return_complex and onesided))
    size, hop, window = _framing(x, n_fft, hop_length, win_length, window)
    require(hop <= (size if win_length is None else integer(win_length)), "expected 0 < hop_length <= win_length")
    require(b.numel(x) > 0, "input tensor cannot be empty.")
    is_whole, is_half = same(x.size(-2), size), same(x.size(-2), size // 2 + 1)
    fits = is_whole if return_complex else is_whole | is_half if onesided is None else is_half if onesided else is_whole
    require(fits, "the input has ", x.size(-2), " frequencies, which does not fit n_fft=", size)
    sides, norm = "both" if return_complex else "half in", "ortho" if normalized else None
    frames = _times_real(transform(b.swap(x), [x.rank - 1], [size], sides, True, norm), window)
    count = x.size(-1)
    start, full = size // 2 if center else 0, size + hop * (count - 1)
    wanted = full - 2 * start if length is None else integer(length)
    require(wanted >= 0, "expected length >= 0")
    kept = b.minimum(wanted, full - start)
    envelope = b.narrow(_overlap_add(b.expand(window * window, [count, size]), hop), 0, start, kept)
    require(kept > 0, "the signal would be empty")
    require(ops.item(b.fold(~(envelope < 1e-11), "all")), "window overlap add min: 1")
    signal = b.narrow(_overlap_add(frames, hop), x.rank - 2, start, kept)
    return _resized(signal / cast(envelope, signal.dtype), x.rank - 2, wanted)
