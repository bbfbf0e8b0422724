"""Pooling over fixed and adaptive windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anabranch.ir import DType, Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib import strides
from anabranch.torchlib.arguments import (
    Number,
    differ,
    floats,
    integer,
    integers,
    is_sequence,
    listed,
    per_axis,
    require,
    same,
    same_shape,
    surely,
)
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import only
from anabranch.torchlib.families.convolution import Ints, batched, require_elements
from anabranch.torchlib.promotion import cast
from anabranch.torchlib.registry import define


def _geometry(space: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> list[Ints]:
    kernel = per_axis(kernel_size, space)
    stride = kernel if stride is None or not listed(stride) else per_axis(stride, space)
    padding, dilation = per_axis(padding, space), per_axis(dilation, space)
    require(min(*kernel, *stride, *dilation) > 0, "kernel size, stride and dilation should be greater than zero")
    fits = all(0 <= margin <= size // 2 for margin, size in zip(padding, kernel, strict=True))
    require(fits, "pad should be non-negative, and at most half of the kernel size")
    return [kernel, stride, padding, dilation]


def _whole_axes(x: Value, space: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any = 1) -> list[int]:
    """The axes of a batch that one window spans, as in `max_pool1d(x, x.size(2))`, if it leaves all others as they are.

    Other kernels must be constants, so each new size of those is captured anew.
    """
    stride = kernel_size if stride is None or not listed(stride) else stride
    kernel, steps = ([integer(each) for each in listed(given)] for given in (kernel_size, stride))
    kernel, steps = (each * space if len(each) == 1 else each for each in (kernel, steps))
    if not len(kernel) == len(steps) == space or x.rank - space not in (1, 2) or all(type(n) is int for n in kernel):
        return []
    whole = [axis for axis in range(space) if surely(same(kernel[axis], x.size(x.rank - space + axis)))]
    others = [each[axis] for each in (kernel, steps) for axis in range(space) if axis not in whole]
    if not all(surely(same(each, 1)) for each in others) or any(per_axis(padding, space)):
        return []
    for step in steps:
        require(step > 0, "stride should be greater than zero")
    return [axis + 2 for axis in whole] if set(per_axis(dilation, space)) == {1} else []


def _largest_of_whole(x: Value, axes: Sequence[int]) -> Value:
    """The last axis first, so that ties go as in eager. Of several NaNs, the last gets the gradient."""
    floats(x)
    require_elements(x)
    for axis in reversed(axes):
        largest, first = (b.unsqueeze(each, axis) for each in ops.arg_reduce(ops.detach(x), fn="max", axis=axis))
        last_nan = b.fold(where(x.ne(x), b.positions(x, axis), 0), "max", [axis], True)
        x = ops.keep_history(largest, b.gather(x, axis, b.maximum(first, last_nan)))
    return x


def _average_of_whole(x: Value, axes: Sequence[int]) -> Value:
    floats(x)
    require_elements(x)
    return b.average(x, axes, True)


def _count(size: Number, width: int, step: int, margin: int, gap: int, ceil_mode: Any) -> Number:
    count = (size + 2 * margin - gap * (width - 1) - 1 + (step - 1 if ceil_mode else 0)) // step + 1
    # The last window must start inside the input or its left padding.
    count = b.minimum(count, (size + margin - 1) // step + 1) if ceil_mode else count
    require(count > 0, "Output size is too small")
    return count


def _taps(x: Value, axis: int, places: Value, valid: Value, fill: Any) -> Value:
    """Windows along one axis, by their [count, width] positions. The axis of the width comes right after."""
    picked = b.take(x, axis, b.minimum(b.maximum(places, 0), x.size(axis) - 1))
    return where(b.unsqueeze(valid, *range(2, picked.rank - axis)), picked, fill)


def _sliding(x: Value, axis: int, ceil_mode: Any, width: int, step: int, margin: int, gap: int) -> tuple[Value, Value]:
    starts = ops.iota(_count(x.size(axis), width, step, margin, gap, ceil_mode), device=x.device) * step - margin
    places = b.unsqueeze(starts, 1) + ops.iota(width, device=x.device) * gap
    return places, (places >= 0) & (places < x.size(axis))


def _adaptive(x: Value, axis: int, count: Number) -> tuple[Value, Value]:
    size, at, divisor = x.size(axis), b.unsqueeze(ops.iota(count, device=x.device), 1), b.maximum(count, 1)
    places = at * size // divisor + ops.iota((size + divisor - 1) // divisor + 1, device=x.device)
    return places, places < ((at + 1) * size + divisor - 1) // divisor


def _largest(x: Value, windows: Sequence[tuple[Value, Value]]) -> tuple[Value, Value]:
    """The maxima, and their positions in the flattened space. Last axis first, so that ties go as in eager."""
    found = b.expand(b.reshape(ops.iota(ops.product(x.shape[2:]), device=x.device), x.shape[2:]), x.shape)
    for axis, (places, valid) in reversed(list(enumerate(windows, 2))):
        x, best = ops.arg_reduce(_taps(x, axis, places, valid, -math.inf), fn="max", axis=axis + 1)
        candidates = b.take(found, axis, b.clip(places, 0, found.size(axis) - 1))
        found = b.select(b.gather(candidates, axis + 1, b.unsqueeze(best, axis + 1)), axis + 1, 0)
    return x, found


def _max_pool(x: Value, geometry: list[Ints], ceil_mode: Any, with_indices: Any) -> Any:
    floats(x)
    require_elements(x)
    by_axis = list(enumerate(zip(*geometry, strict=True), 2))
    if with_indices:
        return _largest(x, [_sliding(x, axis, ceil_mode, *settings) for axis, settings in by_axis])
    for axis, (width, step, margin, gap) in by_axis if ceil_mode else ():
        span = (_count(x.size(axis), width, step, margin, gap, True) - 1) * step + gap * (width - 1) + 1
        x = b.pad(x, {axis: (0, b.maximum(span - x.size(axis) - 2 * margin, 0))}, -math.inf)
    return ops.max_pool(x, **dict(zip(("kernel", "stride", "padding", "dilation"), geometry, strict=True)))


def _sums_by_convolution(x: Value, geometry: list[Ints], groups: int) -> Value:
    """The sums of windows over the last one or two axes, as a depthwise convolution by ones."""
    kernel, stride, padding, dilation = (each[-2:] for each in geometry)
    outer = x.shape[: -len(kernel)]
    count = ops.product([size for axis, size in enumerate(outer) if axis != 1 or groups == 1])
    planes, ones = b.reshape(x, [count, groups, *x.shape[len(outer) :]]), b.filled(x, 1, [groups, 1, *kernel])
    sums = ops.conv(planes, ones, stride=stride, padding=padding, dilation=dilation, groups=groups)
    return b.reshape(sums, [*outer, *sums.shape[2:]])


def _avg_pool(x: Value, geometry: list[Ints], ceil_mode: Any, count_include_pad: Any, divisor: Any) -> Value:
    floats(x)
    require_elements(x)
    counts, channels = ops.like(x, 1), x.type.shape[1]
    groups = channels if isinstance(channels, int) and channels >= 4 else 1
    # Where back ends have a quick and exact kernel for it.
    convolves = not ceil_mode and x.dtype is DType.float32 and x.device == "cpu"
    convolves &= groups > 1 or geometry[1][-1] == 1
    for axis, (width, step, margin, gap) in enumerate(zip(*geometry, strict=True), 2):
        require(x.rank < 5 or x.size(axis) >= width, "the input is smaller than the kernel")
        places, valid = _sliding(x, axis, ceil_mode, width, step, margin, gap)
        counted = places < x.size(axis) + margin if count_include_pad else valid
        counts = counts * b.along(cast(b.count(counted, [1]), x.dtype), axis, x.rank)
        if not convolves or axis < x.rank - 2:
            x = b.fold(_taps(x, axis, places, valid, 0), "sum", [axis + 1])
    if divisor is not None:
        require(differ(integer(divisor), 0), "divisor must be not zero")
    sums = _sums_by_convolution(x, geometry, groups) if convolves else x
    return sums / (counts if divisor is None else integer(divisor))


def _output_sizes(x: Value, output_size: Any) -> list[Number]:
    given = listed(output_size) if is_sequence(output_size) else [output_size] * (x.rank - 2)
    require(len(given) == x.rank - 2, f"output_size must have {x.rank - 2} elements")
    floats(x)
    return [size if wanted is None else integer(wanted) for wanted, size in zip(given, x.shape[2:], strict=True)]


def adaptive_average(x: Value, output_size: Any) -> Value:
    counts = _output_sizes(x, output_size)
    if all(surely(same(count, 1)) for count in counts):
        return b.average(x, range(2, x.rank), True)
    for axis, count in enumerate(counts, 2):
        require(x.size(axis) > 0, "Expected the input to have non-zero size for non-batch dimensions")
        places, valid = _adaptive(x, axis, count)
        total = b.fold(_taps(x, axis, places, valid, 0), "sum", [axis + 1])
        x = total / b.along(cast(b.count(valid, [1]), x.dtype), axis, x.rank)
    return x


def _unpool(x: Value, indices: Value, output_size: Any) -> Value:
    require(
        indices.dtype is DType.int64 and same_shape(x.shape, indices.shape),
        "indices must be int64, shaped as the input",
    )
    shape, rows = integers(output_size), [*x.shape[:2], ops.product(x.shape[2:])]
    only(len(shape) == x.rank - 2 and x.dtype.is_float)
    require_elements(x)
    base = b.filled(x, 0, [*rows[:2], ops.product(shape)])
    result = b.put(base, b.reshape(x, rows), *b.grid(b.reshape(indices, rows), 2), error="RuntimeError")
    return b.reshape(result, [*rows[:2], *shape])


def _define(space: int) -> None:
    home = "torch" if space == 1 else "nn"

    @define(f"torch.max_pool{space}d F.max_pool{space}d")
    def max_pool(
        x: Value,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: Any = False,
        return_indices: Any = False,
    ) -> Any:
        if not return_indices and (axes := _whole_axes(x, space, kernel_size, stride, padding, dilation)):
            return batched(x, space, lambda x: _largest_of_whole(x, axes))
        geometry = _geometry(space, kernel_size, stride, padding, dilation)
        found = batched(x, space, lambda x: _max_pool(x, geometry, ceil_mode, return_indices))
        if space == 1 and x.rank == 3 and isinstance(found, tuple):  # Eager has the 2-d kernel find the indices.
            return tuple(strides.settled(ops.arranged(each, x, rule="channels")) for each in found)
        return found

    @define(f"{home}.max_pool{space}d_with_indices")
    def max_pool_with_indices(*args: Any, **kwargs: Any) -> Any:
        kwargs["return_indices"] = True
        return max_pool(*args, **kwargs)

    @define(f"{home}.avg_pool{space}d", widen=True)
    def avg_pool(
        x: Value,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: Any = False,
        count_include_pad: Any = True,
        divisor_override: Any = None,
    ) -> Value:
        if divisor_override is None and (axes := _whole_axes(x, space, kernel_size, stride, padding)):
            return batched(x, space, lambda x: _average_of_whole(x, axes))
        geometry = _geometry(space, kernel_size, stride, padding, 1)
        return batched(x, space, lambda x: _avg_pool(x, geometry, ceil_mode, count_include_pad, divisor_override))

    @define(f"{home}.adaptive_avg_pool{space}d F.adaptive_avg_pool{space}d", widen=True)
    def adaptive_avg_pool(x: Value, output_size: Any) -> Value:
        only(x.rank > space)
        return batched(x, space, lambda x: adaptive_average(x, output_size))

    @define(f"{home}.adaptive_max_pool{space}d")
    def adaptive_max_pool(x: Value, output_size: Any) -> Any:
        def emit(x: Value) -> Any:
            require_elements(x)
            return _largest(
                x, [_adaptive(x, axis, count) for axis, count in enumerate(_output_sizes(x, output_size), 2)]
            )

        return batched(x, space, emit)

    if space > 1:

        @define(f"nn.max_unpool{space}d")
        def max_unpool(x: Value, indices: Value, output_size: Any, stride: Any = None, padding: Any = None) -> Value:
            return batched(x, space, lambda x: _unpool(x, b.with_rank(indices, x.rank), output_size))


for _space in (1, 2, 3):
    _define(_space)
