"""The Fourier transform, as a call of the runtime."""

from __future__ import annotations

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Size, affine, apply, routines
from anabranch.backends.native.lower.context import Lowering, rule
from anabranch.backends.native.lower.rules.products import library_call
from anabranch.backends.native.lower.tensors import Tensor
from anabranch.ir import Node


@rule("fft")
def _fft(low: Lowering, node: Node, x: Tensor, length: Size) -> Tensor:
    kind = node.attrs["kind"]
    *rows, given = x.shape if kind == "real_forward" else x.shape[:-1]
    half = (length // 2 if isinstance(length, int) else low.integer(apply("div", length, 2))) + 1
    if node.fallible:
        fits = apply("and", apply("lt", 0, length), apply("eq", given, half if kind == "real_inverse" else length))
        low.require(fits, RuntimeError, "the signal does not have the length of its transform")
    signal = {"real_forward": (half, 2), "real_inverse": (length,)}.get(kind, (length, 2))
    source, made = low.dense(x), low.empty(x.dtype, (*rows, *signal))
    arguments = loops.Option(kind), affine.product(rows), length, source.pointer, made.pointer
    library_call(low, routines.fft(x.dtype), arguments, made, 2 * affine.guess(affine.product(x.shape)))
    return made
