"""Typed expressions without effects: the elements of tensors, Python's numbers, and the conditions of checks."""

from __future__ import annotations

import enum
import functools
import math
import operator
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from anabranch.backends.native.loops import affine
from anabranch.backends.native.loops.affine import Poly, Size
from anabranch.backends.native.loops.buffers import COMPUTE_TYPES, Buffer
from anabranch.ir import DType

# The operations that vectors have, by their cost.
SLOW = frozenset("div sqrt rsqrt exp exp2 exp_term log tanh erf erf_term gelu_slope sigmoid sin cos atan2".split())
FAST = frozenset(
    "add sub mul neg abs and or xor not eq ne lt le where cast minimum maximum larger".split()
    + "floor ceil trunc round copysign shift".split()
)
TESTS = frozenset({"eq", "ne", "lt", "le", "inside", "isinf", "isfinite"})
# The step of each reduction. "peak" is a maximum that may miss a NaN, for results that a NaN spoils in any case.
COMBINATIONS = {
    "peak": "larger",
    "sum": "add",
    "prod": "mul",
    "max": "maximum",
    "min": "minimum",
    "any": "or",
    "all": "and",
}


class _Interned(threading.local):
    def __init__(self) -> None:
        self.table: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


_interned = _Interned()


class Expr:
    """Expressions of the same structure are the same object. Besides the elementwise operations, the kinds are:

    const                        `detail` is the number
    index                        the value of `address`
    load                         the element of the buffer `detail` at `address`
    reduce, position             `detail` is a function and axes; where the operand, a "reduce", found its extreme
    wrap(place, n)               a place that may count from the end
    times(a, b)                  a product that stops at the largest int
    inside(place, n)             whether 0 <= place < n
    fits(a, b)                   whether the operation `detail` stays within 64 bits
    natural                      whether `address`, computed without overflow, is at least 0
    length, defined, filled      of the buffer `detail`: a list's length; whether it has data; whether it has a block
    element(row)                 the element at `address` of a local copy of a row
    splat(x), ramp(step)         the vectors x, x, x, ... and 0, step, 2 step, ...
    load_lanes(stride), gather(offsets)    vectors from the buffer `detail`, beginning at `address`
    lanes_for(n)                 how many lanes are in use when n elements are left
    first_lanes(n), across(x)    the mask of n lanes; the lanes folded by the function `detail`
    """

    __slots__ = ("__weakref__", "address", "detail", "dtype", "free", "is_vector", "kind", "operands")
    kind: str
    dtype: DType
    operands: tuple[Expr, ...]
    detail: Any
    address: Size
    is_vector: bool
    free: frozenset[Var]  # The axes that it depends on.
    order = "~"  # Sorts the atoms of a polynomial: variables by name, then axes, then the rest.
    hint: int | None = None

    def __new__(
        cls,
        kind: str,
        dtype: DType,
        operands: Sequence[Expr] = (),
        detail: Any = None,
        address: Size = 0,
        is_vector: bool = False,
    ) -> Self:
        operands = tuple(operands)
        key = kind, id(dtype), operands, repr(detail) if kind == "const" else detail, address, is_vector
        if (self := _interned.table.get(key)) is None:
            self = _interned.table[key] = object.__new__(cls)
            self.kind, self.dtype, self.operands, self.detail, self.address = kind, dtype, operands, detail, address
            self.is_vector = is_vector
            self.free = frozenset().union(*[part.free for part in (*operands, *affine.atoms(address))])
            if kind == "reduce":
                self.free -= {axis for axis, _ in detail[1]}
        return self

    def children(self) -> list[Expr]:
        return [*self.operands, *indirect(self.address)] if self.address else [*self.operands]


