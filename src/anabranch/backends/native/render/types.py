"""How types, numbers and text are spelled in C."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from anabranch.backends.native import loops
from anabranch.ir import DType, ListType, ScalarType, Type

NAMES = {  # Of the types in memory, in variables and in words.
    DType.bool: "b8",
    DType.uint8: "u8",
    DType.int8: "i8",
    DType.int16: "i16",
    DType.int32: "i32",
    DType.int64: "i64",
    DType.float32: "f32",
    DType.float64: "f64",
    DType.float16: "f16",
    DType.bfloat16: "bf16",
}
_LETTERS = dict(zip(loops.COMPUTE_TYPES, "?ucsilfdhb", strict=True))


def describe(types: Iterable[Type]) -> str:
    """The description of a row, as core.h defines it."""

    def one(type_: Type) -> str:
        if isinstance(type_, ListType):
            return "L" + one(type_.item)
        if isinstance(type_, ScalarType):
            return type_.kind.__name__[0].upper()
        return _LETTERS[type_.dtype] + chr(ord("0") + type_.rank)

    return "".join(map(one, types))


def string(text: str) -> str:
    """A C string literal in which nothing can end the string."""
    plain = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(plain)}"'


def integer(number: int) -> str:
    """Wrapped to 64 bits."""
    number = (number + 2**63) % 2**64 - 2**63
    return "INT64_MIN" if number == -(2**63) else f"({number})" if number < 0 else str(number)


def literal(value: Any, dtype: DType) -> str:
    if not dtype.is_float:
        return f"(i64){integer(value)}" if dtype is DType.int64 else integer(int(value))
    suffix = "f" if dtype is DType.float32 else ""
    if math.isfinite(value):
        size = repr(abs(value)) + suffix
    else:
        size = f'__builtin_nan{suffix}("")' if math.isnan(value) else f"__builtin_inf{suffix}()"
    return f"(-{size})" if math.copysign(1, value) < 0 else size
