"""Python numbers, with Python's results and errors."""

from __future__ import annotations

from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Expr, Size, apply, expressions, routines
from anabranch.backends.native.lower.context import Lowering, rule
from anabranch.ir import DType, Node, Value, ops

_PLAIN = {"add", "sub", "mul", "div", "neg", "abs", "and", "or", "xor", "not", "eq", "ne", "lt", "le", "where"}
_PLAIN |= {"ratio", "floordiv", "mod", "shr", "atan", "tanh", "asinh", "erf", "erfc", "atan2", "copysign"}
_BY_ZERO = {
    ("div", float): "float division by zero",
    ("floordiv", float): "float floor division by zero",
    ("mod", float): "float modulo",
    ("ratio", int): "division by zero",
    ("floordiv", int): "integer division or modulo by zero",
    ("mod", int): "integer modulo by zero",
}
_ROUNDINGS = {"int", "floor", "ceil", "round"}
_OVERFLOWING = {"exp", "expm1", "sinh", "cosh", "hypot", "lgamma"}
_POWERS = {("pow", int): routines.INT_POW, ("shl", int): routines.INT_SHL, ("pow", float): routines.FLOAT_POW}


@rule("const")
def _const(low: Lowering, node: Node) -> Any:
    value = node.attrs["value"]
    return value if type(value) is int else expressions.const(value, loops.NUMBERS[type(value)])


@rule("scalar")
def _scalar(low: Lowering, node: Node, *operands: Any) -> Any:
    fn, kind, type_ = node.attrs["fn"], node.operands[-1].type.kind, node.result.type
    if kind is int and fn in ("neg", *loops.ranges.ARITHMETIC):
        return _exact(low, "sub" if fn == "neg" else fn, *([0] * (fn == "neg")), *operands)
    if kind is int and fn == "where" and _is_test_of_sign(node.operands[0], node.operands[2]):
        return low.wrapped(operands[2], operands[1] - operands[2])
    values = [expressions.as_expr(x) for x in operands]
    _check_operands(low, node, fn, kind, values[0], values[-1])
    return low.number(type_, _compute(low, fn, kind, loops.NUMBERS[type_.kind], values))


def _is_test_of_sign(condition: Value, number: Value) -> bool:
    test = condition.made_by(ops.scalar)
    return bool(test and test.attrs["fn"] == "lt" and test.operands[0] is number and test.operands[1].constant == 0)


def _exact(low: Lowering, fn: str, a: Size, b: Size) -> Size:
    operands, result = [expressions.from_size(a), expressions.from_size(b)], loops.ranges.ARITHMETIC[fn](a, b)
    low.check(Expr("fits", DType.bool, operands, fn), routines.INT_OVERFLOW)
    return result if loops.ranges.is_simple(result) else low.integer(expressions.operation(fn, *operands))


def _check_operands(low: Lowering, node: Node, fn: str, kind: type, a: Expr, b: Expr) -> None:
    divisor = node.operands[-1].constant
    if (fn, kind) in _BY_ZERO and not divisor:
        low.require(apply("ne", b, 0), ZeroDivisionError, _BY_ZERO[fn, kind])
    if kind is int and fn == "abs":
        low.check(apply("ne", a, -(2**63)), routines.INT_OVERFLOW)
    if kind is int and fn == "floordiv" and divisor in (None, -1) and not low.ranges.is_natural(expressions.as_size(b)):
        low.check(expressions.any_of(apply("ne", a, -(2**63)), apply("ne", b, -1)), routines.INT_OVERFLOW)
    if fn == "shr":
        low.require(apply("le", 0, b), ValueError, "negative shift count")
    if fn == "lgamma":
        is_no_pole = expressions.any_of(apply("lt", 0, a), apply("ne", a, apply("floor", a)), apply("isinf", a))
        low.require(is_no_pole, ValueError, "math domain error")
    if fn in _ROUNDINGS and kind is float:
        low.check(expressions.all_of(apply("le", -(2.0**63), a), apply("lt", a, 2.0**63)), routines.NOT_AN_INT, a)


def _compute(low: Lowering, fn: str, kind: type, dtype: DType, operands: list[Expr]) -> Expr:
    a, b = operands[0], operands[-1]
    if fn == "mod" and kind is float:  # Unlike a tensor's, also a zero has the sign of the divisor.
        return low.element(apply("copysign", apply("mod", a, b), b))
    if fn in _PLAIN:
        return low.element(Expr(fn, dtype, operands))
    if fn in ("minimum", "maximum", "broadcast"):
        takes_second = {"minimum": apply("lt", b, a), "maximum": apply("lt", a, b), "broadcast": apply("eq", a, 1)}[fn]
        return low.let(apply("where", takes_second, b, a))
    if fn in ("float", *_ROUNDINGS):
        return low.element(expressions.cast(apply(fn, a) if kind is float and fn not in ("float", "int") else a, dtype))
    if (fn, kind) in _POWERS:
        power = low.variable(dtype)
        low.add(loops.Call(_POWERS[fn, kind], [a, b, loops.Out(power)]))
        return power
    result = low.element(Expr(fn, dtype, operands))
    low.add(loops.Call(routines.MATH_FAILED, [result, a, b, int(fn in _OVERFLOWING)], unless=apply("isfinite", result)))
    return result
