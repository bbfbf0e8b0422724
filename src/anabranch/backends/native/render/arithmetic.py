"""How elementwise operations are spelled in C, on single elements and on vectors."""

from __future__ import annotations

from collections.abc import Sequence

from anabranch.backends.native import loops
from anabranch.backends.native.render.types import NAMES
from anabranch.ir import DType

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shift": ">>"}
_TESTS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_ORDER = {"maximum": "max", "minimum": "min"}
_ON_SIZES = {"wrap": "{0} >= 0 ? {0} : {0} + {1}", "inside": "(uint64_t){0} < {1}", "times": "ab_times({0}, {1})"}
_IN_LIBM = {"abs": "fabs", "round": "rint", "exp_term": "exp", "erf_term": "erf"}
_VECTOR_FUNCTIONS = {
    **{name: f"ab_{name}" for name in ("exp", "log", "tanh", "erf", "sigmoid", "sqrt", "abs", "copysign", "larger")},
    **{name: f"ab_{name}" for name in ("sin", "cos", "atan2", "exp_term", "erf_term", "tan", "log2", "log1p")},
    **{name: f"ab_{name}" for name in ("expm1", "sinh", "cosh", "asinh", "acosh", "atanh", "exp2")},
    **{name: f"v_{name}" for name in ("floor", "ceil", "trunc", "round", "rsqrt")},
    **{name: f"ab_{short}" for name, short in _ORDER.items()},
}
_ON_FLOAT32_VECTORS = {
    **{name: f"ab_{name}" for name in ("atan", "asin", "acos", "erfc", "gelu_slope")},
    **{name: f"v_{name}" for name in ("pow", "fmod", "mod", "floordiv", "lgamma")},
}


def _ratio(a: str, b: str) -> str:
    """Ints that a float cannot hold are divided to 64 bits or more, of which the last says if a remainder is left."""
    fits = " && ".join(f"(uint64_t){x} + (1ull << 53) <= 1ull << 54" for x in (a, b))
    top, bottom = (f"({x} < 0 ? -(uint64_t){x} : (uint64_t){x})" for x in (a, b))
    shift = f"(64 + __builtin_clzll({top} | 1))"
    scaled = f"((unsigned __int128){top} << {shift})"
    magnitude = f"__builtin_ldexp((f64)({scaled} / {bottom} | ({scaled} % {bottom} != 0)), -{shift})"
    return f"{fits} ? (f64){a} / (f64){b} : (({a} < 0) != ({b} < 0) ? -1 : 1) * {magnitude}"


def scalar(fn: str, result: DType, dtype: DType, operands: Sequence[str]) -> str:
    """An operation on single elements of `dtype`. The operands need no brackets, and may be read twice."""
    a, b = operands[0], operands[-1]
    if fn == "cast" and (result.is_half or dtype.is_half):
        return f"s_{NAMES[result]}_{NAMES[dtype]}({a})"
    if fn == "cast":
        through = "(i64)" if dtype.is_float and result.is_integer and result.itemsize < 4 else ""
        return f"{a} != 0" if result is DType.bool else f"({NAMES[result]}){through}{a}"
    if fn in _OPERATORS or fn in _TESTS:
        return f"{a} {_OPERATORS.get(fn) or _TESTS[fn]} {b}"
    if fn == "ratio":
        return _ratio(a, b)
    if fn in _ON_SIZES:
        return _ON_SIZES[fn].format(a, b)
    if fn == "where":
        return f"{a} ? {operands[1]} : {b}"
    if fn == "larger":
        return f"{a} > {b} ? {a} : {b}"
    if fn in _ORDER and dtype.is_float:
        return f"s_{_ORDER[fn]}{'3' * (len(operands) == 3)}_{NAMES[dtype]}({', '.join(operands)})"
    if fn in _ORDER:
        return f"{a} {'>' if fn == 'maximum' else '<'} {b} ? {a} : {b}"
    if fn in ("neg", "not"):
        return f"-{a}" if fn == "neg" else f"!{a}" if dtype is DType.bool else f"~{a}"
    if not dtype.is_float:
        return f"{a} < 0 ? -{a} : {a}" if fn == "abs" else f"s_{fn}({a}, {b})"
    f = "f" if dtype is DType.float32 else ""
    if fn in ("rsqrt", "sigmoid"):
        return f"1 / __builtin_sqrt{f}({a})" if fn == "rsqrt" else f"1 / (1 + __builtin_exp{f}(-{a}))"
    if fn in ("mod", "floordiv", "gelu_slope"):
        return f"s_{fn}_{NAMES[dtype]}({', '.join(operands)})"
    return f"__builtin_{_IN_LIBM.get(fn, fn)}{f}({', '.join(operands)})"


def lane_type(dtype: DType) -> DType:
    """What the lanes of a vector of small integers hold."""
    return DType.int32 if dtype.is_integer and dtype.itemsize < 4 else dtype


def vector(fn: str, result: DType, dtype: DType, operands: Sequence[str]) -> str | None:
    """The same on the vectors of wide.h, or None where it has to go lane by lane."""
    if lane_type(dtype) is not dtype or lane_type(result) is not result:
        through = DType.int64 if dtype is DType.float64 else lane_type(dtype)  # As for a single element.
        if fn == "cast" and through is not lane_type(dtype):
            operands = [f"v_i64_f64({operands[0]})"]
        is_kept = fn == "cast" and through is lane_type(result)
        text = operands[0] if is_kept else vector(fn, lane_type(result), through, operands)
        return f"v_{NAMES[result]}_i32({text})" if text and lane_type(result) is not result else text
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
    elif dtype is DType.float32 and fn in _ON_FLOAT32_VECTORS:
        function = f"{_ON_FLOAT32_VECTORS[fn]}_{name}"
    elif fn in ("abs", *_ORDER):
        function = f"v_{_ORDER.get(fn, fn)}_{name}"
    else:
        return None
    if wide:
        return f"{'W_MAP' if len(operands) == 1 else 'W_ZIP'}({name}, {function}, {', '.join(operands)})"
    return f"{function}({', '.join(operands)})"


def across(fn: str, dtype: DType, lanes: str) -> str:
    """The fold of the lanes of a variable."""
    if dtype is DType.bool:
        return f"!!ab_mask_bits_f32({lanes})" if fn == "any" else f"!ab_mask_bits_f32(~{lanes})"
    if dtype.itemsize == 8:
        lanes = f"{vector(loops.COMBINATIONS[fn], dtype, dtype, [lanes, f'V_SWAP({NAMES[dtype]}, {lanes})'])}.low"
    return f"{'ab' if dtype.is_float else 'v'}_fold_{'max' if fn == 'peak' else fn}_{NAMES[lane_type(dtype)]}({lanes})"
