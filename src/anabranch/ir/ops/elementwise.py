"""Elementwise operations, with PyTorch's results for NaN, infinity and integer wrap-around.

Operands have one dtype and device, and broadcast as in NumPy: a size that is 1 only at run time broadcasts too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anabranch.ir import sizes
from anabranch.ir.dtypes import DType
from anabranch.ir.op import Checks, Op, expect, primitive
from anabranch.ir.sizes import Dim
from anabranch.ir.types import TensorType


def broadcast_shapes(c: Checks, *shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    if len(distinct := {*map(tuple, shapes)} - {()}) < 2:
        return distinct.pop() if distinct else ()
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        found = list(dict.fromkeys(shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1))
        if len(found) > 1:
            fixed = [dim for dim in found if isinstance(dim, int)]
            c.require(False if len(fixed) > 1 else None, f"the sizes {fixed} do not broadcast, at dimension {axis}")
        result.append(sizes.broadcast(*found))
    return tuple(result)


def alike(*tensors: TensorType) -> TensorType:
    """The first of some tensors that must have one dtype and device."""
    first = tensors[0]
    for other in tensors:
        expect(isinstance(other, TensorType), "{} is not a tensor", other)
        expect(other.dtype is first.dtype and other.device == first.device, "{} and {} differ", first, other)
    return first


def _declare(name: str, arity: int, accepts: Callable[[DType], bool], result: DType | None = None) -> Op:
    def rule(c: Checks, *operands: TensorType) -> TensorType:
        first = alike(*operands)
        expect(len(operands) == arity and accepts(first.dtype), "no {} of {}", name, operands)
        if name in ("floordiv", "mod", "fmod") and first.dtype.is_integer:
            c.require(None, "ZeroDivisionError")  # A RuntimeError with this text, as in PyTorch.
        shape = broadcast_shapes(c, *(operand.shape for operand in operands))
        return TensorType(result or first.dtype, shape, first.device)

    return Op(name, rule, elementwise=True)


def _floats(name: str, arity: int = 1) -> Op:
    return _declare(name, arity, lambda dtype: dtype.is_float)


def _analytic(name: str, arity: int = 1) -> Op:
    return _declare(name, arity, lambda dtype: dtype.is_float or dtype.is_complex)


def _arithmetic(name: str, arity: int = 2) -> Op:
    return _declare(name, arity, lambda dtype: dtype is not DType.bool)


def _numbers(name: str, arity: int) -> Op:
    return _declare(name, arity, lambda dtype: dtype.is_float or dtype.is_integer)


def _bits(name: str, arity: int) -> Op:
    return _declare(name, arity, lambda dtype: dtype.is_integer or dtype is DType.bool)


exp, expm1, log, log1p, log2 = map(_analytic, "exp expm1 log log1p log2".split())
sqrt, rsqrt, sigmoid = map(_analytic, "sqrt rsqrt sigmoid".split())
sin, cos, tan, asin, acos, atan = map(_analytic, "sin cos tan asin acos atan".split())
sinh, cosh, tanh, asinh, acosh, atanh = map(_analytic, "sinh cosh tanh asinh acosh atanh".split())
erf, erfc, lgamma = map(_floats, "erf erfc lgamma".split())
floor, ceil, trunc, round_ = map(_floats, "floor ceil trunc round".split())  # Halves round to even.
div, atan2, copysign = _analytic("div", 2), _floats("atan2", 2), _floats("copysign", 2)
neg, abs_ = _arithmetic("neg", 1), _numbers("abs", 1)
add, sub, mul, pow_ = map(_arithmetic, "add sub mul pow".split())
# `mod` has the sign of the divisor, `fmod` of the dividend. `minimum` and `maximum` pass NaN on.
floordiv, mod, fmod, minimum, maximum = (_numbers(name, 2) for name in "floordiv mod fmod minimum maximum".split())
not_, and_, or_, xor = _bits("not", 1), _bits("and", 2), _bits("or", 2), _bits("xor", 2)
shl, shr = (_declare(name, 2, lambda dtype: dtype.is_integer) for name in ("shl", "shr"))
eq, ne = (_declare(name, 2, lambda dtype: True, DType.bool) for name in ("eq", "ne"))
lt, le = (_declare(name, 2, lambda dtype: not dtype.is_complex, DType.bool) for name in ("lt", "le"))


@primitive(elementwise=True)
def where(c: Checks, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
    expect(condition.dtype is DType.bool, "a condition is a bool tensor")
    return alike(a, b).with_shape(broadcast_shapes(c, condition.shape, a.shape, b.shape))


@primitive(elementwise=True)
def cast(c: Checks, x: TensorType, *, dtype: DType) -> TensorType:
    expect(isinstance(dtype, DType), "{!r} is not a dtype", dtype)
    return x.with_dtype(dtype)
