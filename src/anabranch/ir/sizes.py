"""Symbolic integers: what is known about sizes before a run.

An expression is a polynomial over atoms, kept in a canonical form, so equal expressions are equal at run time.
Expressions are facts, never values: a back end compares them, and reads the real size from a tensor or an int.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

MAX_TERMS = 16
MAX_DEPTH = 8
_serials = itertools.count()


class Atom:
    """A symbol (`kind` is "symbol"), or one of the `FUNCTIONS` applied to expressions."""

    __slots__ = ("__weakref__", "arguments", "depth", "high", "hint", "kind", "low", "newest", "serial")

    def __init__(self, kind: str, arguments: tuple[Dim, ...], low: float, high: float) -> None:
        self.kind, self.arguments, self.low, self.high = kind, arguments, low, high
        self.serial = next(_serials)
        self.hint: int | None = None  # A value that it has had in some call. Only plans may go by that.
        self.newest: int = max(map(newest, arguments), default=self.serial)
        self.depth: int = 1 + max((atom.depth for dim in arguments for atom in atoms(dim)), default=0)

    def __lt__(self, other: Atom) -> bool:
        return self.serial < other.serial


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A sum of products of atoms with integer coefficients. It is never a constant: those are plain ints."""

    __slots__ = ("_hash", "_text", "low", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms, self._hash, self._text = terms, hash(terms), ""
        self.low: float | None = None  # What `lower` has found.

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.terms == other.terms)

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, int):  # The constant term, if any, is the first.
            constant, rest = (0, self.terms) if self.terms[0][0] else (self.terms[0][1], self.terms[1:])
            return Expr((((), constant + other), *rest) if constant + other else rest) if other else self
        return _sum([*self.terms, *other.terms])

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return Expr(tuple((monomial, scale * other) for monomial, scale in self.terms)) if other else 0
        return _sum((tuple(sorted(a + b)), c * d) for a, c in self.terms for b, d in _terms(other))

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        self._text = self._text or show(self, lambda atom: f"s{atom.serial}")
        return self._text


Dim: TypeAlias = "int | Expr"
_applied: weakref.WeakValueDictionary[tuple[str, tuple[Dim, ...]], Atom] = weakref.WeakValueDictionary()


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Expr) else (((), dim),)


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    kept = sorted(term for term in total.items() if term[1])
    if not kept or not kept[-1][0]:
        return kept[0][1] if kept else 0
    if len(kept) > MAX_TERMS or any(len(monomial) > MAX_DEPTH for monomial, _ in kept):
        return symbol(None)
    return Expr(tuple(kept))


