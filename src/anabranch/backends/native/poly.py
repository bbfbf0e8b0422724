"""Sizes, strides and addresses, as polynomials over C variables.

Unlike the facts of `ir.sizes`, these are values: each prints as the C that computes it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from anabranch.schedule.cost import ASSUMED_SIZE

Term: TypeAlias = tuple[tuple[str, ...], int]


class Poly:
    """A sum of products of variables. It is never a constant: those are plain ints."""

    __slots__ = ("terms",)

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else total([*self.terms, *terms(other)])

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        return total((tuple(sorted(a + b)), c * d) for a, c in self.terms for b, d in terms(other))

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        parts = [" * ".join([integer(scale)] * (scale != 1 or not names) + list(names)) for names, scale in self.terms]
        return parts[0] if len(parts) == 1 and " " not in parts[0] else f"({' + '.join(reversed(parts))})"


Size: TypeAlias = "int | Poly"


def integer(number: int) -> str:
    """A C literal, wrapped to 64 bits."""
    number = (number + 2**63) % 2**64 - 2**63
    return "INT64_MIN" if number == -(2**63) else f"({number})" if number < 0 else str(number)


def text(size: Size) -> str:
    return integer(size) if isinstance(size, int) else repr(size)


def variable(name: str) -> Poly:
    return Poly((((name,), 1),))


def terms(size: Size) -> tuple[Term, ...]:
    return size.terms if isinstance(size, Poly) else (((), size),)


def total(parts: Iterable[Term]) -> Size:
    sums: dict[tuple[str, ...], int] = {}
    for names, scale in parts:
        sums[names] = sums.get(names, 0) + scale
    kept = sorted(term for term in sums.items() if term[1])
    return 0 if not kept else Poly(tuple(kept)) if kept[-1][0] else kept[0][1]


def variables(size: Size) -> list[str]:
    return [name for names, _ in terms(size) for name in names]


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def dot(first: Sequence[Size], second: Sequence[Size]) -> Size:
    return total(term for a, b in zip(first, second, strict=True) for term in terms(a * b))


def linear(size: Size, chosen: Callable[[str], bool]) -> tuple[Size, dict[str, Size]]:
    """The part without chosen variables, and the coefficient of each. No term may hold two of them."""
    parts: dict[str | None, list[Term]] = {None: []}
    for names, scale in terms(size):
        found = next((name for name in names if chosen(name)), None)
        parts.setdefault(found, []).append((tuple(name for name in names if name is not found), scale))
    return total(parts[None]), {name: total(part) for name, part in parts.items() if name is not None}


def least(size: Size, spans: Mapping[str, tuple[Size, Size]]) -> Size:
    """A lower bound, given the first and last value of some variables. A span may name those before it."""
    for name, (first, last) in reversed([*spans.items()]):
        rest, scales = linear(size, name.__eq__)
        if isinstance(scale := scales.get(name), int):
            size = rest + (first if scale > 0 else last) * scale
    return size


def guess(size: Size) -> int:
    """A stand-in for estimates of cost."""
    return size if isinstance(size, int) else max(ASSUMED_SIZE, *(abs(scale) * ASSUMED_SIZE for _, scale in size.terms))


def dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    strides: list[Size] = [1]
    for size in reversed(shape[1:]):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides)) if shape else ()
