"""Sizes, strides and addresses, as polynomials over int64 expressions.

The factors, or atoms, are mostly variables. Unlike the facts of `ir.sizes`, these are values that the code computes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from anabranch.schedule.cost import ASSUMED_SIZE

if TYPE_CHECKING:
    from anabranch.backends.native.loops.expressions import Expr

Term: TypeAlias = "tuple[tuple[Expr, ...], int]"


class Poly:
    """A sum of products of atoms. It is never a constant: those are plain ints."""

    __slots__ = ("atoms", "terms")

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms, self.atoms = terms, [factor for factors, _ in terms for factor in factors]

    def __hash__(self) -> int:
        return hash(self.terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else total([*self.terms, *terms(other)])

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else other and Poly(tuple((a, c * other) for a, c in self.terms))
        return total((_monomial(a + b), c * d) for a, c in self.terms for b, d in other.terms)

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = "int | Poly"


def _monomial(factors: tuple[Expr, ...]) -> tuple[Expr, ...]:
    return factors if len(factors) < 2 else tuple(sorted(factors, key=lambda atom: atom.order))


def atom(expr: Expr) -> Poly:
    return Poly((((expr,), 1),))


def terms(size: Size) -> tuple[Term, ...]:
    """Pairs of atoms and a coefficient. The constant, if any, is the first."""
    return size.terms if isinstance(size, Poly) else (((), size),)


def total(parts: Iterable[Term]) -> Size:
    sums: dict[tuple[Expr, ...], int] = {}
    for factors, scale in parts:
        sums[factors] = sums.get(factors, 0) + scale
    kept = [term for term in sums.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: [factor.order for factor in reversed(term[0])])
    return 0 if not kept else Poly(tuple(kept)) if kept[-1][0] else kept[0][1]


def atoms(size: Size) -> list[Expr]:
    return [] if isinstance(size, int) else size.atoms


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def dot(first: Sequence[Size], second: Sequence[Size]) -> Size:
    return total(term for a, b in zip(first, second, strict=True) for term in terms(a * b))


def linear(size: Size, chosen: Callable[[Any], bool]) -> tuple[Size, dict[Any, Size]]:
    """The part without chosen atoms, and the coefficient of each. No term may hold two of them."""
    if not any(map(chosen, atoms(size))):
        return size, {}
    parts: dict[Expr | None, list[Term]] = {None: []}
    for factors, scale in terms(size):
        found = next(filter(chosen, factors), None)
        parts.setdefault(found, []).append((tuple(factor for factor in factors if factor is not found), scale))
    return total(parts[None]), {found: total(part) for found, part in parts.items() if found is not None}


def coefficient(size: Size, of: Expr | None) -> Size:
    if isinstance(size, int) or of not in size.atoms:
        return 0
    return total((tuple(x for x in factors if x is not of), scale) for factors, scale in size.terms if of in factors)


def substitute(size: Size, new: Callable[[Expr], Size]) -> Size:
    if isinstance(size, int):
        return size
    return total(term for factors, scale in size.terms for term in terms(product(map(new, factors)) * scale))


def least(size: Size, spans: Mapping[Any, tuple[Size, Size]]) -> Size:
    """A lower bound, given the first and last value of some variables. A span may name those before it."""
    for variable, (first, last) in reversed([*spans.items()]):
        if isinstance(scale := coefficient(size, variable), int) and scale:
            size = size + ((first if scale > 0 else last) - atom(variable)) * scale
    return size


def guess(size: Size) -> int:
    """A stand-in for estimates of cost, which follows the hints of variables that have them."""
    if isinstance(size, int):
        return size
    if all(factor.hint is not None for factor in size.atoms):
        return sum(math.prod([factor.hint or 0 for factor in factors], start=scale) for factors, scale in size.terms)
    if any(factor.hint is not None for factor in size.atoms):
        size = substitute(size, lambda factor: atom(factor) if factor.hint is None else factor.hint)
    return size if isinstance(size, int) else max(abs(scale) for _, scale in size.terms) * ASSUMED_SIZE


def expected(size: Size) -> int:
    """`guess`, where the size is known or follows from hints. Otherwise 0, which makes no plan seem to pay."""
    return guess(size) if all(factor.hint is not None for factor in atoms(size)) else 0


def dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    strides: list[Size] = [1]
    for size in reversed(shape[1:]):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides)) if shape else ()