def _of(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def _apply(kind: str, arguments: tuple[Dim, ...], low: float, high: float) -> Dim:
    atom = _applied.get((kind, arguments))
    if atom is None:
        atom = Atom(kind, arguments, low, high)
        if atom.depth > MAX_DEPTH:
            atom = Atom("symbol", (), low, high)
        _applied[kind, arguments] = atom
    return _of(atom)


def symbol(low: int | None = 0, hint: int | None = None, high: int | None = None) -> Expr:
    """A new unknown, at least `low` and at most `high`."""
    atom = Atom("symbol", (), -math.inf if low is None else low, math.inf if high is None else high)
    atom.hint = hint
    return _of(atom)


def set_hint(dim: Any, value: int) -> None:
    """Note a value that a size has had, if that size is a single atom."""
    for atom in atoms(dim):
        if dim == _of(atom):
            atom.hint = value


def hint(dim: Dim) -> int | None:
    """The value that follows from the hints of its atoms, if they have them."""
    total = 0
    for monomial, coefficient in _terms(dim):
        for atom in monomial:
            if (value := _atom_hint(atom)) is None:
                return None
            coefficient *= value
        total += coefficient
    return total


def _atom_hint(atom: Atom) -> int | None:
    if atom.hint is not None or not atom.arguments:
        return atom.hint
    arguments = list(map(hint, atom.arguments))
    found = None if None in arguments else FUNCTIONS[atom.kind](*arguments)
    return found if isinstance(found, int) else None


def mark() -> int:
    """A point in time: `newest(dim) < mark` holds for expressions over the symbols made before it."""
    return next(_serials)


def atoms(dim: Dim) -> Iterator[Atom]:
    return (atom for monomial, _ in _terms(dim) for atom in monomial)


def symbols(dim: Dim) -> set[Expr]:
    return {s for a in atoms(dim) for s in ([_of(a)] if not a.arguments else set().union(*map(symbols, a.arguments)))}


def newest(dim: Dim) -> int:
    return max((atom.newest for atom in atoms(dim)), default=-1)


def lower(dim: Dim) -> float:
    """A lower bound, possibly minus infinity."""
    if isinstance(dim, int):
        return dim
    if dim.low is None:
        dim.low = _lower(dim, 4)
    return dim.low


def _lower(dim: Dim, splits: int) -> float:
    if isinstance(dim, int):
        return dim
    if len(dim.terms) == 1 and len(dim.terms[0][0]) == 1 and not dim.terms[0][0][0].arguments:
        return _term_lower(*dim.terms[0])
    total = sum(_term_lower(monomial, coefficient) for monomial, coefficient in dim.terms)
    for monomial, coefficient in reversed(dim.terms if splits else ()):
        if len(monomial) == 1 and monomial[0].kind == "positive":
            rest = dim - _of(monomial[0]) * coefficient
            cases = _lower(rest, splits - 1), _lower(rest + monomial[0].arguments[0] * coefficient, splits - 1)
            return max(total, max(cases) if coefficient > 0 else min(cases))
    return total


def upper(dim: Dim) -> float:
    return -lower(-dim)


def _term_lower(monomial: Monomial, coefficient: int) -> float:
    if len(monomial) > 1 and any(atom.low < 0 for atom in monomial):
        return -math.inf
    bounds = [atom.low if coefficient > 0 else atom.high for atom in monomial]
    return 0 if 0 in bounds else coefficient * math.prod(bounds)


def equal(a: Dim, b: Dim) -> bool | None:
    """True or False where that is certain, else None. `less` and `at_most` answer in the same way."""
    if a == b:
        return True
    if isinstance(b, int) and lower(a) > b:
        return False
    gap = a - b
    return False if lower(gap) > 0 or upper(gap) < 0 else None


def at_most(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    gap = b - a
    return True if lower(gap) >= 0 else False if upper(gap) < 0 else None


def less(a: Dim, b: Dim) -> bool | None:
    return at_most(a + 1, b)


def positive(dim: Dim) -> Dim:
    """`max(dim, 0)`."""
    known = at_most(0, dim)
    if known or upper(dim) <= 0:
        return dim if known else 0
    assert isinstance(dim, Expr)
    if dim.terms[-1][1] < 0:
        return positive(-dim) + dim
    return _apply("positive", (dim,), 0, upper(dim))


def maximum(a: Dim, b: Dim) -> Dim:
    return b + positive(a - b)


def minimum(a: Dim, b: Dim) -> Dim:
    return a - positive(a - b)


def _divide(dim: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """The quotient of the terms that `divisor` divides exactly, and the other terms."""
    if dim == divisor:
        return 1, 0
    if len(_terms(divisor)) != 1 or divisor == 0:
        return 0, dim
    ((factors, scale),) = _terms(divisor)
    whole, rest = [], []
    for monomial, coefficient in _terms(dim):
        left = list(monomial)
        for factor in factors:
            if factor in left:
                left.remove(factor)
        if coefficient % scale == 0 and len(left) + len(factors) == len(monomial):
            whole.append((tuple(left), coefficient // scale))
        else:
            rest.append((monomial, coefficient))
    return _sum(whole), _sum(rest)


def floordiv(a: Dim, b: Dim) -> Dim:
    """Python's `a // b`, given that `b` is not zero."""
    whole, rest = _divide(a, b)
    if rest == 0 or (isinstance(rest, int) and isinstance(b, int) and b):
        return whole + (rest // b if rest else 0)  # type: ignore[operator]
    low, high = 0 if lower(rest) >= 0 and lower(b) >= 0 else -math.inf, math.inf
    if isinstance(b, int) and b > 0:
        low, high = (bound // b if math.isfinite(bound) else bound for bound in (lower(rest), upper(rest)))
    return whole + _apply("floordiv", (rest, b), low, high)


def mod(a: Dim, b: Dim) -> Dim:
    """Python's `a % b`, given that `b` is not zero."""
    _, rest = _divide(a, b)
    if rest == 0 or (isinstance(rest, int) and isinstance(b, int) and b):
        return rest % b if rest else 0  # type: ignore[operator]
    return _apply("mod", (rest, b), *((0, upper(b) - 1) if lower(b) >= 0 else (-math.inf, math.inf)))


def _broadcast_parts(dim: Dim) -> tuple[Dim, ...]:
    first = next(atoms(dim))
    return first.arguments if first.kind == "broadcast" and dim == _of(first) else (dim,)


def broadcast(*dims: Dim) -> Dim:
    """The size that these sizes broadcast to, given that they do."""
    others = [dim for dim in dims if dim != 1]
    if len(set(others)) <= 1:
        return others[0] if others else 1
    for dim in sorted(others, key=lambda dim: not isinstance(dim, int)):
        if equal(dim, 1) is False:
            return dim
    parts = sorted({part for dim in others for part in _broadcast_parts(dim)}, key=_terms)
    return _apply("broadcast", tuple(parts), 1 if all(lower(part) >= 1 for part in parts) else 0, math.inf)


FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "positive": positive,
    "floordiv": floordiv,
    "mod": mod,
    "broadcast": broadcast,
}


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def substitute(dim: Dim, values: Mapping[Expr, Dim]) -> Dim:
    """Replace symbols, and simplify."""

    def replace(atom: Atom) -> Dim:
        if not atom.arguments:
            return values.get(_of(atom), _of(atom))
        return FUNCTIONS[atom.kind](*(substitute(argument, values) for argument in atom.arguments))

    total: Dim = 0
    for monomial, coefficient in _terms(dim):
        total = total + product(map(replace, monomial)) * coefficient
    return total


def show(dim: Dim, name: Callable[[Atom], str]) -> str:
    def factor(atom: Atom) -> str:
        return f"{atom.kind}({', '.join(show(a, name) for a in atom.arguments)})" if atom.arguments else name(atom)

    text = ""
    for monomial, coefficient in sorted(_terms(dim), key=lambda term: not term[0]):
        factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial) + list(map(factor, monomial))
        text += ("-" if coefficient < 0 else "+" if text else "") + "*".join(factors)
    return text
