"""Convolution and pooling. A convolution takes over the batch norm, residual sum and activation that follow it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Size, affine, apply, expressions, routines
from anabranch.backends.native.lower import tensors
from anabranch.backends.native.lower.context import Lowering, rule
from anabranch.backends.native.lower.rules.movement import reshape
from anabranch.backends.native.lower.rules.products import activation_after, library_call
from anabranch.backends.native.lower.tensors import Stored, Tensor
from anabranch.ir import Node, Value, ops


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
    return counts, {name: [int(name != "padding"), *each][-2:] for name, each in fields.items()}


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


@rule("conv")
def _conv(low: Lowering, node: Node, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    groups, outputs = node.attrs["groups"], weight.shape[0]
    low.require_equal(weight.shape[1] * groups, x.shape[1], "expected input to have {} channels, but got {} channels")
    if node.fallible and groups > 1:
        divides = apply("eq", apply("mod", outputs, groups), 0)
        low.require(divides, RuntimeError, "the groups do not divide the output channels")
    for other in bias:
        low.require_equal(other.shape[0], outputs, "a bias of size {} does not match {} outputs")
    counts, windows = _windows(low, node, x.shape[2:], weight.shape[2:])
    made, chain = low.empty(x.dtype, (x.shape[0], outputs, *counts)), _followers(low, node.result)
    fields = {"batch": x.shape[0], "inputs": x.shape[1], "outputs": outputs, "groups": groups, "windows": windows}
    fields |= {"x": low.dense(x).pointer, "weight": low.dense(weight).pointer, "y": made.pointer}
    fields["activation"] = activation_after(low, chain[-1][0].result if chain else node.result, made)
    cost = low.target.multiply_add * affine.guess(affine.product((*made.shape, *weight.shape[1:])))
    checks = low.after

    def finish() -> None:
        low.name, low.location, low.after = "conv", node.location, checks
        convolution = loops.Record("convolution", fields | _epilogue(low, made, chain, *bias))
        library_call(low, routines.CONV, [convolution], made, cost)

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


@rule("max_pool")
def _max_pool(low: Lowering, node: Node, x: Tensor) -> Tensor:
    counts, windows = _windows(low, node, x.shape[2:], node.attrs["kernel"])
    source, made = low.dense(x), low.empty(x.dtype, (*x.shape[:2], *counts))
    arguments = loops.Record("windows", windows), affine.product(x.shape[:2]), source.pointer, made.pointer
    library_call(low, routines.MAX_POOL, arguments, made, affine.guess(affine.product(x.shape)))
    return made