_ON_HINTS: dict[str, Any] = {"minimum": min, "maximum": max, "eq": operator.eq, "where": lambda c, a, b: a if c else b}
_ON_HINTS |= {"shift": operator.rshift, **dict.fromkeys(("div", "floordiv"), lambda a, b: a // (b or 1))}


class Role(enum.IntEnum):
    PLAIN = 0
    FLAG = 1  # It is 0 where an axis broadcasts, and else 1.
    BUILT_IN = 2  # No statement sets it.
    AXIS = 3  # The counter of a kernel's loop.


class Var(Expr):
    """A variable. The `hint` of a size is the value that it is expected to have."""

    __slots__ = ("hint", "name", "order", "role")
    name: str
    role: Role

    def __new__(
        cls,
        name: str,
        dtype: DType = DType.int64,
        role: Role = Role.PLAIN,
        hint: int | None = None,
        is_vector: bool = False,
    ) -> Self:
        self = super().__new__(cls, "var", dtype, (), (name, role, hint), 0, is_vector)
        self.name, self.role, self.hint, self.order = name, role, hint, "}" + name if role is Role.AXIS else name
        if role is Role.AXIS:
            self.free = frozenset([self])
        return self

    @property
    def size(self) -> Poly:
        return affine.atom(self)


Axes = tuple[tuple[Var, Size], ...]  # Counters and their extents, outermost first.
LANES = Var("lanes", role=Role.BUILT_IN)  # Of a vector, on the machine that compiles the code.


def axis(name: str) -> Var:
    return Var(name, role=Role.AXIS)


def is_inner(atom: Expr) -> bool:
    """Whether an atom is computed by a kernel, rather than given to it."""
    return not isinstance(atom, Var) or atom.role is Role.AXIS


def indirect(address: Size) -> list[Expr]:
    """The atoms that are more than a variable."""
    return [atom for atom in affine.atoms(address) if not isinstance(atom, Var)]


def axes_of(address: Size) -> frozenset[Var]:
    return frozenset().union(*[atom.free for atom in affine.atoms(address)])


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Each expression once, after its children."""
    seen: dict[Expr, None] = {}
    _visit(roots, seen)
    return list(seen)


def _visit(exprs: Iterable[Expr], seen: dict[Expr, None]) -> None:
    for expr in exprs:
        if expr not in seen:
            _visit(expr.children(), seen)
            seen[expr] = None


def substitute(expr: Expr, new: dict[Expr, Expr]) -> Expr:
    """Replace parts. `new` also collects what has been rebuilt."""
    if expr not in new and not isinstance(expr, Var):
        operands = [substitute(operand, new) for operand in expr.operands]
        address = substitute_size(expr.address, new)
        new[expr] = Expr(expr.kind, expr.dtype, operands, expr.detail, address, expr.is_vector)
    return new.get(expr, expr)


def substitute_size(size: Size, new: dict[Expr, Expr]) -> Size:
    if all(substitute(atom, new) is atom for atom in affine.atoms(size)):
        return size
    return affine.substitute(size, lambda atom: as_size(substitute(atom, new)))


def const(value: Any, dtype: DType) -> Expr:
    if dtype.is_half:
        return Expr("cast", dtype, [const(value, DType.float32)])
    if dtype is DType.int64 and type(value) is int:
        return Expr("const", dtype, detail=(value + 2**63) % 2**64 - 2**63)
    with np.errstate(all="ignore"):
        return Expr("const", dtype, detail=np.array(value).astype(dtype.numpy).item())


def load(buffer: Buffer, address: Size) -> Expr:
    return Expr("load", buffer.dtype, detail=buffer, address=address)


def from_size(size: Size) -> Expr:
    if isinstance(size, int):
        return const(size, DType.int64)
    match size.terms:
        case [([Var() as only], 1)] if only.role is not Role.AXIS:
            return only
    return Expr("index", DType.int64, address=size)


def as_size(expr: Expr) -> Size:
    """An int64 expression, for use in an address."""
    return expr.detail if expr.kind == "const" else expr.address if expr.kind == "index" else affine.atom(expr)


def as_expr(x: Expr | Size) -> Expr:
    return x if isinstance(x, Expr) else from_size(x)


def cast(x: Expr, dtype: DType) -> Expr:
    if x.dtype is dtype:
        return x
    if (x.dtype.is_half or dtype.is_half) and DType.float32 not in (x.dtype, dtype):
        return cast(cast(x, DType.float32), dtype)
    if x.kind == "where" and all(side.kind == "const" for side in x.operands[1:]):
        return Expr("where", dtype, [x.operands[0], *(cast(side, dtype) for side in x.operands[1:])])
    return const(x.detail, dtype) if x.kind == "const" else Expr("cast", dtype, [x])


def choice(condition: Expr, a: Expr, b: Expr) -> Expr:
    """`where`, which is one instruction if it picks the larger or smaller of what it compared."""
    if condition.kind == "lt" and a.dtype.is_integer and condition.operands in ((a, b), (b, a)):
        return apply("minimum" if condition.operands == (a, b) else "maximum", a, b)
    return apply("where", condition, a, b)


def operation(fn: str, *operands: Expr) -> Expr:
    """An elementwise operation, just as it is given. Half precision is widened for it, and the result rounded."""
    dtype = DType.bool if fn in TESTS else operands[-1].dtype
    if operands[-1].dtype.is_half and fn != "where":
        return cast(operation(fn, *(cast(x, COMPUTE_TYPES[x.dtype]) for x in operands)), dtype)
    return Expr(fn, dtype, operands, is_vector=any(x.is_vector for x in operands))


def apply(fn: str, *operands: Any) -> Expr:
    """An elementwise operation, simplified. A Python number takes the dtype of the expression beside it, or int64."""
    values = operands[1:] if fn == "where" else operands
    dtype = next((x.dtype for x in values if isinstance(x, Expr)), DType.int64)
    made = [as_expr(x) if isinstance(x, (Expr, Poly)) else const(x, dtype) for x in operands]
    if fn == "pow" and made[1].kind == "const" and (power := _power(made[0], made[1].detail)):
        return power
    if fn == "pow" and dtype.is_float and made[0].kind == "const" and made[0].detail == 2:
        return operation("exp2", made[1])
    if dtype.is_integer and made[-1].kind == "const" and (simpler := _by_bits(fn, made[0], made[-1].detail)):
        return simpler
    for one, term in (made, made[::-1]) if fn == "add" else ():  # A GELU, its gradient, or a normal distribution.
        if term.kind == "erf" and one.kind == "const" and one.detail == 1:
            return operation(fn, operation("erf_term", *term.operands), one)
    if fn in ("add", "sub", "mul") and dtype is DType.int64 and all(x.kind in ("const", "var", "index") for x in made):
        a, b = map(as_size, made)
        is_linear = fn != "mul" or not all(any(map(is_inner, affine.atoms(x))) for x in (a, b))
        if is_linear and len(affine.atoms(a) + affine.atoms(b)) < 8:
            return from_size(a * b if fn == "mul" else a + b if fn == "add" else a - b)
    return operation(fn, *made)


def _power(x: Expr, exponent: float) -> Expr | None:
    """The powers that PyTorch also computes without `pow`, and small whole ones."""
    if exponent in (1, 2, 3, 4):
        square = apply("mul", x, x)
        return [x, square, apply("mul", square, x), apply("mul", square, square)][int(exponent) - 1]
    if x.dtype.is_float and exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    if x.dtype.is_float and exponent in (-1, -2):
        return apply("div", 1, apply("pow", x, -exponent))
    if x.dtype is DType.float32 and abs(exponent) in (1.5, 2.5, 3.5):  # In float64, to round once. -0.0 counts as 0.0.
        base = cast(apply("add", apply("where", apply("eq", x, -math.inf), math.inf, x), 0.0), DType.float64)
        power = apply("mul", apply("pow", base, math.floor(abs(exponent))), apply("sqrt", base))
        return cast(power if exponent > 0 else apply("div", 1, power), x.dtype)
    return None


def _by_bits(fn: str, x: Expr, number: int) -> Expr | None:
    """Vectors cannot divide integers, but they can "shift" them right by less than their width."""
    if fn in ("mod", "floordiv") and number > 0 and number.bit_count() == 1:
        return apply("and", x, number - 1) if fn == "mod" else apply("shift", x, number.bit_length() - 1)
    if fn in ("shl", "shr") and 0 <= number < 8 * x.dtype.itemsize - 1:
        return apply("mul", x, 1 << number) if fn == "shl" else apply("shift", x, number)
    return None


def hint(expr: Expr) -> int | None:
    """What the hints of its variables make of a size that is computed."""
    if isinstance(expr, Var):
        return expr.hint
    if expr.kind in ("const", "index") and expr.dtype is DType.int64:
        is_hinted = all(isinstance(atom, Var) and atom.hint is not None for atom in affine.atoms(expr.address))
        return affine.guess(as_size(expr)) if is_hinted else None
    operands = [hint(x) for x in expr.operands] if expr.kind in _ON_HINTS else [None]
    return None if None in operands else int(_ON_HINTS[expr.kind](*operands))


def any_of(*conditions: Expr) -> Expr:
    return functools.reduce(functools.partial(operation, "or"), conditions)


def all_of(*conditions: Expr) -> Expr:
    return functools.reduce(functools.partial(operation, "and"), conditions)


def natural(size: Size) -> Expr:
    return Expr("natural", DType.bool, address=size)


def saturating_product(sizes: Sequence[Size]) -> Size:
    """A product of sizes that stops at the largest int instead of wrapping around."""
    result: Size = min(math.prod(size for size in sizes if isinstance(size, int)), 2**63 - 1)
    for size in sizes if result else ():
        if not isinstance(size, int):
            result = size if result == 1 else as_size(apply("times", result, size))
    return result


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
