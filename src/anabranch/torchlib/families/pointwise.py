"""Arithmetic, comparisons and logic, element by element, and Python's operators on tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from anabranch.ir import DType, Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib import conventions
from anabranch.torchlib.arguments import alike, is_number, is_tensor, number, real, require, same, same_shape, surely
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import MODE, Unsupported, only
from anabranch.torchlib.convert import to_torch_dtype
from anabranch.torchlib.promotion import (
    as_filling,
    as_tensor,
    cast,
    category,
    device_of,
    float_type,
    promoted,
    result_type,
    working_type,
)
from anabranch.torchlib.registry import define

Formula = Callable[..., Any]


def compute(formula: Formula, *operands: Any, dtype: DType | None = None, scales: bool = False) -> Value:
    """`formula` on the promoted operands. As in eager, half precision works in float32 and rounds once.

    Eager first rounds each operand to half precision, except for a single number by which it `scales` the others.
    """
    dtype = dtype or result_type(*operands)
    working = working_type(dtype)
    if working is not dtype:
        *others, last = operands
        is_factor = scales and not (is_tensor(last) and last.rank)
        operands = (*promoted(*others, dtype=dtype), last) if is_factor else (*promoted(*operands, dtype=dtype),)
    result = formula(*promoted(*operands, dtype=working))
    return cast(result, dtype) if result.dtype is working else result


def floating(formula: Formula) -> Formula:
    """The operator for a formula on floats, to which it promotes integers."""

    def emit(x: Any, other: Any = None) -> Value:
        operands = (x,) if other is None else (x, other)
        only(is_tensor(x) or is_tensor(other))
        return compute(formula, *operands, dtype=float_type(result_type(*operands)))

    return emit


def _direct(op: Formula, on_bools: Formula | None, x: Any, other: Any) -> Value:
    """An operation that rounds once by itself, so two tensors of one dtype need no wider one."""
    if is_tensor(x) and is_tensor(other) and x.dtype is other.dtype is not DType.bool and x.device == other.device:
        return op(x, other)
    formula = on_bools if on_bools and result_type(x, other) is DType.bool else op
    return compute(formula, x, other, scales=op is ops.mul)


def _scaled(op: Formula, x: Any, other: Any, alpha: Any) -> Value:
    alpha, dtype = number(alpha), result_type(x, other)
    fits = category(dtype) > 1 or ops.kind_of(alpha) is not float
    require(fits, "For integral input tensors, alpha must not be a float")
    only(dtype is not DType.bool and ops.kind_of(alpha) is not bool)
    if dtype.is_half:
        return compute(lambda x, y, factor: op(x, y * factor), x, other, alpha, dtype=dtype)
    return compute(lambda x, y: op(x, y * alpha), x, other, dtype=dtype)


@define("add")
def add(x: Any, other: Any, *, alpha: Any = None) -> Value:
    return _direct(ops.add, ops.or_, x, other) if alpha is None else _scaled(ops.add, x, other, alpha)


@define("sub subtract")
def sub(x: Any, other: Any, *, alpha: Any = None) -> Value:
    has_bool = DType.bool in (result_type(x), result_type(other))
    if has_bool:
        message = "Subtraction, the `-` operator, with a bool tensor is not supported. Use `^` or `~` instead."
        require(False, message, kind=conventions.error_of_subtracting_bools())
    return _direct(ops.sub, None, x, other) if alpha is None else _scaled(ops.sub, x, other, alpha)


define("torch.rsub")(lambda x, other, *, alpha=None: sub(other, x, alpha=alpha))


@define("mul multiply")
def mul(x: Any, other: Any) -> Value:
    return _direct(ops.mul, ops.and_, x, other)


def _truncated(x: Value, y: Value) -> Value:
    if x.dtype.is_float:  # The gradient is 0, also where that of the quotient is not finite.
        return ops.trunc(ops.keep_history(x / y, x + y) if MODE.get().takes_gradients else x / y)
    return (x - ops.fmod(x, y)) // y


@define("div divide true_divide")
def div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return compute(ops.div, x, other, dtype=float_type(result_type(x, other)), scales=True)
    require(rounding_mode in ("floor", "trunc"), "div expected rounding_mode to be one of None, 'trunc', or 'floor'")
    if rounding_mode == "trunc" and (is_tensor(other) and other.rank or not result_type(x, other).is_half):
        return _truncated(*promoted(x, other))
    return compute(ops.floordiv if rounding_mode == "floor" else _truncated, x, other, scales=True)


POWERS: dict[float, Formula] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: ops.sqrt,
    -0.5: ops.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@define("pow")
def power(x: Any, exponent: Any) -> Value:
    dtype = result_type(x, exponent)
    if not is_tensor(exponent):
        exponent = number(exponent)
        if not dtype.is_float:
            require(exponent >= 0, "Integers to negative integer powers are not allowed.")
        if not isinstance(exponent, Value) and exponent in POWERS:
            if dtype is DType.float16 and exponent in (0.5, -0.5) and x.device == "cpu":
                return compute(ops.pow_, x, exponent)  # Eager takes no root here, which shows at -inf and -0.
            in_steps = dtype is DType.bfloat16 and exponent in (3, -2)  # Eager rounds after each of them.
            return POWERS[exponent](x) if in_steps else compute(POWERS[exponent], x, dtype=dtype)
    return _power(x, exponent)


def _power(x: Any, exponent: Any, dtype: DType | None = None) -> Value:
    result = compute(ops.pow_, x, exponent, dtype=dtype)
    return result if is_tensor(x) or result.rank < 2 else ops.arranged(result, rule="like")


define("float_power")(lambda x, exponent: _power(x, exponent, DType.float64))
define("square")(lambda x: power(x, 2))


def _binary(formula: Formula) -> Formula:
    return lambda x, other: compute(formula, x, other)


def _ignoring_nan(x: Value, y: Value, first_wins: Value, extreme: Formula) -> Value:
    found = where(first_wins | y.ne(y), x, y)
    return where(x.eq(y), extreme(x, y), found) if conventions.fmax_splits_ties() else found


def _exact(formula: Formula) -> Formula:
    return lambda x, other: formula(*promoted(x, other))


def _logical(op: Formula) -> Formula:
    return lambda x, other: op(cast(x, DType.bool), cast(other, DType.bool))


def _extreme(op: Formula, on_bools: Formula) -> Formula:
    def emit(x: Value, other: Value) -> Value:
        only(x.is_tensor and other.is_tensor)
        return _direct(op, on_bools, x, other)

    return emit


floor_divide = define("floor_divide")(lambda x, other: compute(ops.floordiv, x, other, scales=True))
remainder = define("remainder")(_binary(ops.mod))
define("fmod")(_binary(ops.fmod))
maximum = define("maximum")(_extreme(ops.maximum, ops.or_))
minimum = define("minimum")(_extreme(ops.minimum, ops.and_))
define("fmax")(_exact(lambda x, y: _ignoring_nan(x, y, x >= y, ops.maximum)))
define("fmin")(_exact(lambda x, y: _ignoring_nan(x, y, x <= y, ops.minimum)))
bitwise_and = define("bitwise_and")(_exact(ops.and_))
bitwise_or = define("bitwise_or")(_exact(ops.or_))
bitwise_xor = define("bitwise_xor")(_exact(ops.xor))
shift_left = define("bitwise_left_shift")(_exact(ops.shl))
shift_right = define("bitwise_right_shift")(_exact(ops.shr))
define("bitwise_not Tensor.__invert__")(lambda x: ops.not_(x))
define("logical_and")(_logical(ops.and_))
define("logical_or")(_logical(ops.or_))
define("logical_xor")(_logical(ops.xor))
define("logical_not")(lambda x: ~cast(x, DType.bool))
eq = define("eq")(_exact(ops.eq))
ne = define("ne not_equal")(_exact(ops.ne))
lt = define("lt less")(_exact(ops.lt))
le = define("le less_equal")(_exact(ops.le))
gt = define("gt greater")(_exact(lambda x, y: x > y))
ge = define("ge greater_equal")(_exact(lambda x, y: x >= y))


@define("neg negative Tensor.__neg__")
def neg(x: Value) -> Value:
    require(
        x.dtype is not DType.bool, "Negation, the `-` operator, on a bool tensor is not supported. Use `~` instead."
    )
    return ops.neg(x)


define("abs absolute Tensor.__abs__")(lambda x: ops.abs_(x))
for _name in "sin cos tan sinh cosh tanh exp log log2 sqrt rsqrt sigmoid lgamma".split():
    define(_name)(floating(getattr(ops, _name)))
for _name in "asin acos atan asinh acosh atanh atan2".split():
    define(f"{_name} arc{_name[1:]}")(floating(getattr(ops, _name)))
for _name in "expm1 log1p erf erfc".split():
    define(f"{_name} special.{_name}")(floating(getattr(ops, _name)))
define("special.expit F.sigmoid")(floating(ops.sigmoid))
define("F.tanh")(floating(ops.tanh))
define("special.gammaln")(floating(ops.lgamma))
define("copysign")(floating(ops.copysign))
define("exp2 special.exp2")(floating(lambda x: 2**x))
define("log10")(floating(lambda x: cast(ops.log(cast(x, DType.float64)) / math.log(10), x.dtype)))
reciprocal = define("reciprocal")(floating(lambda x: 1 / x))
define("deg2rad")(floating(lambda x: x * (math.pi / 180)))
define("rad2deg")(floating(lambda x: x * (180 / math.pi)))
define("ldexp")(floating(lambda x, y: x * 2**y))


def _angle(x: Value) -> Value:
    sign = ops.copysign(ops.like(x, 1), x) if conventions.negative_zero_has_an_angle() else x
    return where(x.ne(x), b.still_at_nan(x), where(sign < 0, ops.like(x, math.pi), 0))


define("angle")(floating(_angle))


def _rounding(op: Formula) -> Formula:
    return lambda x: x if x.dtype.is_integer else op(x)


define("floor")(_rounding(ops.floor))
define("ceil")(_rounding(ops.ceil))
define("trunc fix")(_rounding(ops.trunc))
define("frac")(lambda x: x - ops.trunc(x))


@define("round special.round", widen=True)
def round_(x: Value, *, decimals: Any = None) -> Value:
    if decimals is None:
        return _rounding(ops.round_)(x)
    scale = 10.0 ** abs(number(decimals))
    return where(decimals < 0, ops.round_(x / scale) * scale, ops.round_(x * scale) / scale)


@define("sign sgn")
def sign(x: Value) -> Value:
    if x.dtype is DType.bool:
        return x
    # The last case keeps the result attached to `x`, with a gradient of zero.
    return where(x > 0, 1, where(x < 0, -1, where(x.eq(0), ops.trunc(abs(x)), 0) if x.dtype.is_float else x))


def _test(on_floats: Formula, otherwise: bool) -> Formula:
    return lambda x: on_floats(x) if x.dtype.is_float else b.filled(x, otherwise, dtype=DType.bool)


isnan = define("isnan")(_test(lambda x: x.ne(x), False))
define("isinf")(_test(lambda x: abs(x).eq(math.inf), False))
define("isfinite")(_test(lambda x: abs(x) < math.inf, True))
define("isposinf")(_test(lambda x: x.eq(math.inf), False))
define("isneginf")(_test(lambda x: x.eq(-math.inf), False))
define("isreal")(lambda x: b.filled(x, True, dtype=DType.bool))
define("signbit")(lambda x: (ops.copysign(ops.like(x, 1), x) if x.dtype.is_float else x) < 0)


@define("heaviside")
def heaviside(x: Value, values: Value) -> Value:
    return where(x.eq(0), values, cast(x > 0, alike(x, values)))


@define("isclose")
def isclose(x: Value, other: Value, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Value:
    rtol, atol = real(rtol), real(atol)
    require((rtol >= 0) & (atol >= 0), "rtol and atol must be greater than or equal to zero")
    alike(x, other)
    close = x.eq(other)
    close = close | (isnan(x) & isnan(other)) if equal_nan else close
    x, other = promoted(x, other, dtype=float_type(x.dtype))
    gap = abs(x - other)
    return close | ((gap < math.inf) & (gap <= abs(other * rtol) + atol))


@define("allclose")
def allclose(x: Value, other: Value, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return ops.item(b.fold(isclose(x, other, rtol, atol, equal_nan), "all"))


@define("equal")
def equal(x: Value, other: Value) -> Any:
    fits = same_shape(x.shape, other.shape)
    return structure.branch(fits, lambda: [ops.item(b.fold(eq(x, other), "all"))], lambda: [False])[0]


@define("torch.where")
def where_(condition: Value, x: Any = None, other: Any = None) -> Any:
    if x is None and other is None:
        return tuple(b.true_places(b.with_axis(cast(condition, DType.bool))))
    require(condition.dtype in (DType.bool, DType.uint8), "where expected condition to be a boolean tensor")
    dtype, device = result_type(x, other), device_of(condition, x, other)
    sides = (as_filling(side, dtype, device, 1) for side in (x, other))
    return ops.where(as_tensor(condition, DType.bool, device), *sides)


define("Tensor.where")(lambda x, condition, other: where_(condition, x, other))


@define("masked_fill")
def masked_fill(x: Value, mask: Value, value: Any) -> Value:
    require(mask.dtype is DType.bool, f"masked_fill only supports boolean masks, but got mask with dtype {mask.dtype}")
    require(not is_tensor(value) or value.rank == 0, "masked_fill only supports a 0-dimensional value tensor")
    return ops.where(mask, as_filling(value, x.dtype, x.device), x)


def _bounded(x: Value, bound: Any, is_low: bool, ties: Any) -> Value:
    """One side of `clamp`. A tensor bound gets half the gradient at the `ties`, if eager's release splits them."""
    limit = as_filling(bound, x.dtype, x.device)
    beyond = x < limit if is_low else x > limit
    if x.dtype.is_float and (is_tensor(bound) or not surely(same(number(bound), number(bound)))):
        beyond = beyond | limit.ne(limit)
    if ties is None:
        return where(beyond, b.still_at_nan(limit) if is_tensor(bound) else limit, x)
    if is_tensor(bound):
        is_shared = (x.eq(limit) & ties) | x.ne(x) | limit.ne(limit)
        return where(is_shared, (b.maximum if is_low else b.minimum)(x, limit), where(beyond, limit, x))
    return where(beyond, limit, where(x.eq(limit), ops.detach(x), x))


