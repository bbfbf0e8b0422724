"""Operations on Python numbers, with Python's results and Python's errors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from anabranch.ir import sizes
from anabranch.ir.op import Checks, expect, primitive
from anabranch.ir.types import BOOL, FLOAT, INT, ScalarType, Type


def _power(base: Any, exponent: Any) -> Any:
    result = base**exponent
    if type(result) is not type(base):
        raise ValueError(f"{base} ** {exponent} is not of type {type(base).__name__}, as the graph needs it to be")
    return result


_ORDERED = "ii:i ff:f"
_COMPARISON = "ii:b ff:b bb:b"
_FLOAT_FUNCTIONS = "sqrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"

# Name: what it computes, and its signatures (i int, f float, b bool). Operands never mix kinds.
FUNCTIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "add": (operator.add, _ORDERED),
    "sub": (operator.sub, _ORDERED),
    "mul": (operator.mul, _ORDERED),
    "div": (operator.truediv, "ff:f"),
    "ratio": (operator.truediv, "ii:f"),  # Rounded once, where `div` of two `float`s may round three times.
    "floordiv": (operator.floordiv, _ORDERED),
    "mod": (operator.mod, _ORDERED),
    "pow": (_power, _ORDERED),
    "neg": (operator.neg, "i:i f:f"),
    "abs": (abs, "i:i f:f"),
    "minimum": (min, _ORDERED),
    "maximum": (max, _ORDERED),
    "and": (operator.and_, "ii:i bb:b"),
    "or": (operator.or_, "ii:i bb:b"),
    "xor": (operator.xor, "ii:i bb:b"),
    "not": (operator.not_, "b:b"),
    "shl": (operator.lshift, "ii:i"),
    "shr": (operator.rshift, "ii:i"),
    "eq": (operator.eq, _COMPARISON),
    "ne": (operator.ne, _COMPARISON),
    "lt": (operator.lt, _COMPARISON),
    "le": (operator.le, _COMPARISON),
    "where": (lambda condition, a, b: a if condition else b, "bii:i bff:f bbb:b"),
    "broadcast": (lambda a, b: b if a == 1 else a, "ii:i"),  # Of two sizes. It checks nothing.
    "int": (int, "f:i b:i"),
    "float": (float, "i:f b:f"),
    "floor": (math.floor, "f:i"),
    "ceil": (math.ceil, "f:i"),
    "round": (round, "f:i"),
    **{name: (getattr(math, name), "f:f") for name in [*_FLOAT_FUNCTIONS.split(), "erf", "erfc", "lgamma"]},
    **{name: (getattr(math, name), "ff:f") for name in ("atan2", "copysign", "fmod", "hypot")},
}
_KINDS = {"i": INT, "f": FLOAT, "b": BOOL}
_SIGNATURES = {
    (name, tuple(_KINDS[letter].kind for letter in signature[:-2])): _KINDS[signature[-1]]
    for name, (_, signatures) in FUNCTIONS.items()
    for signature in signatures.split()
}
_FACTS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floordiv": sizes.floordiv,
    "mod": sizes.mod,
    "minimum": sizes.minimum,
    "maximum": sizes.maximum,
    "broadcast": sizes.broadcast,
    "abs": lambda a: sizes.maximum(a, -a),
}
_PARTIAL = {"div", "ratio", "floordiv", "mod", "pow", "shl", "shr", "floor", "ceil", "round", "fmod", "lgamma"}
_PARTIAL |= set(_FLOAT_FUNCTIONS.split()) - {"atan", "tanh", "asinh"}


@primitive()
def scalar(c: Checks, *operands: ScalarType, fn: str) -> Type:
    """One of `FUNCTIONS`, raising what Python raises.

    An int result beyond 64 bits is an OverflowError in native code. That alone does not make a node fallible.
    """
    expect(all(isinstance(operand, ScalarType) for operand in operands), "{} takes Python numbers", fn)
    kinds = tuple(operand.kind for operand in operands)
    expect((fn, kinds) in _SIGNATURES, "no scalar {} of {}", fn, kinds)
    result: ScalarType = _SIGNATURES[fn, kinds]
    values: list[Any] = [operand.value for operand in operands]
    if fn in ("floordiv", "mod") and result == INT:
        zero = sizes.equal(values[1], 0)
        c.require(None if zero is None else not zero, "integer division or modulo by zero", ZeroDivisionError)
    elif fn in _PARTIAL or (fn == "int" and kinds == (float,)):
        c.require(None, "")
    return ScalarType(int, _FACTS[fn](*values)) if result == INT and fn in _FACTS else result
