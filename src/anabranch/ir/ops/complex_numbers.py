"""Complex tensors and the Fourier transform.

Arithmetic, analytic functions, sums, products and all movement take complex tensors as they are. What is not analytic
is defined here, over *pairs*: real tensors whose last axis holds a real and an imaginary part.
"""

from __future__ import annotations

import math

from anabranch.ir import sizes
from anabranch.ir.dtypes import DType
from anabranch.ir.graph import Value
from anabranch.ir.op import Checks, expect, primitive
from anabranch.ir.ops import elementwise as ew
from anabranch.ir.ops.arithmetic import apply
from anabranch.ir.ops.movement import concat, expand, select, unsqueeze
from anabranch.ir.ops.tensors import ints
from anabranch.ir.types import TensorType, Type

COMPLEX_OF = {DType.float32: DType.complex64, DType.float64: DType.complex128}
REAL_OF = {whole: part for part, whole in COMPLEX_OF.items()}
FFT_KINDS = ("forward", "inverse", "real_forward", "real_inverse")


def _part_of(z: TensorType) -> TensorType:
    expect(z.dtype.is_complex, "{} is not complex", z)
    return z.with_dtype(REAL_OF[z.dtype])


def _expect_pairs(x: TensorType) -> None:
    expect(x.dtype in COMPLEX_OF and x.rank and x.shape[-1] == 2, "{} does not hold pairs of floats", x)


@primitive()
def to_pairs(c: Checks, z: TensorType) -> Type:
    """`torch.view_as_real`, as a copy."""
    return _part_of(z).with_shape((*z.shape, 2))


@primitive()
def from_pairs(c: Checks, x: TensorType) -> Type:
    """`torch.view_as_complex`, as a copy."""
    _expect_pairs(x)
    return x.with_dtype(COMPLEX_OF[x.dtype]).with_shape(x.shape[:-1])


@primitive()
def fft(c: Checks, x: TensorType, length: Type, *, kind: str) -> Type:
    """The discrete Fourier transform of signals of this length, without scaling.

    A complex signal is the last two axes, of pairs. "real_forward" takes a real signal on the last axis, and gives the
    first `length // 2 + 1` frequencies. "real_inverse" takes those, and ignores the imaginary parts that must be zero.
    """
    expect(kind in FFT_KINDS and x.dtype in COMPLEX_OF, "no {!r} transform of {}", kind, x)
    if kind != "real_forward":
        _expect_pairs(x)
    shape = x.shape if kind == "real_forward" else x.shape[:-1]
    expect(shape, "{} has no axis to transform", x)
    (count,) = ints([length])
    half = sizes.floordiv(count, 2) + 1
    c.require(sizes.less(0, count), f"Invalid number of data points ({count}) specified")
    c.require(sizes.equal(shape[-1], half if kind == "real_inverse" else count), "the signal has another length")
    return x.with_shape((*shape[:-1], *{"real_forward": (half, 2), "real_inverse": (count,)}.get(kind, (count, 2))))


def pairs_of(re: Value, im: Value) -> Value:
    """Two real tensors, broadcast and put side by side."""
    if re.type.shape != im.type.shape:
        shape = (re + im).shape
        re, im = expand(re, *shape), expand(im, *shape)
    return concat(unsqueeze(re, axis=re.rank), unsqueeze(im, axis=im.rank), axis=re.rank)


@primitive(elementwise=True)
def complex_(c: Checks, re: TensorType, im: TensorType) -> Type:
    expect(ew.alike(re, im).dtype in COMPLEX_OF, "no complex tensor has parts like {}", re)
    return TensorType(COMPLEX_OF[re.dtype], ew.broadcast_shapes(c, re.shape, im.shape), re.device)


@primitive(elementwise=True)
def real(c: Checks, z: TensorType) -> Type:
    return _part_of(z)


@primitive(elementwise=True)
def imag(c: Checks, z: TensorType) -> Type:
    return _part_of(z)


@primitive(elementwise=True)
def conj(c: Checks, z: TensorType) -> Type:
    _part_of(z)
    return z


@primitive(elementwise=True)
def modulus(c: Checks, z: TensorType) -> Type:
    """The absolute value. Its gradient at zero is zero."""
    return _part_of(z)


@primitive(elementwise=True)
def angle(c: Checks, z: TensorType) -> Type:
    return _part_of(z)


def hypot(a: Value, b: Value) -> Value:
    """The root of a² + b², where neither square need fit the dtype."""
    large, small = ew.maximum(abs(a), abs(b)), ew.minimum(abs(a), abs(b))
    ratio = small / apply("where", large.eq(0), 1, large)
    return apply("where", abs(a).eq(math.inf) | abs(b).eq(math.inf), math.inf, large * ew.sqrt(1 + ratio * ratio))


complex_.decomposes(lambda re, im: from_pairs(pairs_of(re, im)))
real.decomposes(lambda z: select(to_pairs(z), 0, axis=z.rank))
imag.decomposes(lambda z: select(to_pairs(z), 1, axis=z.rank))
conj.decomposes(lambda z: complex_(real(z), -imag(z)))
modulus.decomposes(lambda z: hypot(real(z), imag(z)))
angle.decomposes(lambda z: ew.atan2(imag(z), real(z)))
