"""Convolution and pooling. A convolution takes over the batch norm, residual sum and activation that follow it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Size, affine, apply, expressions, routines
from anabranch.backends.native.lower import tensors
from anabranch.backends.native.lower.context import Lowering, rule
from anabranch.backends.native.lower.rules.movement import reshape
from anabranch.backends.native.lower.rules.products import activation_after, library_call
from anabranch.backends.native.lower.tensors import Index, Stored, Tensor
from anabranch.ir import Node, Value, ops

_FEW_TAPS = 9

_FEW_PIXELS, _WINOGRAD_PIXELS, _FEW_CHANNELS, _MANY_CHANNELS, _MANY_TAPS = 64, 192, 4, 16, 16
_MOST_PADDING = 3  # How many times its work the indirect transpose may spend on the zeros around its operand.


def _windows(low: Lowering, node: Node, space: Sequence[Size], kernel: Sequence[Size]) -> tuple[list[Size], Any]:
    """The number of windows along each axis, and the fields that describe them to the runtime."""
    stride, padding, dilation = (node.attrs[name] for name in ("stride", "padding", "dilation"))
    counts: list[Size] = []
    for length, size, step, pad, gap in zip(space, kernel, stride, padding, dilation, strict=True):
        slack = length + 2 * pad - gap * (size - 1) - 1
        if node.fallible:
            low.require(apply("le", 0, slack), RuntimeError, "Kernel size can't be greater than actual input size")
        if step > 1:
            slack = slack // step if isinstance(slack, int) else low.integer(apply("div", slack, step))
        counts.append(slack + 1)
    fields = {
        "input": space,
        "output": counts,
        "kernel": kernel,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
    }
    volumes = {name: [*[int(name != "padding")] * 2, *each][-3:] for name, each in fields.items()}
    return counts, {name: [height, width, depth] for name, (depth, height, width) in volumes.items()}


def _followers(low: Lowering, value: Value) -> list[tuple[Node, Value]]:
    """The nodes in a row that scale or shift each channel, or at last add a tensor, with their other operands."""
    chain: list[tuple[Node, Value]] = []
    while (reader := low.uses.only_reader(value)) and reader.op in (ops.add, ops.sub, ops.mul):
        first, second = reader.operands
        other = second if first is value else first
        if reader.fallible or reader in low.absorbed or other is value or reader.result.type != value.type:
            break
        is_residual = reader.op is ops.add and other.type == value.type
        if not (is_residual or _is_per_channel(other, value)) or (reader.op is ops.sub and other is first):
            break
        chain.append((reader, other))
        if not _is_per_channel(other, value):
            break
        value = reader.result
    return chain


def _is_per_channel(other: Value, value: Value) -> bool:
    shape = (1,) * (value.rank - other.rank) + other.type.shape
    return all(size == 1 for size in (shape[0], *shape[2:]))


def _convolution(low: Lowering, node: Node, x: Sequence[Size], weight: Sequence[Size]) -> tuple[list[Size], Any, float]:
    """For a convolution of these shapes: the shape of its result, the fields that describe it, and its cost."""
    groups, outputs = node.attrs["groups"], weight[0]
    low.require_equal(weight[1] * groups, x[1], "expected input to have {} channels, but got {} channels")
    if node.fallible and groups > 1:
        divides = apply("eq", apply("mod", outputs, groups), 0)
        low.require(divides, RuntimeError, "the groups do not divide the output channels")
    counts, windows = _windows(low, node, x[2:], weight[2:])
    fields = {"batch": x[0], "inputs": x[1], "outputs": outputs, "groups": groups, "windows": windows}
    cost = low.target.multiply_add * affine.guess(affine.product((x[0], *counts, *weight)))
    return [x[0], outputs, *counts], fields, cost


def _is_gradient(low: Lowering, node: Node) -> bool:
    """A transpose is known to be a gradient if the gradient of the weights, which comes first, has the same source."""
    source = node.operands[0]
    earlier = (other for other in low.uses.readers.get(source, ()) if other.op is ops.conv_weight_gradient)
    has_partner = any(other.operands[1] is source and other.result in low.values for other in earlier)
    return node.op is ops.conv_weight_gradient or (node.op is ops.conv_transpose and has_partner)


def _method(low: Lowering, node: Node, fields: dict[str, Any]) -> str:
    """Which kernel of the runtime is expected to be the quickest."""
    windows, groups = fields["windows"], fields["groups"]
    batch, inputs, outputs = (affine.guess(fields[name]) for name in ("batch", "inputs", "outputs"))
    pixels, space, taps = (affine.guess(affine.product(windows[name])) for name in ("output", "input", "kernel"))
    if node.result.rank == 5:
        return "indirect"
    if fields["inputs"] == fields["outputs"] == groups != 1:
        has_runs = groups <= _FEW_CHANNELS and windows["stride"][1] == 1 and node.op is not ops.conv_weight_gradient
        return "indirect" if has_runs else "depthwise"
    kernel = list(map(affine.guess, windows["kernel"]))
    is_plain = kernel == [3, 3, 1] and windows["stride"] == windows["dilation"] == [1, 1, 1]
    is_large = min(inputs, outputs) >= _MANY_CHANNELS and batch * pixels >= _WINOGRAD_PIXELS
    if groups == 1 and is_plain and is_large and _is_gradient(low, node):
        return "winograd"
    if node.op is ops.conv_transpose:
        is_padded = space > _MOST_PADDING * pixels * math.prod(windows["stride"])
        has_long_rows = inputs <= _FEW_CHANNELS * groups and kernel[1] >= _MANY_TAPS
        return "scatter" if is_padded or (has_long_rows and outputs >= _MANY_CHANNELS * groups) else "indirect"
    if node.op is not ops.conv:
        return "indirect"
    # Packing a window pays only if many channels share the plan for it, and many outputs the copy.
    is_narrow = outputs < _MANY_CHANNELS * groups or (inputs < _MANY_CHANNELS * groups and taps > 9)
    few_pixels = _FEW_PIXELS if any(windows["padding"]) else 2 * _FEW_PIXELS  # Without padding, no image is copied.
    is_small = pixels < few_pixels and batch > 1 and outputs >= _MANY_CHANNELS * groups
    return "indirect" if is_small or windows["stride"][1] > 2 or (is_narrow and taps > 1) else "packed"


def _routine(low: Lowering, node: Node, fields: dict[str, Any]) -> loops.Routine:
    method = _method(low, node, fields)
    return routines.CONV if method == "packed" else routines.convolution(method, node.op.name)


def _require_shape(low: Lowering, x: Tensor, shape: Sequence[Size]) -> None:
    for have, want in zip(x.shape, shape, strict=True):
        low.require_equal(have, want, "a size of {} does not match the {} outputs of the sliding windows")


@rule("conv_transpose", "conv_weight_gradient")
def _transposed_conv(low: Lowering, node: Node, a: Tensor, b: Tensor, *sizes: Size) -> Tensor:
    groups, sizes = node.attrs["groups"], low.shape(node, sizes)
    if node.op is ops.conv_transpose:
        g, made = a, low.empty(a.dtype, (a.shape[0], b.shape[1] * groups, *sizes))
        outputs, fields, cost = _convolution(low, node, made.shape, b.shape)
    else:
        inputs = a.shape[1] // groups if isinstance(a.shape[1], int) else low.integer(apply("div", a.shape[1], groups))
        g, made = b, low.empty(a.dtype, (b.shape[1], inputs, *sizes))
        outputs, fields, cost = _convolution(low, node, a.shape, made.shape)
    _require_shape(low, g, outputs)
    fields |= {"x": low.dense(a).pointer, "weight": low.dense(b).pointer, "y": made.pointer}
    library_call(low, _routine(low, node, fields), [loops.Record("convolution", fields)], made, cost)
    return made


@rule("conv")
def _conv(low: Lowering, node: Node, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    shape, fields, cost = _convolution(low, node, x.shape, weight.shape)
    for other in bias:
        low.require_equal(other.shape[0], shape[1], "a bias of size {} does not match {} outputs")
    made, chain = low.empty(x.dtype, shape), _followers(low, node.result)
    fields |= {"x": low.dense(x).pointer, "weight": low.dense(weight).pointer, "y": made.pointer}
    fields["activation"] = activation_after(low, chain[-1][0].result if chain else node.result, made)
    checks = low.after

    def finish() -> None:
        low.name, low.location, low.after = "conv", node.location, checks
        convolution = loops.Record("convolution", fields | _epilogue(low, made, chain, *bias))
        library_call(low, _routine(low, node, fields), [convolution], made, cost)

    for follower, _ in chain:
        low.absorbed[follower] = finish if follower is chain[-1][0] else None
        low.values[follower.result] = made
    if not chain:
        finish()
    return made


def _epilogue(
    low: Lowering, made: Stored, chain: list[tuple[Node, Value]], bias: Tensor | None = None
) -> dict[str, loops.Pointer]:
    """The pointers with which the kernel does what the chain does."""
    channels, fields = made.shape[1:2], {}
    terms: dict[str, Tensor] = {} if bias is None else {"bias": tensors.view(bias, channels, lambda at: at)}
    for follower, value in chain:
        low.depend_on(low.checks_of.get(value, frozenset()))
        other = low.use(value)
        if not _is_per_channel(value, follower.result):
            fields["addend"] = low.dense(other).pointer
            continue
        other = low.stretched(reshape(low, other, [affine.product(other.shape)]), channels)
        zero, one = (tensors.filled(expressions.const(number, made.dtype), channels) for number in (0, 1))
        for name, start in {"bias": zero, "scale": one}.items():
            if (name == "scale") == (follower.op is ops.mul) or (name == "bias" and name in terms):
                step = functools.partial(apply, follower.op.name)
                terms[name] = tensors.mapped(made.dtype, step, [terms.get(name, start), other])
    dense = low.copies(*terms.values()) if chain and terms else map(low.dense, terms.values())
    return fields | {name: x.pointer for name, x in zip(terms, dense, strict=True)}


def _few_taps(low: Lowering, node: Node, x: Tensor, counts: Sequence[Size]) -> list[Tensor]:
    """A view for each place of a small window without padding. Their maximum fuses with the operations around it."""
    kernel, stride, dilation = (node.attrs[name] for name in ("kernel", "stride", "dilation"))
    if math.prod(kernel) > _FEW_TAPS or any(node.attrs["padding"]) or not loops.is_close(stride[-1], x.dtype):
        return []
    x = x if kernel == stride else low.at_most(x, tensors.CHEAP)

    def tap(offsets: Sequence[int], at: Index) -> list[Size]:
        axes = zip(at[2:], stride, offsets, dilation, strict=True)
        return [*at[:2], *(place * step + offset * gap for place, step, offset, gap in axes)]

    places = itertools.product(*map(range, kernel))
    return [tensors.view(x, (*x.shape[:2], *counts), functools.partial(tap, offsets)) for offsets in places]


@rule("max_pool", "max_pool_gradient")
def _max_pool(low: Lowering, node: Node, *operands: Tensor) -> Tensor:
    *gradient, x = operands
    counts, windows = _windows(low, node, x.shape[2:], node.attrs["kernel"])
    for g in gradient:
        _require_shape(low, g, (*x.shape[:2], *counts))
    if not gradient and (taps := _few_taps(low, node, x, counts)):
        larger = functools.partial(apply, "maximum")
        return tensors.mapped(x.dtype, lambda *values: functools.reduce(larger, values), taps, len(taps))
    sources = [low.dense(each).pointer for each in operands]
    made = low.empty(x.dtype, x.shape if gradient else (*x.shape[:2], *counts))
    arguments = loops.Record("windows", windows), affine.product(x.shape[:2]), *sources, made.pointer
    routine = routines.MAX_POOL_GRADIENT if gradient else routines.MAX_POOL
    library_call(low, routine, arguments, made, affine.guess(affine.product(x.shape)))
    return made