@define("clamp clip")
def clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    bounds = [bound for bound in (min, max) if bound is not None]
    require(bool(bounds), "torch.clamp: At least one of 'min' or 'max' must not be None")
    dtype = result_type(x, *bounds)
    only(dtype is not DType.bool)
    x = cast(x, dtype)
    has_gradient, has_tensors = dtype.is_float and MODE.get().grad, is_tensor(min) and is_tensor(max)
    splits_ties = has_gradient and not conventions.clamp_passes_at_bounds()
    if has_tensors and has_gradient and not splits_ties:
        min = where(eq(min, max), ops.detach(min), min)  # Eager passes no gradient to a `min` that equals `max`.
    ties = None if not splits_ties else ~eq(min, max) if has_tensors else True
    result = x if splits_ties and any(map(is_tensor, bounds)) else b.still_at_nan(x)
    result = result if min is None else _bounded(result, min, True, ties)
    result = result if max is None else _bounded(result, max, False, ties)
    if splits_ties and has_tensors:  # At a NaN, only `x` may get a gradient.
        result = where(result.eq(result), result, where(lt(x, min) | gt(x, max), 0, x) + math.nan)
    return result


define("clamp_min")(lambda x, min: clamp(x, min=min))
define("clamp_max")(lambda x, max: clamp(x, max=max))


