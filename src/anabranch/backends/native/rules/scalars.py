"""Python numbers, with Python's results and errors."""

from __future__ import annotations

import operator
from typing import Any

from anabranch.backends.native import ctext, expressions, poly
from anabranch.backends.native.ctext import NAMES, NUMBERS
from anabranch.backends.native.lowering import Lowering, rule
from anabranch.ir import DType, Node, Value, ops

_EXACT = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_PLAIN = {"add", "sub", "mul", "div", "neg", "abs", "and", "or", "xor", "not", "eq", "ne", "lt", "le", "where"}
_PLAIN |= {"floordiv", "mod", "shr", "atan", "tanh", "asinh", "erf", "erfc", "atan2", "copysign"}
_BY_ZERO = {
    ("div", float): "float division by zero",
    ("floordiv", float): "float floor division by zero",
    ("mod", float): "float modulo",
    ("floordiv", int): "integer division or modulo by zero",
    ("mod", int): "integer modulo by zero",
}
_ROUNDINGS = {"int": "trunc", "floor": "floor", "ceil": "ceil", "round": "rint"}
_OVERFLOWING = {"exp", "expm1", "sinh", "cosh", "hypot"}
_OVERFLOW = "ab_int_overflow(cx)"


@rule("const")
def _const(low: Lowering, node: Node) -> Any:
    value = node.attrs["value"]
    return value if type(value) is int else expressions.const(value, NUMBERS[type(value)])


@rule("scalar")
def _scalar(low: Lowering, node: Node, *operands: Any) -> Any:
    fn, kind, type_ = node.attrs["fn"], node.operands[-1].type.kind, node.result.type
    if kind is int and fn in ("neg", *_EXACT):
        return _exact(low, "sub" if fn == "neg" else fn, *([0] * (fn == "neg")), *operands)
    if kind is int and fn == "where" and _is_test_of_sign(node.operands[0], node.operands[2]):
        return low.wrapped(operands[2], operands[1] - operands[2])
    texts = [low.element(x if isinstance(x, expressions.Expr) else expressions.from_size(x)) for x in operands]
    dtype = NUMBERS[type_.kind]
    _check_operands(low, node, fn, kind, texts[0], texts[-1])
    return low.number(type_, expressions.scalar(_compute(low, fn, kind, dtype, texts), dtype))


def _is_test_of_sign(condition: Value, number: Value) -> bool:
    test = condition.made_by(ops.scalar)
    return bool(test and test.attrs["fn"] == "lt" and test.operands[0] is number and test.operands[1].constant == 0)


def _exact(low: Lowering, fn: str, a: poly.Size, b: poly.Size) -> poly.Size:
    """A sum or product stays a polynomial while it is short, which lets sizes and strides be compared."""
    result = _EXACT[fn](a, b)
    short = len(poly.variables(result)) <= 3 and all(abs(scale) < 2**31 for _, scale in poly.terms(result))
    ceilings = [2**63 - 1, *(last + 1 for _, last in low.known.get("spans", {}).values())]
    has_floor = low.is_natural(result) or low.is_natural(result + 2**63)
    if short and has_floor and any(low.is_natural(ceiling - result) for ceiling in ceilings):
        return result
    name = low.variable("i64")
    hope = low.hope(result + 2**63, 2**63 - 1 - result) if short else ""
    overflows = f"__builtin_{fn}_overflow((i64){poly.text(a)}, (i64){poly.text(b)}, &{name})"
    low.fail_if(f"!({hope}!{overflows})" if hope else overflows, _OVERFLOW)
    return result if short else poly.variable(name)


def _check_operands(low: Lowering, node: Node, fn: str, kind: type, a: str, b: str) -> None:
    divisor = node.operands[-1].constant
    if (fn, kind) in _BY_ZERO and not divisor:
        low.require(f"{b} != 0", ZeroDivisionError, _BY_ZERO[fn, kind])
    if kind is int and (fn == "abs" or (fn == "floordiv" and divisor in (None, -1))):
        low.fail_if(f"{a} == INT64_MIN" + f" && {b} == -1" * (fn != "abs"), _OVERFLOW)
    if fn == "shr":
        low.require(f"{b} >= 0", ValueError, "negative shift count")
    if fn == "lgamma":
        low.require(f"{a} > 0 || {a} != __builtin_floor({a}) || __builtin_isinf({a})", ValueError, "math domain error")
    if fn in _ROUNDINGS and kind is float:
        low.fail_if(f"!({a} >= -0x1p63 && {a} < 0x1p63)", f"ab_not_an_int(cx, {a})")


def _compute(low: Lowering, fn: str, kind: type, dtype: DType, texts: list[str]) -> str:
    a, b, ctype = texts[0], texts[-1], NAMES[dtype]
    if fn == "mod" and kind is float:  # Unlike a tensor's, also a zero has the sign of the divisor.
        return low.let(ctype, f"__builtin_copysign(s_mod_f64({a}, {b}), {b})")
    if fn in _PLAIN:
        return low.let(ctype, ctext.scalar(fn, dtype, NUMBERS[kind], texts))
    if fn in ("minimum", "maximum", "broadcast"):
        test = f"{a} == 1" if fn == "broadcast" else f"{b} {'<' if fn == 'minimum' else '>'} {a}"
        return low.let(ctype, f"{test} ? {b} : {a}")
    if fn in ("float", *_ROUNDINGS):
        return low.let(ctype, f"__builtin_{_ROUNDINGS[fn]}({a})" if kind is float and fn != "int" else a)
    if fn in ("pow", "shl"):
        name = low.variable(ctype)
        low.code(f"if (ab_{kind.__name__}_{fn}(cx, {a}, {b}, &{name})) goto fail;")
        return name
    name = low.let(ctype, f"__builtin_{fn}({', '.join(texts)})")
    overflows = int(fn in _OVERFLOWING or fn == "lgamma")
    low.fail_if(f"!__builtin_isfinite({name}) && ab_math_failed(cx, {name}, {a}, {b}, {overflows})", "")
    return name
