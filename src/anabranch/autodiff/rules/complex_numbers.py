"""Gradients of complex tensors and Fourier transforms.

As in PyTorch, the gradient of a complex tensor holds those of its real and imaginary parts.
"""

from __future__ import annotations

from anabranch.autodiff.adjoints import zeros_like
from anabranch.autodiff.rules.table import tensor_rule, unbroadcast, where
from anabranch.autodiff.state import Gradients
from anabranch.ir import Value, ops


@tensor_rule(ops.to_pairs)
def _to_pairs(d: Gradients, g: Value, y: Value, z: Value) -> None:
    d.give(z, lambda: ops.from_pairs(ops.expand(g, *g.shape[:-1], 2)))


@tensor_rule(ops.from_pairs)
def _from_pairs(d: Gradients, g: Value, y: Value, x: Value) -> None:
    d.give(x, lambda: ops.to_pairs(g))


@tensor_rule(ops.complex_)
def _complex(d: Gradients, g: Value, y: Value, re: Value, im: Value) -> None:
    d.give(re, lambda: unbroadcast(ops.real(g), re, y.type.shape))
    d.give(im, lambda: unbroadcast(ops.imag(g), im, y.type.shape))


@tensor_rule(ops.real)
def _real(d: Gradients, g: Value, y: Value, z: Value) -> None:
    d.give(z, lambda: ops.complex_(g, zeros_like(g)))


@tensor_rule(ops.imag)
def _imag(d: Gradients, g: Value, y: Value, z: Value) -> None:
    d.give(z, lambda: ops.complex_(zeros_like(g), g))


@tensor_rule(ops.conj)
def _conj(d: Gradients, g: Value, y: Value, z: Value) -> None:
    d.give(z, lambda: ops.conj(g))


def _direction(z: Value) -> tuple[Value, Value, Value]:
    """The parts of z / |z| and the divisor, which is 1 where z is 0."""
    size = ops.modulus(z)
    size = where(size.eq(0), 1, size)
    return ops.real(z) / size, ops.imag(z) / size, size


@tensor_rule(ops.modulus)
def _modulus(d: Gradients, g: Value, y: Value, z: Value) -> None:
    re, im, _ = _direction(z)
    d.give(z, lambda: ops.complex_(g * re, g * im))


@tensor_rule(ops.angle)
def _angle(d: Gradients, g: Value, y: Value, z: Value) -> None:
    re, im, size = _direction(z)
    d.give(z, lambda: ops.complex_(g * -im / size, g * re / size))


@tensor_rule(ops.fft)
def _fft(d: Gradients, g: Value, y: Value, x: Value, length: Value, *, kind: str) -> None:
    g = ops.expand(g, *g.shape[:-1], 2) if kind != "real_inverse" else g
    if kind in ("forward", "inverse"):
        return d.give(x, lambda: ops.fft(g, length, kind="inverse" if kind == "forward" else "forward"))
    # A frequency counts twice in the real signal, unless it is its own mirror image.
    at = ops.unsqueeze(ops.iota(length // 2 + 1, device=x.device), axis=1)
    counts = where(at.eq(0) | (2 * at).eq(length), 1, ops.like(g, 2))
    if kind == "real_forward":
        d.give(x, lambda: ops.fft(g / counts, length, kind="real_inverse"))
    else:
        d.give(x, lambda: ops.fft(g, length, kind="real_forward") * counts)
