"""How types, numbers and elementwise operations are spelled in C."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from anabranch.backends.native.poly import integer
from anabranch.ir import DType, ListType, ScalarType, Type

NAMES = {
    DType.bool: "b8",
    DType.uint8: "u8",
    DType.int8: "i8",
    DType.int16: "i16",
    DType.int32: "i32",
    DType.int64: "i64",
    DType.float32: "f32",
    DType.float64: "f64",
}
LETTERS = dict(zip(NAMES, "?ucsilfd", strict=True))
NUMBERS = {bool: DType.bool, int: DType.int64, float: DType.float64}
VECTOR_DTYPES = frozenset({DType.bool, DType.int32, DType.int64, DType.float32, DType.float64})

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shift": ">>"}
_TESTS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_ORDER = {"maximum": "max", "minimum": "min"}
_IN_LIBM = {"abs": "fabs", "round": "rint", "exp_term": "exp"}
_VECTOR_FUNCTIONS = {
    **{name: f"ab_{name}" for name in ("exp", "log", "tanh", "erf", "sigmoid", "sqrt", "abs", "copysign", "larger")},
    **{name: f"ab_{name}" for name in ("sin", "cos", "exp_term")},
    **{name: f"v_{name}" for name in ("floor", "ceil", "trunc", "round", "rsqrt")},
    **{name: f"ab_{short}" for name, short in _ORDER.items()},
}


def describe(types: Iterable[Type]) -> str:
    """The description of a row, as core.h defines it."""

    def one(type_: Type) -> str:
        if isinstance(type_, ListType):
            return "L" + one(type_.item)
        if isinstance(type_, ScalarType):
            return type_.kind.__name__[0].upper()
        return LETTERS[type_.dtype] + chr(ord("0") + type_.rank)

    return "".join(map(one, types))


def words(type_: Type) -> int:
    return 1 if isinstance(type_, (ListType, ScalarType)) or not type_.rank else 2 + type_.rank


def owns(type_: Type) -> bool:
    """Whether the first word of such a value is a block."""
    return isinstance(type_, ListType) or words(type_) > 1


def string(text: str) -> str:
    """A C string literal in which nothing can end the string or be taken for a variable of a step."""
    plain = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?$' else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(plain)}"'


def literal(value: Any, dtype: DType) -> str:
    if not dtype.is_float:
        return f"(i64){integer(value)}" if dtype is DType.int64 else integer(int(value))
    suffix = "f" if dtype is DType.float32 else ""
    if math.isfinite(value):
        size = repr(abs(value)) + suffix
    else:
        size = f'__builtin_nan{suffix}("")' if math.isnan(value) else f"__builtin_inf{suffix}()"
    return f"(-{size})" if math.copysign(1, value) < 0 else size


def scalar(fn: str, result: DType, dtype: DType, operands: Sequence[str]) -> str:
    """An operation on single elements of `dtype`. The operands are names or literals, and may be read twice."""
    a, b = operands[0], operands[-1]
    if fn == "cast":
        through = "(i64)" if dtype.is_float and result.is_integer and result.itemsize < 4 else ""
        return f"{a} != 0" if result is DType.bool else f"({NAMES[result]}){through}{a}"
    if fn in _OPERATORS or fn in _TESTS:
        return f"{a} {_OPERATORS.get(fn) or _TESTS[fn]} {b}"
    if fn == "where":
        return f"{a} ? {operands[1]} : {b}"
    if fn == "larger":
        return f"{a} > {b} ? {a} : {b}"
    if fn in _ORDER and dtype.is_float:
        return f"s_{_ORDER[fn]}_{NAMES[dtype]}({a}, {b})"
    if fn in _ORDER:
        return f"{a} {'>' if fn == 'maximum' else '<'} {b} ? {a} : {b}"
    if fn in ("neg", "not"):
        return f"-{a}" if fn == "neg" else f"!{a}" if dtype is DType.bool else f"~{a}"
    if not dtype.is_float:
        return f"{a} < 0 ? -{a} : {a}" if fn == "abs" else f"s_{fn}({a}, {b})"
    f = "f" if dtype is DType.float32 else ""
    if fn in ("rsqrt", "sigmoid"):
        return f"1 / __builtin_sqrt{f}({a})" if fn == "rsqrt" else f"1 / (1 + __builtin_exp{f}(-{a}))"
    if fn in ("mod", "floordiv"):
        return f"s_{fn}_{NAMES[dtype]}({a}, {b})"
    return f"__builtin_{_IN_LIBM.get(fn, fn)}{f}({', '.join(operands)})"


def vector(fn: str, result: DType, dtype: DType, operands: Sequence[str]) -> str | None:
    """The same on the vectors of wide.h, or None where it has to go lane by lane."""
    a, b, name, wide = operands[0], operands[-1], NAMES[dtype], dtype.itemsize == 8
    if fn == "cast":
        if result is DType.bool:
            return vector("ne", result, dtype, [a, f"v_splat_{name}(0)"])
        if dtype is DType.bool:
            special = {DType.int32: f"-{a}", DType.float32: f"(v_f32)({a} & (v_i32)v_splat_f32(1))"}
            return special.get(result, f"v_{NAMES[result]}_i32(-{a})")
        return f"v_{NAMES[result]}_{name}({a})"
    if fn == "where":
        return f"v_where_{name}({', '.join(operands)})"
    if fn in _TESTS:
        a, b = (f"-{a}", f"-{b}") if dtype is DType.bool else (a, b)
        return f"v_{fn}_{name}({a}, {b})" if wide else f"{a} {_TESTS[fn]} {b}"
    if fn in _OPERATORS:
        return f"W_OP({name}, {_OPERATORS[fn]}, {a}, {b})" if wide else f"{a} {_OPERATORS[fn]} {b}"
    if fn in ("neg", "not"):
        function = "-" if fn == "neg" else "~"
    elif dtype.is_float and fn in _VECTOR_FUNCTIONS:
        function = f"{_VECTOR_FUNCTIONS[fn]}_{name}"
    elif fn in ("abs", *_ORDER):
        function = f"v_{_ORDER.get(fn, fn)}_{name}"
    else:
        return None
    if wide:
        return f"{'W_MAP' if len(operands) == 1 else 'W_ZIP'}({name}, {function}, {', '.join(operands)})"
    return f"{function}({', '.join(operands)})"
