"""What the operators mean for complex operands. One that is not listed here becomes an opaque node for them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from anabranch.ir import DType, Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib import storage
from anabranch.torchlib.arguments import alike, is_tensor, real, require, same, surely
from anabranch.torchlib.context import only
from anabranch.torchlib.families import pointwise
from anabranch.torchlib.promotion import cast, promoted, result_type
from anabranch.torchlib.registry import define, on_complex

Emit = Callable[..., Any]


@on_complex(
    """add sub subtract rsub mul multiply neg negative __neg__ square reciprocal eq ne not_equal equal where masked_fill
    __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __mul__ __rmul__ __imul__ __truediv__ __rtruediv__ __itruediv__
    __eq__ __ne__ logical_and logical_or logical_xor logical_not all any count_nonzero nonzero argwhere
    exp expm1 exp2 log log1p log2 sqrt rsqrt sigmoid expit sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh
    arcsin arccos arctan arcsinh arccosh arctanh addcmul
    matmul __matmul__ __rmatmul__ mm bmm mv dot outer ger addmm addmv baddbmm addbmm einsum tensordot inner kron
    cross multi_dot sum prod cumsum cumprod sum_to_size diff trace
    cat concat concatenate stack hstack vstack row_stack dstack column_stack cartesian_prod combinations block_diag
    repeat tile repeat_interleave flip flipud fliplr rot90 roll fftshift ifftshift pad constant_pad_nd tril triu
    diag_embed diag diagflat pixel_shuffle pixel_unshuffle pad_sequence gather take_along_dim take index_select
    masked_select masked_scatter scatter_add index_add index_copy index_fill index_put put slice_scatter select_scatter
    diagonal_scatter fill_diagonal zero zeros_like ones_like empty_like new_zeros new_ones new_empty tensor new_tensor
    alias_copy diagonal_copy expand_copy narrow_copy permute_copy split_with_sizes_copy squeeze_copy t_copy
    transpose_copy unbind_copy unfold_copy unsqueeze_copy view_copy
    fft fft2 fftn ifft ifft2 ifftn irfft irfft2 irfftn hfft hfft2 hfftn stft istft"""
)
def _as_for_real_numbers(emit: Emit, *args: Any, **kwargs: Any) -> Any:
    return emit(*args, **kwargs)


@on_complex("div divide true_divide")
def _divide(emit: Emit, x: Any, other: Any, *, rounding_mode: None = None) -> Value:
    only(rounding_mode is None)
    return emit(x, other)


@on_complex("pow __pow__ __ipow__")
def _power(emit: Emit, x: Any, exponent: Any) -> Value:
    only(is_tensor(x) or is_tensor(exponent))
    if type(exponent) in (int, float, complex) and exponent == 0:
        return b.filled(x, 1, dtype=result_type(x, exponent))
    if type(exponent) in (int, float) and exponent in pointwise.POWERS:
        return pointwise.POWERS[exponent](x)
    power = ops.pow_(*promoted(x, exponent))
    return b.where(same(exponent, 0), 1, power) if isinstance(exponent, Value) and exponent.is_scalar else power


on_complex("__rpow__")(lambda emit, x, base: _power(emit, base, x))
on_complex("log10")(lambda emit, x: ops.log(x) / math.log(10))
on_complex("abs absolute __abs__")(lambda emit, x: ops.modulus(x))
on_complex("angle")(lambda emit, x: ops.angle(x))
on_complex("isreal")(lambda emit, x: ops.imag(x).eq(0))
on_complex("isnan isinf")(lambda emit, x: emit(ops.real(x)) | emit(ops.imag(x)))
on_complex("isfinite")(lambda emit, x: emit(ops.real(x)) & emit(ops.imag(x)))


def _conjugated(x: Value) -> Value:
    return ops.conj(x) if x.dtype.is_complex else x


on_complex("vdot")(lambda emit, x, other: emit(_conjugated(x), other))
on_complex("vecdot")(lambda emit, x, y, **options: emit(_conjugated(x), y, **options))


@on_complex("sgn")
def _direction(emit: Emit, x: Value) -> Value:
    size = ops.modulus(x)
    size = b.where(size.eq(0), math.inf, size)
    return ops.complex_(ops.real(x) / size, ops.imag(x) / size)


@on_complex("mean nan_to_num")
def _on_each_part(emit: Emit, x: Value, *args: Any, **options: Any) -> Value:
    only(options.get("dtype") is None)
    return ops.complex_(*(emit(part(x), *args, **options) for part in (ops.real, ops.imag)))


@on_complex("fill full_like")
def _fill(emit: Emit, x: Value, *args: Any, **options: Any) -> Value:
    only(x.dtype.is_complex and options.get("dtype") is None and len(args) == 1)
    if is_tensor(args[0]):
        return emit(x, *args, **options)
    parts = (args[0].real, args[0].imag) if isinstance(args[0], complex) else (args[0], 0)
    return ops.complex_(*(emit(ops.real(x), part, **options) for part in parts))


@on_complex("vector_norm norm matrix_norm")
def _norm(emit: Emit, x: Value, *args: Any, **options: Any) -> Value:
    """The norms that read only the sizes of the elements."""
    order = args[0] if args else options.get("ord", options.get("p"))
    is_spectral = order == "nuc" or (order is not None and order != "fro" and surely(same(abs(real(order)), 2)))
    only(options.get("dtype") is None and not isinstance(order, Value) and not (is_spectral and x.rank > 1))
    return emit(ops.modulus(x), *args, **options)


@on_complex("var")
def _variance(emit: Emit, x: Value, *args: Any, **options: Any) -> Value:
    re, im = (emit(part(x), *args, **options) for part in (ops.real, ops.imag))
    return re + im


@on_complex("std")
def _deviation(emit: Emit, x: Value, *args: Any, **options: Any) -> Value:
    return ops.modulus(ops.complex_(*(emit(part(x), *args, **options) for part in (ops.real, ops.imag))))


@on_complex("isclose")
def _isclose(emit: Emit, x: Value, other: Value, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Value:
    rtol, atol = real(rtol), real(atol)
    require((rtol >= 0) & (atol >= 0), "rtol and atol must be greater than or equal to zero")
    alike(x, other)
    gap = ops.modulus(x - other)
    close = x.eq(other) | ((gap < math.inf) & (gap <= ops.modulus(other) * rtol + atol))
    return close | (x.ne(x) & other.ne(other)) if equal_nan else close


on_complex("allclose")(lambda emit, *args, **options: ops.item(b.fold(_isclose(emit, *args, **options), "all")))


@on_complex("linear")
def _linear(emit: Emit, x: Value, weight: Value, bias: Value | None = None) -> Value:
    only(alike(x, weight, bias).is_complex and x.rank > 1 and weight.rank == 2 and (bias is None or bias.rank == 1))
    product = ops.matmul(x, b.swap(weight))
    return product if bias is None else product + b.expand(bias, product.shape)


def _parts(first: Value, second: Value) -> None:
    only(is_tensor(first) and is_tensor(second) and first.dtype is second.dtype and first.dtype in ops.COMPLEX_OF)
    only(first.device == second.device)


@define("torch.complex")
def complex_(real: Value, imag: Value) -> Value:
    _parts(real, imag)
    return ops.complex_(real, imag)


@define("torch.polar")
def polar(abs: Value, angle: Value) -> Value:
    _parts(abs, angle)
    return ops.complex_(abs * ops.cos(angle), abs * ops.sin(angle))


@define("torch.view_as_real", view=True)
def view_as_real(x: Value) -> Value:
    only(x.dtype.is_complex)
    return storage.parted(ops.to_pairs(x), x)


@define("torch.view_as_complex", view=True)
def view_as_complex(x: Value) -> Value:
    only(x.dtype in ops.COMPLEX_OF and x.rank)
    require(same(x.size(-1), 2), "Tensor must have a last dimension of size 2")
    return storage.parted(ops.from_pairs(b.reshape(x, [*x.shape[:-1], 2])), x)


def _as_complex(dtype: DType) -> Emit:
    def emit(x: Value, *, memory_format: None = None) -> Value:
        only(memory_format is None)
        return cast(x, dtype)

    return emit


define("Tensor.cfloat", view=True)(_as_complex(DType.complex64))
define("Tensor.cdouble", view=True)(_as_complex(DType.complex128))
