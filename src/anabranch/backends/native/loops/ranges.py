"""Range analysis: what is known about ints at some point of a function."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field

from anabranch.backends.native.loops import affine
from anabranch.backends.native.loops.affine import Size
from anabranch.backends.native.loops.expressions import Expr, Var, as_size
from anabranch.backends.native.loops.statements import Induction

ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


@dataclass
class Ranges:
    spans: dict[Var, tuple[Size, Size]] = field(default_factory=dict)  # The least and greatest values.
    naturals: set[Size] = field(default_factory=set)

    def inside(self, inductions: Iterable[Induction] = ()) -> Ranges:
        """A copy for an inner block, which may be the body of a loop."""
        spans = {each.variable: (each.start, each.limits[0] - 1) for each in inductions if each.limits}
        return Ranges(self.spans | spans, set(self.naturals))

    def is_natural(self, size: Size) -> bool:
        """Whether it is certainly not negative."""
        least = affine.least(size, self.spans)
        return least >= 0 if isinstance(least, int) else size in self.naturals or least in self.naturals


def is_simple(size: Size) -> bool:
    """Whether the result of some arithmetic is worth keeping as a polynomial, which lets it be compared."""
    return len(affine.atoms(size)) <= 3 and all(abs(scale) < 2**31 for _, scale in affine.terms(size))


def margins(condition: Expr) -> tuple[Size, Size] | None:
    """For a test of an index or an overflow: how far the number is from each end. Neither may be negative."""
    if condition.kind == "inside":
        place, length = map(as_size, condition.operands)
        return place, length - 1 - place
    if condition.kind == "fits":
        result = ARITHMETIC[condition.detail](*map(as_size, condition.operands))
        return (result + 2**63, 2**63 - 1 - result) if is_simple(result) else None
    return None
