"""Convolutions, their transposes, and the unfolding of images into patches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from anabranch.errors import CaptureError
from anabranch.ir import Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib import conventions
from anabranch.torchlib.arguments import Number, fixed, floats, integers, map_leaves, per_axis, require, same
from anabranch.torchlib.context import only
from anabranch.torchlib.convert import to_torch_dtype
from anabranch.torchlib.registry import define

Ints = tuple[int, ...]
_LARGE_INPUT = 20480  # PyTorch's threshold, for the product of the first four sizes.


def batched(x: Value, space: int, emit: Callable[[Value], Any]) -> Any:
    """Run what takes [batch, channels, *space] on an input that may lack the batch axis."""
    require(x.rank in (space + 1, space + 2), f"Expected {space + 1}D (unbatched) or {space + 2}D (batched) input")
    if x.rank == space + 2:
        return emit(x)
    return map_leaves(lambda result: b.reshape(result, result.shape[1:]), emit(b.unsqueeze(x, 0)))


def require_elements(x: Value) -> None:
    for size in x.shape[1:]:
        require(size > 0, "Expected the input to have non-zero sizes, apart from the batch")


def _geometry(space: int, stride: Any, padding: Any, dilation: Any) -> tuple[Ints, Ints, Ints]:
    found = per_axis(stride, space), per_axis(padding, space), per_axis(dilation, space)
    require(min(found[0]) > 0 and min(found[2]) > 0, "stride and dilation should be greater than zero")
    require(min(found[1]) >= 0, "negative padding is not supported")
    return found


def _operands(x: Value, weight: Value, bias: Any, groups: int) -> list[Value]:
    floats(x, weight, bias)
    require(weight.rank == x.rank and (bias is None or bias.rank == 1), "the weight or the bias has the wrong rank")
    require(groups > 0, "non-positive groups is not supported")
    return [] if bias is None else [bias]


def _require_windows(x: Value, weight: Value, margins: Any, dilation: Any) -> None:
    """What eager demands beyond the operation's own checks, which decompositions also rely on."""
    require(
        weight.size(1) > 0, "a convolution has no input channels", kind=CaptureError
    )  # Eager drops the outputs too.
    require(b.numel(weight) > 0, "the weight of a convolution is empty")
    for size, margin in zip(x.shape[2:], margins, strict=True):
        require(not margin or (size > 0) | same(x.size(0), 0), "Only zero batch or zero channel inputs are supported")
    if x.rank > 4:
        reach = dilation[0] * (weight.size(2) - 1)
        require(reach < x.size(2) + 2 * margins[0], "Kernel size can't be greater than actual input size")


