"""Python's numbers in ONNX: they are tensors of rank 0, and what Python raises on them fails the run."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from anabranch.backends.onnx.interface import as_tensor
from anabranch.ir import OPS, DType, Node, Op, Value, ops
from anabranch.ir.ops import apply
from anabranch.ir.structure import branch, repeat, require

# These keep their scalar form, and with it what is known of sizes.
_DIRECT = {"add", "sub", "mul", "div", "neg", "abs", "and", "or", "xor", "not", "eq", "ne", "lt", "le", "int", "float"}
_DIRECT_ON_INTS = {"floordiv", "mod", "minimum", "maximum", "where", "broadcast"}
_ROUNDINGS = ("floor", "ceil", "round")
_SMALL = 2**32


def _scalar(*operands: Value, fn: str) -> Any:
    kind = operands[-1].type.kind
    if (fn in _DIRECT and (kind is not bool or fn not in ("lt", "le"))) or (fn in _DIRECT_ON_INTS and kind is int):
        return None
    if fn in ("minimum", "maximum"):  # Python keeps the first unless the second beats it, which a NaN never does.
        a, b = operands
        return apply("where", b < a if fn == "minimum" else b > a, b, a)
    if fn == "ratio":
        return _ratio(*operands)
    x, *rest = map(as_tensor, operands)
    if fn == "log10":
        return ops.item(ops.log(x) / math.log(10))
    if fn == "hypot":
        large, small = ops.maximum(abs(x), abs(rest[0])), ops.minimum(abs(x), abs(rest[0]))
        length = apply("where", small.eq(0), large, large * ops.sqrt(1 + (small / large) * (small / large)))
        return ops.item(apply("where", abs(x).eq(math.inf) | abs(rest[0]).eq(math.inf), math.inf, length))
    result = OPS[fn](x, *rest)
    if fn == "mod":  # Unlike a tensor's, also a zero has the sign of the divisor.
        result = ops.copysign(result, rest[0])
    return ops.item(ops.cast(result, dtype=DType.int64) if fn in _ROUNDINGS else result)


def _ratio(a: Value, b: Value) -> Any:
    """Ints that a float cannot hold take a long division to 55 bits, of which the last says if a remainder is left."""

    def next_bit(whole: Value, rest: Value, scale: Value) -> list[Any]:
        lack = abs(b) - rest
        whole = whole + whole + apply("int", rest >= lack)
        return [whole < 2**54, whole, rest + apply("where", rest >= lack, -lack, rest), scale * 0.5]

    def long_division() -> list[Any]:
        whole, sign = abs(a) // abs(b), apply("where", (a < 0) ^ (b < 0), -1.0, 1.0)
        whole, rest, scale = repeat(whole < 2**54, [whole, abs(a) % abs(b), sign], next_bit)
        return [apply("float", whole + apply("int", rest.ne(0) & (whole % 2).eq(0))) * scale]

    fits = (a >= -(2**53)) & (a <= 2**53) & (b >= -(2**53)) & (b <= 2**53)
    return branch(fits | apply("eq", a, 0), lambda: [apply("div", a, b)], long_division)[0]


def _is_small(value: Value, depth: int = 6) -> bool:
    """Whether an int is a size, a small constant, or made from those, and so far from overflow."""
    node = value.node
    if value.constant is not None:
        return abs(value.constant) < _SMALL
    if node is None or node.op is not ops.scalar:
        return node is not None and node.op in (ops.size, ops.list_len)
    growing = node.attrs["fn"] in ("pow", "shl") or any(x.type.kind is float for x in node.operands)
    return depth > 0 and not growing and all(x.type.kind is bool or _is_small(x, depth - 1) for x in node.operands)


def _require_fits(estimate: Any) -> None:
    require(abs(estimate) < 2.0**63, OverflowError, "the number is not finite, or does not fit in 64 bits")


def check(node: Node, operands: list[Value]) -> None:
    fn, kind = node.attrs["fn"], operands[-1].type.kind
    if fn in ("div", "ratio", "floordiv", "mod"):
        require(operands[1].ne(0), ZeroDivisionError, "division by zero")
    elif kind is int:
        _check_ints(fn, operands)
    elif fn in ("int", *_ROUNDINGS) and kind is float:
        _require_fits(operands[0])
    elif node.fallible:
        result = apply(fn, *operands)
        all_finite: Any = True
        any_nan: Any = False
        for x in operands:
            all_finite, any_nan = all_finite & (abs(x) < math.inf), any_nan | x.ne(x)
        require(apply("eq", result, result) | any_nan, ValueError, "math domain error")
        require(apply("ne", abs(result), math.inf) | apply("not", all_finite), OverflowError, "math range error")


def _check_ints(fn: str, operands: list[Value]) -> None:
    if fn in ("pow", "shl", "shr"):
        require(operands[1] >= 0, ValueError, "a negative exponent or shift count")
    # Adding a small number at a time, a run would take years to overflow.
    small = list(map(_is_small, operands))
    if (fn in ("add", "sub") and not any(small)) or (fn == "mul" and not all(small)) or fn == "pow":
        _require_fits(apply(fn, *(apply("float", x) for x in operands)))
    elif fn == "shl":
        _require_fits(apply("float", operands[0]) * 2.0 ** apply("float", apply("minimum", operands[1], 64)))


RULES: dict[Op, Callable[..., Any]] = {ops.scalar: _scalar}
