"""What one element of a tensor is, as an expression over loop variables. Kernels are loops around these.

Loop variables are `i0`, `i1`, ... for the axes of a kernel, and `r0`, `r1`, ... for those that a reduction runs over.
The variables of control code begin with a dollar sign.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from anabranch.backends.native import poly
from anabranch.backends.native.poly import Size
from anabranch.ir import DType

Axes = tuple[tuple[str, Size], ...]  # Loop variables and their extents, outermost first.
SLOW = frozenset({"div", "sqrt", "rsqrt", "exp", "exp_term", "log", "tanh", "erf", "sigmoid", "sin", "cos"})
FAST = frozenset(
    "add sub mul neg abs and or xor not eq ne lt le where cast minimum maximum larger".split()
    + "floor ceil trunc round copysign shift".split()
)
# "peak" is a maximum that may miss a NaN, for results that a NaN spoils in any case.
COMBINATIONS = {
    "peak": "larger",
    "sum": "add",
    "prod": "mul",
    "max": "maximum",
    "min": "minimum",
    "any": "or",
    "all": "and",
}


class Expr:
    """Expressions of the same structure are equal. The kinds, with their `detail`:

    "const" (a number), "scalar" (a variable of control code), "index" (the value of `address`), "load" (the data
    pointer, with `address`), "reduce" (function and axes), "position" (where its "reduce" operand found the extreme),
    and the name of any elementwise operation.
    """

    __slots__ = ("address", "detail", "dtype", "free", "key", "kind", "operands")

    def __init__(
        self, kind: str, dtype: DType, operands: Sequence[Expr] = (), detail: Any = None, address: Size = 0
    ) -> None:
        self.kind, self.dtype, self.operands, self.detail, self.address = kind, dtype, tuple(operands), detail, address
        text = f"{kind} {dtype.value} {detail!r} {address!r} {' '.join(operand.key for operand in operands)}"
        self.key: str = hashlib.blake2b(text.encode(), digest_size=10).hexdigest()
        free: frozenset[str] = loop_variables(address).union(*(operand.free for operand in operands))
        self.free: frozenset[str] = free - {name for name, _ in detail[1]} if kind == "reduce" else free

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def children(self) -> list[Expr]:
        return [*self.operands, *indirect(self.address)]


class Indirect(str):
    """A variable of an address that stands for an int64 expression."""

    expr: Expr


def is_inner(name: str) -> bool:
    """Whether a variable belongs to a kernel rather than to control code."""
    return name[0] != "$"


def indirect(address: Size) -> list[Expr]:
    return [name.expr for name in poly.variables(address) if isinstance(name, Indirect)]


def loop_variables(address: Size) -> frozenset[str]:
    found: set[str] = set()
    for name in poly.variables(address):
        found |= name.expr.free if isinstance(name, Indirect) else {name} if is_inner(name) else set()
    return frozenset(found)


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Each expression once, after its children."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for child in expr.children():
                visit(child)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)


def substitute(expr: Expr, new: dict[Expr, Expr]) -> Expr:
    """Replace parts. `new` also collects what has been rebuilt."""
    if expr not in new:
        operands = [substitute(operand, new) for operand in expr.operands]
        new[expr] = Expr(expr.kind, expr.dtype, operands, expr.detail, substitute_address(expr.address, new))
    return new[expr]


def substitute_address(address: Size, new: dict[Expr, Expr]) -> Size:
    rest, scales = poly.linear(address, lambda name: isinstance(name, Indirect))
    places = [as_size(substitute(name.expr, new)) for name in scales if isinstance(name, Indirect)]
    return rest + poly.dot(places, list(scales.values())) if scales else address


def const(value: Any, dtype: DType) -> Expr:
    with np.errstate(all="ignore"):
        return Expr("const", dtype, detail=np.array(value).astype(dtype.numpy).item())


def scalar(name: str, dtype: DType) -> Expr:
    return from_size(poly.variable(name)) if dtype is DType.int64 else Expr("scalar", dtype, detail=name)


def from_size(size: Size) -> Expr:
    if isinstance(size, int):
        return const((size + 2**63) % 2**64 - 2**63, DType.int64)
    return Expr("index", DType.int64, address=size)


def as_size(expr: Expr) -> Size:
    """An int64 expression, for use in an address."""
    if expr.kind in ("const", "index"):
        return expr.detail if expr.kind == "const" else expr.address
    name = Indirect("x" + expr.key)
    name.expr = expr
    return poly.variable(name)


def cast(x: Expr, dtype: DType) -> Expr:
    if x.dtype is dtype:
        return x
    if x.kind == "where" and all(side.kind == "const" for side in x.operands[1:]):
        return Expr("where", dtype, [x.operands[0], *(cast(side, dtype) for side in x.operands[1:])])
    return const(x.detail, dtype) if x.kind == "const" else Expr("cast", dtype, [x])


def choice(condition: Expr, a: Expr, b: Expr) -> Expr:
    """`where`, which is one instruction if it picks the larger or smaller of what it compared."""
    if condition.kind == "lt" and a.dtype.is_integer and condition.operands in ((a, b), (b, a)):
        return apply("minimum" if condition.operands == (a, b) else "maximum", a, b)
    return apply("where", condition, a, b)


def apply(fn: str, *operands: Any) -> Expr:
    """An elementwise operation. A Python number takes the dtype of the expression beside it."""
    values = operands[1:] if fn == "where" else operands
    dtype = next(x.dtype for x in values if isinstance(x, Expr))
    made = [x if isinstance(x, Expr) else const(x, dtype) for x in operands]
    if fn == "pow" and made[1].kind == "const" and (power := _power(made[0], made[1].detail)):
        return power
    if dtype.is_integer and made[-1].kind == "const" and (simpler := _by_bits(fn, made[0], made[-1].detail)):
        return simpler
    if fn in ("add", "sub", "mul") and dtype is DType.int64 and all(x.kind in ("const", "index") for x in made):
        a, b = map(as_size, made)
        is_linear = fn != "mul" or not all(any(map(is_inner, poly.variables(x))) for x in (a, b))
        if is_linear and len(poly.variables(a) + poly.variables(b)) < 8:
            return from_size(a * b if fn == "mul" else a + b if fn == "add" else a - b)
    return Expr(fn, DType.bool if fn in ("eq", "ne", "lt", "le") else dtype, made)


def _power(x: Expr, exponent: float) -> Expr | None:
    """The powers that PyTorch also computes without `pow`, and small whole ones."""
    if exponent in (1, 2, 3, 4):
        square = apply("mul", x, x)
        return [x, square, apply("mul", square, x), apply("mul", square, square)][int(exponent) - 1]
    if x.dtype.is_float and exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    if x.dtype.is_float and exponent in (-1, -2):
        return apply("div", 1, apply("pow", x, -exponent))
    return None


def _by_bits(fn: str, x: Expr, number: int) -> Expr | None:
    """Vectors cannot divide integers, but they can "shift" them right by less than their width."""
    if fn in ("mod", "floordiv") and number > 0 and number.bit_count() == 1:
        return apply("and", x, number - 1) if fn == "mod" else apply("shift", x, number.bit_length() - 1)
    if fn in ("shl", "shr") and 0 <= number < 8 * x.dtype.itemsize - 1:
        return apply("mul", x, 1 << number) if fn == "shl" else apply("shift", x, number)
    return None


def combination(fn: str, dtype: DType) -> str:
    """The operation with which `update` and `index_put` merge a value with what is there."""
    return fn if dtype is not DType.bool else "or" if fn in ("add", "maximum") else "and"


def position(reduction: Expr) -> Expr:
    return Expr("position", DType.int64, [reduction])


def identity(fn: str, dtype: DType) -> Expr:
    """What a reduction of nothing gives."""
    if fn in ("max", "min") and not dtype.is_float:
        limits = np.iinfo(dtype.numpy)
        return const(limits.min if fn == "max" else limits.max, dtype)
    values: Mapping[str, float] = {"max": -math.inf, "peak": -math.inf, "min": math.inf, "prod": 1, "all": 1}
    return const(values.get(fn, 0), dtype)