def _conv(x: Value, weight: Value, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Value:
    space, biases = x.rank - 2, _operands(x, weight, bias, groups)
    stride, margins, dilation = _geometry(space, stride, 0 if isinstance(padding, str) else padding, dilation)
    if isinstance(padding, str):
        require(
            padding == "valid" or (padding == "same" and max(stride) == 1), f"padding={padding!r} is not supported here"
        )
    if padding == "same":
        totals = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        margins = tuple(total // 2 if isinstance(total, int) else 0 for total in totals)
        extra = [
            (total // 2 - margin, total - total // 2 - margin) for total, margin in zip(totals, margins, strict=True)
        ]
        x = b.pad(x, dict(enumerate(extra, 2)))
    _require_windows(x, weight, margins, dilation)
    result = ops.conv(x, weight, *biases, stride=stride, padding=margins, dilation=dilation, groups=groups)
    return _in_format(result, x, weight, (*stride, *dilation), groups)


def _goes_to_onednn(x: Value, weight: Value, steps: Ints, groups: int) -> Any:
    """PyTorch's choice for a convolution on the CPU. `steps` are the strides and the dilations."""
    probe = functools.partial(conventions.conv3d_keeps_its_format, to_torch_dtype(x.dtype))
    if probe(batch=1, kernel=2) or not probe(batch=2, kernel=2):  # The dtype alone decides.
        return probe(batch=1, kernel=2)
    batch, (height, width) = x.size(0), weight.shape[-2:]
    is_worth_threads = (batch >= 16) | (height > 1) | (width > 1) | (max(steps) > 1 or probe(batch=2, kernel=1))
    is_large = (batch > 1) | ((height > 3) & (width > 3)) | (ops.product(x.shape[:4]) > _LARGE_INPUT) | (groups > 1)
    return is_worth_threads & is_large


def _in_format(result: Value, x: Value, weight: Value, steps: Ints, groups: int, may_use_onednn: bool = True) -> Value:
    """Of the CPU's kernels for volumes, only oneDNN's keeps them channels-last."""
    if x.rank != 5 or x.device != "cpu" or not x.dtype.is_float:
        return result
    return b.either(
        may_use_onednn and _goes_to_onednn(x, weight, steps, groups),
        lambda: ops.arranged(result, x, weight, rule="channels"),
        lambda: ops.arranged(result, rule="like"),
    )


def _conv_transpose(
    x: Value, weight: Value, bias: Any, stride: Any, padding: Any, output_padding: Any, dilation: Any, groups: int
) -> Value:
    """Each input element times the kernel, added into the output where the forward convolution would read."""
    space, biases = x.rank - 2, _operands(x, weight, bias, groups)
    (stride, padding, dilation), extra = _geometry(space, stride, padding, dilation), per_axis(output_padding, space)
    fits = all(0 <= more < max(pair) for more, *pair in zip(extra, stride, dilation, strict=True))
    require(fits, "output padding must be smaller than either stride or dilation")
    (_, channels, *places), (inputs, outputs, *kernel) = x.shape, weight.shape
    require(same(channels, inputs) & same(inputs % groups, 0), "the input has the wrong number of channels")
    require_elements(x)
    require(b.numel(weight) > 0, "the weight is empty")
    shape = [
        (count - 1) * step - 2 * margin + gap * (size - 1) + more + 1
        for count, step, margin, gap, size, more in zip(places, stride, padding, dilation, kernel, extra, strict=True)
    ]
    _require_positive(shape)
    # Output padding of a whole stride or more has room for further windows, which add nothing.
    padded = b.pad(
        x,
        {
            axis: (0, more // step)
            for axis, (more, step) in enumerate(zip(extra, stride, strict=True), 2)
            if more >= step
        },
    )
    result = ops.conv_transpose(
        padded, weight, *shape, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    for each in biases:
        require(same(each.size(0), groups * outputs), "the bias does not match the weight")
        result = result + b.along(each, 1, x.rank)
    return _in_format(result, x, weight, (*stride, *dilation), groups, may_use_onednn=padded is x)


def _require_positive(shape: Sequence[Number]) -> None:
    for size in shape:
        require(size > 0, "Output size is too small")


def _define(space: int) -> None:
    @define(f"torch.conv{space}d")
    def conv(
        x: Value, weight: Value, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
    ) -> Value:
        return batched(x, space, lambda x: _conv(x, weight, bias, stride, padding, dilation, fixed(groups)))

    @define(f"torch.conv_transpose{space}d", widen=True)
    def transposed(
        x: Value,
        weight: Value,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: Any = 1,
        dilation: Any = 1,
    ) -> Value:
        settings = stride, padding, output_padding, dilation, fixed(groups)
        return batched(x, space, lambda x: _conv_transpose(x, weight, bias, *settings))


for _space in (1, 2, 3):
    _define(_space)


@define("torch.convolution")
def convolution(
    x: Value,
    weight: Value,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
) -> Value:
    only(x.rank > 2)
    if transposed:
        return _conv_transpose(x, weight, bias, stride, padding, output_padding, dilation, fixed(groups))
    return _conv(x, weight, bias, stride, padding, dilation, fixed(groups))


def window_counts(shape: Sequence[Number], kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> list[Number]:
    counts = [
        (size + 2 * margin - gap * (width - 1) - 1) // step + 1
        for size, width, step, margin, gap in zip(shape, kernel, stride, padding, dilation, strict=True)
    ]
    require(min(kernel) > 0, "kernel size should be greater than zero")
    for count in counts:
        require(count > 0, "the kernel is larger than the padded input")
    return counts


@define("F.unfold nn.im2col")
def unfold(x: Value, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Value:
    only(not x.dtype.is_integer)
    kernel, geometry = per_axis(kernel_size, 2), _geometry(2, stride, padding, dilation)

    def emit(x: Value) -> Value:
        require_elements(x)
        counts = window_counts(x.shape[2:], kernel, *geometry)
        patches = b.permute(ops.windows(x, 0, kernel, *geometry), [4, 5, 2, 3, 0, 1])
        return b.reshape(patches, [x.size(0), x.size(1) * ops.product(kernel), ops.product(counts)])

    return batched(x, 2, emit)


@define("F.fold nn.col2im", widen=True)
def fold(x: Value, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Value:
    floats(x)
    kernel, geometry, shape = per_axis(kernel_size, 2), _geometry(2, stride, padding, dilation), integers(output_size)
    shape = shape * 2 if len(shape) == 1 else shape

    def emit(x: Value) -> Value:
        counts = window_counts(shape, kernel, *geometry)
        require(same(x.size(2), ops.product(counts)), "the input does not have one column for each sliding block")
        patches = b.reshape(x, [x.size(0), x.size(1) // ops.product(kernel), *kernel, *counts])
        _require_positive(shape)
        return ops.overlap_add(patches, shape, *geometry)

    return batched(x, 1, emit)