@define("nan_to_num")
def nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.dtype.is_float:
        return x
    largest = torch.finfo(to_torch_dtype(x.dtype)).max
    result = where(x.eq(math.inf), largest if posinf is None else real(posinf), x)
    result = where(x.eq(-math.inf), -largest if neginf is None else real(neginf), result)
    return where(x.ne(x), 0.0 if nan is None else real(nan), result)


@define("lerp")
def lerp(x: Value, end: Value, weight: Any) -> Value:
    only(alike(x, end, weight if is_tensor(weight) and weight.rank else None).is_float)
    return compute(
        lambda x, y, w: where(abs(w) < 0.5, x + w * (y - x), y - (y - x) * (1 - w)),
        x,
        end,
        weight,
        scales=not is_tensor(weight),
    )


@define("addcmul")
def addcmul(x: Value, tensor1: Value, tensor2: Value, *, value: Any = 1) -> Value:
    return compute(lambda x, y, z: x + y * number(value) * z, x, tensor1, tensor2)


@define("addcdiv")
def addcdiv(x: Value, tensor1: Value, tensor2: Value, *, value: Any = 1) -> Value:
    require(tensor1.dtype.is_float or tensor2.dtype.is_float, "Integer division with addcdiv is no longer supported")
    return compute(lambda x, y, z: x + y * number(value) / z, x, tensor1, tensor2)


def _gcd(x: Value, y: Value) -> Value:
    """In eager's steps, which show for the lowest integer, whose `abs` is negative."""
    only(x.dtype.is_integer)

    def step(x: Value, y: Value) -> list[Value]:
        done = x.eq(0)
        x, y = ops.fmod(where(done, 0, y), where(done, 1, x)), where(done, y, x)
        return [ops.item(b.fold(x.ne(0), "any")), x, y]

    return structure.repeat(True, [abs(each) for each in b.broadcast(x, y)], step)[1]


def _lcm(x: Value, y: Value) -> Value:
    """Eager multiplies narrow integers in 32 bits, which shows in the sign of a result that overflows."""
    wide = DType.int64 if x.dtype is DType.int64 else DType.int32
    first, second, divisor = (ops.cast(each, dtype=wide) for each in (x, y, _gcd(x, y)))
    return ops.cast(abs(first // where(divisor.eq(0), 1, divisor) * second), dtype=x.dtype)


define("gcd")(_exact(_gcd))
define("lcm")(_exact(_lcm))


def _operator(emit: Formula, reflected: bool, x: Value, other: Any) -> Any:
    if isinstance(other, np.ndarray):
        raise Unsupported("arithmetic between a tensor and a NumPy array is not supported; use torch.as_tensor first")
    if not is_tensor(x) or not (is_tensor(other) or is_number(other) or isinstance(other, complex)):
        return NotImplemented
    return emit(other, x) if reflected else emit(x, other)


for _name, _emit in {"eq": eq, "ne": ne, "lt": lt, "le": le, "gt": gt, "ge": ge}.items():
    define(f"Tensor.__{_name}__")(functools.partial(_operator, _emit, False))
for _name, _emit in {
    "add": add,
    "sub": sub,
    "mul": mul,
    "truediv": div,
    "floordiv": floor_divide,
    "mod": remainder,
    "pow": power,
    "and": bitwise_and,
    "or": bitwise_or,
    "xor": bitwise_xor,
    "lshift": shift_left,
    "rshift": shift_right,
}.items():
    define(f"Tensor.__{_name}__")(functools.partial(_operator, _emit, False))
    define(f"Tensor.__r{_name}__")(functools.partial(_operator, _emit, True))
    define(f"Tensor.__i{_name}__", in_place=True)(functools.partial(_operator, _emit, False))
define("Tensor.__rmul__")(functools.partial(_operator, mul, False))  # The number comes last, and so is not rounded.
# Eager multiplies by the reciprocal, which rounds differently.
define("Tensor.__rtruediv__")(functools.partial(_operator, lambda x, other: mul(reciprocal(x), other), False))
